"""Compute attention in one operator: the standard `Attention`, or else onnxruntime's `MultiHeadAttention`.

    Softmax(q @ k^T * scale + bias) @ v    ->    Attention(q, k, v, bias)

1. q, k and v are [batch, heads, length, width], with one batch size and a fixed number of heads and width.
2. Nothing else reads the scores or the probabilities.
3. Wholly masked rows keep their answers. The standard operator gives them zeros, where the graph gives NaN under a
   bias of -inf, and the mean of v under the lowest finite one. So the latter is raised by a step, and NaN is put back.
"""

import functools
from dataclasses import dataclass

import numpy
import onnx_ir as ir

from freezecli.formats.onnx.passes import cached_attention, patterns
from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Change, Edit, as_shape
from freezecli.formats.onnx.passes.patterns import heads_merged, heads_split
from freezecli.formats.onnx.passes.reading import (
    integers,
    literal,
    made_beside,
    made_by,
    number,
    only_reader,
    operand,
    opset_of,
    other_operand,
    permutation,
    rank_of,
    sizes_of,
)

SWAP_LAST_TWO = [0, 1, 3, 2]
OLDEST_OPSET = 15  # Shape takes a range from here on


@dataclass
class _Attention:
    query: ir.Value
    transposed_key: ir.Value
    value: ir.Value
    scale: float
    bias: ir.Value | None
    # torch's exporter replaces NaN among the probabilities by zeros.
    zeroes_nan: bool
    # One number for each query, which the result is multiplied by.
    row_factor: ir.Value | None = None


def fuse_attention(model: ir.Model) -> int:
    is_standard = opset_of(model) >= patterns.TRANSFORMER_OPSET
    if not is_standard and not (patterns.may_use_runtime(model) and opset_of(model) >= OLDEST_OPSET):
        return 0
    rule = functools.partial(_fuse, is_standard)
    return patterns.fuse(model, {"MatMul": [rule], "Mul": [rule]})


def _fuse(is_standard: bool, node: ir.Node) -> Change | None:
    if node.op_type == "MatMul":
        reader = only_reader(node.outputs[0], "Mul")
        found = None if reader and _row_factor(reader) else _attention_ending_in(node)
    elif parts := _row_factor(node):
        if found := _attention_ending_in(parts[0]):
            found.row_factor = parts[1]
    else:
        return None
    return None if found is None else functools.partial(_build, found, is_standard)


def _row_factor(node: ir.Node) -> tuple[ir.Node, ir.Value] | None:
    """For Mul(MatMul(...), factor), where the factor is the same for all heads and channels."""
    product, sizes = _private(node, node.inputs[0], "MatMul"), sizes_of(node.inputs[1])
    if product is None or sizes is None or len(sizes) != 4 or (sizes[1], sizes[3]) != (1, 1):
        return None
    return product, operand(node, 1)


