"""Complex tensors, part by part. The library lacks most, overflows, or takes a real operand for a complex one."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import pytree, schema_of

aten = torch.ops.aten
# These move or add elements, and so treat the real and the imaginary parts alike.
LINEAR = (
    *("select", "unsqueeze", "squeeze", "expand", "reshape", "narrow", "split", "split_with_sizes", "unbind", "repeat"),
    *("index", "index_select", "gather", "index_put", "index_add", "scatter_add", "slice_scatter", "select_scatter"),
    *("where", "masked_fill", "fill", "constant_pad_nd", "pad", "copy", "alias", "detach", "cumsum", "roll", "chunk"),
    *("cat", "stack", "diagonal", "tril", "triu", "unfold", "contiguous", "lift_fresh_copy", "resolve_conj"),
)
# The arguments of those that are values, and not sizes or positions.
VALUES = {"self", "other", "value", "values", "src", "source", "tensors"}
MAKERS = ("zeros", "ones", "empty", "new_zeros", "new_ones", "new_empty", "zeros_like", "ones_like", "empty_like")


def _is_complex(operand: Any) -> bool:
    return isinstance(operand, complex) or (isinstance(operand, Tensor) and operand.is_complex())


def parts(operand: Any) -> tuple[Any, Any]:
    """The imaginary part of a real operand is the number 0."""
    if not _is_complex(operand):
        return operand, 0
    if isinstance(operand, complex):
        return operand.real, operand.imag
    pairs = torch.view_as_real(operand)
    return pairs[..., 0], pairs[..., 1]


def joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary.to(real.dtype).expand(real.shape)], -1))


def _of_complex(function: Callable[..., Any]) -> Callable[..., Any]:
    """A form that declines unless an operand is complex."""

    def form(*operands: Any, **options: Any) -> Any:
        applies = any(map(_is_complex, pytree.tree_leaves(operands)))
        return function(*operands, **options) if applies else NotImplemented

    return form


def _part_by_part(target: Any, *args: Any, **kwargs: Any) -> Any:
    def part(index: int, value: Any) -> Any:
        if value is None or _is_complex(value) or not index:
            return parts(value)[index] if value is not None else None
        return torch.zeros_like(value) if isinstance(value, Tensor) else 0

    def call(index: int) -> Any:
        named = dict(zip((each.name for each in schema_of(target).arguments), args, strict=False))  # type: ignore[union-attr]
        own = functools.partial(part, index)
        return target(
            *(pytree.tree_map(own, each) if name in VALUES else each for name, each in named.items()), **kwargs
        )

    return pytree.tree_map(joined, call(0), call(1))


def _made(target: Any, *args: Any, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    like = args[0] if isinstance(args[0], Tensor) else None
    dtype = dtype or (like.dtype if like is not None else None)
    if dtype is None or not dtype.is_complex:
        return NotImplemented
    real = target(parts(args[0])[0], *args[1:], dtype=dtype.to_real(), **placement)
    return joined(real, torch.zeros_like(real))


def _cast(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    dtype = dtype or x.dtype
    if not (x.is_complex() or dtype.is_complex):
        return NotImplemented
    real, imaginary = parts(x)
    if not dtype.is_complex:
        return (real != 0) | (imaginary != 0) if dtype is torch.bool else real.to(dtype)
    return joined(real.to(dtype.to_real()), imaginary if x.is_complex() else torch.zeros_like(real))


def _magnitude(z: Tensor) -> Tensor:
    return torch.hypot(*parts(z))


def _angle(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return torch.atan2(imaginary, real)


def _conjugate(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return joined(real, -imaginary)


def _sum(combine: Callable[[Any, Any], Any]) -> Callable[..., Tensor]:
    def of_parts(left: Any, right: Any, alpha: Any = 1) -> Tensor:
        (a, b), (c, d) = parts(left), parts(right if alpha == 1 else _product(operator.mul, right, alpha))
        real = combine(a, c)
        return joined(real, combine(b if isinstance(b, Tensor) else torch.full_like(real, b), d))

    return of_parts


def _product(multiply: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if not (isinstance(left, Tensor) or isinstance(right, Tensor)):
        return left * right
    (a, b), (c, d) = parts(left), parts(right)
    if not _is_complex(left):
        return joined(multiply(a, c), multiply(a, d)) if _is_complex(right) else multiply(a, c)
    if not _is_complex(right):
        return joined(multiply(a, c), multiply(b, c))
    return joined(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _einsum(equation: str, operands: list[Tensor], *, path: list[int] | None = None) -> Tensor:
    if len(operands) != 2:
        return aten.einsum(equation, operands, path=path)  # type: ignore[no-any-return]
    return _product(functools.partial(torch.einsum, equation), *operands)  # type: ignore[no-any-return]


def _divide(dividend: Any, divisor: Any) -> Tensor:
    (a, b), (c, d) = parts(dividend), parts(divisor)
    if not _is_complex(divisor):
        if isinstance(c, Tensor) and c.is_floating_point():
            c = torch.where(c == 0, c.abs(), c)  # torch makes it complex first, and then ignores a zero's sign
        return joined(a / c, b / c)
    size = abs(divisor)
    # Scaled first, since the square of the divisor may overflow or vanish.
    c, d = c / size, d / size
    real, imaginary = (a * c + b * d) / size, (b * c - a * d) / size
    if isinstance(size, Tensor):
        real, imaginary = torch.where(size == 0, a / size, real), torch.where(size == 0, b / size, imaginary)
    return joined(real, imaginary)


def _exponential(z: Tensor) -> Tensor:
    """In float64, where onnxruntime's sine is right for large angles too."""
    real, angle = (each.double() for each in parts(z))
    size = real.exp()
    return joined((size * angle.cos()).to(z.dtype.to_real()), torch.where(angle == 0, angle, size * angle.sin()))


