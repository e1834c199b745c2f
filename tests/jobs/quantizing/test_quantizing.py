"""--quantize: the files, their gates and their reports."""

import json
import math
from pathlib import Path

import numpy
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import freezecli
from freezecli.core.results import Results
from freezecli.formats.onnx.running.runner import OnnxRunner
from freezecli.jobs.quantizing.search import Search
from tests.cli.test_errors import refusal
from tests.formats.onnx.transformers_by_hand import FREE, Decoder, tokens
from tests.support import JOBS, cli, input_options, load, rand, save, trained

MODES = ("int8", "int8-static", "int4")


def quantized(model, sample, mode, free=None, kind="export", **options):
    path = save(model.eval(), kind, [sample], free)
    given = input_options(model, [[sample]], None if kind == "export" else free)
    return JOBS["onnx"](path, quantize=mode, **given, **options)


def cosine(model, sample, path="model.onnx"):
    with torch.no_grad():
        return float(torch.cosine_similarity(load(path)(sample)[0], model(sample), dim=-1).mean())


def as_run(path="model.onnx"):
    """The operators that onnxruntime makes of the file."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "as_run.onnx"
    onnxruntime.InferenceSession(path, options)
    return [node.op_type for node in onnx.load("as_run.onnx").graph.node]


def perceptron(*widths):
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    return nn.Sequential(*(part for layer in layers for part in (nn.GELU(), layer)))[1:]


@pytest.mark.parametrize(("mode", "runtime"), [*((mode, None) for mode in MODES), ("int4", "onnxruntime")])
def test_a_decoder_with_functions_and_a_tied_head(mode, runtime):
    model = Decoder()

    report = quantized(model, tokens(8, 12), mode, FREE, functions=["DecoderLayer"], runtime=runtime)

    assert cosine(model, tokens(3, 20, padding=2, seed=5)) > 0.99
    assert [each.calls for each in report.functions] == [2]
    assert report.quantization.layers[mode] >= 12
    stored = onnx.load("model.onnx").graph.initializer
    assert [each.data_type for each in stored if list(each.dims) in ([50, 32], [32, 50])] == [onnx.TensorProto.INT8]
    assert ("com.microsoft" in {each.domain for each in onnx.load("model.onnx").opset_import}) == bool(runtime)
    integer = ("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger")
    assert sum(name in integer for name in as_run()) >= 12


@pytest.mark.parametrize(("mode", "share"), [("int8", 0.3), ("int4", 0.2)])
@pytest.mark.parametrize("kind", ["script", "export"])
def test_the_file_is_small_and_the_report_says_how_close(kind, mode, share):
    model = perceptron(200, 256, 100)

    report = quantized(model, rand(16, 200), mode, {0: "batch"}, kind)

    record = report.quantization
    assert record.bytes == Path("model.onnx").stat().st_size < share * record.float_bytes
    assert record.outputs[0].cosine == pytest.approx(cosine(model, rand(16, 200)[8:]), abs=1e-5)
    assert record.measured_on == "8 examples from inputs0.npz"
    assert report.after.parameters >= report.before.parameters


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.deep = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.norm = nn.BatchNorm2d(16)

    def forward(self, x):
        return (x + self.norm(self.deep(self.wide(x).relu()))).relu()


def convolutional():
    stem = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return trained(
        nn.Sequential(*stem, Residual(), Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8))
    )


@pytest.mark.parametrize("free", [{0: "batch"}, None], ids=["free batch", "fixed batch"])
def test_static_convolutions_run_in_integers_from_end_to_end(free):
    model = convolutional()

    report = quantized(model, rand(8, 3, 12, 12), "int8-static", free, functions=["Residual"])

    assert cosine(model, rand(8, 3, 12, 12, seed=7)) > 0.999
    assert [each.calls for each in report.functions] == [2]
    operators = as_run()
    assert (operators.count("QLinearConv"), operators.count("QLinearAdd"), operators.count("Relu")) == (5, 2, 0)


def test_quiet_channels_between_convolutions_keep_their_precision():
    first, second, sizes = nn.Conv2d(4, 16, 3), nn.Conv2d(16, 8, 3), torch.tensor([60.0] + [1.0] * 15)
    first.weight.data *= sizes[:, None, None, None]
    second.weight.data /= sizes[:, None, None]
    model = nn.Sequential(first, nn.ReLU(), second)

    report = quantized(model, rand(8, 4, 16, 16), "int8-static", {0: "batch"})

    assert (report.quantization.wider, report.quantization.outputs[0].cosine > 0.999) == ([], True)


def test_an_exempt_convolution_stays_in_floats_when_it_is_loaded():
    quantized(convolutional(), rand(8, 3, 12, 12), "int8-static", keep_float32=["3.wide"])

    assert as_run().count("QLinearConv") == 4


class WithLoudRows(nn.Module):
    """The second layer's inputs differ in size from row to row, which a fixed scale cannot serve."""

    def __init__(self):
        super().__init__()
        self.first, self.harmed, self.last = nn.Linear(32, 32), nn.Linear(32, 32, bias=False), nn.Linear(32, 32)

    def forward(self, x):
        loud = self.first(x) * (5 * x[..., :1]).exp()
        return self.last(nn.functional.normalize(self.harmed(loud), dim=-1, eps=1e-30) * 8)


