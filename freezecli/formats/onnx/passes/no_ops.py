"""Drop nodes that change nothing, and join neighbours that one node can stand for.

    Transpose(Transpose(Cast(x, to=its own type)))    ->    Transpose(x), or x

1. Each rule gives the same bits. Adding 0.0 stays, since it turns -0.0 into 0.0.
2. Neighbours are joined only inside one function.
"""

import onnx_ir as ir

from freezecli.formats.onnx.passes.editing import Change, Rule, can_be_output, keeping, rewrite
from freezecli.formats.onnx.passes.reading import (
    integers,
    literal,
    made_beside,
    number,
    operand,
    optional_input,
    permutation,
    rank_of,
)

LARGEST_INDEX = 2**63 - 1


def remove_onnx_no_ops(model: ir.Model) -> int:
    return rewrite(model, RULES.get)


def _identity(node: ir.Node) -> Change | None:
    source, result = operand(node), node.outputs[0]
    return None if result.is_graph_output() and not can_be_output(source, result) else keeping(source)


def _cast(node: ir.Node) -> Change | None:
    wanted = operand(node, 1).dtype if node.op_type == "CastLike" else node.attributes.get_int("to")
    return keeping(operand(node)) if wanted is not None and operand(node).dtype == wanted else None


def _dropout(node: ir.Node) -> Change | None:
    training = optional_input(node, 2)
    is_mask_read = any(each.uses() or each.is_graph_output() for each in node.outputs[1:])
    return keeping(operand(node)) if (training is None or number(training) == 0) and not is_mask_read else None


def _neutral(node: ir.Node) -> Change | None:
    """x + 0, x * 1, x and true."""
    neutral = 0 if node.op_type in ("Add", "Sub", "Or") else 1
    for position in (1,) if node.op_type in ("Sub", "Div") else (1, 0):
        found = number(node.inputs[position])
        if found == neutral and not (neutral == 0 and isinstance(found, float)):
            return keeping(operand(node, 1 - position))
    return None


def _single_piece(node: ir.Node) -> Change | None:
    return keeping(operand(node)) if len(node.inputs) == 1 else None


def _no_padding(node: ir.Node) -> Change | None:
    widths = literal(optional_input(node, 1))
    return keeping(operand(node)) if widths is not None and not widths.any() else None


def _whole_slice(node: ir.Node) -> Change | None:
    steps = [1] if optional_input(node, 4) is None else integers(node, 4, "steps")
    bounds = [set(each or ()) for each in (integers(node, 1, "starts"), integers(node, 2, "ends"), steps)]
    return keeping(operand(node)) if bounds == [{0}, {LARGEST_INDEX}, {1}] else None


def _joined_permutation(node: ir.Node) -> tuple[ir.Value, list[int]] | None:
    earlier = made_beside(node, node.inputs[0], "Transpose")
    first, second = earlier and permutation(earlier), permutation(node)
    return (operand(earlier), [first[axis] for axis in second]) if earlier and first and second else None


def _in_order(node: ir.Node) -> Change | None:
    order = permutation(node)
    return keeping(operand(node)) if order is not None and order == sorted(order) else None


def _transposed_back(node: ir.Node) -> Change | None:
    joined = _joined_permutation(node)
    return keeping(joined[0]) if joined and joined[1] == sorted(joined[1]) else None


def _transposed_twice(node: ir.Node) -> Change | None:
    joined = _joined_permutation(node)
    return joined and (lambda edit: edit.add("Transpose", joined[0], perm=joined[1]))


def _unsqueezed_twice(node: ir.Node) -> Change | None:
    earlier, rank = made_beside(node, node.inputs[0], "Unsqueeze"), rank_of(node.outputs[0])
    first, second = earlier and integers(earlier, 1, "axes"), integers(node, 1, "axes")
    if not (earlier and first and second and rank) or "axes" in node.attributes:
        return None
    added = {axis % rank for axis in second}
    others = [axis for axis in range(rank) if axis not in added]
    axes = sorted(added | {others[axis] for axis in first})
    return lambda edit: edit.add("Unsqueeze", earlier.inputs[0], axes)


RULES: dict[str, list[Rule]] = {
    **{name: [_neutral] for name in ("Add", "Sub", "Mul", "Div", "And", "Or")},
    "Identity": [_identity],
    "Cast": [_cast],
    "CastLike": [_cast],
    "Dropout": [_dropout],
    "Concat": [_single_piece],
    "Pad": [_no_padding],
    "Slice": [_whole_slice],
    "Transpose": [_in_order, _transposed_back, _transposed_twice],
    "Unsqueeze": [_unsqueezed_twice],
}