def _logarithm(z: Tensor) -> Tensor:
    return joined(_magnitude(z).log(), _angle(z))


def _power(z: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int | float):
        return NotImplemented
    if exponent == 2:
        return _product(operator.mul, z, z)
    size, angle = _magnitude(z) ** exponent, _angle(z) * exponent
    return joined(size * angle.cos(), size * angle.sin())


def _direction(z: Tensor) -> Tensor:
    size = _magnitude(z)
    return _divide(z, size.where(size != 0, 1))


def _equal(left: Any, right: Any) -> Tensor:
    (a, b), (c, d) = parts(left), parts(right)
    return (a == c) & (b == d)  # type: ignore[no-any-return]


def _either_part(test: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda z: torch.logical_or(*map(test, parts(z)))


def _overloads(names: tuple[str, ...]) -> dict[str, Any]:
    packets = {name: getattr(aten, name) for name in names}
    return {f"{name}.{each}": getattr(packet, each) for name, packet in packets.items() for each in packet.overloads()}


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_part_by_part, target) for name, target in _overloads(LINEAR).items()},
    "abs": _magnitude,
    "angle": _angle,
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), _conjugate),
    **dict.fromkeys(("add.Tensor", "add.Scalar"), _sum(operator.add)),
    **dict.fromkeys(("sub.Tensor", "sub.Scalar"), _sum(operator.sub)),
    "rsub": lambda left, right, alpha=1: _sum(operator.sub)(right, left, alpha),
    **dict.fromkeys(("mul.Tensor", "mul.Scalar"), functools.partial(_product, operator.mul)),
    **dict.fromkeys(("mm.default", "bmm", "mv", "dot", "matmul"), functools.partial(_product, operator.matmul)),
    "einsum": _einsum,
    **dict.fromkeys(("div.Tensor", "div.Scalar"), _divide),
    "reciprocal": lambda z: _divide(1, z),
    "exp": _exponential,
    "log": _logarithm,
    "pow": _power,
    "sqrt": lambda z: _power(z, 0.5),
    "sgn": _direction,
    "eq": _equal,
    "ne": lambda left, right: ~_equal(left, right),
    "isnan": _either_part(torch.isnan),
    "isinf": _either_part(torch.isinf),
    "linalg_vector_norm": lambda z, *settings, **named: torch.linalg.vector_norm(_magnitude(z), *settings, **named),
}
FORMS = {
    **{name: _of_complex(function) for name, function in FUNCTIONS.items()},
    **{name: functools.partial(_made, target) for name, target in _overloads(MAKERS).items()},
    "_to_copy": _cast,
}
