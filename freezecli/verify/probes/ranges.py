"""The range of each column of the given inputs. Half precision is held only to calls that stay within it."""

import torch
from torch import Tensor

from freezecli.core.model import FreeAxes, Sample


class Ranges:
    """A column is one position along a fixed axis: a feature of a table, or a channel of a picture."""

    def __init__(self, sample: Sample, free_axes: FreeAxes) -> None:
        self._limits: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for name, value in sample.items():
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel() and value.dim():
                fixed = [axis for axis in range(value.dim()) if axis not in free_axes.get(name, {})]
                self._limits[name] = [_limits_along(value, axis) for axis in [None, *fixed]]

    def clamped(self, sample: Sample) -> Sample:
        """The sample with each float moved into the range of its columns. Tensors that lie there stay the same."""
        return {name: self._clamped(name, value) for name, value in sample.items()}

    def hold(self, sample: Sample) -> bool:
        return all(self._clamped(name, value) is value for name, value in sample.items())

    def _clamped(self, name: str, value: Tensor) -> Tensor:
        for low, high in self._limits.get(name, ()):
            if bool(((value < low) | (value > high)).any()):
                value = torch.clamp(value, low, high)
        return value


def _limits_along(value: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    others = [other for other in range(value.dim()) if other != axis]
    numbers = value.masked_fill(value.isnan(), 0)
    if not others:
        return numbers, numbers
    return numbers.amin(others, keepdim=True), numbers.amax(others, keepdim=True)
