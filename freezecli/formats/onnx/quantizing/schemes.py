"""Fit a layer to one of the forms that it can take, by the error in its own result."""

import enum
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.formats.onnx.passes.reading import operand, optional_input
from freezecli.formats.onnx.quantizing import rounding
from freezecli.formats.onnx.quantizing.calibration import Calibration, Seen
from freezecli.formats.onnx.quantizing.layers import Kind, Layer, as_tensor
from freezecli.formats.onnx.quantizing.ranges import Histogram, Range

# How much of an input channel's outliers is moved into the weights (SmoothQuant, Xiao et al. 2022). 0 moves nothing.
STRENGTHS = (0.0, 0.4, 0.6, 0.8)
# A channel that was nearly silent in calibration is not made louder than this, relative to the loudest.
QUIETEST_CHANNEL = 1e-3
# A tied head cannot be smoothed, so its loudest input channels may stay in float32 (LLM.int8, Dettmers et al. 2022).
# This share of them does, if that divides the layer's error by the gain.
LOUD_SHARE = 1 / 48
LEAST_GAIN_FROM_LOUD = 4
MOST_ROWS_TO_CHOOSE = 512
# Fitting codes to the inputs takes the cube of this in time.
WIDEST_FITTED = 8192
LARGEST_BIAS_CODE = 2**30


class Form(enum.StrEnum):
    """The values are as the report has them."""

    INT4 = "int4"
    STATIC = "int8-static"
    INT8 = "int8"
    INT8_BY_ROW = "int8, scaled row by row"
    WEIGHTS = "int8 weights, float32 arithmetic"
    FLOAT = "float32"


LINEAR_LADDERS = {
    "int8": [Form.INT8, Form.INT8_BY_ROW, Form.WEIGHTS, Form.FLOAT],
    "int8-static": [Form.STATIC, Form.INT8_BY_ROW, Form.WEIGHTS, Form.FLOAT],
    "int4": [Form.INT4, Form.INT8_BY_ROW, Form.WEIGHTS, Form.FLOAT],
}


@dataclass(frozen=True)
class Scheme:
    form: Form
    grid: rounding.Grid
    codes: Tensor
    # The input's channels are divided by this, and the weight's rows were multiplied by it.
    smoothing: Tensor | None = None
    input_range: Range | None = None
    # In the layer's own result, relative to it. It compares the forms of one layer.
    error: float = 0.0
    # The input channels that are multiplied in float32, beside the others.
    loud: Tensor | None = None


def ladder(layer: Layer, mode: str, calibration: Calibration) -> list[Form]:
    """The forms that a layer can take, from the narrowest. Integer convolutions are fast only with fixed ranges."""
    forms = [Form.WEIGHTS, Form.FLOAT]
    if layer.kind is Kind.LINEAR:
        forms = list(LINEAR_LADDERS[mode])
        is_unseen = layer not in calibration.seen or calibration.seen[layer].rows is None
        if (forms[0] is Form.STATIC and is_unseen) or (forms[0] is Form.INT4 and layer.is_shared):
            del forms[0]
    elif layer.kind is Kind.CONVOLUTION and layer.is_watched and mode == "int8-static":
        forms.insert(0, Form.STATIC)
    # One reader in float32 would store a shared weight twice.
    return forms[:-1] if layer.is_shared else forms


