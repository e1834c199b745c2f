"""--data, --preprocess and `metric` in whole jobs."""

import json
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image
from torch import nn

import freezecli
from freezecli.report.content.evidence import verdict_line
from tests.cli.test_errors import refusal
from tests.jobs.quantizing.test_quantizing import perceptron
from tests.support import JOBS, assert_close, load, rand, save

RAW = "image:uint8,nhwc,mean=0.5/0.4/0.3,std=0.2/0.25/0.3"
SLOW = pytest.mark.slow


class Halving(nn.Module):
    """It takes only even heights, so its file has a condition on an axis that --preprocess moves."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 1)

    def forward(self, image):
        return self.conv(image[:, :, ::2] - image[:, :, 1::2] / 2).mean((2, 3))


def normalized(pixels):
    return ((pixels / 255 - torch.tensor([0.5, 0.4, 0.3])) / torch.tensor([0.2, 0.25, 0.3])).permute(0, 3, 1, 2)


def write_photos(count):
    for index in range(count):
        path = Path("photos", f"class {index % 2}", f"{index}.PNG")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9 + index, 12), tuple(torch.randint(256, (3,)).tolist())).save(path)
    Path("photos/labels.csv").write_text("file,label\n")
    Path("photos/._0.png").write_bytes(bytes(9))


@pytest.mark.parametrize("job", JOBS)
def test_a_file_takes_raw_pictures(job):
    model = Halving().eval()

    report = JOBS[job](save(model, "script", []), inputs="image:batch=2,3,height=6,width=8", preprocess=RAW)

    pixels = torch.randint(256, (3, 10, 5, 3), dtype=torch.uint8)
    assert_close(load(report.output.path)(pixels), model(normalized(pixels)))
    [image] = report.output.signature.inputs
    assert (report.verification.status, image.dtype) == ("passed", "uint8")
    assert image.shape == ["batch", "height", "width", 3]
    with pytest.raises(Exception, match=r"dtype|uint8"):
        load(report.output.path)(pixels / 255)


def test_pictures_judge_a_lossy_file_and_build_sees_them_change():
    save(Halving().eval(), "export", [rand(2, 3, 6, 8)])
    write_photos(9)
    recipe = {"model": "model.pt2", "data": "photos", "preprocess": RAW, "dtype": "bfloat16", "targets": ["out.pt2"]}
    Path("freezecli.yaml").write_text(json.dumps(recipe))

    [target] = freezecli.build_targets().targets

    assert target.quantization.examples.held_out == 9 and 0 < target.quantization.outputs[0].error < 0.02
    assert "on 9 examples" in verdict_line(target)
    assert freezecli.build_targets().targets[0].status == "up_to_date"
    Path("photos/class 0/0.PNG").write_text("no picture")
    assert "cannot read the picture photos/class 0/0.PNG" in refusal(2, "build")


@SLOW
def test_a_quantized_file_takes_raw_pictures():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    write_photos(40)
    options = {"preprocess": RAW.replace("image", "input"), "rename": {"input": "photo"}, "bench": True}

    path = save(model, "export", [rand(2, 3, 6, 8)], {0: "batch"})
    report = freezecli.export_onnx(path, quantize="int8-static", data="photos", **options)

    pixels = torch.randint(100, 200, (3, 1, 1, 3), dtype=torch.uint8).expand(3, 6, 8, 3)
    torch.testing.assert_close(load("model.onnx")(pixels)[0], model(normalized(pixels)), atol=0.03, rtol=0)
    assert (report.quantization.examples.calibration, report.output.conditions) == (30, [])

    Path("brightness.py").write_text(
        "import torch\ndef score(model):\n    return model(torch.full((1, 6, 8, 3), 150, dtype=torch.uint8)).mean()\n"
    )
    options |= {"baseline": "model.onnx", "metric": "brightness:score"}
    again = freezecli.export_onnx(path, "again.onnx", quantize="int8-static", data="photos", **options)

    wanted = float(model(normalized(torch.full((1, 6, 8, 3), 150))).mean())
    assert again.metric.source == pytest.approx(wanted, abs=1e-6)
    assert again.metric.output == pytest.approx(wanted, abs=0.01)
    assert again.baseline.outputs.status == "passed" and again.latency.baseline_milliseconds


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "photos"], "Pictures need a processor, or --preprocess"),
        (["--data", "fotos"], "no file or folder fotos"),
        (["--input-file", "photos/labels.csv"], "Give it as --data"),
        (["--data", "photos", "--data", "photos/labels.csv", "--preprocess", "image"], "would not be used"),
        (["--preprocess", "imag:uint8"], "Did you mean 'image'"),
        (["--preprocess", "image:mean=0.5/0.5"], "has 3 channels"),
        (["--preprocess", "image:mean=123.7"], "Divide them by 255"),
        (["--preprocess", "image:mean=0.5,0.4,0.3"], "no word '0.4'"),
    ],
)
def test_examples_and_preprocessing_that_do_not_fit(arguments, message):
    save(Halving().eval(), "trace", [rand(2, 3, 6, 8)])
    write_photos(2)

    assert message in refusal(2, "freeze", *arguments)


@pytest.mark.parametrize(
    ("kind", "free", "given", "rows"),
    [
        ("export", None, [], 3),
        pytest.param("script", None, ["input:1,64"], 1, marks=SLOW),
        pytest.param("export", {0: "batch"}, [], 7, marks=SLOW),
    ],
)
def test_stacked_examples_are_fed_as_many_at_a_time_as_the_file_takes(kind, free, given, rows):
    model = perceptron(64, 64, 16)
    stack = rand(41, 64)
    numpy.save("stack.npy", stack.numpy())
    source = save(model, kind, [stack[:3]], free)

    report = freezecli.export_onnx(source, inputs=given, data="stack.npy", quantize="int8-static")

    examples = report.quantization.examples
    assert (report.verification.status, examples.calibration + examples.held_out) == ("passed", 41)
    assert "41" not in str(report.verification.inputs)
    [found] = load(report.output.path)(stack[:rows])
    torch.testing.assert_close(found, model(stack[:rows]), atol=0.03, rtol=0)


def test_half_precision_that_ruins_a_forecast_is_not_written():
    model = nn.Linear(8, 4, bias=False).eval()
    model.weight.data = torch.rand(4, 8).softmax(1)
    save(model, "export", [1013 + 8 * rand(32, 8)])

    assert "gate max_error failed on 32 examples" in refusal(1, "freeze", "--dtype", "bfloat16")


@pytest.mark.parametrize("command", ["freeze", pytest.param("export-onnx", marks=SLOW)])
def test_overflow_on_one_real_example_among_many_is_found(command):
    save(nn.Linear(4, 4).eval(), "export", [rand(2, 4)])
    numpy.save("verified.npy", rand(2, 4))
    Path("real").mkdir()
    for seed in range(8):
        numpy.save(f"real/{seed}.npy", rand(2, 4, seed=seed) * (1e6 if seed == 5 else 1))

    message = refusal(1, command, "--dtype", "float16", "--input-file", "verified.npy", "--data", "real")

    assert "NaN, infinity or a shape" in message


def test_the_users_own_metric_is_a_gate():
    save(nn.Linear(4, 4).eval(), "export", [rand(8, 4)])
    scoring = (
        "def exact(model):\n    return (model(numpy.ones((8, 4), 'f')).bfloat16().float() != model(torch.ones(8, 4)))"
    )
    Path("scoring.py").write_text(f"import numpy, torch\n{scoring}.float().mean()")
    options = {"dtype": "bfloat16", "metric": "scoring:exact"}

    metric = freezecli.freeze("model.pt2", **options).metric

    assert (metric.source, metric.output) == (1, 0)
    with pytest.raises(freezecli.VerificationError, match="falls from 1 to 0"):
        freezecli.freeze("model.pt2", gates={"max_metric_drop": 0.5}, **options)


def test_a_quantized_file_rejects_nan_and_says_if_it_is_slower():
    numpy.save("real.npy", rand(16, 32))

    path = save(nn.Linear(32, 32).eval(), "export", [rand(16, 32)])
    report = freezecli.export_onnx(path, quantize="int8", data="real.npy")

    assert report.output.conditions == ["input holds no NaN"]
    with pytest.raises(Exception, match="NaN"):
        load("model.onnx")(rand(16, 32).index_fill(1, torch.tensor(3), torch.nan))
    for milliseconds, is_slower in ((2.0, True), (0.5, False)):
        report.quantization.milliseconds = milliseconds * report.quantization.float_milliseconds
        assert ("slower" in verdict_line(report)) == is_slower
