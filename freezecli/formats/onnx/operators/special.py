"""The special functions of statistics and physics, computed in float64 from series and quadratures."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx.operators.elementary import log1p
from freezecli.formats.onnx.operators.loops import repeated
from freezecli.formats.onnx.operators.tools import promoted, table

# B2, B4 and so on.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# Asymptotic series are taken this far up, and the recurrence leads back down.
SHIFT = 12
# The spacing and the number of the midpoints for erfcx. The error is about exp(-(π / spacing)²).
SPACING, MIDPOINTS = 0.5, 13
NEWTON_STEPS = 5
# Bessel functions are integrals over this many angles up to a size, and Hankel's expansion beyond it.
ANGLES, LARGEST_INTEGRATED, HANKEL_TERMS = 32, 25, 14


def in_doubles(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def form(*operands: Any) -> Any:
        tensors = promoted(*operands, to_float=True)
        if tensors[0].is_complex():
            return NotImplemented
        return function(*(each.double() for each in tensors)).to(tensors[0].dtype)

    return form


def _table(values: Iterable[float], beside: Tensor) -> Tensor:
    return table(values, torch.float64, beside)


def polynomial(x: Tensor, coefficients: Iterable[float]) -> Tensor:
    """The lowest power first."""
    *lower, highest = coefficients
    total = x * highest
    for coefficient in reversed(lower[1:]):
        total = (total + coefficient) * x
    return total + lower[0]


def _below_shift(x: Tensor) -> Tensor:
    """x, x + 1 and so on along a new last axis."""
    return x[..., None] + _table(range(SHIFT), x)


def _log_gamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    far = z + SHIFT
    series = polynomial(1 / (far * far), (b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1))) / far
    direct = (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2 + series - _below_shift(z).log().sum(-1)
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - direct
    return torch.where(x.isinf(), math.inf, torch.where(x < 0, reflected, direct.masked_fill((x == 1) | (x == 2), 0)))


def _digamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    far = z + SHIFT
    series = polynomial(1 / (far * far), (0, *(b / (2 * k) for k, b in enumerate(BERNOULLI, 1))))
    direct = far.log() - 0.5 / far - series - (1 / _below_shift(z)).sum(-1)
    angle = math.pi * (x - x.round())
    reflected = torch.where(angle == 0, math.nan, direct - math.pi * angle.cos() / angle.sin())
    # The sign of a zero picks the side of the pole.
    return torch.where(x == 0, -1 / x, torch.where(x < 0, reflected, direct))


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    """By the formula of Euler and Maclaurin."""
    far = q + SHIFT
    series, term = far / (s - 1) + 0.5, s / far
    for k, bernoulli in enumerate(BERNOULLI, 1):
        series = series + term * (bernoulli / math.factorial(2 * k))
        term = term * ((s + 2 * k - 1) / far) * ((s + 2 * k) / far)
    scale = far**-s
    return (_below_shift(q) ** -s[..., None]).sum(-1) + torch.where(scale == 0, 0, scale * series)


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """A negative `q` needs a whole `s`. Its negative terms are the difference of two sums of positive ones."""
    fraction = q - q.floor()
    starts = torch.stack([q.where(q > 0, fraction), 1 - fraction, 1 - q.clamp(max=0)], -1)
    ahead, mirrored, beyond = _zeta_of_positive(s[..., None], starts).unbind(-1)
    negative = torch.where(s == s.floor(), ahead + (1 - s % 2 * 2) * (mirrored - beyond), math.nan)
    result = torch.where(q > 0, ahead, torch.where(fraction == 0, math.inf, negative))
    return torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, result))


def _polygamma(n: int, x: Tensor) -> Any:
    def derivative(z: Tensor) -> Tensor:
        return _zeta(z.new_full((), n + 1), z) * float((-1) ** (n + 1) * math.factorial(n))

    return in_doubles(derivative if n else _digamma)(x)


def scaled_erfc(size: Tensor) -> Tensor:
    """exp(x²) erfc(x) for x ≥ 0, by the midpoint rule with the correction for its poles."""
    squares = [((index + 0.5) * SPACING) ** 2 for index in range(MIDPOINTS)]
    terms = _table((math.exp(-each) for each in squares), size) / (
        size[..., None] + _table(squares, size) / size[..., None]
    )
    poles = 2 * (size * size).exp() / (1 + (size * (2 * math.pi / SPACING)).exp())
    return terms.sum(-1) * (2 * SPACING / math.pi) + poles.where(size < math.pi / SPACING, 0)


def _inverse_erfc(log_tail: Tensor) -> Tensor:
    """The x ≥ 0 whose erfc has this logarithm, by Newton's method. The function is concave, so that cannot fail."""

    def improve(x: Tensor, _: Tensor, wanted: Tensor) -> list[Tensor]:
        scaled = scaled_erfc(x)
        return [(x + (scaled.log() - x * x - wanted) * scaled * (math.sqrt(math.pi) / 2)).abs()]

    [root] = repeated(NEWTON_STEPS, improve, [(-log_tail).sqrt()], log_tail)
    return torch.where(log_tail == -math.inf, math.inf, root)


