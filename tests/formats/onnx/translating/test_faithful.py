"""The ONNX file's interface, state, weights and operators."""

import dataclasses
from pathlib import Path

import numpy
import onnx
import pytest
import torch
from torch import Tensor, nn

import freezecli
from freezecli import UnsupportedError
from freezecli.formats.onnx import files
from freezecli.formats.onnx.translating import lowering
from tests.support import IMAGE, KINDS, Net, X, assert_behaves_like, load, rand, run_job, save, trained

ALL_KINDS = pytest.mark.parametrize("kind", KINDS)


def graph():
    return onnx.load("model.onnx").graph


def names(values):
    return [value.name for value in values]


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3, 4))

    def forward(self, x: Tensor):
        before = self.total.sum(0)
        self.total[1:].add_(x)
        return before * x + self.total[2]


@ALL_KINDS
def test_written_state_becomes_inputs_and_outputs_after_the_ordinary_ones(kind):
    run_job("onnx", nn.Sequential(Running()).eval(), kind, X, functions=["Running"])

    assert names(graph().input) == ["input", "state.0.total"]
    assert names(graph().output) == ["output", "next_state.0.total"]
    assert numpy.load("model.state.npz")["state.0.total"].tolist() == [[1.0] * 4] * 3


def test_state_of_a_decomposed_program():
    model = Running().eval()
    torch.export.save(torch.export.export(model, (X,)).run_decompositions(), "model.pt2")

    for job in (freezecli.export_onnx, freezecli.freeze):
        assert_behaves_like(model, job("model.pt2").output.path, [(X,)] * 3)


def test_an_earlier_runs_state_file_does_not_stay_beside_a_new_model():
    run_job("onnx", Running().eval(), "export", X)
    run_job("onnx", nn.Tanh(), "export", X)

    assert not Path("model.state.npz").exists()


class Interface(nn.Module):
    def forward(self, Unused: Tensor, input: Tensor):
        y = input.relu()
        return y, y, input, torch.ones(2)


@ALL_KINDS
def test_inputs_keep_their_names_and_order_and_outputs_may_repeat(kind):
    run_job("onnx", Interface(), kind, X, X.cos())

    assert names(graph().input) == ["Unused", "input"]


@dataclasses.dataclass
class Scores:
    logits: Tensor
    best: Tensor


class Scoring(nn.Module):
    def forward(self, x):
        return Scores(x.softmax(1), x.argmax(1))


def test_outputs_of_a_class_that_is_not_installed_are_named_for_its_fields():
    torch.export.register_dataclass(Scores, serialized_type_name="elsewhere.Scores")
    try:
        save(Scoring(), "export", [X])
    finally:
        torch.utils._pytree._deregister_pytree_node(Scores)

    freezecli.export_onnx("model.pt2")
    frozen = freezecli.freeze("model.pt2")

    assert names(graph().output) == ["logits", "best"]
    assert b"elsewhere.Scores" in Path(frozen.output.path).read_bytes()


@ALL_KINDS
def test_tied_weights_are_stored_once(kind):
    model = nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 99, bias=False)).eval()
    model[1].weight = model[0].weight

    run_job("onnx", model, kind, torch.tensor([[1, 5]]))

    assert names(graph().initializer) == ["0.weight"]


@ALL_KINDS
def test_a_preserved_weight_is_an_initializer_with_its_own_name_and_values(kind):
    model = trained(Net())

    run_job("onnx", model, kind, IMAGE, preserve=["blocks.0.conv.weight"])

    stored = {each.name: onnx.numpy_helper.to_array(each).tolist() for each in graph().initializer}
    assert stored["blocks.0.conv.weight"] == model.blocks[0].conv.weight.tolist()
    assert stored["blocks.1.conv.weight"] != model.blocks[1].conv.weight.tolist()


@ALL_KINDS
def test_free_axes_have_the_users_names(kind):
    specs = ["image:batch=2,3,height=6,6"]

    run_job("onnx", trained(Net()), kind, IMAGE, free={0: "", 2: ""}, unseen=[(rand(1, 3, 9, 6),)], inputs=specs)

    shapes = [
        [d.dim_param or d.dim_value for d in each.type.tensor_type.shape.dim]
        for each in [*graph().input, *graph().output]
    ]
    assert shapes == [["batch", 3, "height", 6], ["batch", 5]]


class Rows(nn.Module):
    def forward(self, x: Tensor):
        return torch.stack(x.unbind(2))


def test_an_operator_that_fixes_a_free_axis_is_named():
    model = nn.Sequential(nn.Tanh(), Rows()).eval()

    with pytest.raises(UnsupportedError, match=r"cannot stay free: `unbind` fixes it to 6, in module '1'"):
        run_job("onnx", model, "script", IMAGE, free={2: "height"})


@pytest.mark.slow
def test_unbind_removes_an_axis_whose_size_is_a_quotient():
    model = nn.Sequential(nn.Conv2d(3, 3, 1, stride=32), Rows()).eval()

    report = freezecli.export_onnx(save(model, "script", []))

    assert report.output.conditions[0] == "193 <= input_dim2 <= 224"
    assert_behaves_like(model, "model.onnx", [(rand(17, 3, 200, 64),)])


@pytest.mark.slow
def test_guessed_axes_are_given_up_rather_than_the_export():
    model = nn.Sequential(nn.Conv2d(3, 3, 1, stride=(1, 32)), Rows()).eval()

    report = freezecli.export_onnx(save(model, "script", []))

    assert "some axes that seemed free were fixed" in report.warnings[0]
    assert_behaves_like(model, "model.onnx", [(rand(5, 3, 224, 224),)])


