"""A capture that remembers shapes records what torch alone would."""

import contextlib
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from freezecli.formats.python.repeats._torch import shapes_remembered


class Stack(nn.Module):
    """Each layer has views, calls that return their operand, writes through a view, and sizes that depend on data."""

    def forward(self, x, past):
        counts = []
        for layer in range(3):
            joined = torch.cat([past, x], 1)
            # A later layer must not read its sizes from this tensor, which then has others.
            torch.cat([x, past], 1).unsqueeze_(0)
            length = torch.cat([x, past], 1).shape[1]
            heads = joined.reshape(-1, length, 2, 2).transpose(1, 2)
            with torch.autocast("cpu", enabled=layer == 2):
                scores = heads @ heads.transpose(2, 3)
            mask = scores.contiguous().float() > 0
            counts.append(mask.nonzero())
            mask[:, 0].fill_(False)
            counts.append(mask.nonzero())
            x = x * scores.float().mean() + heads.contiguous()[:, :, 1:].sum()
        return x, counts


def captured(around):
    free = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    with (
        around,
        mock.patch.object(FakeTensorMode, "dispatch", autospec=True, side_effect=FakeTensorMode.dispatch) as work,
    ):
        program = torch.export.export(
            Stack(), (torch.randn(3, 5, 4), torch.randn(3, 7, 4)), dynamic_shapes=[free, free]
        )
    results = [node.meta.get("val") for node in program.graph.nodes]
    layouts = [str((value.dtype, value.shape, value.stride())) for value in results if isinstance(value, torch.Tensor)]
    shaping = [call for call in work.call_args_list if call.args[1].namespace == "aten"]
    return program, layouts, len(shaping)


def test_repeated_layers_get_the_same_shapes_for_less_work():
    program, layouts, work = captured(shapes_remembered())
    _, plain_layouts, plain_work = captured(contextlib.nullcontext())

    assert layouts == plain_layouts
    assert work < plain_work
    inputs = torch.randn(2, 4, 4), torch.randn(2, 9, 4)
    torch.testing.assert_close(program.module()(*inputs), Stack()(*inputs))