def _inverse_erf(y: Tensor, log_tail: Tensor | None = None) -> Tensor:
    """`log_tail` is the logarithm of 1 - |y|, for a caller that has more of its digits."""
    near_zero = y * polynomial(y * y, (1, math.pi / 12, 7 * math.pi**2 / 480)) * (math.sqrt(math.pi) / 2)
    size = _inverse_erfc(log1p(-y.abs()) if log_tail is None else log_tail)
    return torch.where(y.abs() < 1e-3, near_zero, torch.where(y < 0, -size, size))


def _normal_quantile(p: Tensor) -> Tensor:
    return _inverse_erf(2 * p - 1, (2 * p.minimum(1 - p)).log()) * math.sqrt(2)


def _hankel_coefficients(order: int) -> list[float]:
    factors = [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, HANKEL_TERMS)]
    return [math.prod(factors[:count]) for count in range(HANKEL_TERMS)]


def _over_angles(order: int, size: Tensor, integrand: Callable[[Tensor], Tensor]) -> Tensor:
    """Poisson's integral for orders 0 and 1. `integrand` is given the cosines."""
    angles = [(index + 0.5) * math.pi / ANGLES for index in range(ANGLES)]
    weights = _table((math.sin(angle) ** (2 * order) / ANGLES for angle in angles), size)
    mean = (integrand(_table(map(math.cos, angles), size)) * weights).sum(-1)
    return mean * size if order else mean


def _scaled_bessel_i(order: int) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        size = x.abs()
        near = _over_angles(order, size, lambda cosines: (size[..., None] * (cosines - 1)).exp())
        far = polynomial(-1 / size, _hankel_coefficients(order)) / (2 * math.pi * size).sqrt()
        result = torch.where(size <= LARGEST_INTEGRATED, near, far)
        return result * x.sign() if order else result

    return function


def _bessel_i(order: int) -> Callable[[Tensor], Tensor]:
    return lambda x: _scaled_bessel_i(order)(x) * x.abs().exp()


def _bessel_j(order: int) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        size, coefficients = x.abs(), _hankel_coefficients(order)
        near = _over_angles(order, size, lambda cosines: (size[..., None] * cosines).cos())
        even, odd = (polynomial(-1 / (size * size), coefficients[start::2]) for start in (0, 1))
        phase = size - (2 * order + 1) * math.pi / 4
        far = (even * phase.cos() - odd / size * phase.sin()) * (2 / (math.pi * size)).sqrt()
        result = torch.where(size <= LARGEST_INTEGRATED, near, far)
        return result * x.sign() if order else result

    return function


def _spherical_bessel(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "lgamma": _log_gamma,
    "digamma": _digamma,
    "special_zeta": _zeta,
    "erfinv": _inverse_erf,
    "special_ndtri": _normal_quantile,
    **dict.fromkeys(("i0", "special_modified_bessel_i0"), _bessel_i(0)),
    **dict.fromkeys(("special_i1", "special_modified_bessel_i1"), _bessel_i(1)),
    "special_i0e": _scaled_bessel_i(0),
    "special_i1e": _scaled_bessel_i(1),
    "special_bessel_j0": _bessel_j(0),
    "special_bessel_j1": _bessel_j(1),
    "special_spherical_bessel_j0": _spherical_bessel,
}
FORMS = {**{name: in_doubles(function) for name, function in FUNCTIONS.items()}, "polygamma": _polygamma}
