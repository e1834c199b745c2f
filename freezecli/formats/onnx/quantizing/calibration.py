"""Note what layers are given when the float graph runs on the calibration inputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from freezecli.formats.onnx.quantizing.layers import Kind, Layer
from freezecli.formats.onnx.quantizing.pieces import MOST_ROWS

# The experts of a mixture divide their rows among them.
MOST_ROWS_OF_EXPERTS = 4 * MOST_ROWS


@dataclass
class Seen:
    """A layer's inputs as rows that its matrix multiplies. For a convolution, a row is a window."""

    parts: list[Tensor] = field(default_factory=list)
    # For experts: whose each row is.
    owners: list[Tensor] = field(default_factory=list)
    # Each input channel's lowest and highest, over all rows and not only those that were kept.
    extremes: Tensor | None = None

    @functools.cached_property
    def rows(self) -> Tensor | None:
        if sum(map(len, self.parts)) < 2:
            return None
        rows = torch.cat(self.parts)
        self.parts.clear()
        return rows


def in_groups(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Linear layers that read one input, as a query, a key and a value do, are fitted to it together."""
    groups: dict[object, list[Layer]] = {}
    for layer in layers:
        is_joined = layer.kind is Kind.LINEAR and layer.watched and not layer.is_shared
        groups.setdefault(layer.watched[0] if is_joined else layer, []).append(layer)
    return list(groups.values())


class Watcher:
    """Keeps a seeded sample of the rows of one group."""

    def __init__(self, group: Sequence[Layer]) -> None:
        self.group = group
        self.seen = Seen()
        self._layer = group[0]
        self._chance = torch.Generator().manual_seed(0)

    def note(self, values: Mapping[str, Tensor], is_real: Tensor | None, share: float) -> None:
        """`is_real` is false at the sample's padding. `share` is the part of all rows that this sample may give."""
        given = [values[str(value.name)] for value in self._layer.watched]
        if not given or not given[0].numel():
            return
        x = given[0].nan_to_num(0, 0, 0)
        if self._layer.kind is Kind.EXPERTS:
            chosen = self._choose(len(x), share * MOST_ROWS_OF_EXPERTS)
            self.seen.parts.append(x[chosen])
            self.seen.owners.append(given[1][chosen])
        elif self._layer.kind is Kind.LINEAR:
            self._note_rows(_real_rows(x, is_real), share * MOST_ROWS)
        else:
            self._note_windows(x, share * MOST_ROWS)

    def _choose(self, count: int, most: float) -> Tensor:
        return torch.randperm(count, generator=self._chance)[: int(most) + 1].sort().values

    def _note_rows(self, rows: Tensor, most: float) -> None:
        if not len(rows):
            return
        extremes = torch.stack([rows.amin(0), rows.amax(0)])
        if self.seen.extremes is not None:
            both = torch.cat([self.seen.extremes, extremes])
            extremes = torch.stack([both.amin(0), both.amax(0)])
        self.seen.extremes = extremes
        self.seen.parts.append(rows[self._choose(len(rows), most)] if len(rows) > most else rows)

    def _note_windows(self, x: Tensor, most: float) -> None:
        """Windows at any place will do, whatever the stride. A grouped convolution is no one matrix, and gets none."""
        attributes = self._layer.node.attributes
        kernel = self._layer.shape[2:]
        if (attributes.get_int("group") or 1) > 1 or set(attributes.get_ints("dilations") or [1]) != {1}:
            return
        windows = torch.nn.functional.pad(x, [size // 2 for size in reversed(kernel) for _ in range(2)])
        for axis, size in enumerate(kernel, start=2):
            windows = windows.unfold(axis, size, 1)
        windows = windows.movedim(1, x.dim() - 1)
        places = windows.shape[: x.dim() - 1]
        self.seen.parts.append(windows[torch.unravel_index(self._choose(places.numel(), most), places)].flatten(1))


def _real_rows(x: Tensor, is_real: Tensor | None) -> Tensor:
    """Padding is left out where the input has a row for each token."""
    rows = x.reshape(-1, x.shape[-1])
    if is_real is None or is_real.all():
        return rows
    if x.shape[:-1] in (is_real.shape, (is_real.numel(),)):
        return rows[is_real.flatten()]
    if x.shape[:-1] == is_real.t().shape:
        return rows[is_real.t().flatten()]
    return rows


def channel_peaks(x: Tensor, earlier: Tensor | None) -> Tensor:
    """The largest magnitude in each channel of a convolution's activations, in this call or an earlier one."""
    sizes = x.nan_to_num(0, 0, 0).abs().transpose(0, 1).flatten(1)
    if earlier is None:
        earlier = sizes.new_zeros(len(sizes))
    return torch.cat([earlier[:, None], sizes], 1).amax(1)
