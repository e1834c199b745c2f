"""A plain number in --input fixes an axis, and --keep-output drops results, whatever the source."""

from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import freezecli
from tests.formats.python.hub.test_sources import WORDS, bert, llama
from tests.support import JOBS, assert_behaves_like, assert_close, load, rand, save

PICTURE = rand(2, 2, 6, 8)
FREE = {0: "batch", 2: "height", 3: "width"}
SPEC = "x:batch=2,2,height=6,width=8"


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, 2, 1)
        self.main = nn.Linear(4, 3)
        self.extra = nn.Linear(4, 700)

    def forward(self, x):
        maps = self.conv(x)
        rows = maps.reshape(maps.shape[0], 4, maps.shape[2] * maps.shape[3])
        pooled = rows[:, :, : rows.shape[2] // 2 + 1].sum(2) / x.shape[3]
        return {"extra": self.extra(pooled), "scores": self.main(pooled)}


class Narrowing(nn.Module):
    def forward(self, x):
        if x.shape[3] > 10:
            x = x[:, :, :, : x.shape[3] // 2]
        return x + 1, x.sum()


def source(kind, model):
    """As a .pt2 or an ONNX file with free sizes, and with both arms of its branches."""
    job = freezecli.convert if kind == "program" else freezecli.export_onnx
    return job(save(model, "script", [PICTURE]), inputs=SPEC, verify=False).output.path


def declared(value):
    return [axis.dim_value or axis.dim_param for axis in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("kind", ["program", "onnx"])
@pytest.mark.parametrize("model", [Heads, Narrowing])
def test_plain_sizes_leave_no_arithmetic_and_no_branch(kind, model):
    model = model().eval()

    report = freezecli.export_onnx(source(kind, model), "fixed.onnx", inputs="x:1,2,10,12")

    graph = onnx.load("fixed.onnx").graph
    assert report.verification.status == "passed"
    assert declared(graph.input[0]) == [1, 2, 10, 12]
    assert all(isinstance(size, int) for value in graph.output for size in declared(value))
    assert not {"Shape", "Size", "If"} & {node.op_type for node in graph.node}
    assert_behaves_like(model, "fixed.onnx", [(rand(1, 2, 10, 12, seed=5),)])


def test_named_axes_stay_free_beside_fixed_ones_in_a_program():
    model = Heads().eval()

    freezecli.freeze(save(model, "export", [PICTURE], FREE), inputs="x:rows=2,2,4,12")

    assert_behaves_like(model, "model.frozen.pt2", [(rand(5, 2, 4, 12),)])
    assert torch.export.load("model.frozen.pt2").example_inputs[0][0].shape == (2, 2, 4, 12)
    with pytest.raises((RuntimeError, AssertionError)):
        load("model.frozen.pt2")(PICTURE)


def test_an_axis_cannot_be_fixed_in_one_input_and_free_in_another():
    class Sum(nn.Module):
        def forward(self, x, y):
            return x + y

    rows = torch.export.Dim("rows")
    program = torch.export.export(Sum(), (rand(2, 3), rand(2, 3)), dynamic_shapes=({0: rows}, {0: rows}))
    torch.export.save(program, "sum.pt2")

    with pytest.raises(freezecli.UsageError, match=r"'batch'.* follows from an axis that --input fixes"):
        freezecli.export_onnx("sum.pt2", inputs=["x:5,3", "y:batch=5,3"])
    report = freezecli.export_onnx("sum.pt2", inputs="x:5,3", verify=False)

    assert [value.shape for value in report.output.signature.inputs] == [[5, 3], [5, 3]]


@pytest.mark.parametrize(
    ("job", "kind"), [("onnx", "script"), ("onnx", "onnx"), ("convert", "script"), ("freeze", "export")]
)
def test_other_results_go_with_their_weights(job, kind):
    model = Heads().eval()
    path = source(kind, model) if kind == "onnx" else save(model, kind, [PICTURE])

    report = JOBS[job](path, inputs="x:2,2,6,8", keep_outputs="scores")

    assert report.verification.status == "passed"
    assert [record.name for record in report.verification.outputs] == ["scores"]
    assert report.after.parameters < 700
    assert_close(load(report.output.path)(PICTURE), model(PICTURE)["scores"].detach())


@pytest.mark.parametrize("kind", ["script", "trace"])
def test_a_frozen_torchscript_file_loses_results_and_their_weights(kind):
    model = Heads().eval()
    (torch.jit.script(model) if kind == "script" else torch.jit.trace(model, PICTURE, strict=False)).save("model.pt")

    report = freezecli.freeze("model.pt", inputs=SPEC, keep_outputs="scores")

    assert report.verification.status == "passed" and report.after.operators["linear"] == 1
    assert_close(load("model.frozen.pt")(PICTURE), model(PICTURE)["scores"].detach())


@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_tuple_keeps_its_places_and_a_wrong_name_gets_the_nearest(kind):
    path = save(Narrowing(), kind, [PICTURE])

    with pytest.raises(freezecli.UsageError, match="Did you mean 'output_1'"):
        freezecli.freeze(path, keep_outputs="output1")
    report = freezecli.freeze(path, inputs="x:2,2,6,8", keep_outputs="output_1")

    assert load(report.output.path)(PICTURE) == (None, PICTURE.sum())


@pytest.mark.slow
def test_a_hub_model_with_fixed_sizes_is_measured_on_texts_of_those_sizes():
    bert("BertModel")
    Path("texts.txt").write_text("\n".join(" ".join(WORDS[3:] * 2)[n : 9 + 4 * n] for n in range(40)))

    for examples in ({}, {"data": "texts.txt"}):
        report = freezecli.export_onnx(
            "tiny", inputs="input_ids:1,16", keep_outputs="last_hidden_state", dtype="float16", **examples
        )

        assert report.verification.status == "passed"
        assert [value.shape for value in report.output.signature.outputs] == [[1, 16, 32]]
        assert "Shape" not in report.after.operators


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"inputs": "input_ids:1,length=5"}, {"inputs": "input_ids:1,1"}, {"keep_outputs": "logits"}]
)
def test_a_decoder_with_fixed_sizes_or_without_its_cache(options):
    llama()

    report = freezecli.export_onnx("tiny", runtime="onnxruntime", **options)

    assert report.verification.status == "passed"
    assert not Path("tiny-exported/genai_config.json").exists()