class Selecting(nn.Module):
    def forward(self, x: Tensor):
        kept = x[x > 0]
        return torch.cat([kept, torch.ones(kept.shape[0] // 2)])


@pytest.mark.parametrize("job", ["onnx", "freeze"])
@pytest.mark.parametrize("kind", ["script", "export"])
def test_sizes_that_depend_on_data(kind, job):
    run_job(job, Selecting(), kind, X, unseen=[(-X,), (X.abs(),)])


class HigherOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            x = x.float() * 2
        x = torch.cond(x.sum() > 0, lambda y: self.linear(y), lambda y: y.cos(), (x,))
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda n, y: y.abs().sum() < 50, lambda n, y: (n + 1, y * 2), start)


@pytest.mark.parametrize("job", ["onnx", "freeze"])
def test_cond_and_while_loop_of_an_exported_program(job):
    run_job(job, HigherOrder().eval(), "export", X, unseen=[(-X.abs(),), (X.abs() * 9,)])


class Doubles(nn.Module):
    def forward(self, x: Tensor):
        return x.mul_(2).sin()


class WritesAcrossBorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.doubles = Doubles()

    def forward(self, x: Tensor):
        y = x + 1
        row = y[0]
        return self.doubles(y) + row


@ALL_KINDS
def test_a_write_that_crosses_a_functions_border(kind):
    assert run_job("onnx", WritesAcrossBorder(), kind, X, functions=["Doubles"]).functions[0].calls == 1


def test_a_write_to_an_input_is_reported():
    assert "writes to its input 'x'" in run_job("onnx", Doubles().eval(), "export", X).warnings[0]


class Untranslatable(nn.Module):
    def forward(self, x: Tensor):
        return torch.igamma(x.abs(), x.exp())


@ALL_KINDS
def test_an_operator_without_translation_is_named_with_its_module(kind):
    with pytest.raises(UnsupportedError, match="`aten::igamma` in module '1' has no ONNX translation"):
        run_job("onnx", nn.Sequential(nn.Tanh(), Untranslatable()), kind, X)


class Noisy(nn.Module):
    def forward(self, x: Tensor):
        return x + torch.randn_like(x), x.sin()


def test_random_outputs_are_named_and_the_others_compared():
    report = freezecli.export_onnx(save(Noisy(), "export", [X]))

    assert [output.name for output in report.verification.outputs] == ["output_1"]
    assert "only shape and dtype were compared: output_0" in report.warnings[0]


@pytest.mark.parametrize("opset", [17, 18, 23])
def test_opsets(opset):
    run_job("onnx", trained(Net()), "export", IMAGE, functions=["Block"], opset=opset)

    model = onnx.load("model.onnx")
    assert {each.version for part in (model, *model.functions) for each in part.opset_import if not each.domain} == {
        opset
    }


def test_large_weights_go_to_a_data_file(monkeypatch):
    monkeypatch.setattr(files, "MOST_INLINE_BYTES", 1000)

    report = run_job("onnx", nn.Linear(4, 999), "export", X)

    assert [each.path for each in report.output.companions] == ["model.onnx.data"]
    assert Path("model.onnx").stat().st_size < 2000


def test_extra_files_become_metadata():
    freezecli.export_onnx(save(nn.Tanh(), "trace", [X], extra_files={"labels.txt": "cat", "blob": b"\xff"}))

    assert {each.key: each.value for each in onnx.load("model.onnx").metadata_props} == {
        "labels.txt": "cat",
        "blob.base64": "/w==",
    }


def test_module_names_with_punctuation():
    model = nn.Sequential()
    model.add_module("size(1,2)", nn.Linear(4, 4))
    model.add_module("a;b", nn.Linear(4, 4))
    model.add_module("graph", nn.Linear(4, 4))

    report = run_job("onnx", model, "script", X, functions=["Linear"])

    assert report.functions[0].modules == ["size(1,2)", "a;b", "graph"]
    del model.graph  # torch.export cannot hold that name
    assert run_job("onnx", model, "export", X, functions=["Linear"]).functions[0].calls == 2


def test_translation_work_follows_distinct_calls_not_depth(monkeypatch):
    lowered = []
    original = lowering.Lowering._lower
    monkeypatch.setattr(lowering.Lowering, "_lower", lambda *args: lowered.append(args) or original(*args))

    counts = []
    for depth in (1, 6):
        run_job("onnx", trained(Net(depth)), "export", IMAGE, free={0: "batch"})
        counts.append(len(lowered) - sum(counts))

    assert counts[0] == counts[1]


class Squeezes(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor):
        return x.unsqueeze(2).squeeze([self.axis, 2]).squeeze(self.axis)


@ALL_KINDS
def test_squeezing_an_axis_that_is_not_one_leaves_it(kind):
    run_job("onnx", Squeezes(1), kind, X, free={0: "batch"})


def test_a_file_that_would_be_wrong_at_size_one_rejects_it():
    report = run_job("onnx", Squeezes(0), "script", X, free={0: "batch"})

    assert report.output.conditions == ["batch != 1"]
    with pytest.raises(Exception, match="requires batch != 1"):
        load(report.output.path)(X[:1])


def test_a_recipe_that_also_preserves_methods_and_numbers_exports_with_a_notice():
    report = run_job("onnx", Squeezes(1).eval(), "script", X, preserve=["axis"])

    assert report.warnings == ["not preserved, since ONNX keeps only tensors: axis"]
