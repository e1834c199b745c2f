"""How close a lossy file's results are to its source's. The metrics are gathered call by call, and keep no result."""

import math
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from freezecli.core.examples import Batches, real_tokens, rows_in
from freezecli.core.model import Sample
from freezecli.core.results import Results
from freezecli.report.data import OutputMetrics
from freezecli.verify.bounds import Mean, share_bound
from freezecli.verify.spread import RelativeError, sum_of_squares

# From this rank on, a result is taken for pictures, whose last axis is no vector of features.
PICTURE_RANK = 4
SMALLEST_PROBABILITY = 1e-12
# A vocabulary's logits take several times as long whole as in pieces that fit the processor's cache.
NUMBERS_AT_ONCE = 1 << 18
# Smaller pieces cost no more in float64.
MOST_NUMBERS_IN_FLOAT64 = 1 << 15
# Stands for a ratio without a limit, since JSON has no infinity.
HUGE = 1e30


def measure(
    batches: Batches, expected: Iterable[Results], actual: Iterable[Results], left_out: Collection[str] = ()
) -> list[OutputMetrics]:
    """The results are those of the batches, in order. They may be generators."""
    meter = Meter(left_out)
    # No name holds a result while the next one is computed.
    found = iter(actual)
    for batch, wanted in zip(batches.parts, expected, strict=True):
        meter.add(batch.load(), wanted, next(found), batch.count)
    return meter.outputs()


class Meter:
    def __init__(self, left_out: Collection[str] = ()) -> None:
        """`left_out` names results that are no answer, such as a decoder's cache."""
        self._left_out = left_out
        self._outputs: dict[str, _Integers | _Floats] = {}

    def add(self, sample: Sample, expected: Results, actual: Results, count: int) -> None:
        """The sample's first `count` rows are examples. Its padding is left out."""
        names = expected.values if expected.values.keys() == actual.values.keys() else actual.values
        for (name, value), own_name in zip(expected.values.items(), names, strict=True):
            if name in self._left_out or isinstance(value, str):
                continue
            wanted = _as_real(value)
            found = _as_real(actual.values[own_name])
            if not (wanted.numel() or found.numel()):
                continue
            if name not in self._outputs:
                self._outputs[name] = _Floats(name) if wanted.is_floating_point() else _Integers(name)
            _add_examples(self._outputs[name], sample, wanted, found, count)

    def outputs(self) -> list[OutputMetrics]:
        """What was always empty has none."""
        outputs = [output for output in self._outputs.values() if output.has_examples]
        has_floats = any(isinstance(output, _Floats) for output in outputs)
        metrics = []
        for output in outputs:
            metrics.append(output.metrics() if isinstance(output, _Floats) else output.metrics(has_floats))
        return metrics


def _as_real(value: object) -> Tensor:
    tensor = torch.as_tensor(value)
    if tensor.is_sparse:
        return tensor.to_dense()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor


def _add_examples(output: "_Integers | _Floats", sample: Sample, wanted: Tensor, found: Tensor, count: int) -> None:
    if wanted.shape != found.shape:  # as when a detector finds another number of things
        output.add_wrong(max(wanted.numel(), found.numel()))
        return
    if not wanted.dim() or len(wanted) != rows_in(sample):
        output.add(wanted, found, are_tokens=False, is_picture=wanted.dim() >= PICTURE_RANK)
        return
    mask = real_tokens(sample)
    axis = _token_axis(wanted, mask)
    for row in range(count):
        if mask is None or axis is None:
            example = slice(row, row + 1)
            output.add(wanted[example], found[example], are_tokens=False, is_picture=wanted.dim() >= PICTURE_RANK)
        elif mask[row].any():
            tokens = [_unpadded(values[row].movedim(axis - 1, 0), mask[row]) for values in (wanted, found)]
            output.add(tokens[0], tokens[1], are_tokens=True, is_picture=False)


