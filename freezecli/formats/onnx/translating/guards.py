"""Make an ONNX model fail on inputs that break its conditions.

ONNX has no assertion, but an index out of range fails, and the runtime's error names the node:

    zero = Gather([0], Cast(Not(test)))       named for the condition
    x = Reshape(x, [0, 0, ...] + zero)        0 keeps an axis, and the result is a view

Everything else reads the reshaped inputs, so no check is dead code and no other node can fail first.
`portable/checks.py` makes them hold against optimizers, and in other runtimes too.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from freezecli.core.safeguards import NOT_FINITE, Special
from freezecli.formats.exported.conditions.formulas import Formula, Operation
from freezecli.formats.onnx.copying import constant_node
from freezecli.formats.onnx.tensors import as_onnx_tensor
from freezecli.formats.onnx.translating.whole_numbers import in_whole_numbers

BOOL, INT, FLOAT = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.DOUBLE
SINGLE = ir.DataType.FLOAT
# None where not even the rank is known.
Shape = Iterable[int | ir.SymbolicDim | None] | None
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "pow": "Pow", "min": "Min", "max": "Max", "abs": "Abs"}
COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
LOGIC = {"and": "And", "or": "Or", "not": "Not"}
ROUNDINGS = {"math.floor": "Floor", "math.ceil": "Ceil", "round": "Round"}
# Begins the name of each node that fails on a broken condition.
REQUIRES = "requires "
# The name of each node that hands a value on once the checks have run, in a finished file.
PASSES_ON = "after the checks"


def _failing_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph.all_nodes() if (node.name or "").startswith(REQUIRES)]


def waiting_reshapes(graph: ir.Graph) -> list[ir.Node]:
    """The reshapes through which the model's own nodes wait for the checks."""
    targets = [reader for node in _failing_nodes(graph) for reader in node.successors() if reader.op_type == "Add"]
    uses = [use for node in targets for use in node.outputs[0].uses()]
    return [reader for reader, position in uses if reader.op_type == "Reshape" and position == 1]


