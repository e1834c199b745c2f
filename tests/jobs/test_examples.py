"""A written .pt2 holds example inputs that its model accepts, and none of the values of the user's input files."""

import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import freezecli
from tests.support import JOBS, assert_close, rand, run_job

CODE = """
import torch

class Net(torch.nn.Module):
    def forward(self, features, ids, mask):
        table = torch.arange(40.0)
        return features.log().sum(-1) * table[ids] * mask
"""


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist())


def example_in(report):
    program = torch.export.load(report.output.path)
    positional, named = program.example_inputs
    return program.module(), [*positional, *named.values()]


@pytest.mark.parametrize("job", ["freeze", "convert"])
def test_captured_code_gets_an_example_of_the_same_kind(job):
    Path("net.py").write_text(CODE)
    real = {
        "features": rand(2, 5, 3).abs() + 1,
        "ids": torch.tensor([[39, 3, 17, 3, 21], [8, 30, 11, 0, 0]]),
        "mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    }
    torch.save(real, "real.pt")

    report = JOBS[job]("net.py:Net", input_files=["real.pt"])

    model, example = example_in(report)
    assert not report.warnings and model(*example).isfinite().all()
    assert [(made.shape, made.dtype) for made in example] == [(given.shape, given.dtype) for given in real.values()]
    written = contents(report.output.path)
    assert not [name for name, given in real.items() if given.numpy().tobytes() in written]


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(rand(12, 3))

    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor, salary: int) -> Tensor:
        assert bool((weights.sum() - 1).abs() < 1e-3), "weights must sum to 1"
        return functional.embedding_bag(ids, self.table, offsets, mode="sum") * weights + salary


def test_a_lifted_file_shows_neither_tensors_nor_free_integers():
    real = (torch.tensor([11, 4, 4, 9, 7, 2]), torch.tensor([0, 1, 5]), rand(3).softmax(0), 7_654_321)

    report = run_job("convert", Bags().eval(), "script", *real)

    model, example = example_in(report)
    assert not report.warnings
    assert_close(model(*example), Bags()(*example).detach())
    written = contents(report.output.path)
    assert b"7654321" not in written and real[3] not in example[3:]
    assert not [given for given in real[:3] if given.numpy().tobytes() in written]


class TakesOnlyItsKey(nn.Module):
    def forward(self, key: Tensor) -> Tensor:
        assert bool(key.sum() == 123_456), "wrong key"
        return key * 2


def test_values_stay_out_even_if_the_model_accepts_no_others():
    key = torch.tensor([123_000, 400, 56])

    report = run_job("convert", TakesOnlyItsKey(), "script", key)

    assert any("rejects that of key" in warning for warning in report.warnings)
    assert key.numpy().tobytes() not in contents(report.output.path)


def test_a_program_keeps_its_own_example_and_not_the_input_file():
    own, real = rand(2, 4), rand(2, 4, seed=2)
    torch.export.save(torch.export.export(nn.Linear(4, 3), (own,)), "model.pt2")
    numpy.save("real.npy", real.numpy())

    report = freezecli.freeze("model.pt2", input_files=["real.npy"])

    assert example_in(report)[1][0].equal(own)
    assert real.numpy().tobytes() not in contents(report.output.path)
