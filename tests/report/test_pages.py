"""Each kind of page says what its JSON says, and the most important thing first. So does its Markdown."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import freezecli
from freezecli.jobs.tuning import timing
from freezecli.report.content import builds, charts
from freezecli.report.data import FileRecord, LayerError, Quantization, Report, RuntimeRecord, Summary, WiderLayer
from freezecli.report.files import write_report
from freezecli.report.verdict import conclude
from tests.formats.python.parts import test_cutting
from tests.jobs.parts import test_producing
from tests.report.pages import BROWSER, Page, markdown_text, measured
from tests.support import IMAGE, Net, X, cli, save, trained

FIRST_SCREEN = 400


class Views:
    def __init__(self, *command):
        self.done = cli(*command, "--report", "r.json", "--report", "r.html", "--report", "r.md")
        self.json = json.loads(Path("r.json").read_text())
        self.page = Page("r.html")
        self.markdown = markdown_text("r.md")
        self.both = (self.page.text, self.markdown)
        self.first_screens = (self.page.text[:FIRST_SCREEN], self.markdown[:FIRST_SCREEN])


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(4, 4) for _ in range(24)))


def spoils_a_late_layer(module):
    module.get_parameter("21.bias").add_(5)


class TwoResults(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(64, 8), nn.Linear(64, 3)

    def forward(self, x):
        return {"boxes": self.left(x), "scores": self.right(x)}


def test_a_frozen_files_page_has_each_attributes_fate_and_reason():
    save(trained(Net()), "script", [IMAGE])

    views = Views("freeze", "--preserve", "fc.weight")

    assert "fc.weight" in views.page.shown
    for text in views.both:
        assert all(attribute["reason"] in text for attribute in views.json["attributes"])


def test_a_failed_target_leads_a_build_and_keeps_to_onnxs_operators():
    save(trained(Net()), "export", [IMAGE])
    Path("freezecli.yaml").write_text("targets: [a.pt2, {output: large.onnx, gates: {max_size: 1}}]")

    views = Views("build")

    assert views.done.exit_code == 1 and "FAILED      1 of 2 targets: large.onnx" in views.done.stdout
    for text in views.first_screens:
        assert text.index("FAILED") < text.index("large.onnx") < text.index("gate max_size failed")
        assert "VERIFIED" not in text.partition("large.onnx")[0] and "not built yet" not in text
    for text in views.both:
        failed_job = text.partition("nothing written")[2].partition("-> a.pt2")[0]
        assert "Conv" in failed_job and "conv2d" not in failed_job


def test_outputs_that_differ_from_the_baseline_lead_with_the_weight_that_changed():
    model = trained(Net())
    save(model, "export", [IMAGE])
    Path("freezecli.yaml").write_text("targets: [b.pt2, {output: a.onnx, baseline: a.onnx}]")
    cli("build")
    model.fc.bias.data *= 1.1
    save(model, "export", [IMAGE])

    views = Views("build")

    [worst] = views.json["targets"][1]["baseline"]["outputs"]["outputs"]
    multiple = f"{worst['error'] / worst['allowed']:,.0f} times the limit"
    for text in (*views.first_screens, " ".join(views.done.stdout.split())):
        assert "DIFFERENT" in text and multiple in text
    for text in views.both:
        assert "outputs DIFFERENT" in text and "fc.bias (10%)" in text


def test_an_error_has_its_step_place_and_next_step_apart_and_the_blamed_layer_first():
    save(Deep().eval(), "export", [X])
    Path("freezecli.yaml").write_text(f"passes: ['{__name__}:spoils_a_late_layer']")

    views = Views("freeze")

    error = views.json["error"]
    assert error["step"].startswith("verifying") and error["place"].endswith("first in module '21'")
    for text in (*views.both, views.done.stderr):
        positions = [text.index(error[part]) for part in ("message", "step", "place", "hint")]
        assert positions == sorted(positions) and "VERIFIED" not in text
    assert "logarithmic 21 blamed" in views.page.shown
    own_errors = {layer["module"]: layer["own_error"] for layer in views.json["layer_errors"]}
    assert max(own_errors, key=own_errors.get) == "21"


@pytest.mark.parametrize(
    ("output_seconds", "words"),
    [([0.96, 1.05] * 5 + [1.01], "within the noise of"), ([1.5] * 11, "slower than"), ([0.5] * 11, "faster than")],
)
def test_speed_is_a_ratio_with_its_interval(output_seconds, words, monkeypatch):
    freezecli.freeze(save(nn.Linear(4, 4), "export", [X]), "released.pt2")
    # The machine is three times as busy in the first race, which must not show.
    races = iter([timing.Race([3.0] * 11, [3.0] * 11), timing.Race([1.0] * 11, output_seconds)])
    monkeypatch.setattr(timing, "race", lambda *_: next(races))

    views = Views("freeze", "model.pt2", "--baseline", "released.pt2", "--bench")

    latency = views.json["latency"]
    low, high = latency["baseline_interval"]
    for text in (*views.both, views.done.stdout):
        assert f"{latency['baseline_speedup']:.2f}x ({low:.2f} to {high:.2f}), {words} the baseline" in text


def test_accuracy_has_every_output_with_the_number_of_examples():
    torch.manual_seed(0)
    save(TwoResults().eval(), "export", [torch.randn(2, 64)], {0: "batch"})
    torch.save(torch.randn(200, 64), "real.pth")

    views = Views("export-onnx", "model.pt2", "--quantize", "int8", "--data", "real.pth")

    record = views.json["quantization"]
    assert len(record["outputs"]) == 2
    for output in record["outputs"]:
        for text in (*views.both, " ".join(views.done.stdout.split())):
            row = text.partition(f"{output['error']:.4f} ({output['error_bound']:.4f})")[2]
            assert f" {record['examples']['held_out']} " in row[:100]
    assert "the file before quantizing against the source" in views.page.shown


def test_a_widened_layer_comes_first_with_the_harm_that_it_would_have_done():
    record = Quantization("int4", "", {}, layers={"int4": 1}, wider=[WiderLayer("head", "head.weight", "int8", 0.5)])
    errors = [LayerError("body", 0.05, 0.05), LayerError("head", 0.001, 0.4)]

    first, second = charts.layer_errors(Report("export-onnx", quantization=record, layer_errors=errors)).bars

    assert (first.label, first.mark, first.text, first.end) == ("head", "widened to int8", "4.0e-01", 100)
    assert second.end < first.end and not second.mark


def test_a_targets_size_leaves_out_the_files_that_variants_share():
    output = FileRecord("a.onnx", "onnx", 2000, "", [FileRecord("tokenizer.json", "json", 9_000_000, "")])
    target = Report("export-onnx", status="written", target="a.onnx", output=output, after=Summary({}, 0, 2000))

    assert builds.target_table([target]).rows[0][2] == "2.0 kB"


def test_each_runtime_has_a_row_and_one_that_did_not_run_stands_beside_the_verdict():
    report = freezecli.export_onnx(save(nn.Linear(4, 4), "export", [X]))
    report.runtimes.append(RuntimeRecord("tensorrt", "", "not_run", "held to its documented rules"))
    conclude(report)

    write_report(report, Path("r.html"))
    write_report(report, Path("r.md"))

    for text in (Page("r.html").shown, markdown_text("r.md")):
        assert "NOT RUN in tensorrt" in text[:FIRST_SCREEN] and "held to its documented rules" in text
        assert f"onnxruntime {report.runtimes[0].version}" in text


def test_a_model_in_parts_has_one_verdict_and_a_row_for_each_part():
    test_cutting.write()
    parts = [word for name in test_producing.BOTH for word in ("--part", name)]

    views = Views(*test_cutting.FLAGS, *parts)

    for text in (*views.both, " ".join(views.done.stdout.split())):
        assert text.count("VERIFIED") == 1 and views.json["pipeline"]["action"] in text
        for part in views.json["pipeline"]["parts"]:
            assert f"part {part['name']}" in text and f"worst error {part['worst']['error']:.1e}" in text


def test_names_stay_text():
    name = "<img src=x onerror=alert(1)>"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))

    report = freezecli.freeze(save(model.eval(), "export", [X]), dtype="float16", trust=True, report=["page.html"])

    page = Page("page.html")
    assert not page.tags & {"img", "script", "link"} and name in page.text
    assert "Error by layer" in page.text and 0 < report.layer_errors[0].error < 1e-2


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_on_a_phone_bars_are_long_and_nothing_is_hidden_or_broken():
    save(trained(Net()), "export", [IMAGE])
    Path("freezecli.yaml").write_text("bench: true\ntargets: [a.onnx, {output: b.frozen.pt2, dtype: float16}]")
    Views("build")

    layout = measured("r.html", width=390)

    assert layout["overflow"] == 0 and layout["broken"] == []
    assert min(layout["tracks"]) > 300 and max(layout["bars"]) > 300
    assert min(layout["fates"]) > 0
