"""A sparse weight, held as its places and values. It can be multiplied, transposed or made dense."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from freezecli.formats.torchscript.lift.builder import Builder, aten
from freezecli.formats.torchscript.lift.values import CannotLift, fake_of, is_tensor

PRODUCTS = {"_sparse_mm", "mm", "matmul", "mv"}


@dataclass(frozen=True, eq=False)
class Sparse:
    # For each axis, where each value lies on it.
    places: tuple[fx.Node, ...]
    values: fx.Node
    shape: tuple[int, ...]

    @property
    def transposed(self) -> "Sparse":
        return Sparse(self.places[::-1], self.values, self.shape[::-1])


def operate(builder: Builder, name: str, arguments: list[Any]) -> Any:
    first = arguments[0]
    if name in PRODUCTS and isinstance(first, Sparse) and is_tensor(arguments[1]) and arguments[2:] in ([], ["sum"]):
        return _product(builder, first, arguments[1])
    if name in PRODUCTS and is_tensor(first):
        turned = builder.call(aten.transpose.int, first, -1, -2)
        return builder.call(aten.transpose.int, _product(builder, arguments[1].transposed, turned), -1, -2)
    if isinstance(first, Sparse):
        if name in ("t", "numpy_T") or (name == "transpose" and sum(each % 2 for each in arguments[1:]) == 1):
            return first.transposed
        if name == "size":
            return first.shape[arguments[1]] if arguments[1:] else list(first.shape)
        if name == "coalesce":
            return first
        if name == "to_dense":
            zeros = builder.call(aten.new_zeros.default, first.values, list(first.shape))
            return builder.call(aten.index_put.default, zeros, list(first.places), first.values)
    raise CannotLift(f"`{name}` is not supported on a sparse tensor")


def _product(builder: Builder, matrix: Sparse, dense: fx.Node) -> Any:
    """Each value takes a row of the dense operand, and adds it to a row of the result."""
    (rows, columns), rank = matrix.places, fake_of(dense).dim()
    axis = max(rank - 2, 0)
    factors = builder.call(aten.unsqueeze.default, matrix.values, 1) if rank > 1 else matrix.values
    terms = builder.call(aten.mul.Tensor, builder.call(aten.index_select.default, dense, axis, columns), factors)
    sizes = [matrix.shape[0] if each == axis else builder.size(dense, each) for each in range(rank)]
    return builder.call(aten.index_add.default, builder.call(aten.new_zeros.default, terms, sizes), axis, rows, terms)