@pytest.mark.parametrize(("mode", "widened"), [("int8", []), ("int8-static", ["harmed"])])
def test_the_harmful_layer_is_widened_until_the_gate_holds(mode, widened):
    model = WithLoudRows()

    report = quantized(model, rand(8, 40, 32), mode, {0: "batch"})

    assert [each.module for each in report.quantization.wider] == widened
    assert cosine(model, rand(8, 40, 32, seed=3)) > 0.99


def test_outliers_in_a_channel_are_moved_into_the_weights():
    model, sizes = nn.Linear(64, 64), torch.ones(64).index_fill(0, torch.tensor([3, 9]), 300)
    model.weight.data /= sizes

    report = quantized(model, rand(8, 30, 64) * sizes, "int8", {0: "batch"})

    assert report.quantization.layers == {"int8": 1}
    assert cosine(model, rand(4, 30, 64, seed=3) * sizes) > 0.999


@pytest.mark.parametrize("gate", [{"min_cosine": 1 - 1e-12}, {"max_kl": 1e-15}], ids=["cosine", "kl"])
def test_a_gate_that_cannot_hold_writes_nothing_and_names_the_layers(gate):
    save(perceptron(32, 32, 32, 32).eval(), "export", [rand(8, 32)])
    numpy.savez("real.npz", rand(8, 32))
    Path("freezecli.yaml").write_text(json.dumps({"quantize": "int8", "data": "real.npz", "gates": gate}))

    done = cli("export-onnx", "--report", "report.json")

    report = json.loads(Path("report.json").read_text())
    assert (done.exit_code, Path("model.onnx").exists(), report["verification"]["status"]) == (1, False, "failed")
    assert f"gate {next(iter(gate))} failed" in done.stderr and "the best is" in done.stderr
    assert f"module '{report['quantization']['blamed'][0]}'" in done.stderr


def test_the_verdict_never_stands_without_its_metric():
    save(perceptron(32, 32).eval(), "export", [rand(8, 32)])
    numpy.savez("real.npz", rand(8, 32))

    done = cli("export-onnx", "--quantize", "int4", "--data", "real.npz", "--report", "report.md")

    assert "VERIFIED    lossy: error 0." in done.stdout
    assert "**VERIFIED:** lossy: error 0." in Path("report.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--quantize", "int8-static"], "needs real inputs"),
        (["--quantize", "int8-static", "--input-file", "one.npz"], "at least two real examples"),
        (["--quantize", "int4", "--opset", "20"], "need opset 21"),
        (["--quantize", "int8", "--dtype", "float16"], "cannot go with"),
        (["--quantize", "int8"], "no real examples"),
        (["--quantize", "int8", "--no-verify", "--keep-float32", "1"], "no layer to quantize"),
        (["--quantize", "int9"], "int8"),
    ],
)
def test_settings_that_cannot_work(arguments, message):
    save(perceptron(32, 32).eval(), "export", [rand(1, 32)])
    numpy.savez("one.npz", input=rand(1, 32))

    assert message in refusal(2, "export-onnx", *arguments)


def test_each_target_has_its_own_mode_and_the_bytes_repeat():
    save(perceptron(32, 32).eval(), "export", [rand(1, 32)])
    targets = [{"output": "a.onnx"}, {"output": "b.onnx"}, {"output": "c.onnx", "quantize": "int4"}, "d.pt2"]
    recipe = {"model": "model.pt2", "quantize": "int8", "data": "real", "targets": targets}
    Path("freezecli.yaml").write_text(json.dumps(recipe))
    Path("real").mkdir()
    for seed in range(16):
        numpy.save(f"real/{seed}.npy", rand(1, 32, seed=seed))

    first, second, third, frozen = freezecli.build_targets().targets

    assert first.output.sha256 == second.output.sha256
    assert (first.quantization.mode, third.quantization.mode, frozen.quantization) == ("int8", "int4", None)
    assert "only ONNX files are quantized" in frozen.warnings[0]
    assert freezecli.build_targets().targets[0].quantization.outputs == first.quantization.outputs


