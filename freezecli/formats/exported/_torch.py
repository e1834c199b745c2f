"""torch's private names for exported programs: fake tensors and symbolic sizes."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.passes import replace_set_grad_with_hop_pass as grad_regions
from torch._export.verifier import TrainingIRVerifier
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

from freezecli.base._torch import pytree
from freezecli.formats.exported.graph import shapes, shortcuts

FakeMode: TypeAlias = FakeTensorMode
COND = torch.ops.higher_order.cond
WHILE_LOOP = torch.ops.higher_order.while_loop
SCAN, MAP = scan_op, map_impl
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ITEMS = {torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default}
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
ASSERT_TENSOR = torch.ops.aten._assert_async.msg
# The assertions whose first operand must be true.
TESTS = {ASSERT_SCALAR, ASSERT_TENSOR, torch.ops.aten._assert_async.default}
ASSERTIONS = {
    *TESTS,
    ASSERT_METADATA,
    torch.ops.aten.sym_constrain_range.default,
    torch.ops.aten.sym_constrain_range_for_size.default,
}
BLANK_RESULTS: dict[Any, Callable[..., Any]] = shapes.BLANK_RESULTS | {
    **{target: functools.partial(rule, lambda: new_size_from_data()) for target, rule in shapes.SIZED_BY_DATA.items()},
    # torch 2.11 has no rule for it.
    torch.ops.aten._transformer_encoder_layer_fwd.default: lambda source, *_: source.new_empty(source.shape),
}
if torch.backends.mkldnn.is_available():
    BLANK_RESULTS[torch.ops.mkldnn._convolution_pointwise.binary] = lambda _, summand, *__: torch.empty_like(summand)


def with_tensors(program: ExportedProgram, state_dict: dict[str, Any], constants: dict[str, Any]) -> ExportedProgram:
    """The same graph over other tensors."""
    twin = object.__new__(type(program))
    vars(twin).update(vars(program), _state_dict=state_dict, _constants=constants)
    return twin


def guards_of(program: ExportedProgram) -> list[str]:
    return list(program._guards_code)


def assemble(guards: Sequence[str], **parts: Any) -> ExportedProgram:
    shape_env = fake_mode_of(parts["graph"]).shape_env
    # torch would print the guards that it has collected, and cannot name the sizes of a loaded program.
    collected, shape_env.guards = shape_env.guards, []
    try:
        program = ExportedProgram(**parts, verifiers=[TrainingIRVerifier])
    finally:
        shape_env.guards = collected
    program._guards_code = list(guards)
    return program


def new_fake_mode() -> FakeMode:
    return FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)


def fake_mode_of(graph: fx.Graph) -> FakeMode:
    values = (value for node in graph.nodes for value in pytree.tree_leaves(node.meta.get("val")))
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None) or new_fake_mode()


def as_fake(mode: FakeMode, tensor: torch.Tensor) -> torch.Tensor:
    return mode.from_tensor(tensor.detach(), static_shapes=True)


@contextlib.contextmanager
def faking(mode: FakeMode) -> Iterator[None]:
    """Run operators on shapes alone, without assuming that a free axis is larger than 1."""
    with mode, enable_python_dispatcher(), torch.no_grad(), shape_config.patch(backed_size_oblivious=True):
        yield


def new_fake(mode: FakeMode, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As `torch.empty` in fake mode, but quick. The sizes must be known not to be negative."""
    with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
        return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), device)


def fake_call(mode: FakeMode, target: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An operator's result on fake values, and the data-dependent sizes that it introduces."""
    mode.shape_env.pending_fresh_unbacked_symbols.clear()
    earlier = len(mode.shape_env.guards)
    if (shape := shortcuts.quick_shape(target, args, kwargs)) is not None:
        return args[0] if target in shortcuts.IN_PLACE else new_fake(mode, shape, args[0].dtype, args[0].device), None
    with faking(mode):
        value = BLANK_RESULTS.get(target, shapes.rule_for(target, args))(*args, **kwargs)
    _ledger_of(mode).of_shape_rules.update(range(earlier, len(mode.shape_env.guards)))
    try:
        return value, symbolic_shapes.compute_unbacked_bindings(mode.shape_env, value)
    except symbolic_shapes.PendingUnbackedSymbolNotFound:
        return value, None


@contextlib.contextmanager
def unlogged_failures() -> Iterator[None]:
    """torch logs a traceback whenever an operator rejects its fake operands."""
    with mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True):
        yield


def fake_storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def with_sizes(fake: Any, sizes: Sequence[Any], *, shares_memory: bool) -> torch.Tensor:
    """The same tensor, with other expressions for its sizes."""
    strides = [stride if isinstance(stride, int) else stride.node.hint for stride in fake.stride()]
    with faking(fake.fake_mode), fake.fake_mode.shape_env.suppress_guards():
        if shares_memory:
            return fake.as_strided(sizes, fake.stride(), fake.storage_offset())
        order = list(range(fake.dim()))
        if None not in strides:
            order.sort(key=lambda axis: -strides[axis])
        in_memory = fake.new_empty([sizes[axis] for axis in order])
        return in_memory if order == sorted(order) else in_memory.permute([order.index(axis) for axis in sorted(order)])


