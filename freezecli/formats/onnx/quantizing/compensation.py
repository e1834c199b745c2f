"""Round a weight row by row, and let later rows make up for the error on known inputs (GPTQ, Frantar et al. 2022)."""

import math
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from freezecli.formats.onnx.quantizing.rounding import SMALLEST_SCALE, Grid

# As a share of the inputs' mean energy. It keeps the fit from trusting directions that calibration hardly saw.
DAMPING = 0.15
# A span takes the square of its width in memory. Wider layers are fitted in several, each by itself.
WIDEST_SPAN = 4096
ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class _Span:
    # The weight's rows, from the quietest input. They are rounded from the end, so that the loudest have most others
    # to make up for them.
    rows: Tensor
    # How far each row moves for an error in each later one.
    responses: Tensor


class Compensation:
    """It depends on the inputs alone, and so serves all layers that read them."""

    def __init__(self, inputs: Tensor) -> None:
        """The inputs are overwritten. Each copy of them, or of their products, is tens of megabytes."""
        width = inputs.shape[1]
        # For each row of the weight, the energy of its input that the others cannot stand in for.
        self.energies = torch.empty(width)
        self._spans = []
        low, high = torch.aminmax(inputs)
        inputs /= torch.maximum(-low, high).clamp_min(SMALLEST_SCALE)
        for rows in torch.arange(width).tensor_split(math.ceil(width / WIDEST_SPAN)):
            part = inputs[:, int(rows[0]) : int(rows[-1]) + 1]
            order = _sort_by_energy(part)
            factor = _factor(part)
            diagonal = factor.diagonal().clone()
            self.energies[rows[order]] = diagonal.square()
            self._spans.append(_Span(rows[order], factor.div_(diagonal).t().contiguous()))

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        codes = torch.empty(weight.shape, dtype=torch.int8)
        for span in self._spans:
            errors = torch.empty(len(span.rows), weight.shape[1])
            for end in range(len(span.rows), 0, -ROWS_AT_ONCE):
                start = max(end - ROWS_AT_ONCE, 0)
                rows = span.rows[start:end]
                errors[start:end] = weight[rows]
                wanted = torch.addmm(errors[start:end], span.responses[start:end, end:], errors[end:])
                responses = span.responses[start:end, start:end]
                codes[rows] = _encode_rows(wanted, errors[start:end], responses, grid, rows // grid.block)
        return codes


def _sort_by_energy(inputs: Tensor) -> Tensor:
    """Reorder the columns in place, the quietest first, and return their order."""
    columns = inputs.numpy()
    order = numpy.einsum("ij,ij->j", columns, columns).argsort(kind="stable")
    for start in range(0, len(columns), ROWS_AT_ONCE):
        block = columns[start : start + ROWS_AT_ONCE]
        block[:] = block.take(order, 1)
    return torch.from_numpy(order)


def _factor(inputs: Tensor) -> Tensor:
    """The Cholesky factor of the inputs' products. It takes their place, column by column as LAPACK has it."""
    columns = inputs.numpy()
    products = torch.from_numpy(columns.T @ columns).t()  # numpy sees that it is symmetric, and computes only half
    products /= products.diagonal().mean().clamp_min(SMALLEST_SCALE)
    products.diagonal().add_(DAMPING)
    has_failed = torch.empty((), dtype=torch.int32)
    torch.linalg.cholesky_ex(products, out=(products, has_failed))
    return torch.eye(len(products)) if has_failed else products


def _encode_rows(wanted: Tensor, remainders: Tensor, responses: Tensor, grid: Grid, blocks: Tensor) -> Tensor:
    """`remainders` holds the weight's rows, and is left with their errors. A call costs less in numpy than in torch."""
    zeros = torch.zeros(()) if grid.zeros is None else grid.zeros[blocks].float()
    lowest = (grid.lowest - zeros).expand_as(wanted).numpy()
    highest = (grid.highest - zeros).expand_as(wanted).numpy()
    scales = grid.scales[blocks].numpy()
    steps = wanted.numpy()
    errors = remainders.numpy()
    moves = responses.numpy()
    with numpy.errstate(all="ignore"):
        for row in reversed(range(len(steps))):
            own = steps[row]
            own += moves[row, row + 1 :] @ errors[row + 1 :]
            own /= scales[row]
            numpy.rint(own, out=own)
            numpy.maximum(own, lowest[row], out=own)
            numpy.minimum(own, highest[row], out=own)
            errors[row] -= own * scales[row]
    return wanted.add_(zeros).to(torch.int8)
