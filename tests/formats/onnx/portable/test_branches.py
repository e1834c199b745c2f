"""Branches as other runtimes need them. `tests/runtimes/` runs such files there."""

import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from freezecli.formats.onnx.portable.branches import FEW_NODES
from tests.support import rand, run_job

FREE = {0: "batch", 3: "width"}


class Shrinking(nn.Module):
    """The arms differ in size. A gate that is even in size lies between two uses of the uneven result."""

    def __init__(self, depth=1):
        super().__init__()
        self.convs = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(depth)))

    def forward(self, x):
        y = self.convs(F.avg_pool2d(x, 2) if x.shape[3] > 8 else x)
        gate = y.mean((2, 3), keepdim=True).sigmoid()
        return (y * gate).sum((2, 3)) / y.shape[3], gate + 1


def export(model, **options):
    return run_job("onnx", model, "script", rand(2, 3, 4, 6), free=FREE, unseen=[(rand(3, 3, 4, 13),)], **options)


def shapes_in_arms(report):
    [branch] = [node for node in ir.load(report.output.path).graph if node.op_type == "If"]
    return [[value.shape for value in arm.as_graph().outputs] for arm in branch.attributes.values()]


def test_a_few_nodes_move_into_the_arms_so_that_both_give_one_size():
    first, second = shapes_in_arms(export(Shrinking()))

    assert first == second


@pytest.mark.slow
def test_many_nodes_stay_outside_and_read_a_copy():
    graph = onnx.load(export(Shrinking(FEW_NODES)).output.path).graph

    [result] = next(node.output for node in graph.node if node.op_type == "If")
    assert [node.op_type for node in graph.node if result in node.input] == ["Shape", "Expand"]


class Twice(nn.Module):
    def forward(self, x):
        if x.shape[3] > 8:
            x = x[..., ::2]
        assert bool(x.sum() > -1000), "not too low"
        if bool(x[0, 0, 0, 0] > 0):
            x = torch.cat([x, x.sin()], 2)
        return x.amax((2, 3)), x.flatten(2)[..., 0]


@pytest.mark.slow
def test_a_branch_and_a_check_can_move_into_an_earlier_branch():
    x = rand(2, 3, 4, 6)

    run_job("onnx", Twice(), "script", x, free=FREE, unseen=[(-x,), (x.repeat(1, 1, 1, 2),), (-x.repeat(1, 1, 1, 2),)])