def fit(layer: Layer, form: Form, calibration: Calibration) -> Scheme:
    weight, seen = layer.matrix(), calibration.seen.get(layer, Seen())
    rows = seen.rows
    if rows is None:
        grid = _grid(layer, form, weight, calibration)
        codes = grid.encode(weight)
        error = float((grid.decode(codes) - weight).square_().sum() / weight.square().sum().clamp_min(1e-30))
        return Scheme(form, grid, codes, input_range=_convolution_range(layer, form, calibration), error=error)
    # The last quarter of the rows judges codes that were fitted to the others.
    split = len(rows) - max(len(rows) // 4, 1)
    is_smoothed = layer.kind is Kind.LINEAR and form not in (Form.WEIGHTS, Form.INT4) and not layer.is_shared
    trials = [_Trial(layer, form, calibration, strength) for strength in (STRENGTHS if is_smoothed else STRENGTHS[:1])]
    trial = trials[0]
    if len(trials) > 1:
        some = rows[:: len(rows) // MOST_ROWS_TO_CHOOSE + 1]
        trial = min(trials, key=lambda each: each.rough_error(some))
    grid = _grid(layer, form, trial.weight(), calibration)
    choices = [grid.encode(trial.weight())]
    if not layer.is_shared and form is not Form.WEIGHTS and len(weight) <= WIDEST_FITTED:
        inputs = trial.smoothed(rows[:split]) * _importance(rows[:split]).sqrt()
        choices.append(rounding.encode_for(inputs, trial.weight(), grid))
    errors = [trial.error(rows[split:], grid.decode(codes)) for codes in choices]
    best = errors.index(min(errors))
    if layer.is_tied_head:
        loud = rows[:split].square().sum(0).topk(math.ceil(LOUD_SHARE * len(weight))).indices.sort().values
        apart = _Trial(layer, form, calibration, loud=loud)
        if LEAST_GAIN_FROM_LOUD * (error := apart.error(rows[split:], grid.decode(choices[best]))) < errors[best]:
            return Scheme(form, grid, choices[best], input_range=apart.input_range, error=error, loud=loud)
    return Scheme(form, grid, choices[best], trial.smoothing, trial.input_range, errors[best])


def _grid(layer: Layer, form: Form, weight: Tensor, calibration: Calibration) -> rounding.Grid:
    if form is Form.INT4:
        rows = calibration.seen.get(layer, Seen()).rows
        return rounding.block_grid(weight, None if rows is None else (rows.square() * _importance(rows)).mean(0))
    if layer.is_shared:
        return rounding.channel_grid(weight, rounding.LARGEST_MULTIPLIED)
    if form is Form.WEIGHTS:
        return rounding.channel_grid(weight, rounding.LARGEST_STORED)
    least_scale, bias = None, optional_input(layer.node, 2)
    if (input_range := _convolution_range(layer, form, calibration)) and bias is not None:
        least_scale = as_tensor(bias).abs() / (input_range.scale * LARGEST_BIAS_CODE)
    # A depthwise convolution's kernel widens each product at once.
    is_depthwise = layer.kind is Kind.CONVOLUTION and layer.node.attributes.get_int("group") == weight.shape[1] > 1
    largest = rounding.LARGEST_STORED if is_depthwise and layer.tensor().shape[1] == 1 else rounding.LARGEST_MULTIPLIED
    return rounding.channel_grid(weight, largest, may_clip=True, least_scale=least_scale)


def _convolution_range(layer: Layer, form: Form, calibration: Calibration) -> Range | None:
    is_ranged = form is Form.STATIC and layer.kind is Kind.CONVOLUTION
    return calibration.ranges[str(operand(layer.node).name)] if is_ranged else None


def _importance(rows: Tensor) -> Tensor:
    """A few rows are often huge, and a norm scales them down later. They must not outweigh all others."""
    energy = rows.square().sum(1, keepdim=True)
    return 1 / (energy + energy.median()).clamp_min(1e-30)


class _Trial:
    """A layer in one form and with one strength of smoothing, simulated in torch."""

    def __init__(
        self, layer: Layer, form: Form, calibration: Calibration, strength: float = 0.0, loud: Tensor | None = None
    ) -> None:
        self._layer, self._form, self._loud = layer, form, loud
        self._seen = seen = calibration.seen[layer]
        self.smoothing: Tensor | None = None
        if strength and seen.low is not None and seen.high is not None:
            inputs, weights = (
                _floored(each) for each in (torch.maximum(-seen.low, seen.high), layer.matrix().abs().amax(1))
            )
            self.smoothing = inputs**strength / weights ** (1 - strength)
        self.input_range = _convolution_range(layer, form, calibration)
        if form is Form.STATIC and layer.kind is Kind.LINEAR:
            histogram = Histogram()
            for part in (*seen.parts, self._extremes()):
                histogram.add(self.smoothed(part))
            self.input_range = histogram.best_range()

    def weight(self) -> Tensor:
        return self._layer.matrix() if self.smoothing is None else self._layer.matrix() * self.smoothing[:, None]

    def smoothed(self, rows: Tensor) -> Tensor:
        """What the integer weight is multiplied with."""
        if self._loud is not None:
            return rows.index_fill(1, self._loud, 0)
        return rows if self.smoothing is None else rows / self.smoothing

    def rough_error(self, rows: Tensor) -> float:
        weight = self.weight()
        grid = rounding.channel_grid(weight, rounding.LARGEST_MULTIPLIED)
        return self.error(rows, grid.decode(grid.encode(weight)))

    def error(self, rows: Tensor, rounded_weight: Tensor) -> float:
        exact = rows @ self._layer.matrix()
        missed = self._rounded(self.smoothed(rows)) @ rounded_weight - exact
        if self._loud is not None:
            missed += rows[:, self._loud] @ self._layer.matrix()[self._loud]
        return float((missed.square().sum(1, keepdim=True) * _importance(exact)).mean())

    def _extremes(self) -> Tensor:
        assert self._seen.low is not None and self._seen.high is not None
        return torch.stack([self._seen.low, self._seen.high])

    def _rounded(self, rows: Tensor) -> Tensor:
        if self.input_range is not None:
            return self.input_range.rounded(rows)
        if self._form is Form.INT8:
            return _range_of(self.smoothed(self._extremes())).rounded(rows)
        if self._form is Form.INT8_BY_ROW:
            peaks = rows.abs().amax(1, keepdim=True).clamp_min(1e-30)
            return _range_of(rows / peaks).rounded(rows / peaks) * peaks
        return rows


def _floored(peaks: Tensor) -> Tensor:
    return (peaks / peaks.max().clamp_min(1e-30)).clamp_min(QUIETEST_CHANNEL)


def _range_of(x: Tensor) -> Range:
    return Range.between(float(x.min()), float(x.max()))
