"""Writes through views reach ONNX with their effect on every other view."""

import random

import pytest
import torch
from torch import nn

from freezecli.formats.exported import _torch
from tests.support import Function, rand, run_job

VIEWS = (
    lambda y: y,
    lambda y: y[1:],
    lambda y: y[..., :-1],
    lambda y: y[..., ::2],
    lambda y: y[-1],
    lambda y: y[..., 1:][0],
    lambda y: y.chunk(2, -1)[0],
    lambda y: y.t()[1],
)
WRITES = (
    lambda view: view.mul_(3),
    lambda view: view.fill_(2),
    lambda view: view.zero_(),
    lambda view: view.copy_(view.cos()),
    lambda view: view.add_(view.sum().double()),
)


def random_writes(seed):
    def forward(x):
        draw, results = random.Random(seed), []
        y = x + 1
        views = [*y.chunk(2, 1)] if draw.random() < 0.5 else []
        for _ in range(4):
            is_new = not views or draw.random() < 0.6
            views.append(draw.choice(VIEWS)(y) if is_new else draw.choice(views))
            draw.choice(WRITES)(views[-1])
            if draw.random() < 0.3:
                results.append(draw.choice(views).sin())
        return *results, draw.choice([y, y, *views]) * 2

    return Function(forward)


@pytest.mark.parametrize("seed", range(12))
def test_random_writes(seed):
    run_job("onnx", random_writes(seed), "export", rand(3, 4), unseen=[(rand(3, 4, seed=2),)])


class Regions(nn.Module):
    def forward(self, x):
        mask = torch.zeros_like(x)
        mask[:-1, 2:] = 1
        mask[-1, :1] = x[0, :1]
        return x * mask


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)

    def forward(self, x):
        return self.cell(x, self.cell(x, x))


class Router(nn.Module):
    def forward(self, x):
        shares, experts = x.softmax(-1).topk(2)
        shares /= shares.sum(-1, keepdim=True)
        return shares, experts


@pytest.mark.parametrize("model", [Regions, Recurrence, Router])
def test_slices_and_pieces_need_no_second_trace(model, monkeypatch):
    monkeypatch.delattr(_torch, "functionalized")

    run_job("onnx", model().eval(), "trace", rand(3, 4), free={0: "batch"}, unseen=[(rand(1, 4),), (rand(7, 4),)])


@pytest.mark.parametrize("view", [lambda y: y.t(), lambda y: y[1:], lambda y: y[:, 1::2].t(), lambda y: y.t().exp()])
def test_as_strided_reads_the_memory_behind_a_view(view):
    model = Function(lambda x: view(x + 1).as_strided((3, 3), (2, 1)) * 2)

    run_job("onnx", model, "export", rand(3, 4), unseen=[(rand(3, 4, seed=2),)])
