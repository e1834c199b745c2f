"""A mixture's experts, in floats and quantized."""

import onnx
import pytest
import torch
from torch import nn

from freezecli.formats.onnx.passes import experts
from freezecli.formats.onnx.quantizing import writing_experts
from tests.jobs.quantizing.test_quantizing import quantized
from tests.support import load, rand, run_job

pytest.importorskip("transformers.integrations.moe")  # it registers the grouped product for float32

FREE = {0: "batch"}
LAX = {"max_error": 1}


class Mixture(nn.Module):
    """As transformers has it: each row goes to two of six experts, and the rows are sorted by expert."""

    def __init__(self, width=64, style="grouped", activation=nn.functional.silu):
        super().__init__()
        self.style = style
        self.activation = activation
        self.router = nn.Linear(width, 6, bias=False)
        self.gate_up = nn.Parameter(rand(6, 4 * width, width, seed=2) / width**0.5)
        self.down = nn.Parameter(rand(6, width, 2 * width, seed=3) / width**0.5)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        owners, order = chosen.flatten().sort()
        gate, up = self.product(x[order // 2], self.gate_up, owners).chunk(2, -1)
        rows = self.product(self.activation(gate) * up, self.down, owners)
        return (rows[order.argsort()].unflatten(0, (-1, 2)) * shares[..., None]).sum(1)

    def product(self, rows, stack, owners):
        if self.style == "picked":
            return (rows[:, None] @ stack.mT[owners])[:, 0]
        is_own = owners == torch.arange(6)[:, None]
        if self.style == "dense":
            return ((rows @ stack.mT) * is_own[..., None]).sum(0)
        return torch.ops.transformers.grouped_mm_fallback(rows, stack.mT, is_own.sum(1).cumsum(0).int())


def operators():
    return [node.op_type for node in onnx.load("model.onnx").graph.node]


def relative_error(model, width):
    unseen = rand(50, width, seed=9)
    with torch.no_grad():
        return float((load("model.onnx")(unseen)[0] - model(unseen)).norm() / model(unseen).norm())


def test_float_experts_are_one_operator_of_onnxruntime():
    run_job("onnx", Mixture().eval(), "export", rand(5, 64), free=FREE, unseen=[[rand(1, 64)]], runtime="onnxruntime")

    assert ("MoE" in operators(), "Loop" in operators()) == (True, False)


@pytest.mark.parametrize(
    ("mode", "runtime", "options", "is_fused"),
    [
        ("int4", "onnxruntime", {}, True),
        ("int4", None, {"width": 40}, False),
        pytest.param("int8", "onnxruntime", {}, True, marks=pytest.mark.slow),
        pytest.param("int8-static", None, {}, False, marks=pytest.mark.slow),
        pytest.param("int4", "onnxruntime", {"activation": torch.tanh}, False, marks=pytest.mark.slow),
        pytest.param("int4", None, {"style": "picked"}, False, marks=pytest.mark.slow),
        pytest.param("int4", None, {"style": "dense"}, False, marks=pytest.mark.slow),
    ],
)
def test_experts_are_quantized_and_their_router_is_not(mode, runtime, options, is_fused):
    model = Mixture(**options)
    width = model.router.in_features

    report = quantized(model, rand(32, width), mode, FREE, runtime=runtime, gates=LAX)

    record = report.quantization
    assert ("QMoE" in operators()) == is_fused
    assert record.bytes < (0.32 if mode == "int4" else 0.35) * record.float_bytes
    assert relative_error(model, width) < (0.17 if mode == "int4" else 0.03)
    assert [(left.weight, left.reason) for left in record.left_in_float] == [
        ("router.weight", "its scores choose what later layers do")
    ]


@pytest.mark.slow
def test_a_budget_widens_both_stacks_of_a_mixture_or_neither():
    model = Mixture()
    narrow = quantized(model, rand(32, 64), "int4", FREE, runtime="onnxruntime", gates=LAX).quantization
    error = relative_error(model, 64)

    for room, form in ((60_000, "int4"), (90_000, "int8 in blocks")):
        gates = LAX | {"max_size": narrow.bytes + room}
        record = quantized(model, rand(32, 64), "int4", FREE, runtime="onnxruntime", gates=gates).quantization

        assert record.layers == {form: 2} and "QMoE" in operators()
    assert relative_error(model, 64) < error / 5


def test_an_operator_that_answers_otherwise_is_not_used(monkeypatch):
    assert writing_experts._runs_rightly.__wrapped__(4) and experts._runs_floats_rightly.__wrapped__()

    for change in ({"activation_alpha": 1.702, "activation_beta": 1.0}, {"unknown_to_it": 1}):
        monkeypatch.setattr(experts, "SETTINGS", experts.SETTINGS | change)

        assert not writing_experts._runs_rightly.__wrapped__(4)
        assert not experts._runs_floats_rightly.__wrapped__()
