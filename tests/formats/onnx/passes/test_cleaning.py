"""The default passes on the ONNX graph."""

import collections

import numpy
import onnx
import onnx.parser
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import freezecli
from tests.formats.onnx.transformers_by_hand import FREE, Decoder, tokens
from tests.support import Function, assert_behaves_like, assert_close, load, rand, run_job, save


def operators(report):
    return collections.Counter(report.after.operators)


def weights(report):
    return {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(report.output.path).graph.initializer}


def cleaned(text, *samples, opset=18, arrays=None, **options):
    """Clean a graph that is given as text, and compare the two files on the samples."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(each.numpy(), name) for name, each in (arrays or {}).items()
    )
    onnx.save(model, "flat.onnx")
    report = freezecli.export_onnx("flat.onnx", "clean.onnx", **options)
    assert report.verification.status == "passed"
    for sample in samples:
        assert_close(load("clean.onnx")(sample), load("flat.onnx")(sample))
    return report


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_splitting_into_heads_needs_no_arithmetic_on_sizes(kind):
    class Heads(nn.Module):
        def forward(self, x):
            return x.view(x.shape[0], x.shape[1], 2, 3).transpose(1, 2).transpose(2, 3).float() * 2

    report = run_job("onnx", Heads(), kind, rand(4, 5, 6), free=FREE, unseen=[(rand(1, 9, 6),)])

    assert operators(report) == {"Reshape": 1, "Transpose": 1, "Mul": 1}


def test_a_linear_weight_is_stored_as_its_layer_reads_it_unless_it_is_tied_or_preserved():
    model = Decoder(depth=1).eval()

    stored = weights(run_job("onnx", model, "export", tokens(2, 5), preserve=["layers.0.down.weight"]))

    assert numpy.array_equal(stored["layers.0.up.weight"], model.layers[0].up.weight.detach().t())
    assert numpy.array_equal(stored["layers.0.down.weight"], model.layers[0].down.weight.detach())
    assert [each.shape for each in stored.values() if 50 in each.shape] == [(50, 32)]


def test_one_preserved_weight_does_not_split_a_function():
    options = {"functions": ["DecoderLayer"], "preserve": ["layers.1.up.weight"]}

    report = run_job("onnx", Decoder(depth=3).eval(), "export", tokens(2, 5), free=FREE, **options)

    assert [each.calls for each in report.functions] == [3]


class Squashed(nn.Module):
    def forward(self, x):
        return x.reshape(-1, 4).tanh()


def test_a_reshape_that_is_idle_in_only_one_call_stays_in_all():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Squashed(), Squashed()

        def forward(self, x):
            return self.second(self.first(x))

    report = run_job("onnx", Twice(), "export", rand(2, 8), functions=["Squashed"])

    assert [each.calls for each in report.functions] == [2]


def test_equal_work_is_done_once_but_random_numbers_are_drawn_twice():
    model = Function(lambda x: (x.exp() + x.exp().sin(), torch.rand_like(x) - torch.rand_like(x)))

    report = freezecli.export_onnx(save(model, "export", [rand(3)]))

    assert operators(report)["Exp"] == 1
    assert load("model.onnx")(rand(3))[1].all()


def test_an_onnx_source_is_cleaned_without_any_flag():
    text = """(float[n, 3, h, w] x) => (float[n, 4, m] y) {
        convolved = Conv(x, kernel)
        normed = BatchNormalization(convolved, gain, shift, mean, variance)
        same = Cast<to = 1>(normed)
        sizes = Shape(same)
        first = Constant<value_ints = [0]>()
        batch = Gather(sizes, first)
        rest = Constant<value_ints = [4, -1]>()
        target = Concat<axis = 0>(batch, rest)
        flat = Reshape(same, target)
        nine = Constant<value_float = 9.0>()
        three = Sqrt(nine)
        y = Mul(flat, three)
    }"""
    arrays = {"kernel": rand(4, 3, 1, 1), "gain": rand(4), "shift": rand(4, seed=2), "mean": rand(4, seed=3)}

    report = cleaned(text, rand(3, 3, 2, 5), arrays=arrays | {"variance": rand(4).abs()})

    assert operators(report) == {"Conv": 1, "Reshape": 1, "Mul": 1}


@pytest.mark.parametrize(
    ("layer", "kernel", "shape"),
    [
        ("ConvTranspose<group = 2>(x, kernel, bias)", (4, 3, 2), (2, 4, 5)),
        ("Gemm<beta = 2.0, alpha = 3.0>(x, kernel, bias)", (4, 6), (2, 4)),
        ("Gemm<transB = 1>(x, kernel)", (6, 4), (2, 4)),
    ],
)
def test_batch_norm_folds_into_other_layers(layer, kernel, shape):
    unknown = ", ".join("?" * len(shape))
    text = f"(float{list(shape)} x) => (float[{unknown}] y) {{ z = {layer} y = BatchNormalization(z, a, b, c, d) }}"
    arrays = {name: rand(6, seed=seed).abs() for seed, name in enumerate(["a", "b", "c", "d", "bias"])}

    report = cleaned(text, rand(*shape), arrays=arrays | {"kernel": rand(*kernel)})

    assert "BatchNormalization" not in operators(report)


def test_folding_never_grows_the_file():
    text = """(float[2, 4000] x) => (float[2, 4000] y) {
        sizes = Constant<value_ints = [2, 4000]>()
        zeros = ConstantOfShape(sizes)
        wide = Cast<to = 1>(half)
        y = Sum(x, zeros, wide)
    }"""

    report = cleaned(text, rand(2, 4000), arrays={"half": rand(4000).half()})

    assert report.after.bytes < report.before.bytes + 500


def test_shapes_that_a_file_notes_wrongly_are_not_believed():
    text = """(float[n, 6] x) => (float[n, 2, 3] y) <float[1, 6] inner> {
        inner = Relu(x)
        batch = Shape<end = 1>(inner)
        rest = Constant<value_ints = [2, 3]>()
        target = Concat<axis = 0>(batch, rest)
        y = Reshape(inner, target)
    }"""
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> main {text}'), "flat.onnx")

    freezecli.export_onnx("flat.onnx", "clean.onnx", verify=False)

    assert_behaves_like(Function(lambda x: x.relu().view(-1, 2, 3)), "clean.onnx", [(rand(5, 6),)])


def test_the_checks_in_a_file_of_ours_outlive_cleaning_it_again():
    model = Function(lambda x: x.split(4)[1] * 2)
    run_job("onnx", model, "export", rand(7, 2), free={0: "rows"})

    freezecli.export_onnx("model.onnx", "again.onnx", inputs=["inputs_0:rows=7,2"])

    assert_behaves_like(model, "again.onnx", [(rand(6, 2),)])
    with pytest.raises(Exception, match="requires"):
        load("again.onnx")(rand(9, 2))


STEPS = {
    "swap": lambda x: x.transpose(0, -1),
    "rotate": lambda x: x.movedim(0, -1),
    "lift": lambda x: x[None],
    "lift last": lambda x: x[..., None],
    "flatten": lambda x: x.reshape(x.shape[0], -1),
    "own shape": lambda x: x.reshape(x.shape).expand(x.shape),
    "reversed shape": lambda x: x.reshape(x.shape[::-1]),
    "whole": lambda x: x[: x.shape[0]],
    "flip": lambda x: x.flip(0),
    "through half": lambda x: x.half().float(),
    "twice": lambda x: x.sin() * 1 + x.sin(),
}


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=6))
def test_any_chain_of_rearrangements_equals_eager(names):
    class Chain(nn.Module):
        def forward(self, x):
            for name in names:
                x = STEPS[name](x)
            return x + 1

    run_job("onnx", Chain(), "trace", rand(3, 3, 2), free=FREE, unseen=[(rand(1, 5, 2),), (rand(6, 2, 2),)])
