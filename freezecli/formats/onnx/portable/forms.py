"""Other ways to write an ONNX node, for a runtime that lacks it or gets it wrong. Each computes the same.

Nothing here knows a runtime. A job tries the forms of the nodes at fault, in the table's order.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from freezecli.core.safeguards import OtherForm
from freezecli.formats.onnx.flat import infer_shapes
from freezecli.formats.onnx.passes.editing import Change, rewrite
from freezecli.formats.onnx.passes.reading import operator_of, opset_of
from freezecli.formats.onnx.portable import computing, moving
from freezecli.formats.onnx.portable.branches import join_arms_later
from freezecli.formats.onnx.portable.checks import as_two_comparisons, hold_checks_everywhere
from freezecli.formats.onnx.portable.definitions import by_definition
from freezecli.formats.onnx.portable.plain import use_plain_nodes
from freezecli.formats.onnx.translating.guards import REQUIRES

Type = ir.DataType
# It reaches beyond its node, so it is tried on the whole graph.
JOINED_LATER = OtherForm("If", "with what follows it in its arms")


@dataclass(frozen=True)
class Form:
    # Completes "Gelu is written ...".
    name: str
    # Given a node and the opset, how to rewrite it, or None if the form is not for it.
    rule: Callable[[ir.Node, int], Change | None]
    # Empty if the rule alone decides.
    operators: tuple[str, ...] = ()
    # It is no slower than the node, and so better than a condition that keeps NaN or infinity away.
    is_free: bool = False

    def change_of(self, opset: int, node: ir.Node) -> Change | None:
        is_check = (node.name or "").startswith(REQUIRES)
        if node.domain or is_check or not node.inputs or (self.operators and node.op_type not in self.operators):
            return None
        return self.rule(node, opset)


def forms_for(nodes: Iterable[ir.Node], opset: int) -> list[OtherForm]:
    """Those that would change one of the nodes, the first node's first."""
    found = []
    for node in nodes:
        found += [OtherForm(operator_of(node), form.name) for form in FORMS if form.change_of(opset, node)]
    return list(dict.fromkeys(found))


def free_forms_of(operators: Iterable[str]) -> list[OtherForm]:
    free = [form for form in FORMS if form.is_free]
    return [OtherForm(name, form.name) for name in dict.fromkeys(operators) for form in free if name in form.operators]


def use_forms(model: ir.Model, wanted: Sequence[OtherForm], spared_outputs: Collection[str] = ()) -> int:
    """Write all nodes of each operator in its other form. Returns how many that changed."""
    changed = 0
    for choice in wanted:
        if choice == JOINED_LATER:
            changed += join_arms_later(model)
        elif any(node.op_type == choice.operator for node in model.graph.all_nodes()):
            infer_shapes(model)
            form = next(form for form in FORMS if form.name == choice.name)
            changed += rewrite(model, {choice.operator: [functools.partial(form.change_of, opset_of(model))]}.get)
            use_plain_nodes(model)
    if changed:
        hold_checks_everywhere(model, spared_outputs)
        infer_shapes(model)
    return changed


FORMS = (
    Form("as a slice of the whole shape", moving.shape_then_slice, ("Shape",)),
    Form("with its operands cut to one size", moving.cut_to_one_size, ("Concat",)),
    Form("as a product with ones", moving.times_ones, ("Expand",)),
    Form(
        "with indices from the front",
        moving.indices_from_the_front,
        ("Gather", "GatherElements", "GatherND", "ScatterElements"),
    ),
    Form("as a Gather", moving.gather_from_rows, ("GatherND",)),
    Form("as a comparison", computing.by_comparing, ("IsNaN", "IsInf")),
    Form("as two comparisons", lambda node, _: as_two_comparisons(node), ("Equal",)),
    Form("with its sides swapped", computing.with_sides_swapped, ("Greater", "GreaterOrEqual"), is_free=True),
    Form("as a comparison with zero", computing.unequal_to_zero, ("Cast",), is_free=True),
    Form("with a series near zero", computing.with_a_series_near_zero, ("Erf",)),
    Form("in pairs", computing.in_pairs, ("Sum", "Max", "Min")),
    Form("as a product", computing.as_product, ("Pow",)),
    Form("in steps", computing.centred_first, ("LayerNormalization",)),
    Form("with a second axis", moving.with_a_second_axis, ("MaxPool", "AveragePool", "LpPool")),
    Form("with its axis from the front", moving.axis_from_the_front),
    Form("as ONNX defines it", by_definition),
    Form("in int32", functools.partial(computing.in_type, Type.INT32)),
    Form("in float32", functools.partial(computing.in_type, Type.FLOAT)),
)