def _token_axis(values: Tensor, mask: Tensor | None) -> int | None:
    """Floats with two axes are taken for a vector each, whose width may be the length by chance."""
    if mask is None or len(mask) != len(values):
        return None
    axes = {2: () if values.is_floating_point() else (1,), 3: (1,), 4: (2, 1)}.get(values.dim(), ())
    return next((axis for axis in axes if values.shape[axis] == mask.shape[1]), None)


def _unpadded(tokens: Tensor, is_real: Tensor) -> Tensor:
    """Without a copy, if the padding is at the ends."""
    places = is_real.nonzero()
    first = int(places[0])
    if int(places[-1]) == first + len(places) - 1:
        return tokens[first : first + len(places)]
    return tokens[is_real]


class _Integers:
    """Such as labels. Their error is the share that differ."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._misses = Mean()

    @property
    def has_examples(self) -> bool:
        return bool(self._misses.sums)

    def add(self, wanted: Tensor, found: Tensor, *, are_tokens: bool, is_picture: bool) -> None:
        self._misses.add(float((wanted != found).sum()), wanted.numel())

    def add_wrong(self, size: int) -> None:
        self._misses.add(size, size)

    def metrics(self, is_beside_floats: bool) -> OutputMetrics:
        """Beside floats, which show how close the file is, a few integers that all agree raise no doubt."""
        share = self._misses.value
        bound = share_bound(self._misses)
        metrics = OutputMetrics(self._name, top1=1 - share, error=share, top1_bound=1 - bound, error_bound=bound)
        if is_beside_floats and not share:
            metrics.error_bound = 0.0
        return metrics


class _Floats:
    def __init__(self, name: str) -> None:
        self._name = name
        self._error = RelativeError()
        self._cosine_losses = Mean()
        self._misses = Mean()
        self._divergences = Mean()
        # Single numbers have no direction, so all of them together make one vector.
        self._single_numbers: list[tuple[Tensor, Tensor]] = []
        self._are_distributions = True
        # NaN, infinity or a shape that the source does not have. No mean can make up for that.
        self._is_broken = False
        self.has_examples = False

    def add_wrong(self, size: int) -> None:
        self.has_examples = True
        self._is_broken = True
        self._cosine_losses.add(1, 1)

    def add(self, wanted: Tensor, found: Tensor, *, are_tokens: bool, is_picture: bool) -> None:
        """One example."""
        self.has_examples = True
        if wanted.dim() < 2 or wanted.shape[-1] == 1:
            wanted, found = self._finite(wanted.reshape(-1, 1).double(), found.reshape(-1, 1).double())
            self._error.begin_example()
            self._error.add(wanted, found, is_whole_example=not are_tokens)
            self._single_numbers.append((wanted, found))
            return
        self._error.begin_example()
        for mean in (self._cosine_losses, self._misses, self._divergences):
            mean.add(0.0, 0.0)
        if is_picture:
            self._add_picture(_computable(wanted), _computable(found))
            return
        rows = [values.flatten(0, -2) for values in (wanted, found)]
        step = max(NUMBERS_AT_ONCE // wanted.shape[-1], 1) if are_tokens else len(rows[0])
        for pieces in zip(rows[0].split(step), rows[1].split(step), strict=True):
            wanted, found = map(_computable, pieces)
            self._add_scores(wanted, found)
            wanted, found = self._finite(wanted, found)
            self._add_cosines(wanted, found)
            self._error.add(wanted, found, is_whole_example=not are_tokens)

    def _add_picture(self, wanted: Tensor, found: Tensor) -> None:
        """It has its classes along the channels. Unless it is known to have any, a row is a line of pixels."""
        if wanted.shape[1] > 1:
            self._add_scores(_pixels(wanted), _pixels(found))
        wanted, found = self._finite(wanted, found)
        self._add_cosines(wanted.flatten(1), found.flatten(1))
        if wanted.shape[1] > 1 and self._is_named_as_scores:
            self._error.add(_pixels(wanted), _pixels(found), is_whole_example=True)
        else:
            self._error.add(wanted.flatten(0, -2), found.flatten(0, -2), is_whole_example=True)

    @property
    def _is_named_as_scores(self) -> bool:
        return "logits" in self._name.lower()

    def _finite(self, wanted: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        """Where the source is NaN or infinite, the file must be the same, and the other numbers are compared."""
        if math.isfinite(sum_of_squares(wanted) + sum_of_squares(found)):
            return wanted, found
        is_finite = wanted.isfinite() & found.isfinite()
        is_same = (wanted == found) | (wanted.isnan() & found.isnan())
        if not (is_finite | is_same).all():
            self._is_broken = True
        return wanted.double().nan_to_num(0, 0, 0), found.double().nan_to_num(0, 0, 0)

    def _add_cosines(self, wanted: Tensor, found: Tensor) -> None:
        self._cosine_losses.sums[-1] += float(_cosine_losses(wanted, found).sum())
        self._cosine_losses.weights[-1] += len(wanted)

    def _add_scores(self, wanted: Tensor, found: Tensor) -> None:
        """They are taken for logits, unless the source's are probabilities already."""
        if _are_probabilities(wanted):
            source, file = (scores.nan_to_num(0).clamp_min(SMALLEST_PROBABILITY).log() for scores in (wanted, found))
        else:
            source = wanted.log_softmax(1)
            file = found.log_softmax(1)
            self._are_distributions &= bool(((source[:, 0] - wanted[:, 0]).abs() < 1e-3).all())
        differences = (source - file).nan_to_num_(0, -math.log(SMALLEST_PROBABILITY), 0)
        self._divergences.sums[-1] += float(differences.mul_(source.exp_()).nansum(1).clamp_min(0).sum())
        self._divergences.weights[-1] += len(wanted)
        self._misses.sums[-1] += float((wanted.numpy().argmax(1) != found.numpy().argmax(1)).sum())
        self._misses.weights[-1] += len(wanted)

    def metrics(self) -> OutputMetrics:
        metrics = OutputMetrics(self._name, error=HUGE, error_bound=HUGE)
        if not self._is_broken:
            error = self._error.estimate()
            metrics.error = min(error.value, HUGE)
            metrics.error_bound = min(error.bound, HUGE)
        loss = self._cosine_losses.value
        loss_bound = self._cosine_losses.upper_bound
        if self._single_numbers and not self._cosine_losses.weight:
            wanted, found = (torch.cat(side).T for side in zip(*self._single_numbers, strict=True))
            loss = float(_cosine_losses(wanted, found))
            assert metrics.error is not None and metrics.error_bound is not None
            loss_bound = loss * (metrics.error_bound / metrics.error) ** 2 if metrics.error else loss
        metrics.cosine = 0.0 if self._is_broken else 1 - loss
        metrics.cosine_bound = 0.0 if self._is_broken else max(1 - loss_bound, -1.0)
        if self._misses.weight:
            metrics.is_scores = self._are_distributions or self._is_named_as_scores
            metrics.top1 = 1 - self._misses.value
            metrics.top1_bound = 1 - share_bound(self._misses)
            metrics.kl = self._divergences.value
            metrics.kl_bound = self._divergences.upper_bound
        if self._is_broken and metrics.kl is not None:
            metrics.top1_bound = 0.0
            metrics.kl_bound = HUGE
        return metrics


def _computable(values: Tensor) -> Tensor:
    if values.numel() <= MOST_NUMBERS_IN_FLOAT64 or values.dtype is torch.float64:
        return values.double()
    return values.float()


def _pixels(picture: Tensor) -> Tensor:
    return picture.movedim(1, -1).flatten(0, -2)


def _are_probabilities(rows: Tensor) -> bool:
    return bool(((rows.sum(1) - 1).abs() < 1e-3).all() and (rows >= 0).all())


def _cosine_losses(wanted: Tensor, found: Tensor) -> Tensor:
    """1 less each row's cosine. Taken from the rows' distance, it keeps its digits where they are close."""
    norms = wanted.norm(dim=1).double()
    own_norms = found.norm(dim=1).double()
    distances = (wanted - found).norm(dim=1).double()
    losses = (distances**2 - (norms - own_norms) ** 2) / (2 * norms * own_norms)
    return torch.where(distances == 0, 0.0, losses.nan_to_num(1, 1, 1).clamp(0, 2))
