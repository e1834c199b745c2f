"""A decoder's attention together with its cache, in onnxruntime's `GroupQueryAttention`.

    MultiHeadAttention(q, repeat(Concat(past, k)), ...)    ->    GroupQueryAttention(q, k, v, past, ...)

1. The model is known to be a causal decoder, since the operator always hides later positions.
2. The operator is told that no row is padded, and is given the mask as a bias. So padding may be on either side.
3. The heads' width is a multiple of 8, and the same for keys and values.
4. It refuses several new tokens for each of several rows that have a past, which the file lists as a condition.
5. The file is not for a GPU. That kernel takes no bias and no float32, so attention would run on the CPU.
"""

from dataclasses import dataclass

import onnx_ir as ir
import sympy

from freezecli.core.steps import Condition
from freezecli.formats.onnx.passes.editing import CONDITIONS, IS_DECODER, RUNTIME_DOMAIN, Edit, remove_if_unread
from freezecli.formats.onnx.passes.reading import made_beside, operand, sizes_of
from freezecli.formats.onnx.passes.target import target_of

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class Cached:
    past: ir.Value
    new: ir.Value
    present: ir.Value


def cached(edit: Edit, key: ir.Value, value: ir.Value) -> tuple[Cached, Cached] | None:
    """The keys and values, if each is a cache with the new positions appended."""
    if target_of(edit.model).is_gpu:
        return None
    joins = [made_beside(edit.node, each, "Concat") for each in (key, value)]
    sizes = sizes_of(key) or []
    if not edit.model.meta.get(IS_DECODER) or sizes != sizes_of(value) or sizes[3] % WIDTH_MULTIPLE:  # type: ignore[operator]
        return None
    found = [
        Cached(operand(join), operand(join, 1), join.outputs[0])
        for join in joins
        if join
        and len(join.inputs) == 2
        and join.attributes.get_int("axis") in (2, -2)
        and join.outputs[0].is_graph_output()
    ]
    if len(found) == 2 and all(sizes_of(each.new) for each in found) and _leads_only_to(edit.node, value):
        return found[0], found[1]
    return None


def _leads_only_to(attention: ir.Node, value: ir.Value) -> bool:
    """Not if several layers share a cache: the operator would make it after some have begun to read it."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    if len(readers) != 1:
        return False
    return readers[0] is attention or _leads_only_to(attention, readers[0].outputs[0])


def attend(
    edit: Edit, flat: list[ir.Value], caches: tuple[Cached, Cached], bias: ir.Value | None, **settings: object
) -> ir.Value:
    """`flat` are the query and the new keys and values, with their heads merged."""
    key, value = caches
    batch, length = (edit.add("Shape", flat[0], start=axis, end=axis + 1, dtype=INT64) for axis in (0, 1))
    past = edit.add("Shape", key.past, start=2, end=3, dtype=INT64)
    total = edit.add("Add", past, length)
    last = edit.add("Cast", edit.add("Expand", edit.add("Sub", total, [1]), batch), to=INT32, dtype=INT32)
    count = edit.add("Cast", edit.add("Squeeze", total), to=INT32, dtype=INT32)
    inputs = [*flat, key.past, value.past, last, count, None, None, None, bias]
    result, *presents = edit.add_node(f"{RUNTIME_DOMAIN}.GroupQueryAttention", inputs, settings, count=3).outputs
    for cache, present in zip(caches, presents, strict=True):
        join = cache.present.producer()
        edit.replace(cache.present, present)
        remove_if_unread(filter(None, [join]))
    _note_condition(edit.model, flat[0], key.past)
    return result


def _note_condition(model: ir.Model, query: ir.Value, past: ir.Value) -> None:
    sizes = [*(sizes_of(query) or [])[:2], (sizes_of(past) or [])[2]]
    tests = [sympy.Eq(sympy.Symbol(str(size)), wanted) for size, wanted in zip(sizes, (1, 1, 0), strict=True)]
    text = " or ".join(f"{test.lhs} == {test.rhs}" for test in tests)
    model.meta[CONDITIONS] = [Condition(text, sympy.Or(*tests))]
