"""Turn a whole weight into codes, some channels at a time, and leave them on disk."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from freezecli.base.mapping import release_pages
from freezecli.formats.onnx.passes.reading import optional_input
from freezecli.formats.onnx.quantizing import rounding
from freezecli.formats.onnx.quantizing.calibration import Seen
from freezecli.formats.onnx.quantizing.compensation import Compensation
from freezecli.formats.onnx.quantizing.conditioning import importance
from freezecli.formats.onnx.quantizing.layers import Kind, Layer, as_tensor
from freezecli.formats.onnx.quantizing.rounding import Grid
from freezecli.formats.onnx.quantizing.schemes import Form, Intake, Scheme, block_of
from freezecli.formats.onnx.quantizing.shelving import shelved

NUMBERS_AT_ONCE = 1 << 23
LARGEST_BIAS_CODE = 2**30
# With fewer rows than this for each input, an expert's are too few to say how its inputs go together.
FEWEST_ROWS_FOR_EACH_INPUT = 0.25


def encode(layer: Layer, form: Form, intake: Intake, folder: Path, compensation: Compensation | None = None) -> Scheme:
    if layer.kind is Kind.EXPERTS:
        return encode_experts(layer, form, Seen(), folder)
    matrix = layer.matrix()
    codes = torch.empty(matrix.shape, dtype=torch.int8)
    grids = []
    step = max(NUMBERS_AT_ONCE // len(matrix), 1)
    for start in range(0, matrix.shape[1], step):
        channels = slice(start, start + step)
        weight = intake.conditioning.weight(matrix[:, channels])
        grid = grid_for(layer, form, weight, intake, channels, compensation.energies if compensation else None)
        codes[:, channels] = compensation.encode(weight, grid) if compensation else grid.encode(weight)
        grids.append(grid)
        release_pages()
    return Scheme(form, _joined(grids, folder), shelved(codes, folder), intake)


def _joined(grids: Sequence[Grid], folder: Path) -> Grid:
    scales = shelved(torch.cat([grid.scales for grid in grids], 1), folder)
    zeros = [grid.zeros for grid in grids if grid.zeros is not None]
    return dataclasses.replace(grids[0], scales=scales, zeros=shelved(torch.cat(zeros, 1), folder) if zeros else None)


def grid_for(
    layer: Layer, form: Form, weight: Tensor, intake: Intake, channels: slice, energies: Tensor | None = None
) -> Grid:
    """`weight` holds these channels of the layer's matrix."""
    if form is Form.INT4:
        # The kernels for experts take zero points on a CPU only.
        return rounding.int4_grid(weight, energies, has_zeros=layer.kind is not Kind.EXPERTS)
    if form is Form.INT8_BLOCKS:
        return rounding.int8_block_grid(weight, block_of(layer, form))
    if layer.is_shared:
        return rounding.channel_grid(weight, rounding.LARGEST_MULTIPLIED)
    if form is Form.WEIGHTS:
        return rounding.channel_grid(weight, rounding.LARGEST_STORED)
    largest = rounding.LARGEST_MULTIPLIED
    least_scale = None
    if layer.kind is Kind.CONVOLUTION:
        if intake.range and (bias := optional_input(layer.node, 2)):
            least_scale = as_tensor(bias)[channels].abs() / (intake.range.scale * LARGEST_BIAS_CODE)
        # A depthwise convolution's kernel widens each product at once.
        if layer.shape[1] == 1 and layer.node.attributes.get_int("group") == layer.shape[0] > 1:
            largest = rounding.LARGEST_STORED
    return rounding.channel_grid(weight, largest, may_clip=True, least_scale=least_scale)


def encode_experts(layer: Layer, form: Form, seen: Seen, folder: Path) -> Scheme:
    """Each expert is fitted to the rows that it was given."""
    rows = seen.rows if form is Form.INT4 else None
    if rows is not None:
        rows = rows * importance(rows).sqrt()
    codes = torch.empty(layer.shape, dtype=torch.int8)
    grids = []
    for expert, matrix in enumerate(layer.tensor()):
        weight = matrix.contiguous()
        compensation = None
        energies = None
        if rows is not None:
            own = rows[torch.cat(seen.owners) == expert]
            energies = own.square().sum(0)
            energies += energies.mean().clamp_min(rounding.SMALLEST_SCALE)
            if len(own) >= FEWEST_ROWS_FOR_EACH_INPUT * layer.width:
                compensation = Compensation(own)
                energies = compensation.energies
        grid = grid_for(layer, form, weight, Intake(), slice(None), energies)
        codes[expert] = compensation.encode(weight, grid) if compensation else grid.encode(weight)
        grids.append(grid)
        release_pages()
    scales = shelved(torch.stack([grid.scales for grid in grids]), folder)
    return Scheme(form, dataclasses.replace(grids[0], scales=scales), shelved(codes, folder), Intake())
