"""Fit the layers that read one input, by the error in their own results."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from freezecli.formats.onnx.quantizing import conditioning, encoding, ranges, rounding
from freezecli.formats.onnx.quantizing.calibration import Seen, Watcher
from freezecli.formats.onnx.quantizing.compensation import Compensation
from freezecli.formats.onnx.quantizing.conditioning import Conditioning, importance
from freezecli.formats.onnx.quantizing.layers import Kind, Layer
from freezecli.formats.onnx.quantizing.ranges import Histogram, Range
from freezecli.formats.onnx.quantizing.schemes import Form, Intake, Scheme, block_of, ladder

# Errors are estimated on so many rows and channels.
MOST_ROWS_TO_JUDGE = 256
MOST_CHANNELS_TO_JUDGE = 192
MADE_UP_ROWS = 32
# Each of these steps costs time in every call, and is taken only if it divides the error by so much.
LEAST_GAIN_FROM_CENTRE = 1.5
LEAST_GAIN_FROM_LOUD = 4
# Fewer lie closer to their own mean than later inputs will, which a fixed range would then clip.
FEWEST_ROWS_TO_CENTRE_A_RANGE = 128


@dataclass(frozen=True)
class Fit:
    """All that is kept of a layer's calibration. Its wider forms are rounded plainly, when they are asked for."""

    ladder: list[Form]
    intake: Intake
    # None for a layer that has the codes of another.
    narrowest: Scheme | None
    # By form: the squared error in the layer's own result, relative to that.
    errors: dict[Form, float]


def fit(
    watcher: Watcher, mode: str, input_range: Range | None, folder: Path | None, is_signed: bool
) -> dict[Layer, Fit]:
    """`input_range` is that of a static convolution. The codes go to `folder`, and without one none are made."""
    group = watcher.group
    seen = watcher.seen
    first = group[0]
    rows = None if first.kind is Kind.EXPERTS else seen.rows
    forms = ladder(first, mode, is_seen=rows is not None)
    intake = Intake(range=input_range)
    compensation = None
    if rows is None:
        judged = torch.randn(MADE_UP_ROWS, first.width, generator=torch.Generator().manual_seed(0))
    else:
        if first.kind is Kind.LINEAR:
            intake = _best_intake(group, forms[0], rows, seen, is_signed)
        # The last rows judge codes that were fitted to the others.
        border = len(rows) - min(math.ceil(len(rows) / 4), MOST_ROWS_TO_JUDGE)
        judged = rows[border:]
        if not first.is_shared and forms[0] is not Form.WEIGHTS:
            fitted = rows[:border]
            compensation = Compensation(intake.conditioning.inputs(fitted).mul_(importance(fitted).sqrt()))
    fits = {}
    for layer in group:
        trial = _Trial(layer, judged, is_seen=rows is not None)
        errors = {Form.FLOAT: 0.0} | {form: trial.error(form, intake) for form in forms if form is not Form.FLOAT}
        if folder is None:
            fits[layer] = Fit(forms, intake, None, errors)
            continue
        if layer.kind is Kind.EXPERTS:
            scheme = encoding.encode_experts(layer, forms[0], seen, folder)
        else:
            scheme = encoding.encode(layer, forms[0], intake, folder, compensation)
        if compensation is not None:
            error = trial.error(forms[0], intake, scheme)
            if error > errors[forms[0]]:
                scheme = encoding.encode(layer, forms[0], intake, folder)
            errors[forms[0]] = min(error, errors[forms[0]])
        fits[layer] = Fit(forms, intake, scheme, errors)
    return fits


