"""Fitting a graph piece by piece, and the files in each form."""

from pathlib import Path

import numpy
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from freezecli.formats.onnx import flat
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.passes.editing import RUNTIME
from freezecli.formats.onnx.quantizing import encoding, pieces
from freezecli.formats.onnx.quantizing import quantizer as quantizing
from freezecli.formats.onnx.quantizing.layers import find_layers
from freezecli.formats.onnx.quantizing.quantizer import Quantizer
from freezecli.formats.onnx.quantizing.schemes import Form
from tests.support import rand

WIDTH = 80
HEADER = '<ir_version: 10, opset_import: ["" : 21]>'
TOKENS = """
tokens (float[batch, length, 80] x, int64[batch, length] attention_mask) => (float[batch, length, 80] y) {
    query = MatMul(x, a)
    key = MatMul(x, b)
    gate = Sigmoid(key)
    mixed = Mul(query, gate)
    y = MatMul(mixed, c)
}"""
GATED = """
gated (float[batch, 80] x) => (float[batch, 80] y) {{
    {norm}
    gate = MatMul(normed, a)
    up = MatMul(normed, b)
    active = Tanh(gate)
    mixed = Mul(active, up)
    down = MatMul(mixed, c)
    y = Add(down, {residual})
}}"""
# A sequence, a residual stream and a transposed weight cross the layers, of which one lies in a branch.
AWKWARD = """
awkward (float[batch, 80] x, float[80] "state.h")
    => (float[batch, 80] y, float[batch, 80] early, float[80] "next_state.h") {
    turned = Transpose(a)
    parts = SequenceConstruct(x, x)
    first = MatMul(x, turned)
    early = Add(first, "state.h")
    second = MatMul(early, b)
    total = ReduceSum<keepdims = 0>(x)
    zero = Constant<value = float {0}>()
    is_positive = Greater(total, zero)
    third = If(is_positive) <
        then_branch = high () => (float[batch, 80] product) { product = MatMul(second, c) },
        else_branch = low () => (float[batch, 80] same) { same = Identity(early) }>
    fourth = MatMul(third, turned)
    one = Constant<value = int64 {1}>()
    again = SequenceAt(parts, one)
    y = Sum(fourth, again, early)
    axes = Constant<value = int64[1] {0}>()
    "next_state.h" = ReduceMean<keepdims = 0>(y, axes)
}"""


def draft_of(text, runtime=None, state=None):
    proto = onnx.parser.parse_model(HEADER + text)
    for seed, name in enumerate("abc"):
        weight = rand(WIDTH, WIDTH, seed=seed) / WIDTH**0.5
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight.numpy(), name))
    for seed, name in enumerate(("gain", "shift")):
        if name in text:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(rand(WIDTH, seed=seed).numpy(), name))
    model = ir.from_proto(proto)
    flat.prepare(model)
    model.meta[RUNTIME] = runtime
    return OnnxDraft(model, state or {}, torch.device("cpu"), Path())


def quantizer_of(draft, mode, samples):
    return Quantizer(draft, find_layers(draft.model), mode, samples, lambda _: None)


def at_step(quantizer, step):
    return quantizer.quantized({layer: forms[min(step, len(forms) - 1)] for layer, forms in quantizer.ladders.items()})


def padded(filling, seed=1):
    mask = (torch.arange(40) < torch.tensor([[40], [25], [9], [33]])).long()
    return {"x": torch.where(mask[..., None] == 1, rand(4, 40, WIDTH, seed=seed), filling), "attention_mask": mask}


@pytest.mark.parametrize("mode", ["int8", "int8-static", "int4"])
@pytest.mark.parametrize("runtime", [None, "onnxruntime"])
def test_in_no_form_does_padding_or_another_example_change_an_answer(mode, runtime):
    draft = draft_of(TOKENS, runtime)
    quantizer = quantizer_of(draft, mode, [padded(500.0)])
    quiet = padded(0.0, seed=2)
    loud = padded(-900.0, seed=2)
    loud["x"][0] *= 50
    wanted = draft.runner().call("forward", quiet).values["y"][1, :25]

    for step, form in enumerate(quantizer.ladders[quantizer.layers[0]]):
        runner = at_step(quantizer, step).runner()
        found, beside_loud = (runner.call("forward", sample).values["y"][1, :25] for sample in (quiet, loud))

        assert torch.equal(found, beside_loud)
        assert (found - wanted).norm() < (0.16 if form is Form.INT4 else 0.05) * wanted.norm()
        assert runner.call("forward", {name: value[:0] for name, value in quiet.items()}).values["y"].numel() == 0