def _private(reader: ir.Node, value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The value's producer, if nothing else reads its work."""
    producer = made_beside(reader, value, *operators)
    return producer if producer and only_reader(producer.outputs[0], reader.op_type) else None


def _attention_ending_in(last: ir.Node) -> _Attention | None:
    softmax = _private(last, last.inputs[0], "Softmax") or _softmax_without_nan(last)
    if softmax is None or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    choices: list[tuple[ir.Node, ir.Value, ir.Value | None]] = [(softmax, operand(softmax), None)]
    if addition := _private(softmax, softmax.inputs[0], "Add"):
        choices = [(addition, operand(addition, side), operand(addition, 1 - side)) for side in (0, 1)]
    for reader, scores, bias in choices:
        reader, scores, scale = _unscaled(reader, scores)
        if product := _private(reader, scores, "MatMul"):
            (_, query, query_scale), (_, key, key_scale) = (
                _unscaled(product, operand(product, side)) for side in (0, 1)
            )
            zeroes_nan = softmax.outputs[0] is not last.inputs[0]
            found = _Attention(query, key, operand(last, 1), scale * query_scale * key_scale, bias, zeroes_nan)
            return found if _fits(found) else None
    return None


def _softmax_without_nan(last: ir.Node) -> ir.Node | None:
    choice = _private(last, last.inputs[0], "Where")
    test = choice and _private(choice, choice.inputs[0], "IsNaN")
    if not (choice and test) or number(choice.inputs[1]) != 0 or test.inputs[0] is not choice.inputs[2]:
        return None
    softmax = made_beside(choice, choice.inputs[2], "Softmax")
    return softmax if softmax and len(softmax.outputs[0].uses()) == 2 else None


def _unscaled(reader: ir.Node, value: ir.Value) -> tuple[ir.Node, ir.Value, float]:
    """The value before it was multiplied or divided by a constant, the node that reads it, and the factor."""
    node = _private(reader, value, "Mul", "Div")
    for constant in () if node is None else node.inputs[1:] if node.op_type == "Div" else node.inputs:
        if node and constant is not None and (factor := _single_number(constant)):
            return node, other_operand(node, constant), 1 / factor if node.op_type == "Div" else factor
    return reader, value, 1.0


def _single_number(value: ir.Value) -> float | None:
    array = literal(value)
    return float(array.item()) if array is not None and array.size == 1 and array.ndim <= 4 else None


def _fits(found: _Attention) -> bool:
    query, key, value = map(sizes_of, (found.query, found.transposed_key, found.value))
    if not (query and key and value) or {len(query), len(key), len(value)} != {4}:
        return False
    if found.query.dtype not in patterns.FUSED_TYPES or not 0 < found.scale < numpy.inf:
        return False
    if not all(isinstance(size, int) for size in (query[1], query[3], key[2], value[3])):
        return False
    # A size of 1 may be broadcast, which the operators do not do. Free sizes fail there instead.
    are_alike = query[1] == key[1] == value[1] and len({each[0] == 1 for each in (query, key, value)}) == 1
    bias = [] if found.bias is None else sizes_of(found.bias)
    if bias is None or len(bias) > 4:
        return False
    scores = [query[0], query[1], query[2], key[3]]
    return are_alike and not any(own == 1 and other != 1 for own, other in zip(scores[::-1], bias[::-1], strict=False))


def _build(found: _Attention, is_standard: bool, edit: Edit) -> ir.Value:
    batch, heads, length, _ = sizes_of(found.query) or []
    key, value = _untransposed(edit, found.transposed_key), found.value
    width = (sizes_of(value) or [])[3]
    assert isinstance(heads, int) and isinstance(width, int)
    grouped = _before_repeating(edit, key, value)
    own_heads, merged = (sizes_of(grouped[0]) or [])[1], [batch, length, heads * width]
    query, bias, factor = heads_merged(edit, found.query), found.bias, found.row_factor
    caches = cached_attention.cached(edit, *grouped) if patterns.may_use_runtime(edit.model) else None
    # A decoder's mask has a row for each query already.
    if caches and (bias is None or (sizes_of(bias) or [])[2:] == [length, (sizes_of(key) or [])[2]]):
        flat = [query, *(heads_merged(edit, each.new) for each in caches)]
        settings = {"scale": found.scale, "num_heads": heads, "kv_num_heads": own_heads}
        result = cached_attention.attend(edit, flat, caches, bias, **settings)
    elif is_standard:
        flat = [query, *(heads_merged(edit, each) for each in grouped)]
        bias = bias and _full_bias(edit, _above_lowest(edit, bias), *flat[:2])
        if bias is not None and not found.zeroes_nan:
            factor = _with_nan_on_hidden_rows(edit, bias, factor)
        settings = {"scale": found.scale, "q_num_heads": heads, "kv_num_heads": own_heads}
        result = edit.add_node("Attention", [*flat, bias], settings).outputs[0]
    else:
        flat = [query, *(heads_merged(edit, each) for each in (key, value))]
        operands = [*flat, None, None, bias and _full_bias(edit, bias, *flat[:2])]
        result = edit.add(f"{RUNTIME_DOMAIN}.MultiHeadAttention", *operands, scale=found.scale, num_heads=heads)
    result.shape = as_shape(merged)
    if found.zeroes_nan:
        is_nan = edit.add("IsNaN", result, dtype=ir.DataType.BOOL)
        result = edit.add("Where", is_nan, edit.number_like(result, 0), result, dtype=result.dtype, sizes=merged)
    if factor is not None and (sizes_of(factor) or [])[1] == 1:
        result, factor = edit.add("Mul", result, edit.add("Squeeze", factor, [1]), sizes=merged), None
    result = heads_split(edit, result, [batch, heads, length, width])
    return result if factor is None else edit.add("Mul", result, factor)


def _untransposed(edit: Edit, key: ir.Value) -> ir.Value:
    transpose = made_beside(edit.node, key, "Transpose")
    if transpose and permutation(transpose) == SWAP_LAST_TWO and rank_of(transpose.inputs[0]):
        return operand(transpose)
    sizes = sizes_of(key) or []
    return edit.add("Transpose", key, perm=SWAP_LAST_TWO, sizes=[sizes[axis] for axis in SWAP_LAST_TWO])


def _before_repeating(edit: Edit, key: ir.Value, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Grouped-query attention repeats each key and value head, which the standard operator does itself."""
    own_key, own_value = _unrepeated(edit.node, key), _unrepeated(edit.node, value)
    if own_key is None or own_value is None or (sizes_of(own_key) or [])[1] != (sizes_of(own_value) or [])[1]:
        return key, value
    return own_key, own_value


def _unrepeated(beside: ir.Node, value: ir.Value) -> ir.Value | None:
    """x, for Reshape(Expand(Unsqueeze(x, 2))) that changes only the number of heads."""
    reshape = made_beside(beside, value, "Reshape")
    expand = reshape and made_beside(beside, reshape.inputs[0], "Expand")
    unsqueeze = expand and made_beside(beside, expand.inputs[0], "Unsqueeze")
    if not (expand and unsqueeze) or integers(unsqueeze, 1, "axes") != [2]:
        return None
    own, expanded, repeated = sizes_of(unsqueeze.inputs[0]), sizes_of(expand.outputs[0]), sizes_of(value) or []
    if not (own and expanded) or own != expanded[:2] + expanded[3:] or not isinstance(own[1], int):
        return None
    return operand(unsqueeze) if [own[0], *own[2:]] == [repeated[0], *repeated[2:]] else None


def _full_bias(edit: Edit, bias: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """The operators broadcast a bias over the batch and the heads only."""
    sizes, lengths = sizes_of(bias) or [], [(sizes_of(each) or [])[1] for each in (query, key)]
    if len(sizes) == 4 and sizes[2:] == lengths:
        return bias
    parts = [edit.add("Shape", each, start=1, end=2, dtype=ir.DataType.INT64) for each in (query, key)]
    leading = [1, 1, 1, 1, *sizes][-4:-2]
    return edit.add("Expand", bias, edit.add("Concat", [1, 1], *parts, axis=0), sizes=[*leading, *lengths])


def _above_lowest(edit: Edit, bias: ir.Value) -> ir.Value:
    assert bias.dtype is not None
    lowest = numpy.finfo(bias.dtype.numpy()).min
    choice = made_by(bias, "Where")
    levels = [number(each) for each in choice.inputs[1:]] if choice else [None]
    if None not in levels and lowest not in levels:
        return bias
    is_lowest = edit.add("Equal", bias, edit.constant(lowest), dtype=ir.DataType.BOOL)
    raised = edit.constant(numpy.nextafter(lowest, lowest.dtype.type(0)))
    return edit.add("Where", is_lowest, raised, bias, dtype=bias.dtype, sizes=sizes_of(bias))


def _with_nan_on_hidden_rows(edit: Edit, bias: ir.Value, factor: ir.Value | None) -> ir.Value:
    """A row's largest bias, less itself, is 0 unless it is infinite."""
    rows = [*(sizes_of(bias) or [])[:3], 1]
    largest = edit.add("ReduceMax", bias, [-1], sizes=rows)
    zero_or_nan = edit.add("Sub", largest, largest, sizes=rows)
    return edit.add("Add", zero_or_nan, edit.number_like(bias, 1) if factor is None else factor, sizes=rows)