def _best_intake(group: Sequence[Layer], form: Form, rows: Tensor, seen: Seen, is_signed: bool) -> Intake:
    first = group[0]
    extremes = seen.extremes
    assert extremes is not None
    some = rows[:: math.ceil(len(rows) / MOST_ROWS_TO_JUDGE)]
    if first.is_shared and not first.is_tied_head:
        return _intake(Conditioning(), form, rows, extremes, is_signed)
    trials = [_Trial(layer, some, is_seen=True) for layer in group]
    weight = torch.cat([_some_channels(layer.matrix(), 8 * MOST_CHANNELS_TO_JUDGE) for layer in group], 1)
    # In a function all calls must have the same steps, so that one definition serves them all.
    may_centre = first.is_tied_head or not any(layer.node.meta.get("calls") for layer in group)
    if form is Form.STATIC and len(rows) < FEWEST_ROWS_TO_CENTRE_A_RANGE:
        may_centre = False
    if form is Form.INT4:
        return Intake(conditioning.for_int4(rows, weight, may_centre=may_centre))

    def best_of(candidates: Sequence[Conditioning]) -> tuple[float, Conditioning]:
        errors = []
        for candidate in candidates:
            intake = _intake(candidate, form, some, extremes, is_signed)
            errors.append(sum(trial.error(form, intake, is_rough=True) for trial in trials))
        return min(errors), candidates[errors.index(min(errors))]

    plain, *centred = conditioning.for_int8(rows, extremes, weight, may_centre=may_centre)
    least, best = best_of(plain)
    for error, candidate in map(best_of, centred):
        if error * (1 if first.is_tied_head else LEAST_GAIN_FROM_CENTRE) < least:
            least = error
            best = candidate
    if first.is_tied_head:
        error, candidate = best_of(conditioning.with_loud_channels(best, rows, extremes, weight))
        if error * LEAST_GAIN_FROM_LOUD < least:
            best = candidate
    return _intake(best, form, rows, extremes, is_signed)


def _intake(chosen: Conditioning, form: Form, rows: Tensor, extremes: Tensor, is_signed: bool) -> Intake:
    inputs = chosen.inputs(rows)
    intake = Intake(chosen, zero=ranges.MIDDLE_CODE if is_signed else ranges.best_zero(inputs))
    if form is not Form.STATIC:
        return intake
    histogram = Histogram()
    histogram.add(inputs)
    histogram.add(chosen.inputs(extremes))
    return dataclasses.replace(intake, range=histogram.best_range(is_signed=is_signed))


def _spread(channels: int, most: int) -> slice:
    return slice(None, None, math.ceil(channels / most))


def _some_channels(matrix: Tensor, most: int) -> Tensor:
    return matrix[:, _spread(matrix.shape[1], most)].contiguous()


class _Trial:
    """Some channels of a layer on some rows, simulated in torch."""

    def __init__(self, layer: Layer, rows: Tensor, *, is_seen: bool) -> None:
        matrix = layer.tensor()[0] if layer.kind is Kind.EXPERTS else layer.matrix()
        self._layer = layer
        self._rows = rows
        self._is_seen = is_seen
        self._channels = _spread(matrix.shape[1], MOST_CHANNELS_TO_JUDGE)
        self._weight = matrix[:, self._channels].contiguous()
        self._importance = importance(rows @ self._weight)

    def error(self, form: Form, intake: Intake, scheme: Scheme | None = None, *, is_rough: bool = False) -> float:
        """With the scheme's codes or else with plain rounding, which if it is rough tries no clipping."""
        weight = intake.conditioning.weight(self._weight)
        if scheme is not None:
            grid = scheme.grid.of_channels(self._channels)
            codes = scheme.codes[:, self._channels]
        else:
            if is_rough:
                grid = rounding.channel_grid(weight, rounding.LARGEST_MULTIPLIED)
            else:
                grid = encoding.grid_for(self._layer, form, weight, intake, self._channels)
            codes = grid.encode(weight)
        inputs = intake.conditioning.inputs(self._rows)
        rounded = self._rounded(inputs, form, intake) if self._is_seen else inputs
        missed = rounded @ grid.decode(codes) - inputs @ weight
        return float((missed.square().sum(1, keepdim=True) * self._importance).mean())

    def _rounded(self, inputs: Tensor, form: Form, intake: Intake) -> Tensor:
        """As the form's kernel sees them."""
        if form is Form.STATIC:
            assert intake.range is not None
            return intake.range.rounded(inputs)
        if form is Form.INT8:
            return ranges.rounded_by_row(inputs, intake.zero)
        if form.has_blocks:
            return ranges.rounded_in_blocks(inputs, block_of(self._layer, form))
        return inputs