def waiting_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Those reshapes, and what a finished file has in their place. Each hands on its first operand."""
    portable = [node for node in graph.all_nodes() if (node.name or "").startswith(PASSES_ON)]
    return [*waiting_reshapes(graph), *(node for node in portable if node.op_type in ("Add", "Sub", "Or"))]


def nodes_of_checks(graph: ir.Graph) -> set[ir.Node]:
    """The checks, the sizes that they read, and the reshapes that wait for them."""
    pending = _failing_nodes(graph)
    found = {reader for node in pending for reader in node.successors() if reader.op_type == "Add"}
    found.update(waiting_reshapes(graph))
    seen = set()
    while pending:
        node = pending.pop()
        if node not in seen and len(node.outputs[0].shape or ()) < 2:
            seen.add(node)
            pending += () if node.op_type in ("Shape", "Size") else node.predecessors()
    return found | seen


class Checks:
    """Nodes that check conditions. They belong to no module, so they stay outside functions."""

    def __init__(self, places: Mapping[str, tuple[ir.Value, int | None]]) -> None:
        """`places` has each variable's input, and its axis unless the input is the number itself."""
        self._places = places
        self.nodes: list[ir.Node] = []
        self._computed: dict[str, ir.Value] = {}
        self._shapes: dict[ir.Value, ir.Value] = {}
        self._zero: ir.Value | None = None

    def require(self, formula: Formula, text: str) -> None:
        floats = frozenset(name for name, (value, axis) in self._places.items() if _is_float_number(value, axis))
        self.require_value(self._compute(in_whole_numbers(formula, floats)), text)

    def require_equal(self, axes: Sequence[str], size: Formula, text: str) -> None:
        """Many axes in one check, with few nodes for each: a decoder's cache has hundreds, and runs for every token."""
        shapes = [(self._shape(self._places[label][0]), self._places[label][1] or 0) for label in axes]
        joined = self._emit("Concat", INT, *(shape for shape, _ in shapes), shape=[None], axis=0)
        starts = itertools.accumulate((len(self._places[label][0].shape or ()) for label in axes), initial=0)
        positions = torch.tensor([start + axis for start, (_, axis) in zip(starts, shapes, strict=False)])
        sizes = self._emit("Gather", INT, joined, self._constant(positions), shape=[len(axes)])
        are_equal = self._emit("Equal", BOOL, sizes, self._compute(size), shape=[len(axes)])
        as_numbers = self._emit("Cast", INT, are_equal, shape=[len(axes)], to=int(INT))
        self.require_value(self._emit("ReduceMin", INT, as_numbers, keepdims=0), text)

    def require_none_of(self, value: ir.Value, specials: frozenset[Special], text: str) -> None:
        shape = value.shape
        if specials == NOT_FINITE:
            # A finite number less itself is zero. Any other gives NaN, and so does the sum.
            zeros = self._emit("Sub", value.dtype, value, value, shape=shape)
            total = self._cast(self._emit("ReduceSum", value.dtype, zeros, keepdims=0), SINGLE)
            # OpenCV's IsNaN overlooks a tensor without axes.
            is_found = self._emit("Not", BOOL, self._emit("Equal", BOOL, total, self._constant(torch.tensor(0.0))))
        else:
            places = [self._places_of(special, value, shape) for special in Special if special in specials]
            counts = [self._emit("Cast", SINGLE, place, shape=shape, to=int(SINGLE)) for place in places]
            total = counts[0]
            for count in counts[1:]:
                total = self._emit("Add", SINGLE, total, count, shape=shape)
            is_found = self._cast(self._emit("ReduceSum", SINGLE, total, keepdims=0), BOOL)
        self._fail_if(is_found, text)

    def _places_of(self, special: Special, value: ir.Value, shape: Shape) -> ir.Value:
        if special is Special.NAN:
            return self._emit("IsNaN", BOOL, value, shape=shape)
        assert value.dtype is not None
        infinity = math.inf if special is Special.INFINITY else -math.inf
        wanted = self._constant(torch.tensor(infinity, dtype=to_torch_dtype(value.dtype)))
        return self._emit("Equal", BOOL, value, wanted, shape=shape)

    def require_value(self, test: ir.Value, text: str) -> None:
        if test.shape is None or len(test.shape):
            test = self._emit("Reshape", test.dtype, test, self._constant(torch.zeros(0, dtype=torch.int64)))
        self._fail_if(self._emit("Not", BOOL, self._cast(test, BOOL)), text)

    def _fail_if(self, is_broken: ir.Value, text: str) -> None:
        index = self._cast(is_broken, INT)
        # Each check reads the result of the one before, so the first that is broken is the one that fails.
        table = self._constant(torch.tensor([0]))
        if self._zero is not None:
            table = self._emit("Add", INT, table, self._zero, shape=[1])
        self._zero = self._emit("Gather", INT, table, index, name=REQUIRES + text)

    def is_read(self, value: ir.Value) -> bool:
        """By the model, which the checks are not yet part of."""
        return any(node.graph is not None for node in value.consumers())

    def put_before(self, graph: ir.Graph, inputs: Sequence[ir.Value]) -> None:
        """Let whatever reads these inputs wait for the checks."""
        if self._zero is None:
            return
        own = set(self.nodes)
        uses = {value: [use for use in value.uses() if use.node not in own] for value in inputs}
        for value in filter(uses.get, inputs):
            checked = self.after_checks(value, f"{value.name}_checked")
            checked.meta.update(value.meta)
            for node, position in uses[value]:
                node.replace_input_with(position, checked)
        # Reading a fixed size is no use: the runtime replaces it by a constant.
        if all(use.node.op_type in ("Shape", "Size") for found in uses.values() for use in found):
            self._gate_output(graph)
            graph.extend(self.nodes)
            graph.sort()
        else:
            graph.insert_before(graph[0], self.nodes)

    def put_last(self, graph: ir.Graph) -> None:
        """Let an output wait for checks of values that the graph computes. That copies it, so it is the smallest."""
        if self._zero is not None:
            self._gate_output(graph)
            graph.extend(self.nodes)

    def _gate_output(self, graph: ir.Graph) -> None:
        position = min(range(len(graph.outputs)), key=lambda position: _bulk(graph.outputs[position]))
        value = graph.outputs[position]
        name, value.name = str(value.name), f"{value.name}_unchecked"
        graph.outputs[position] = self.after_checks(value, name)

    def after_checks(self, value: ir.Value, name: str) -> ir.Value:
        assert self._zero is not None
        if value.shape is None:
            sizes = self._emit("Shape", INT, value, shape=[None])
        else:
            sizes = self._constant(torch.zeros(len(value.shape), dtype=torch.int64))
        target = self._emit("Add", INT, sizes, self._zero, shape=list(sizes.shape or ()))
        result = self._emit("Reshape", value.dtype, value, target, name=name)
        result.name, result.shape = name, value.shape
        return result

    def _compute(self, formula: Formula) -> ir.Value:
        key = repr(formula)  # 1, 1.0 and True are equal
        if key not in self._computed:
            if isinstance(formula, Operation):
                self._computed[key] = self._operation(formula.name, [*map(self._compute, formula.operands)])
            elif isinstance(formula, str):
                self._computed[key] = self._variable(*self._places[formula])
            else:
                self._computed[key] = self._constant(torch.tensor(formula, dtype=DTYPES[type(formula)]))
        return self._computed[key]

    def _variable(self, value: ir.Value, axis: int | None) -> ir.Value:
        if axis is None:
            return value
        return self._emit("Gather", INT, self._shape(value), self._compute(axis))

    def _shape(self, value: ir.Value) -> ir.Value:
        if value not in self._shapes:
            self._shapes[value] = self._emit("Shape", INT, value, shape=[len(value.shape or ())])
        return self._shapes[value]

    def _operation(self, name: str, operands: list[ir.Value]) -> ir.Value:
        if name in LOGIC:
            return self._emit(LOGIC[name], BOOL, *(self._cast(each, BOOL) for each in operands))
        if name == "ne":
            return self._emit("Not", BOOL, self._operation("eq", operands))
        if name in ("int", "float"):
            return self._cast(operands[0], INT if name == "int" else FLOAT)
        is_float = name == "truediv" or name not in (*ARITHMETIC, *COMPARISONS, "floordiv", "mod", "if")
        dtype = FLOAT if is_float or any(each.dtype is FLOAT for each in operands) else INT
        if name == "if":
            test, *choices = operands
            return self._emit("Where", dtype, self._cast(test, BOOL), *(self._cast(each, dtype) for each in choices))
        return self._on_numbers(name, dtype, [self._cast(each, dtype) for each in operands])

    def _on_numbers(self, name: str, dtype: ir.DataType, operands: list[ir.Value]) -> ir.Value:
        if name in ARITHMETIC:
            return self._emit(ARITHMETIC[name], dtype, *operands)
        if name in COMPARISONS:
            return self._emit(COMPARISONS[name], BOOL, *operands)
        if name in ROUNDINGS:
            return self._cast(self._emit(ROUNDINGS[name], FLOAT, *operands), INT)
        if name == "math.sqrt":
            return self._emit("Sqrt", FLOAT, *operands)
        if name == "math.log2":
            logarithms = (self._emit("Log", FLOAT, each) for each in (*operands, self._compute(2.0)))
            return self._emit("Div", FLOAT, *logarithms)
        if dtype is INT:
            return self._divided(name, *operands)
        quotient = self._emit("Div", FLOAT, *operands)
        if name == "truediv":
            return quotient
        whole = self._emit("Floor", FLOAT, quotient)
        if name == "floordiv":
            return whole
        return self._emit("Sub", dtype, operands[0], self._emit("Mul", dtype, whole, operands[1]))

    def _divided(self, name: str, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
        """Python's `floordiv` or `mod` of integers. `Mod` has Python's sign, but `Div` rounds towards zero."""
        known = ir.convenience.get_const_tensor(divisor)
        if known is None or not known.numpy().all():
            # Dividing by zero would end the process. The source fails there, so any answer will do.
            is_zero = self._emit("Equal", BOOL, divisor, self._compute(0))
            divisor = self._emit("Add", INT, divisor, self._cast(is_zero, INT))
        remainder = self._emit("Mod", INT, dividend, divisor)
        if name == "mod":
            return remainder
        return self._emit("Div", INT, self._emit("Sub", INT, dividend, remainder), divisor)

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype is dtype else self._emit("Cast", dtype, value, to=int(dtype))

    def _constant(self, tensor: torch.Tensor) -> ir.Value:
        node = constant_node(onnx_tensor := as_onnx_tensor(tensor))
        return self._add(node, onnx_tensor.dtype, list(tensor.shape), "check")

    def _emit(
        self,
        op_type: str,
        dtype: ir.DataType | None,
        *inputs: ir.Value,
        shape: Shape = (),
        name: str = "check",
        **attributes: int,
    ) -> ir.Value:
        return self._add(ir.node(op_type, inputs, attributes), dtype, shape, name)

    def _add(self, node: ir.Node, dtype: ir.DataType | None, shape: Shape, name: str) -> ir.Value:
        node.name, node.meta["scope"] = name, ()
        [value] = node.outputs
        value.name = "check"
        value.shape = None if shape is None else ir.Shape(shape)
        if dtype is not None:
            value.dtype = dtype
        self.nodes.append(node)
        return value


def _is_float_number(value: ir.Value, axis: int | None) -> bool:
    return axis is None and isinstance(value, ir.Value) and value.dtype not in (INT, BOOL)


def _bulk(value: ir.Value) -> tuple[int, int]:
    """Orders tensors by size: first by how many free axes they have."""
    fixed = [size for size in value.shape or () if isinstance(size, int)]
    return len(value.shape or ()) - len(fixed), torch.Size(fixed).numel()
