"""A zero keeps its sign wherever a later operator reads it, and only there does the file pay for that."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import Function, rand, run_job

ORDINARY = rand(6)
ZEROS = torch.tensor([0.0, -0.0, -0.25, 0.25, -1.0, 1.0])


def makers_of_zeros(x):
    return [
        *(torch.where(x < 0.5, x, 1.0), torch.where(~(x < 0.5), 1.0, x), x.masked_fill(x > 0.5, -0.0)),
        *(x + 0.0, x - 0.0, -x, x * 0, x.round(), x.trunc(), x.ceil(), x.frac(), x.clamp(min=0), x.clamp(max=0)),
        *(x.atan(), x.asinh(), x.erf(), x.tanh(), x.sin(), x.expm1(), x.sign(), x.relu(), x.atan2(x.abs() + 1)),
        *(functional.selu(x), functional.leaky_relu(x), x[:, None].sum(1)),
    ]


def angles(x):
    zeros = torch.stack(makers_of_zeros(x))
    return torch.atan2(zeros, -torch.ones_like(zeros))


def poles(x):
    chosen = torch.where(x < 0.5, x, 1.0)
    return 1 / chosen, chosen.digamma(), chosen.signbit(), torch.ones_like(x).copysign(chosen), chosen**-1


@pytest.mark.parametrize("function", [angles, poles])
def test_readers_of_signs_answer_as_in_torch(function):
    run_job("onnx", Function(function), "export", ORDINARY, unseen=[(ZEROS,)])


def test_a_sign_is_kept_through_a_branch():
    def branches(x):
        chosen = torch.cond(x.sum() > -100, lambda x: torch.where(x < 0.5, x, 1.0), torch.exp, (x,))
        return torch.atan2(chosen, -torch.ones_like(x))

    run_job("onnx", Function(branches), "export", ORDINARY, unseen=[(ZEROS,)])


@pytest.mark.parametrize("job", ["freeze", "onnx"])
def test_a_negation_is_not_folded_into_a_layer_whose_zeros_are_read(job):
    model = nn.Sequential(nn.Linear(6, 3, bias=False), Function(lambda y: (y * -2.0).atan2(torch.full((3,), -1.0))))

    run_job(job, model, "export", ORDINARY[None], unseen=[(torch.zeros(1, 6),)])


def test_a_model_that_reads_no_sign_gains_no_nodes():
    def masked_mean(x):
        kept = torch.where(x < 0.5, x, 1.0)
        return kept / kept.sum()

    report = run_job("onnx", Function(masked_mean), "export", ORDINARY)

    assert report.after.operators["Where"] == 1 and "Reciprocal" not in report.after.operators
