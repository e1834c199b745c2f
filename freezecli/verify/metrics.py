"""How close a lossy file's results are to its source's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from freezecli.core.model import Decoder
from freezecli.core.results import Results
from freezecli.report.data import OutputMetrics

# From this rank on, a result is taken for pictures, whose last axis is no vector of features.
PICTURE_RANK = 4
SMALLEST_PROBABILITY = 1e-12
# A vocabulary's logits take several times as long whole as in pieces that fit the processor's cache.
NUMBERS_AT_ONCE = 1 << 15


def measure(
    expected: Sequence[Results], actual: Sequence[Results], decoder: Decoder | None = None
) -> list[OutputMetrics]:
    """Each output's means over all rows of all calls. A decoder's cache has none, nor has what is always empty."""
    cache_outputs = decoder.cache_outputs if decoder else frozenset()
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for source, file in zip(expected, actual, strict=True):
        names = source.values if source.values.keys() == file.values.keys() else file.values
        for (name, wanted), own_name in zip(source.values.items(), names, strict=True):
            wanted, found = torch.as_tensor(wanted), torch.as_tensor(file.values[own_name])
            if (wanted.numel() or found.numel()) and name not in cache_outputs:
                pairs.setdefault(name, []).append((wanted, found))
    return [_measure_output(name, own) for name, own in pairs.items()]


def _measure_output(name: str, pairs: list[tuple[Tensor, Tensor]]) -> OutputMetrics:
    first = pairs[0][0]
    alike = [(wanted, found) for wanted, found in pairs if wanted.shape == found.shape]
    # A call whose result has another shape, as when a detector finds another number of things, counts as all wrong.
    share = len(alike) / len(pairs)
    if not first.is_floating_point():
        agreement = _mean([(wanted == found).flatten() for wanted, found in alike])
        return OutputMetrics(name, top1=share * agreement)
    if alike and (first.dim() < 2 or first.shape[-1] == 1):
        # Single numbers have no direction, so all of them together make one vector.
        wanted, found = (torch.cat([pair[side].flatten() for pair in alike])[None] for side in (0, 1))
        alike = [(wanted, found)]
    metrics = OutputMetrics(name, cosine=share * _mean([_cosines(wanted, found) for wanted, found in alike]))
    if first.dim() and first.shape[-1] > 1 and share == 1:
        # Pictures have their classes along the channels.
        axis = 1 if first.dim() >= PICTURE_RANK else -1
        metrics.top1 = _mean([(wanted.argmax(axis) == found.argmax(axis)).flatten() for wanted, found in pairs])
        metrics.kl = _mean([_divergences(wanted, found, axis) for wanted, found in pairs])
    return metrics


def _mean(parts: list[Tensor]) -> float:
    return float(torch.cat(parts).double().mean()) if parts else 0.0


def _row_by_row(metric: Callable[[Tensor, Tensor], Tensor], wanted: Tensor, found: Tensor) -> Tensor:
    rows = max(NUMBERS_AT_ONCE // max(wanted.shape[1], 1), 1)
    return torch.cat([metric(*pieces) for pieces in zip(wanted.split(rows), found.split(rows), strict=True)])


def _cosines(wanted: Tensor, found: Tensor) -> Tensor:
    matrices = (each.flatten(1) if each.dim() >= PICTURE_RANK else each.flatten(0, -2) for each in (wanted, found))
    return _row_by_row(_cosines_of_rows, *matrices)


def _cosines_of_rows(wanted: Tensor, found: Tensor) -> Tensor:
    """Where the source is NaN or infinite, the file must be the same, and the other numbers are compared."""
    is_same = (wanted == found) | (wanted.isnan() & found.isnan())
    is_comparable = (is_same | (wanted.isfinite() & found.isfinite())).all(1)
    wanted, found = (each.double().nan_to_num(0, 0, 0) for each in (wanted, found))
    cosines = torch.cosine_similarity(wanted, found, dim=1, eps=torch.finfo(torch.float64).tiny).clamp(-1, 1)
    return torch.where(is_same.all(1), 1.0, cosines * is_comparable)


def _divergences(wanted: Tensor, found: Tensor, axis: int) -> Tensor:
    """The results are taken for logits, unless the source's are probabilities already."""
    are_probabilities = bool((wanted >= 0).all() and ((wanted.sum(axis) - 1).abs() < 1e-3).all())

    def of_rows(*scores: Tensor) -> Tensor:
        chances = (each.double() if are_probabilities else each.double().softmax(1) for each in scores)
        source, file = (each.nan_to_num(0).clamp_min(SMALLEST_PROBABILITY) for each in chances)
        return (source * (source / file).log()).sum(1).clamp_min(0)

    return _row_by_row(of_rows, *(each.movedim(axis, -1).reshape(-1, each.shape[axis]) for each in (wanted, found)))
