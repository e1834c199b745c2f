"""What a file is like without --runtime. `tests/runtimes/` runs such files in the runtimes themselves."""

import itertools
import os
import subprocess
import sys

import numpy
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import freezecli
from freezecli.formats.exported.conditions import formulas
from freezecli.formats.onnx.running.sessions import small_session
from freezecli.formats.onnx.translating.guards import REQUIRES, Checks
from tests.support import Function, assert_behaves_like, load, rand, run_job


def where_nothing_raises(path):
    """The file as OpenVINO runs it: an index out of range gives zero."""
    model = ir.load(path)
    for node in [node for node in model.graph.all_nodes() if (node.name or "").startswith(REQUIRES)]:
        node.op_type = "Mul"
        node.attributes.clear()
        node.replace_input_with(0, node.inputs[1])
        node.prepend(zero := ir.node("Constant", [], {"value_int": 0}))
        zero.outputs[0].name = f"{node.outputs[0].name}_zero"
        node.replace_input_with(1, zero.outputs[0])
    ir.save(model, "lenient.onnx")
    return load("lenient.onnx")


def test_nodes_are_written_in_their_plainest_form():
    def function(x):
        left, right = F.hardsigmoid(x).reshape(-1, 4).chunk(2, 1)
        return left * right

    report = run_job("onnx", Function(function), "export", rand(2, 8))

    attributes = {}
    for node in onnx.load(report.output.path).graph.node:
        attributes.setdefault(node.op_type, set()).update(attribute.name for attribute in node.attribute)
    assert attributes == {
        "Constant": {"value"},
        "HardSigmoid": {"alpha"},
        "Reshape": set(),
        "Split": {"axis"},
        "Mul": set(),
    }


class Narrow(nn.Module):
    def forward(self, x, flags):
        assert x.shape[1] // 2 < 4
        return x.float() * -0.0, flags.sum(), x.half()


def test_a_broken_condition_raises_by_name_or_else_gives_nan_in_every_float_output():
    def inputs(width):
        return torch.ones(2, width, dtype=torch.uint8), torch.tensor([True, False])

    report = run_job("onnx", Narrow(), "script", *inputs(4), free={1: "width"}, unseen=[inputs(7)])

    with pytest.raises(Exception, match="requires width <= 7"):
        load(report.output.path)(*inputs(8))
    lenient = where_nothing_raises(report.output.path)
    assert lenient(*inputs(7))[0].signbit().all()
    single, _, half = lenient(*inputs(8))
    assert single.isnan().all() and half.isnan().all()
    nodes = list(ir.load(report.output.path).graph)
    assert not any(node.op_type == "Reshape" or node.outputs[0].dtype is ir.DataType.DOUBLE for node in nodes)

    freezecli.export_onnx(report.output.path, "bare.onnx", no_checks=True, verify=False, inputs=["x:2,width=4:uint8"])
    assert not load("bare.onnx")(*inputs(8))[0].isnan().any()


class Gate(nn.Module):
    def forward(self, x):
        return F.glu(x.log().reshape(4, 4))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def forward(self, x):
        return self.gate(x + 1)


@pytest.mark.parametrize("options", [{"runtime": ["onnxruntime"]}, {"functions": ["Gate"]}], ids=str)
def test_onnxruntime_cannot_merge_a_check_away_with_the_reshape_behind_it(options):
    report = run_job("onnx", Gated(), "export", rand(2, 8).abs(), **options)

    with pytest.raises(Exception, match="requires no NaN or infinity"):
        load(report.output.path)(-torch.ones(2, 8))


class Flattens(nn.Module):
    def forward(self, x):
        assert x.shape[0] < 4
        return x.reshape(-1, 4) * 2


def test_a_check_of_sizes_in_a_file_for_onnxruntime_holds_there_and_in_a_portable_copy():
    report = run_job("onnx", Flattens(), "script", rand(2, 8), free={0: "batch"}, runtime=["onnxruntime"])
    freezecli.export_onnx(report.output.path, "portable.onnx", inputs=["x:batch=2,8"])

    with pytest.raises(Exception, match="requires batch"):
        load(report.output.path)(rand(5, 8))
    assert where_nothing_raises("portable.onnx")(rand(5, 8))[0].isnan().all()


class AssertsInside(nn.Module):
    def forward(self, x):
        while bool(x.abs().sum() < 100):
            if bool(x[0] > 0):
                assert bool(x[1] > -50), "not too low"
                x = x * 2
            else:
                x = x * 3 + 5
        return x.clamp(-1, 1).nan_to_num()


def test_a_check_inside_a_branch_in_a_loop_reaches_the_outputs():
    fine, broken = torch.tensor([1.0, 1.0]), torch.tensor([1.0, -15.0])

    report = run_job("onnx", AssertsInside(), "script", fine)

    lenient = where_nothing_raises(report.output.path)
    assert_behaves_like(AssertsInside(), lenient, [(fine,), (-fine,)])
    assert lenient(broken)[0].isnan().all()


@pytest.mark.parametrize(
    "text",
    [
        "(a - 7) // 3 == b % 4 - 2",
        "a % (b - 9) < -1",
        "math.floor(float(a) * 0.5) >= b",
        "math.ceil(a / 3) == b",
        "int((a - 8.5) / 1.5) + 3 > b",
        "a / 3 <= max(b * 0.25, 1.0)",
        "math.floor(a / (b + 1)) == 2",
    ],
)
def test_a_condition_on_sizes_is_checked_exactly_and_without_float64(text):
    formula = formulas.parse(text, {"a": "a", "b": "b"}.get)
    x = ir.val("x", ir.DataType.FLOAT, ["a", "b"])
    checks = Checks({"a": (x, 0), "b": (x, 1)})
    checks.require(formula, text)
    for index, node in enumerate(checks.nodes):
        node.name = node.outputs[0].name = f"node_{index}"
    graph = ir.Graph([x], checks.nodes[-1].outputs, nodes=checks.nodes, opset_imports={"": 20}, name="check")
    session = small_session(ir.Model(graph, ir_version=9))

    assert all(node.outputs[0].dtype is not ir.DataType.DOUBLE for node in checks.nodes)
    for a, b in itertools.product(range(14), range(7)):
        feeds = {"x": numpy.zeros((a, b), numpy.float32)}
        if formulas.holds(formula, {"a": a, "b": b}):
            session.run(None, feeds)
        else:
            with pytest.raises(Exception, match="out of data bounds"):
                session.run(None, feeds)


def test_onnxruntime_is_told_to_send_no_telemetry_before_it_is_imported():
    code = "import freezecli, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    folder = os.path.dirname(freezecli.__path__[0])  # noqa: PTH120
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}

    done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=folder, capture_output=True, text=True)

    assert done.stdout.split() == ["1", "False"]