@pytest.mark.parametrize("runtime", [None, "onnxruntime"])
@pytest.mark.parametrize("step", [0, 1])
def test_blocks_run_in_their_kernel_and_are_right_without_optimizations_too(step, runtime):
    draft = draft_of(TOKENS, runtime)
    at_step(quantizer_of(draft, "int4", [padded(0.0)]), step).write(Path("model.onnx"))
    feeds = {name: value.numpy() for name, value in padded(0.0, seed=2).items()}
    results = []
    for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = "as_run.onnx"
        results += onnxruntime.InferenceSession("model.onnx", options).run(None, feeds)

    assert all(numpy.linalg.norm(result - results[0]) < 0.02 * numpy.linalg.norm(results[0]) for result in results)
    operators = [node.op_type for node in onnx.load("as_run.onnx").graph.node]
    assert (operators.count("MatMulNBits"), operators.count("Cast"), operators.count("Identity")) == (3, 0, 0)


@pytest.mark.parametrize(
    ("norm", "residual", "absorbed"),
    [
        ("normed = LayerNormalization(x, gain, shift)", "x", 2),
        ("normed = Mul(gain, x)", "x", 2),
        ("normed = LayerNormalization(x, gain)", "normed", 1),
        ("normed = LayerNormalization(x, gain)", "up", 1),
        ("normed = Add(x, shift)", "mixed", 0),
    ],
)
def test_smoothing_takes_no_node_of_its_own_unless_a_value_has_another_reader(norm, residual, absorbed, monkeypatch):
    draft = draft_of(GATED.format(norm=norm, residual=residual), "onnxruntime")
    quantizer = quantizer_of(draft, "int4", [{"x": rand(200, WIDTH)}])
    shorter = at_step(quantizer, 0)
    monkeypatch.setattr(quantizing, "absorb_factors", lambda _: None)
    plain = at_step(quantizer, 0)

    results = [graph.runner().call("forward", {"x": rand(9, WIDTH, seed=5)}).values["y"] for graph in (shorter, plain)]

    assert (results[0] - results[1]).norm() < 0.002 * results[1].norm()
    smoothings = [node for node in shorter.model.graph if node.op_type == "Mul"]
    assert sum(node.inputs[1].name.endswith("_smoothing") for node in smoothings) == 2 - absorbed


@pytest.mark.parametrize(("mode", "runtime"), [("int8-static", None), ("int4", None), ("int4", "onnxruntime")])
def test_pieces_give_what_the_whole_graph_does(mode, runtime, monkeypatch):
    draft = draft_of(AWKWARD, runtime, state={"state.h": numpy.ones(WIDTH, numpy.float32)})
    samples = [{"x": rand(60, WIDTH, seed=seed) + sign} for seed, sign in enumerate((0.2, -0.2, 0.2))]
    whole = at_step(quantizer_of(draft, mode, samples), 0).runner()
    monkeypatch.setattr(pieces, "MOST_PIECE_BYTES", 1)
    monkeypatch.setattr(encoding, "NUMBERS_AT_ONCE", 30 * WIDTH)

    quantizer = quantizer_of(draft, mode, samples)
    plain, all_layers, last = quantizer.answers(samples, [quantizer.layers, quantizer.layers[-1:]], (), "")

    assert len(pieces.cut(draft.model, quantizer.layers, set(draft.model.graph.outputs))) == 4
    runner = draft.runner()
    for sample, results in zip(samples, plain, strict=True):
        torch.testing.assert_close(results.values, runner.call("forward", sample).values, rtol=1e-4, atol=1e-4)
    wanted = at_step(quantizer, 0).runner().call("forward", samples[0]).values
    torch.testing.assert_close(all_layers[0].values, wanted, rtol=0, atol=0.02)
    in_one_piece = whole.call("forward", samples[0]).values
    errors = [(found["y"] - plain[0].values["y"]).norm() for found in (wanted, in_one_piece)]
    assert errors[0] < 1.05 * errors[1] < 0.1 * wanted["y"].norm()
    assert torch.equal(last[0].values["early"], plain[0].values["early"])
    assert not torch.equal(last[0].values["y"], plain[0].values["y"])
    assert not list(Path().glob(".tensor*"))
