"""Grids, and codes that make up for each other's errors."""

import pytest
import torch

from freezecli.formats.onnx.quantizing import compensation, conditioning, rounding
from freezecli.formats.onnx.quantizing.compensation import Compensation
from freezecli.formats.onnx.quantizing.storing import is_half
from tests.support import rand

GRIDS = {
    "channels": lambda weight: rounding.channel_grid(weight, 64),
    "int4": lambda weight: rounding.int4_grid(weight, has_zeros=True),
    "symmetric int4": lambda weight: rounding.int4_grid(weight, has_zeros=False),
}


def correlated(width, seed):
    return rand(600, 10, seed=seed + 1) @ rand(10, width, seed=seed + 2) + rand(600, width, seed=seed + 3)


def assert_fitting_beats_rounding(width, seed, kind):
    weight = rand(width, 16, seed=seed)
    inputs = correlated(width, seed)
    grid = GRIDS[kind](weight)

    fitted = Compensation(inputs[:500]).encode(weight, grid)

    errors = [(inputs[500:] @ (grid.decode(codes) - weight)).norm() for codes in (fitted, grid.encode(weight))]
    assert errors[0] < 0.8 * errors[1]
    assert grid.lowest <= fitted.min() and fitted.max() <= grid.highest


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize("width", [41, 64, 199])
def test_codes_fitted_to_correlated_inputs_beat_plain_rounding(width, kind):
    assert_fitting_beats_rounding(width, width, kind)


def test_a_wide_layer_is_fitted_in_spans(monkeypatch):
    monkeypatch.setattr(compensation, "WIDEST_SPAN", 70)

    assert_fitting_beats_rounding(200, 0, "int4")


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("size", "in_half"), [(1, True), (1e-9, False), (1e9, False)])
def test_scales_are_float16_only_where_no_channel_suffers(size, in_half, has_zeros):
    weight = rand(70, 4) * torch.tensor([1, size, 1, 0])

    grid = rounding.int4_grid(weight, has_zeros=has_zeros)

    missed = grid.decode(grid.encode(weight)) - weight
    assert is_half(grid.scales) == in_half
    assert (missed.norm(dim=0) <= 0.11 * weight.norm(dim=0)).all()


def test_int4_rounds_alike_whatever_units_the_inputs_have():
    weight = rand(64, 16)
    inputs = correlated(64, 0)
    errors = []
    for units in (torch.ones(64), torch.logspace(-2, 2, 64)):
        chosen = conditioning.for_int4(inputs * units, weight / units[:, None], may_centre=True)
        smoothed = chosen.weight(weight / units[:, None])
        grid = GRIDS["int4"](smoothed)
        errors.append((chosen.inputs(inputs * units) @ (grid.decode(grid.encode(smoothed)) - smoothed)).norm())

    assert errors[1] < 1.15 * errors[0]
