"""torch's attention gives zeros for a row whose scores are all -infinity. A file agrees or rejects the input."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import assert_close, load, rand, run_job

WIDTH = 8
REJECTION = "requires no NaN or infinity reaches scaled_dot_product_attention"
SPECIALS = (-math.inf, math.inf, math.nan)


def attend(query, key, value):
    heads = [each.unflatten(-1, (2, -1)).transpose(1, 2) for each in (query, key, value)]
    return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def normed(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Attention(nn.Module):
    """`wiring` gets the module and two sequences. Its weights are positive, so an infinity keeps its sign."""

    def __init__(self, wiring):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.all_three = nn.Linear(WIDTH, 3 * WIDTH)
        self.wiring = wiring
        for parameter in self.parameters():
            parameter.data.abs_()

    def forward(self, x, y):
        return self.wiring(self, x, y)


def crossing(m, x, y):
    return attend(m.query(x), m.key(y), m.value(y))


def one_position_asks_the_others(m, x, y):
    projected = m.query(x + y)
    return attend(projected[:, :1], projected[:, 1:], projected[:, 1:])


EXPOSED = {
    "plain": lambda m, x, y: attend(x, y, y),
    "crossing": crossing,
    "keys of their own": lambda m, x, y: attend(m.query(y), m.key(x), m.value(y)),
    "a residual that no layer follows": lambda m, x, y: x + m.out(crossing(m, x, y)),
    "one position asks the others": one_position_asks_the_others,
}
COVERED = {
    "three layers": lambda m, x, y: crossing(m, x, x) + y,
    "one layer": lambda m, x, y: attend(*m.all_three(x + y).chunk(3, -1)),
    "normed queries": lambda m, x, y: attend(normed(m.query(x)), normed(m.key(x)), m.value(x)) + y,
    "a residual": lambda m, x, y: m.all_three(x + m.out(crossing(m, normed(x), y))),
}


def spoilt_inputs(x, y):
    """Each special value in one element, and in one feature of every position, of each input."""
    for special in SPECIALS:
        for positions in (0, slice(None)):
            for index in range(2):
                inputs = [x.clone(), y.clone()]
                inputs[index][0, positions, 0] = special
                yield inputs


def written(wiring, length, **options):
    model, x, y = Attention(wiring).eval(), rand(2, length, WIDTH).abs(), rand(2, length, WIDTH).abs() + 1
    report = run_job("onnx", model, "export", x, y, **options)
    return model, report, x, y


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in EXPOSED),
        pytest.param("crossing", {"opset": 23}, marks=pytest.mark.slow),
        pytest.param("crossing", {"runtime": ["onnxruntime"]}, marks=pytest.mark.slow),
    ],
)
def test_a_file_rejects_what_would_spoil_only_its_queries_or_keys(name, options):
    model, report, x, y = written(EXPOSED[name], 40, **options)
    file = load(report.output.path)

    for inputs in spoilt_inputs(x, y):
        try:
            answer = file(*inputs)
        except Exception as error:
            assert REJECTION in str(error)
        else:
            assert_close(answer, model(*inputs))
    x[0, 0, 0] = -math.inf
    with pytest.raises(Exception, match=REJECTION):
        file(x, y)


@pytest.mark.parametrize("name", COVERED)
def test_attention_whose_values_or_residual_are_spoilt_too_needs_no_check(name):
    model, report, x, y = written(COVERED[name], 40)
    file = load(report.output.path)

    assert not report.output.conditions
    for inputs in spoilt_inputs(x, y):
        assert_close(file(*inputs), model(*inputs))


def test_a_query_that_the_model_itself_makes_infinite_is_rejected():
    model, report, x, y = written(lambda m, x, y: attend(x.abs().log(), m.key(x), m.value(x)) + y, 40)
    x[0, 0, 0] = 0

    assert model(x, y).isfinite().all()
    with pytest.raises(Exception, match=REJECTION):
        load(report.output.path)(x, y)
