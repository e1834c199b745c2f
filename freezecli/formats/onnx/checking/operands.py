"""Fill a call's operands with a probe's values, in a way that the operator accepts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from freezecli.base._torch import pytree, schema_of
from freezecli.formats.exported.graph.nodes import arguments_of, nodes_in, operator_name
from freezecli.formats.onnx.checking import values
from freezecli.formats.onnx.checking.sizes import Assignment, evaluated
from freezecli.formats.onnx.checking.values import Probe
from freezecli.passes.finite import PARAMETERS
from freezecli.verify.preconditions.table import repaired

Operands = dict[fx.Node, Any]
# By the name of the argument in torch's schema.
INDICES = {"index", "indices", "target", "repeats", "lengths"}
SORTED = {"sorted_sequence", "boundaries", "offsets"}
# The operands in which models hide positions with the lowest float.
MASKED_OPERANDS = {
    "aten::scaled_dot_product_attention": "attn_mask",
    **dict.fromkeys(("aten::softmax", "aten::_softmax", "aten::_safe_softmax", "aten::log_softmax"), "self"),
    **dict.fromkeys(("aten::logsumexp", "aten::amax", "aten::max", "aten::max_pool1d", "aten::max_pool2d"), "self"),
}
# torch's own kernels give NaN by overflowing on the way.
BREAK_DOWN_ON_EXTREMES = {"aten::special_zeta", "aten::matrix_exp", "aten::linalg_matrix_exp"}
CASTS = {"aten::to", "aten::_to_copy", "aten::type_as", "aten::copy"}
UNTAGGED_ELEMENTWISE = {
    f"aten::{name}"
    for name in ("floor_divide", "log_sigmoid", "softplus", "hardswish", "threshold", "rsub", "arctan2", "isclose")
}
# A cast of a float that the integer type cannot hold is undefined.
WITHIN_EVERY_INTEGER = Probe("values up to 100", lambda draw, shape: draw.uniform(shape) * 100)


def is_elementwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or operator_name(node) in UNTAGGED_ELEMENTWISE


def probes_for(node: fx.Node) -> list[Probe]:
    """The probes with finite values that suit a call."""
    schema = schema_of(node.target)
    if schema is None or _only_moves_values(node):
        return [values.ORDINARY]
    if _casts_floats_to_integers(node):
        return [values.FRACTIONS, values.ZEROS, WITHIN_EVERY_INTEGER]
    if operator_name(node) in BREAK_DOWN_ON_EXTREMES:
        return [values.ORDINARY, values.FRACTIONS, values.REPEATS, values.ZEROS]
    probes = list(values.FOR_EVERY_OPERATOR)
    if is_elementwise(node):
        probes += values.FOR_ELEMENTWISE
    if operator_name(node) in MASKED_OPERANDS:
        probes.append(values.MASKED)
    return probes


def takes_any_float(node: fx.Node) -> bool:
    has_floats = any(is_float(operand.meta["val"]) for operand in node.all_input_nodes)
    return has_floats and not _only_moves_values(node) and not _casts_floats_to_integers(node)


def _only_moves_values(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    if schema is None or operator_name(node) in CASTS:
        return False
    is_view = any(argument.alias_info is not None for argument in schema.arguments)
    return is_view or operator_name(node) in ("aten::sym_size", "aten::cat", "aten::stack", "aten::clone")


def _casts_floats_to_integers(node: fx.Node) -> bool:
    result = node.meta["val"]
    if not isinstance(result, Tensor) or is_float(result) or result.dtype is torch.bool:
        return False
    is_cast = operator_name(node) in CASTS or arguments_of(node).get("dtype") is not None
    return is_cast and any(is_float(operand.meta["val"]) for operand in node.all_input_nodes)


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class Filler:
    def __init__(self, node: fx.Node) -> None:
        self._node = node
        # For each operand, the name of its argument in torch's schema.
        self._roles = {}
        self._name = operator_name(node)
        self._arguments = arguments_of(node)
        self._is_elementwise = is_elementwise(node)
        for name, value in self._arguments.items():
            for operand in nodes_in(value):
                self._roles[operand] = name
        numbers = [leaf for leaf in pytree.tree_leaves((node.args, node.kwargs)) if type(leaf) in (int, float)]
        self._draw = values.Draw(numbers)
        # These operators do not check their indices, and a negative one is no position to them.
        is_unchecked = any(word in operator_name(node) for word in ("unsafe", "backward"))
        self._counts_back = not is_unchecked and "target" not in self._roles.values()
        tensors = [operand for operand in node.all_input_nodes if isinstance(operand.meta["val"], Tensor)]
        self._indices = set(filter(self._holds_indices, tensors))

    def attempts(self, probe: Probe, assignment: Assignment) -> Iterator[Operands]:
        """Operands to try until torch accepts some. They differ in how far the indices reach."""
        shapes = {}
        numbers = {}
        for operand in self._node.all_input_nodes:
            fake = operand.meta["val"]
            if isinstance(fake, Tensor):
                shapes[operand] = [evaluated(size, assignment) for size in fake.shape]
            else:
                numbers[operand] = evaluated(fake, assignment)
        arguments = self._arguments
        if arguments.get("include_last_offset") and shapes[arguments["offsets"]][0] < 2:
            return  # no bag at all, on which torch's kernel crashes
        for bound in self._index_bounds(shapes):
            operands = dict(numbers)
            for operand in shapes:
                operands[operand] = self._filled(operand, shapes, probe, bound)
            repairs = repaired(self._name, fx.node.map_arg(arguments, operands.get))
            if repairs is not None:
                yield operands | {arguments[name]: value for name, value in repairs.items()}

    def _index_bounds(self, shapes: dict[fx.Node, list[int]]) -> list[int]:
        """The sizes that indices may have to stay below, the largest first."""
        if not self._indices:
            return [1]
        bounds = {1, 2}
        for shape in shapes.values():
            bounds.update(shape)
        return sorted(bounds - {0}, reverse=True)

    def _holds_indices(self, operand: fx.Node) -> bool:
        dtype = operand.meta["val"].dtype
        if dtype is torch.bool or is_float(operand.meta["val"]):
            return False
        # Large integers would make a huge result of `bincount` or `one_hot`.
        sets_the_size = torch.Tag.dynamic_output_shape in getattr(self._node.target, "tags", ())
        is_data = self._name in ("aten::index", "aten::masked_select", "aten::nonzero")
        return self._roles.get(operand) in INDICES or (sets_the_size and not is_data)

    def _filled(self, operand: fx.Node, shapes: dict[fx.Node, list[int]], probe: Probe, bound: int) -> Tensor:
        dtype: torch.dtype = operand.meta["val"].dtype
        shape = shapes[operand]
        role = self._roles.get(operand)
        probe = self._probe_for(operand, probe)
        if role == "offsets":
            return self._offsets(shape, shapes).to(dtype)
        if dtype is torch.bool:
            return probe.booleans(self._draw, shape)
        if operand in self._indices:
            lowest = 0
            if probe.has_negative_indices and self._counts_back:
                lowest = -bound
            return self._draw.integers(shape, lowest, bound).to(dtype)
        if dtype.is_complex:
            real = probe.floats(self._draw, shape).double()
            imaginary = probe.floats(self._draw, shape).double()
            return torch.complex(real, imaginary).to(dtype)
        if dtype.is_floating_point:
            filled = probe.floats(self._draw, shape)
            if probe.special is None:
                filled = self._within_range(filled, torch.finfo(dtype).max, probe)
        else:
            filled = probe.integers(self._draw, shape, dtype)
        if role in SORTED:
            return filled.to(dtype).sort().values
        return filled.to(dtype)

    def _probe_for(self, operand: fx.Node, probe: Probe) -> Probe:
        """The probe whose values an operand gets: a milder one if the call's is not meant for it."""
        role = self._roles.get(operand)
        if role == "running_var" or (probe in values.NOT_FINITE and role in PARAMETERS):
            return values.FRACTIONS
        if probe in (values.MASKED, values.HIDDEN) and role != MASKED_OPERANDS[self._name]:
            return values.ORDINARY
        if probe.is_for_first_operand and operand is not self._node.all_input_nodes[0]:
            return values.ORDINARY
        return probe

    def _within_range(self, filled: Tensor, largest: float, probe: Probe) -> Tensor:
        """Leave room for sums of products, which in float16 would overflow or not by the order of their terms."""
        if self._is_elementwise or probe is values.MASKED or not filled.numel():
            return filled.clamp(-largest, largest)
        excess: Tensor = filled.abs().max() / (largest**0.5 / 4)
        if excess > 1:
            return filled / excess
        return filled

    def _offsets(self, shape: list[int], shapes: dict[fx.Node, list[int]]) -> Tensor:
        """Where each bag of an `embedding_bag` starts. torch does not check that they are in order."""
        arguments = self._arguments
        count = shapes[arguments["indices"]][0]
        offsets = self._draw.integers(shape, 0, count + 1).sort().values
        offsets[:1] = 0
        if arguments.get("include_last_offset"):
            offsets[1:][-1:] = count
        return offsets
