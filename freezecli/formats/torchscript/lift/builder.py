"""Record operators in FX graphs, with the fake value that each returns."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.base.errors import cause_of
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.graph.aliasing import written_by
from freezecli.formats.exported.graph.nodes import is_random, nodes_in, operator_name
from freezecli.formats.exported.graph.plain_sizes import PlainSizes
from freezecli.formats.exported.graph.weights import add_constant
from freezecli.formats.exported.passes.gradients import note_grad_mode
from freezecli.formats.torchscript.lift.values import AxisFixed, CannotLift, fake_of, is_tensor, number_type
from freezecli.passes.effects import is_uninitialised

aten = torch.ops.aten
# Tensors up to this size are also computed for real if they can be, since code may turn them into sizes.
LARGEST_KNOWN = 64
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
TESTS_ON_SIZES = frozenset(
    {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, torch.sym_min, torch.sym_max}
)


class TestsForEmpty(Exception):
    """The model treats these free axes otherwise when they are 0, so recording must not take them to be positive."""

    def __init__(self, axes: set[sympy.Expr]) -> None:
        super().__init__()
        self.axes = axes


@dataclass(eq=False)
class Region:
    """The top graph, or the body of a branch or loop."""

    module: fx.GraphModule
    parent: "Region | None" = None
    # The placeholder for each value of the parent's graph that this one reads.
    captures: dict[fx.Node, fx.Node] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)

    def placeholder(self, value: Any) -> fx.Node:
        graph = self.module.graph
        first_other = next((node for node in graph.nodes if node.op != "placeholder"), _torch.end_of(graph))
        with graph.inserting_before(first_other):
            node = graph.placeholder("operand")
        node.target, node.meta["val"] = node.name, value
        return node

    def calls(self) -> list[fx.Node]:
        return [node for node in self.module.graph.nodes if node.op == "call_function"]

    def writes_to(self, node: fx.Node) -> bool:
        return is_tensor(node) and _torch.fake_storage(node.meta["val"]) in self.written


@dataclass
class Asked:
    """The tensors of which something was read off the example, and so became a constant."""

    dtype: set[fx.Node] = field(default_factory=set)
    shape: set[fx.Node] = field(default_factory=set)
    layout: set[fx.Node] = field(default_factory=set)


@dataclass(frozen=True)
class GradMode:
    # What the code is told if it asks. Until it switches, that is the mode in which the model is meant to be called.
    is_enabled: bool
    is_switched_off: bool = False


class Builder:
    def __init__(self, module: fx.GraphModule, *, trusts_guards: bool, never_empty: Collection[sympy.Expr]) -> None:
        """`trusts_guards` lets torch's guards decide tests on sizes, which makes those tests conditions.

        The free axes in `never_empty` are taken to be positive, even if the model tests them for 0.
        """
        self.variables = Variables({}, {})
        self.asked = Asked()
        # Tests on sizes that were taken to hold.
        self.decided: list[torch.SymBool] = []
        self.has_doubted_guards = False
        self.grad_mode = GradMode(is_enabled=False)
        # For each placeholder of a body, the outer value that it stands for.
        self.captured: dict[fx.Node, fx.Node] = {}
        self._trusts_guards = trusts_guards
        self._never_empty = never_empty
        self._required: list[formulas.Formula] = []
        self.root = self.region = Region(module)
        self.mode: _torch.FakeMode = module.meta["fake_mode"]
        self._plain_sizes = PlainSizes(self.mode)
        self.stack: dict[str, tuple[str, str]] = {}
        # Sizes that must stay free, by how to name each in a message.
        self.free_sizes: dict[str, torch.SymInt] = {}
        self.known: dict[fx.Node, torch.Tensor] = {}
        # The symbolic integer inside a tensor of one element. Traced code does its size arithmetic on those.
        self.shadows: dict[fx.Node, fx.Node] = {}
        # Likewise a quotient of two, which is exact once it is rounded, and the integers in a vector such as a shape.
        self.quotients: dict[fx.Node, fx.Node] = {}
        self.shadow_vectors: dict[fx.Node, list[Any]] = {}
        self._latest: dict[fx.Node, fx.Node] = {}
        self._maybe_shared: list[set[int]] = []
        self._stale: set[int] = set()

    @contextlib.contextmanager
    def inside(self, region: Region | None = None) -> Iterator[Region]:
        outer = self.region
        self.region = region or Region(fx.GraphModule(torch.nn.Module(), fx.Graph()), outer)
        try:
            yield self.region
        finally:
            self.region = outer

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record an operator. A number that turns out constant is returned as such, a sequence as its parts."""
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), lambda node: self.latest(node).meta["val"])
        equations = _torch.deferred_equations(self.mode)
        try:
            value, bindings = _torch.fake_call(self.mode, target, fake_args, fake_kwargs)
        except Exception as error:  # whatever the kernel raises on fake tensors
            raise CannotLift(f"`{_short_name(target)}` cannot be recorded: {cause_of(error)}") from error
        self.check_free_sizes(_short_name(target))
        if target in TESTS_ON_SIZES:
            self._check_at_zero(target, fake_args, value)
        self._check_equations(equations, nodes_in((args, kwargs)), _short_name(target))
        schema = schema_of(target)
        if not bindings and not (schema and schema.is_mutable):
            value = self._plain_sizes.of_result(value, self.variables, is_view=_shares_memory(value, fake_args))
        if (constant := _as_constant(value)) is not None and self._may_fold(value, constant):
            return constant
        node = self.record(target, args, kwargs, value)
        if bindings:
            node.meta["unbacked_bindings"] = bindings
        if written := written_by(node):
            return self._note_writes(node, written, args)
        self._compute_if_known(node, args, kwargs)
        return self.unpacked(node)

    def _check_at_zero(self, target: Callable[..., Any], operands: Any, result: Any) -> None:
        """Raise if a test was settled by taking an axis not to be empty."""
        variables = self.variables
        *terms, recorded = map(variables.formula_of, [*operands, result])
        if recorded is None or None in terms:
            return
        labels = {label for term in terms if term is not None for label in formulas.variables(term)}
        positive = sorted(label for label in labels if variables.by_name[label].is_positive)
        positive = [label for label in positive if variables.by_name[label].symbol not in self._never_empty]
        for point in variables.with_empty_axes(positive):
            with contextlib.suppress(ArithmeticError):
                numbers = [formulas.value_at(term, point) for term in terms if term is not None]
                if min(numbers) >= 0 and target(*numbers) != formulas.value_at(recorded, point):
                    raise TestsForEmpty({variables.by_name[label].symbol for label in positive if not point[label]})

    def _may_fold(self, value: Any, constant: bool | int | float) -> bool:
        """torch may know the result of a test only from a guard, such as one by which it chose a kernel."""
        if not (isinstance(value, torch.SymBool) and _torch.has_guards(self.mode)):
            return True
        test = value if constant else torch.sym_not(value)
        formula = self.variables.formula_of(test)
        points = self.variables.counterexamples(formula) if formula is not None else []
        if not any(all(formulas.holds(each, point) for each in self._required) for point in points):
            return True
        if self._trusts_guards:
            self.decided.append(test)
        else:
            self.has_doubted_guards = True
        return self._trusts_guards

    def _check_equations(self, earlier: list[Any], operands: list[fx.Node], name: str) -> None:
        """Assert what an operator has just assumed of sizes that depend on data: that neither is broadcast."""
        equations = [each for each in _torch.deferred_equations(self.mode) if each not in earlier]
        if not equations or self.region is not self.root:
            return
        places = {
            _torch.recorded_expression(size) if isinstance(size, torch.SymInt) else size: (tensor, axis, size)
            for tensor in map(self.latest, filter(is_tensor, operands))
            for axis, size in enumerate(fake_of(tensor).shape)
        }
        for equation in equations:
            if all(side in places for side in equation.args):
                sides = [places[side] for side in equation.args]
                sizes = tuple(self.record(aten.sym_size.int, side[:2], {}, side[2]) for side in sides)
                test = self.record(operator.eq, sizes, {}, sides[0][2] == sides[1][2])
                self._assert(test, f"the operands of `{name}` have equal sizes", is_assumed=True)

    def require(self, condition: Any, text: str, *, is_assumed: bool = False) -> None:
        """Record an assertion, of the source's or of what we assume. Outside bodies, what follows may rely on it."""
        if isinstance(condition, bool):
            return
        self._assert(condition, text, is_assumed=is_assumed)
        if self.region is not self.root:
            return
        if (formula := self.variables.formula_of(fake_of(condition))) is not None:
            self._required.append(formula)
        try:
            _torch.assume(fake_of(condition))
        except RuntimeError as error:
            raise AxisFixed("a free axis cannot stay free: this check allows only its example size") from error
        self.check_free_sizes("this check")

    def _assert(self, condition: fx.Node, text: str, *, is_assumed: bool) -> None:
        node = self.record(_torch.ASSERT_SCALAR, (condition, f"the model requires that {text}"), {}, None)
        node.meta["custom"] = {"condition": text, "is_assumed": is_assumed}

    def record(self, target: Callable[..., Any], args: Any, kwargs: Any, value: Any) -> fx.Node:
        local: Any = fx.node.map_arg((args, kwargs), self.local)
        graph = self.region.module.graph
        node = graph.create_node("call_function", target, local[0], dict(local[1]), name=_short_name(target))
        node.meta.update(val=value, nn_module_stack=self.stack)
        if self.grad_mode.is_switched_off:
            note_grad_mode(node, is_enabled=False)
        return node

    def unpacked(self, node: fx.Node) -> Any:
        value = node.meta["val"]
        if not isinstance(value, list | tuple):
            return None if value is None else node
        return [self.unpacked(self.record(operator.getitem, (node, i), {}, part)) for i, part in enumerate(value)]

    def latest(self, node: fx.Node) -> fx.Node:
        """The result of the last operator that wrote to a tensor in place, or the tensor itself."""
        return self._latest.get(node, node)

    def rebind(self, node: fx.Node, replacement: fx.Node) -> None:
        if node.graph is not self.region.module.graph:
            raise CannotLift("a tensor's shape is changed in place inside a branch or loop")
        self._latest[node] = replacement
        self.known.pop(node, None)

    def local(self, node: fx.Node, region: Region | None = None) -> fx.Node:
        """The node as the current graph sees it."""
        region = region or self.region
        if is_tensor(node) and _torch.fake_storage(node.meta["val"]) in self._stale:
            raise CannotLift("a tensor is read after an in-place write that reaches it on some paths only")
        node = self.latest(node)
        if node.graph is region.module.graph:
            return node
        assert region.parent is not None
        if number_type(node) in (bool, float) and node.op == "call_function":
            # A body takes only tensors and integers, so other numbers are computed again inside it.
            return region.module.graph.node_copy(node, lambda argument: self.local(argument, region))
        outer = self.local(node, region.parent)
        if outer not in region.captures:
            region.captures[outer] = region.placeholder(outer.meta["val"])
            self.captured[region.captures[outer]] = outer
        return region.captures[outer]

    def constant(self, tensor: torch.Tensor) -> fx.Node:
        node = add_constant(self.root.module, "lifted_tensor", tensor.detach(), named=False)
        if tensor.numel() <= LARGEST_KNOWN:
            self.known[node] = tensor.detach()
        return node

    def own_copy(self, value: Any) -> Any:
        """Record a copy of a real tensor: code may write to it, so each call needs its own. Other values pass."""
        if not isinstance(value, torch.Tensor):
            return value
        return self.call(aten.clone.default, self.constant(value))

    def number_in(self, tensor: fx.Node) -> Any:
        """The one number that a tensor holds."""
        if tensor in self.known:
            return self.known[tensor].item()
        self.asked.dtype.add(tensor)  # it decides the kind of number
        if tensor not in self.shadows:
            return self.call(aten.item.default, tensor)
        is_float = fake_of(tensor).is_floating_point()
        return self.call(torch.sym_float, self.shadows[tensor]) if is_float else self.shadows[tensor]

    def tensor_of(self, number: Any, dtype: torch.dtype | None = None) -> fx.Node:
        dtype = dtype or NUMBER_DTYPES[number_type(number) or float]
        tensor: fx.Node = self.call(aten.scalar_tensor.default, number, dtype=dtype)
        if isinstance(number, fx.Node) and number_type(number) is int and dtype is torch.int64:
            self.shadows[tensor] = number
        return tensor

    def as_tensor(self, value: Any) -> fx.Node:
        return value if is_tensor(value) else self.tensor_of(value)

    def size(self, tensor: fx.Node, axis: int) -> Any:
        shape = self.latest(tensor).meta["val"].shape
        self.asked.shape.add(self.latest(tensor))
        if not -len(shape) <= axis < len(shape):
            raise CannotLift(f"a tensor with {len(shape)} axes is asked for the size of axis {axis}")
        fixed = _torch.expression_of(shape[axis])
        return fixed if isinstance(fixed, int) else self.call(aten.sym_size.int, tensor, axis % len(shape))

    def find_size(self, size: int | torch.SymInt) -> Any:
        """A size as a value of the current graph, or None if no tensor in reach has it."""
        wanted = _torch.expression_of(size)
        if isinstance(wanted, int):
            return wanted
        region: Region | None = self.region
        while region:
            for node in filter(is_tensor, region.module.graph.find_nodes(op="placeholder") + region.calls()):
                for axis, each in enumerate(node.meta["val"].shape):
                    if _torch.expression_of(each) == wanted:
                        return self.size(node, axis)
            region = region.parent
        return None

    def may_share_memory(self, first: fx.Node, second: Any) -> None:
        """Note two tensors that are one on some paths of the source. A write to either makes the other unusable."""
        if is_tensor(second):
            self._maybe_shared.append({_torch.fake_storage(fake_of(each)) for each in (first, second)})

    def spoil(self, node: fx.Node) -> None:
        self._stale.add(_torch.fake_storage(node.meta["val"]))

    def check_free_sizes(self, cause: str) -> None:
        for label, size in self.free_sizes.items():
            if isinstance(fixed := _torch.expression_of(size), int):
                raise AxisFixed(f"{label} cannot stay free: `{cause}` fixes it to {fixed}")

    def _note_writes(self, node: fx.Node, written: list[fx.Node], args: Any) -> Any:
        storages = {_torch.fake_storage(each.meta["val"]) for each in written}
        self.region.written |= storages
        self._stale.update(*(group - storages for group in self._maybe_shared if group & storages))
        for table in (self.known, self.shadows, self.quotients, self.shadow_vectors):
            for each in [each for each in table if _torch.fake_storage(each.meta["val"]) in storages]:
                del table[each]
        if not (written[0] is node.args[0] and isinstance(node.meta["val"], torch.Tensor)):
            return self.unpacked(node)
        if args[0].graph is node.graph:
            self._latest[args[0]] = node
        return args[0]

    def _compute_if_known(self, node: fx.Node, args: Any, kwargs: Any) -> None:
        value = node.meta["val"]
        is_small = isinstance(value, torch.Tensor) and isinstance(value.numel(), int) and value.numel() <= LARGEST_KNOWN
        is_repeatable = not (is_random(node) or is_uninitialised(operator_name(node)))
        if not (is_small and is_repeatable and schema_of(node.target)):
            return
        if all(each in self.known for each in nodes_in((args, kwargs))):
            real: Any = fx.node.map_arg((args, kwargs), self.known.get)
            with contextlib.suppress(RuntimeError, IndexError):
                self.known[node] = node.target(*real[0], **real[1])  # type: ignore[operator]


def _shares_memory(result: Any, arguments: Any) -> bool:
    first = result[0] if isinstance(result, list | tuple) and result else result
    if not (isinstance(first, torch.Tensor) and arguments and isinstance(arguments[0], torch.Tensor)):
        return False
    return _torch.fake_storage(first) == _torch.fake_storage(arguments[0])


def _short_name(target: Callable[..., Any]) -> str:
    return target.__name__.partition(".")[0]


def _as_constant(value: Any) -> bool | int | float | None:
    if isinstance(value, torch.SymBool):
        if _torch.is_known(value):
            return True
        return False if _torch.is_known(torch.sym_not(value)) else None
    expression = _torch.expression_of(value)
    if isinstance(value, torch.SymFloat) and getattr(expression, "is_number", True):
        return float(expression)
    return expression if isinstance(expression, bool | int | float) else None
