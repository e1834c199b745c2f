"""`torch.linalg`, computed in float64. Where torch raises on a singular matrix, the file gives infinities or NaN."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import pytree
from freezecli.formats.exported import _torch
from freezecli.formats.onnx.operators import factorizations
from freezecli.formats.onnx.operators.factorizations import identity, positions, substituted, with_batch_of
from freezecli.formats.onnx.operators.loops import over_rows
from freezecli.formats.onnx.operators.tools import NoForm, being_traced, number

TAYLOR_TERMS = 14
MOST_SQUARINGS = 64
ARBITRARY_SIGNS = "rounding decides the signs of its vectors, so only its values can be translated"


def _in_doubles(function: Callable[..., Any]) -> Callable[..., Any]:
    def form(*args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype.is_complex:
            return NotImplemented

        def cast(wanted: torch.dtype, values: Any) -> Any:
            return pytree.tree_map_only(Tensor, lambda x: x.to(wanted) if x.is_floating_point() else x, values)

        return cast(dtype, function(*cast(torch.float64, args), **cast(torch.float64, kwargs)))

    return form


def _first_zero(factors: Tensor) -> Tensor:
    """LAPACK's `info`: the place of the first zero pivot, counted from 1, or 0."""
    is_zero = factors.diagonal(0, -2, -1) == 0
    return torch.where(is_zero.any(-1), is_zero.int().argmax(-1) + 1, 0).int()


def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    factors, swaps = factorizations.lower_upper(a)
    return factors, (swaps + 1).int(), _first_zero(factors)


def _lu_unpack(factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    (rows, columns), size, nothing = positions(factors), torch.sym_min(*factors.shape[-2:]), factors.new_zeros(0)
    order = factorizations.permuted(identity(factors.shape[-2], factors), pivots.long() - 1).mT
    lower = torch.where(rows > columns, factors, (rows == columns).to(factors.dtype)).narrow(-1, 0, size)
    upper = factors.where(rows <= columns, 0).narrow(-2, 0, size)
    return order if unpack_pivots else nothing, *((lower, upper) if unpack_data else (nothing, nothing))


def _lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(factors, pivots, b.mT, adjoint=not adjoint).mT
    if adjoint:
        solved = substituted(factors.mT, substituted(factors.mT, b, upper=False), upper=True, unit=True)
        return _lu_unpack(factors, pivots)[0] @ solved  # type: ignore[no-any-return]
    swapped = factorizations.permuted(with_batch_of(b, factors), pivots.long() - 1)
    return substituted(factors, substituted(factors, swapped, upper=False, unit=True), upper=True)


def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    has_rows_of_a = all(_torch.is_known(ours == theirs) for ours, theirs in zip(b.shape, a.shape, strict=False))
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and has_rows_of_a)
    factors, pivots, info = _lu_factor(a)
    x = _lu_solve(factors, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0] if is_vector else x, factors, pivots, info


def _inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factors, pivots, info = _lu_factor(a)
    return _lu_solve(factors, pivots, identity(a.shape[-1], a)), info


def _log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    factors, pivots, _ = _lu_factor(a)
    diagonal = factors.diagonal(0, -2, -1)
    flips = (pivots != torch.arange(a.shape[-1], device=a.device) + 1).sum(-1) + (diagonal < 0).sum(-1)
    sign = torch.where((diagonal == 0).any(-1), 0, 1 - flips % 2 * 2).to(a.dtype)
    return sign, diagonal.abs().log().sum(-1), factors, pivots


def _determinant(a: Tensor) -> tuple[Tensor, ...]:
    sign, _, factors, pivots = _log_determinant(a)
    return sign * factors.diagonal(0, -2, -1).abs().prod(-1), factors, pivots


def _logarithm_of_determinant(a: Tensor) -> Tensor:
    sign, logarithm, *_ = _log_determinant(a)
    return torch.where(sign < 0, torch.nan, logarithm)


def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if left:
        return substituted(a, b, upper=upper, unit=unitriangular)
    return substituted(a.mT, b.mT, upper=not upper, unit=unitriangular).mT


def _triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    return substituted(a.mT if transpose else a, b, upper=upper != transpose, unit=unit), with_batch_of(a, b)


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factor, failure = factorizations.cholesky(a.mT if upper else a)
    return factor.mT if upper else factor, failure.int()


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return substituted(lower.mT, substituted(lower, b, upper=False), upper=True)


def _householder_product(packed: Tensor, factors: Tensor) -> Tensor:
    return factorizations.reflected(packed, factors, identity(packed.shape[-2], packed).narrow(-1, 0, packed.shape[-1]))