def test_an_onnx_source_with_a_recurrent_layer():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent, self.head = nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 8)

        def forward(self, x):
            return self.head(self.recurrent(x)[0])

    model = Tagger().eval()
    freezecli.export_onnx(save(model, "export", [rand(4, 6, 32)]))
    numpy.save("real.npy", rand(4, 6, 32))

    gates = {"min_cosine": 0.9999}
    report = freezecli.export_onnx("model.onnx", "small.onnx", quantize="int8", data="real.npy", gates=gates)

    assert report.after.bytes < 0.45 * report.before.bytes
    assert cosine(model, rand(4, 6, 32, seed=2), "small.onnx") > 0.9999


class WritingThroughViews(nn.Module):
    """torch has to trace it again to be rid of the write."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(32, 32)
        self.last = nn.Linear(32, 32)

    def forward(self, x):
        hidden = self.first(x)
        left = hidden[:, :16]
        hidden[:, 8:24].mul_(2)
        return self.last(hidden) + left.sum(1, keepdim=True)


def test_a_program_that_is_traced_again_is_quantized_but_for_what_is_preserved():
    model = WritingThroughViews()

    record = quantized(model, rand(32, 32), "int8", {0: "batch"}, preserve=["last"]).quantization

    assert record.layers == {"int8": 1} and cosine(model, rand(8, 32, seed=3)) > 0.99
    assert [(left.weight, left.reason) for left in record.left_in_float] == [("last.weight", "it is preserved")]


def faulty_at_one_row(monkeypatch, fault):
    """As if the quantized graph, and it alone, went wrong at a batch of 1."""
    call = OnnxRunner.call
    start = Search.start

    def faulty(runner, method, sample):
        results = call(runner, method, sample)
        is_quantized = Path("quantized").exists() and ".unquantized" not in str(runner._session._model_path)
        is_hit = is_quantized and len(sample["input"]) == 1
        return Results({name: fault(value) for name, value in results.values.items()}) if is_hit else results

    def marking(*arguments):
        Path("quantized").touch()
        return start(*arguments)

    monkeypatch.setattr(OnnxRunner, "call", faulty)
    monkeypatch.setattr(Search, "start", marking)


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda y: y[5], "rejects a call at"), (lambda y: y * math.nan, "NaN or infinity")]
)
def test_a_quantized_file_that_fails_at_another_size_is_not_written(fault, message, monkeypatch):
    faulty_at_one_row(monkeypatch, fault)

    with pytest.raises(freezecli.VerificationError, match=message):
        quantized(perceptron(32, 32), rand(16, 32), "int8", {0: "batch"})

    assert not Path("model.onnx").exists()


def test_a_quantized_file_that_is_far_off_at_another_size_gets_a_warning(monkeypatch):
    faulty_at_one_row(monkeypatch, torch.neg)

    report = quantized(perceptron(32, 32), rand(16, 32), "int8", {0: "batch"})

    assert report.quantization.probes >= 3
    assert "reaches only -1.00" in report.warnings[-1]


class WithLoudChannels(nn.Module):
    """As in GPT-2, a few channels add much the same to every logit. That hides the others' errors from a cosine."""

    def __init__(self, loudness):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(200, 96), nn.Linear(96, 96)
        self.embedding.weight.data[:, [3, 70]] = 1 + 0.01 * torch.randn(200, 2)
        self.gains = nn.Parameter(torch.ones(96).index_fill(0, torch.tensor([3, 70]), loudness))

    def forward(self, ids):
        return nn.functional.linear(self.mix(self.embedding(ids)) * self.gains, self.embedding.weight)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("loudness", [1, 300])
def test_a_tied_head_keeps_its_loud_channels_in_floats(mode, loudness):
    model, (seen, unseen) = WithLoudChannels(loudness), torch.randint(200, (2, 16, 20))

    quantized(model, seen, mode, {0: "batch"}, keep_float32=["mix"])

    agreement = (load("model.onnx")(unseen)[0].argmax(-1) == model(unseen).argmax(-1)).float().mean()
    assert agreement > 0.9
    shapes = [list(each.dims) for each in onnx.load("model.onnx").graph.initializer]
    assert (shapes.count([200, 96]), [2, 200] in shapes) == (1, loudness > 1)
