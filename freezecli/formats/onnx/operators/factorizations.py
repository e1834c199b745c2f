"""Factorizations of batches of matrices, a column at each turn of a loop. They pivot as LAPACK does."""

import torch
from torch import Tensor

from freezecli.formats.onnx.operators.loops import over_rows, repeated
from freezecli.formats.onnx.operators.tools import number

# Jacobi's method squares its error with each sweep, once that is small.
SWEEPS = 12


def row(a: Tensor, index: Tensor) -> Tensor:
    return a.index_select(-2, index[None])


def column(a: Tensor, index: Tensor) -> Tensor:
    return a.index_select(-1, index[None])


def positions(a: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each row and of each column, in shapes that broadcast with the matrix."""
    return torch.arange(a.shape[-2], device=a.device)[:, None], torch.arange(a.shape[-1], device=a.device)


def identity(size: int, like: Tensor) -> Tensor:
    steps = torch.arange(size, device=like.device)
    return (steps[:, None] == steps).to(like.dtype).expand(*like.shape[:-2], size, size)


def _swapped(a: Tensor, first: Tensor, second: Tensor) -> Tensor:
    rows = positions(a)[0]
    return a.gather(-2, torch.where(rows == first, second, torch.where(rows == second, first, rows)).expand(a.shape))


def lower_upper(a: Tensor) -> tuple[Tensor, Tensor]:
    """L below the diagonal and U from it on, and the row that each row was swapped with."""

    def eliminate(a: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = positions(a)
        largest = torch.where(rows >= k, column(a, k).abs(), -1).argmax(-2, keepdim=True)
        a = _swapped(a, k, largest)
        pivot = column(row(a, k), k)
        factors = column(a, k) / pivot.where(pivot != 0, 1)
        below = torch.where(columns == k, factors, a - factors * row(a, k))
        return torch.where((rows > k) & (columns >= k), below, a), largest[..., 0, 0]

    factors, swaps = repeated(torch.sym_min(*a.shape[-2:]), eliminate, [a])
    return factors, swaps.movedim(0, -1)


def permuted(b: Tensor, swaps: Tensor) -> Tensor:
    """The rows of `b`, swapped as `lower_upper` swapped those of its matrix."""

    def swap(b: Tensor, k: Tensor, other: Tensor) -> list[Tensor]:
        return [_swapped(b, k, other[..., None, None])]

    return over_rows(swap, [b], [torch.arange(swaps.shape[-1], device=b.device), swaps.movedim(-1, 0)])[0]


def substituted(a: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    """The solution of `a x = b`, reading only one triangle of `a`."""

    def solve_row(x: Tensor, turn: Tensor, a: Tensor) -> list[Tensor]:
        rows = positions(x)[0]
        k = number(x.shape[-2] - 1, torch.int64, x) - turn if upper else turn
        solved = row(x, k) if unit else row(x, k) / column(row(a, k), k)
        pending = torch.where(rows < k if upper else rows > k, x - column(a, k) * solved, x)
        return [torch.where(rows == k, solved, pending)]

    return repeated(a.shape[-1], solve_row, [with_batch_of(b, a)], a)[0]


def with_batch_of(b: Tensor, a: Tensor) -> Tensor:
    return b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])


def cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor, and the order of the first minor that is not positive, or 0. The work stops at that one."""

    def next_column(a: Tensor, failure: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = positions(a)
        done = a.where(columns < k, 0)
        rest = column(a, k) - done @ row(done, k).mT
        pivot = row(rest, k)
        new = torch.where(pivot > 0, rest / pivot.sqrt(), torch.where(rows == k, pivot, column(a, k)))
        a = torch.where((columns == k) & (rows >= k) & (failure == 0), new, a)
        return a, torch.where((failure == 0) & ~(pivot > 0), k + 1, failure)

    rows, columns = positions(a)
    no_failure = a.new_zeros(*a.shape[:-2], 1, 1, dtype=torch.int64)
    factor, failure = repeated(a.shape[-1], next_column, [a.where(rows >= columns, 0), no_failure])
    return factor, failure[..., 0, 0]


def reflected(packed: Tensor, factors: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    """The product of `b` with the Q that Householder's vectors describe, which lie below the diagonal."""

    def apply(b: Tensor, k: Tensor, factor: Tensor, packed: Tensor) -> list[Tensor]:
        rows = positions(packed)[0]
        vector = torch.where(rows == k, 1, column(packed, k).where(rows > k, 0))
        return [b - factor[..., None, None] * vector * (vector.mT @ b)]

    sequences = [torch.arange(factors.shape[-1], device=b.device), factors.movedim(-1, 0)]
    return over_rows(apply, [b], sequences if transposed else [each.flip(0) for each in sequences], packed)[0]


def orthogonalized(a: Tensor) -> tuple[Tensor, Tensor]:
    """`R a`, whose rows are orthogonal, and that rotation R. Their lengths are the singular values.

    This is Jacobi's one-sided method. Each turn rotates every row with one other, paired as in a round robin.
    """
    count = a.shape[-2]
    half = (count + 1) // 2

    def padded(matrix: Tensor) -> Tensor:
        return torch.cat([matrix, matrix.new_zeros(*matrix.shape[:-2], 2 * half - count, matrix.shape[-1])], -2)

    def rotate(rows: Tensor, rotation: Tensor, _: Tensor, partners: Tensor, onward: Tensor) -> list[Tensor]:
        others = rows.index_select(-2, partners)
        squares, product = (each.sum(-1, keepdim=True) for each in (rows * rows, rows * others))
        gap = squares - squares.index_select(-2, partners)
        # The two rows of a pair must turn in opposite directions, also when they are equally long.
        is_first = (torch.arange(partners.shape[0], device=rows.device) < partners)[:, None]
        root = (gap * gap + 4 * product * product).sqrt()
        away = torch.where((gap > 0) | ((gap == 0) & is_first), gap + root, gap - root)
        tangent = torch.where(product == 0, 0, 2 * product / away)
        turned = ((each + tangent * each.index_select(-2, partners)) for each in (rows, rotation))
        return [(each / (1 + tangent * tangent).sqrt()).index_select(-2, onward) for each in turned]

    seats, circle = torch.arange(2 * half, device=a.device), 2 * half - 1
    onward = torch.where(seats == 0, 0, seats % number(circle, torch.int64, a) + 1)
    turned = repeated(SWEEPS * circle, rotate, [padded(a), padded(identity(count, a))], seats.flip(0), onward)
    # After whole rounds every row is back in its seat, and a row of padding is still zero.
    return turned[0].narrow(-2, 0, count), turned[1].narrow(-2, 0, count)