def new_size(mode: FakeMode, name: str, example: int, least: int | None) -> torch.SymInt:
    """A free integer. Its hint is never 0 or 1, which torch would take as fixed."""
    from torch._dynamo.source import ConstantSource

    hint = 2 if example in (0, 1) else example
    symbol = mode.shape_env.create_symbol(
        hint,
        ConstantSource(name),
        symbolic_shapes.DimDynamic.DYNAMIC,
        positive=True if least else None,
        do_not_specialize_zero_one=True,
    )
    if least is not None:
        mode.shape_env.constrain_symbol_range(symbol, compiler_min=least, compiler_max=int_oo)
    return mode.shape_env.create_symintnode(symbol, hint=hint)


class Substitution:
    """Puts numbers for some symbols in fake values."""

    def __init__(self, mode: FakeMode, sizes: dict[sympy.Symbol, sympy.Integer]) -> None:
        self._mode = mode
        self.sizes: dict[sympy.Symbol, sympy.Expr] = dict(sizes)
        self._numbers: dict[Any, Any] = {}

    def learn(self, recorded: Any, found: Any) -> None:
        """Where a recorded size is a symbol of its own, take it to be the size that has now been found."""
        for old, new in zip(pytree.tree_leaves(recorded), pytree.tree_leaves(found), strict=True):
            if not isinstance(old, torch.Tensor):
                continue
            for symbol, size in zip(map(expression_of, old.shape), map(expression_of, new.shape), strict=True):
                is_its_own = isinstance(symbol, sympy.Symbol) and symbolic_shapes.free_unbacked_symbols(symbol)
                if is_its_own and not symbolic_shapes.free_unbacked_symbols(sympy.sympify(size)):
                    self.sizes[symbol] = sympy.sympify(size)
                    self._numbers.clear()

    def applied_to(self, values: Any) -> Any:
        return pytree.tree_map(self._value, values)

    def _value(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._number(value)
        if not isinstance(value, FakeTensor) or value.layout is not torch.strided:
            return value
        if all(self._value(size) is size for size in (*value.shape, *value.stride())):
            return value
        sizes = list(map(self._value, value.shape))
        strides = list(map(self._value, value.stride()))
        device = value.device  # which reads as meta below
        with in_kernel_invocation_manager(self._mode), self._mode.shape_env.suppress_guards():
            blank = torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
            return FakeTensor(self._mode, blank, device)

    def _number(self, number: Any) -> Any:
        expression = number.node.expr
        if not expression.free_symbols:
            return number.node.pytype(expression)
        if self.sizes.keys().isdisjoint(expression.free_symbols):
            return number
        if expression not in self._numbers:
            self._numbers[expression] = self._replaced(number, expression.xreplace(self.sizes))
        return self._numbers[expression]

    def _replaced(self, number: Any, expression: sympy.Basic) -> Any:
        kind = number.node.pytype
        if not expression.free_symbols:
            return kind(expression)
        shape_env = self._mode.shape_env
        # torch 2.11 has the older name.
        example = expression.xreplace(getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val)
        hint = None if example.free_symbols else kind(example)
        return type(number)(SymNode(expression, shape_env, kind, hint))


def new_data_dependent_size(mode: FakeMode) -> torch.SymInt:
    size = mode.shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def new_size_from_data() -> torch.SymInt:
    """As `new_data_dependent_size`, in the fake mode that is on."""
    return new_data_dependent_size(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE))


def assume(condition: Any) -> None:
    torch._check(condition)


def expression_of(value: Any) -> Any:
    """A symbolic number's sympy expression; a plain number as it is."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    expression = value.node.expr
    return int(expression) if expression.is_Integer else expression


def recorded_expression(value: Any) -> sympy.Basic:
    """A symbolic number's expression as it was made, before torch took some sizes to be equal."""
    return value.node._expr


def as_python(expression: sympy.Basic) -> str:
    return str(PythonPrinter().doprint(expression))


def hint_of(value: Any) -> Any:
    """A symbolic number's value for the example, or None if data decides it."""
    return value.node.hint