def _times_q(packed: Tensor, factors: Tensor, b: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if left:
        return factorizations.reflected(packed, factors, b, transposed=transpose)
    return factorizations.reflected(packed, factors, b.mT, transposed=not transpose).mT


def _is_tall(a: Tensor) -> bool:
    """Jacobi's method is quicker on the side that has fewer rows. It is right on either."""
    return not _torch.is_known(a.shape[-2] <= a.shape[-1])


def _singular_values(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, **_: Any) -> Any:
    if compute_uv and not being_traced().reads_only(1):
        raise NoForm(ARBITRARY_SIGNS)
    rows = factorizations.orthogonalized(a.mT if _is_tall(a) else a)[0]
    values = rows.square().sum(-1).sqrt().sort(-1, descending=True).values
    return a.new_zeros(0), values.narrow(-1, 0, torch.sym_min(*a.shape[-2:])), a.new_zeros(0)


def _symmetric(a: Tensor, triangle: str) -> Tensor:
    rows, columns = positions(a)
    return torch.where(rows >= columns if triangle.upper() == "L" else rows <= columns, a, a.mT)


def _eigenvalues(a: Tensor, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    """Shifted so that none is negative, they are the singular values."""
    if compute_v and not being_traced().reads_only(0):
        raise NoForm(ARBITRARY_SIGNS)
    a = _symmetric(a, UPLO)
    shift = a.square().sum((-2, -1), keepdim=True).sqrt()
    shifted = _singular_values(a + shift * identity(a.shape[-1], a), compute_uv=False)[1]
    return shifted.flip(-1) - shift[..., 0], a.new_zeros(0)


def _pseudoinverse(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    if a.is_complex():
        return NotImplemented
    wide = (_symmetric(a, "L") if hermitian else a).double()
    rows, rotation = factorizations.orthogonalized(wide.mT if _is_tall(a) else wide)
    squares = rows.square().sum(-1)
    least = wide.new_zeros(()) if atol is None else atol.double()
    usual = torch.finfo(a.dtype).eps * number(torch.sym_max(*a.shape[-2:]), torch.float64, a)
    share = usual.where(least <= 0, 0) if rtol is None else rtol.double()
    is_kept = squares.sqrt() > least[..., None].maximum(share[..., None] * squares.amax(-1, keepdim=True).sqrt())
    inverse = (rows * torch.where(is_kept, 1 / squares, 0)[..., None]).mT @ rotation
    return (inverse.mT if _is_tall(a) else inverse).to(a.dtype)


def _exponential(matrix: Tensor) -> Any:
    """Taylor's series of the matrix halved until it is small, squared as often. That overflows as torch's does."""
    if matrix.is_complex():
        return NotImplemented
    a = matrix.double()
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = (norm.log2().ceil() + 1).nan_to_num(0).clamp(0, MOST_SQUARINGS)
    small, result = a / 2**halvings, identity(a.shape[-1], a)
    for term in range(TAYLOR_TERMS, 0, -1):
        result = identity(a.shape[-1], a) + small @ result / term

    def square(result: Tensor, turn: Tensor, halvings: Tensor) -> list[Tensor]:
        return [torch.where(turn < halvings, result @ result, result)]

    turns = (torch.arange(MOST_SQUARINGS, device=a.device) < halvings.max()).nonzero().flatten()
    return over_rows(square, [result.to(matrix.dtype)], [turns], halvings)[0]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linalg_lu_factor_ex": _lu_factor,
    "linalg_lu": lambda a, pivot=True: _lu_unpack(*_lu_factor(a)[:2]),
    "lu_unpack": _lu_unpack,
    "linalg_lu_solve": _lu_solve,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "_linalg_slogdet": _log_determinant,
    "_linalg_det": _determinant,
    "logdet": _logarithm_of_determinant,
    "linalg_solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: _cholesky(a, upper)[0],
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(identity(factor.shape[-1], factor), factor, upper),
    "linalg_householder_product": _householder_product,
    "ormqr": _times_q,
    "_linalg_svd": _singular_values,
    "_linalg_eigh": _eigenvalues,
    **dict.fromkeys(("linalg_det", "det"), lambda a: _determinant(a)[0]),
}


def _matrix_power(a: Tensor, n: int) -> Any:
    """torch's decomposition loses the batch for a power of 0."""
    return NotImplemented if n else torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand(a.shape)


FORMS = {
    **{f"{name}.default": _in_doubles(function) for name, function in FUNCTIONS.items()},
    **dict.fromkeys(("matrix_power.default", "linalg_matrix_power.default"), _matrix_power),
    "linalg_matrix_exp.default": _exponential,
    "linalg_pinv.atol_rtol_tensor": _pseudoinverse,
    "_linalg_check_errors": lambda *_, **__: None,
}
