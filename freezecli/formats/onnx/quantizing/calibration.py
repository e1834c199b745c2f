"""Run the float graph on the calibration inputs, and note what its layers are given."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
import torch
from torch import Tensor

from freezecli.core.model import Sample
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.passes.reading import operand
from freezecli.formats.onnx.quantizing.layers import Kind, Layer
from freezecli.formats.onnx.quantizing.ranges import Histogram, Range

MOST_ROWS = 4096
FEWEST_ROWS = 128
# Of all layers' rows together.
MOST_NUMBERS = 1 << 28


@dataclass
class Seen:
    """A layer's inputs as rows that its matrix multiplies. For a convolution, a row is a window."""

    parts: list[Tensor] = field(default_factory=list)
    # Each input channel's extremes, over all rows and not only those that were kept.
    low: Tensor | None = None
    high: Tensor | None = None

    @property
    def rows(self) -> Tensor | None:
        rows = torch.cat(self.parts) if self.parts else None
        return rows if rows is not None and len(rows) > 1 else None


@dataclass
class Calibration:
    seen: dict[Layer, Seen]
    ranges: dict[str, Range]  # by the name of a value


def calibrate(
    draft: OnnxDraft,
    layers: Sequence[Layer],
    ranged: Sequence[ir.Value],
    samples: Sequence[Sample],
    progress: Callable[[str], None],
) -> Calibration:
    """`ranged` are the values that need a fixed range."""
    seen = {layer: Seen() for layer in layers if layer.is_watched}
    histograms = {str(value.name): Histogram() for value in ranged}
    widths = sum(layer.size // layer.tensor().shape[layer.channel_axis] for layer in seen)
    rows = math.ceil(max(min(MOST_ROWS, MOST_NUMBERS // max(widths, 1)), FEWEST_ROWS) / max(len(samples), 1))
    model, copies = _with_outputs(draft.model, [*histograms, *(str(operand(layer.node).name) for layer in seen)])
    runner, chance = dataclasses.replace(draft, model=model).runner(), torch.Generator().manual_seed(0)
    for number, sample in enumerate(samples, start=1):
        progress(f"quantizing: calibration input {number} of {len(samples)}")
        results = runner.call("forward", sample).values
        values = {name: results[copy].nan_to_num(0, 0, 0) for name, copy in copies.items()}
        for name, histogram in histograms.items():
            histogram.add(values[name])
        for layer, own in seen.items():
            if (x := values[str(operand(layer.node).name)]).numel():
                (_note_rows if layer.kind is Kind.LINEAR else _note_windows)(own, layer, x, rows, chance)
    return Calibration(seen, {name: histogram.best_range() for name, histogram in histograms.items()})


def channel_peaks(draft: OnnxDraft, values: Sequence[ir.Value], samples: Sequence[Sample]) -> dict[ir.Value, Tensor]:
    """The largest magnitude in each channel of each of these activations."""
    model, copies = _with_outputs(draft.model, [str(value.name) for value in values])
    runner, peaks = dataclasses.replace(draft, model=model).runner(), dict[ir.Value, Tensor]()
    for sample in samples:
        results = runner.call("forward", sample).values
        for value in values:
            sizes = results[copies[str(value.name)]].nan_to_num(0, 0, 0).abs().transpose(0, 1).flatten(1)
            earlier = peaks.get(value, sizes.new_zeros(len(sizes)))
            peaks[value] = torch.cat([earlier[:, None], sizes], 1).amax(1)
    return peaks


def _with_outputs(original: ir.Model, names: Sequence[str]) -> tuple[ir.Model, dict[str, str]]:
    model = original.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    copies = {name: f"watched {name}" for name in names}
    for name, copy in copies.items():
        node = ir.node("Identity", [values[name]], outputs=[ir.val(copy, ir.DataType.FLOAT)])
        model.graph.append(node)
        model.graph.outputs.extend(node.outputs)
    return model, copies


def _note_rows(seen: Seen, _: Layer, x: Tensor, count: int, chance: torch.Generator) -> None:
    rows = x.reshape(-1, x.shape[-1])
    low, high = torch.aminmax(rows, dim=0)
    seen.low = low if seen.low is None else torch.minimum(seen.low, low)
    seen.high = high if seen.high is None else torch.maximum(seen.high, high)
    seen.parts.append(rows[torch.randperm(len(rows), generator=chance)[:count].sort().values])


def _note_windows(seen: Seen, layer: Layer, x: Tensor, count: int, chance: torch.Generator) -> None:
    """Windows at any place will do, whatever the stride. A grouped convolution is no single matrix, and gets none."""
    attributes, kernel = layer.node.attributes, layer.tensor().shape[2:]
    if (attributes.get_int("group") or 1) > 1 or set(attributes.get_ints("dilations") or [1]) != {1}:
        return
    windows = torch.nn.functional.pad(x, [size // 2 for size in reversed(kernel) for _ in range(2)])
    for axis, size in enumerate(kernel, start=2):
        windows = windows.unfold(axis, size, 1)
    windows = windows.movedim(1, x.dim() - 1)
    places = windows.shape[: x.dim() - 1]
    chosen = torch.randperm(places.numel(), generator=chance)[:count].sort().values
    seen.parts.append(windows[torch.unravel_index(chosen, places)].flatten(1))