def example_of(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint or 2


def is_known(condition: Any) -> bool:
    """Whether a condition holds at every size. Asking adds no guard."""
    return symbolic_shapes.statically_known_true(condition)


def holds_for_large_counts(test: Any) -> bool | None:
    """None unless it is a test on sizes that depend on data, and on nothing else."""
    if not isinstance(test, torch.SymBool) or test.node.hint is not None:
        return None
    symbols, spans = test.node.expr.free_symbols, test.node.shape_env.var_to_range
    # A boolean that was read from a tensor is a symbol from 0 to 1, and no count.
    if not all(each in spans and spans[each].lower >= 0 and spans[each].upper > 1 for each in symbols):
        return None
    return bool(test.node.expr.xreplace(dict.fromkeys(symbols, sympy.Integer(1 << 10))))


def equalities(mode: FakeMode) -> list[sympy.Expr]:
    """The equations that torch has so far taken to hold between free sizes."""
    return [guard.expr for guard in mode.shape_env.guards if isinstance(guard.expr, sympy.Eq)]


def ranges(mode: FakeMode, sizes: Sequence[torch.SymInt], numbers: Sequence[torch.SymInt]) -> dict[sympy.Symbol, Any]:
    """The ranges to save. Those of the inputs are left open: torch narrows them by guards that nothing needs."""
    spans = dict(mode.shape_env.var_to_range)
    for symbol in map(recorded_expression, sizes):
        spans[symbol] = ValueRanges(1 if symbol.is_positive else 0, int_oo)
    spans |= {recorded_expression(number): ValueRanges(-int_oo, int_oo) for number in numbers}
    return {symbol: span for symbol, span in spans.items() if symbol not in mode.shape_env.replacements}


def bounds_of(span: Any) -> tuple[int | None, int | None]:
    """None for an open end."""
    least, most = (int(bound) if isinstance(bound, sympy.Integer) else None for bound in (span.lower, span.upper))
    return least, most


@dataclass(frozen=True)
class Guard:
    """Something that torch took to hold because it does for the example."""

    relation: sympy.Basic
    # Whether a translation asked, rather than an operator's own rule for its result's shape and strides.
    is_from_translation: bool


@dataclass
class _Ledger:
    """Positions in a shape environment's list of guards."""

    taken: int = 0
    translation_start: int | None = None
    of_shape_rules: set[int] = field(default_factory=set)


_LEDGERS: "weakref.WeakKeyDictionary[FakeMode, _Ledger]" = weakref.WeakKeyDictionary()


def _ledger_of(mode: FakeMode) -> _Ledger:
    return _LEDGERS.setdefault(mode, _Ledger())


def begin_translation(mode: FakeMode) -> None:
    _ledger_of(mode).translation_start = len(mode.shape_env.guards)


def take_guards(mode: FakeMode) -> list[Guard]:
    """The guards that are new since the last call. Ranges are narrowed and sizes replaced only by such guards."""
    ledger, collected = _ledger_of(mode), mode.shape_env.guards
    start = len(collected) if ledger.translation_start is None else ledger.translation_start
    guards = [
        Guard(mode.shape_env.replace(guard.expr), position >= start and position not in ledger.of_shape_rules)
        for position, guard in enumerate(collected)
        if position >= ledger.taken
    ]
    ledger.taken = len(collected)
    return guards


def has_free_sizes(graph: fx.Graph) -> bool:
    return bool(fake_mode_of(graph).shape_env.var_to_range)


def has_guards(mode: FakeMode) -> bool:
    return bool(mode.shape_env.guards)


def deferred_equations(mode: FakeMode) -> list[sympy.Eq]:
    """The equations on sizes that depend on data which torch has taken to hold, and expects someone to check."""
    deferred = (each.expr for group in mode.shape_env.deferred_runtime_asserts.values() for each in group)
    return [relation for relation in deferred if isinstance(relation, sympy.Eq)]


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """The program with no in-place operators, traced anew."""
    # Loading a program notes a range for a sum of sizes too, such as `past + length`, and tracing stumbles over that.
    spans = fake_mode_of(program.graph).shape_env.var_to_range
    for size in [size for size in spans if not size.is_Symbol]:
        del spans[size]
    with shape_config.patch(backed_size_oblivious=True):
        return program.run_decompositions({})


def traced(mode: FakeMode, function: Callable[..., Any], fakes: Sequence[Any]) -> fx.GraphModule:
    """The operators that a function of fake values calls, without those whose results it does not need."""
    with faking(mode):
        module = make_fx(function)(*fakes)
    module.graph.eliminate_dead_code()
    return module


def handling_grad_switches(handle: Callable[[fx.GraphModule], None]) -> contextlib.AbstractContextManager[Any]:
    """Have torch.export leave the calls of `SET_GRAD_ENABLED` in a new graph to this function."""

    def run(module: fx.GraphModule, signature: Any) -> tuple[fx.GraphModule, Any]:
        handle(module)
        return module, signature

    return mock.patch.object(grad_regions, grad_regions.replace_set_grad_with_hop_pass.__name__, run)


def end_of(graph: fx.Graph) -> fx.Node:
    """The node before which `inserting_before` appends."""
    return graph._root


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes, without those of submodules."""
    values = vars(module) | module._parameters | module._buffers
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def put(owner: torch.nn.Module, name: str, value: torch.Tensor | torch.nn.Module) -> None:
    """Attach a value under any name. `register_buffer` and its kin refuse names such as `type` that a Module has."""
    if isinstance(value, torch.nn.Module):
        owner._modules[name] = vars(owner)[name] = value
    elif isinstance(value, torch.nn.Parameter):
        owner._parameters[name] = value
    else:
        owner._buffers[name] = value
