"""torch's private names for stepping in while torch.export records."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.export import ExportedProgram, _trace
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from freezecli.base._torch import Operator, pytree
from freezecli.formats.exported._torch import FakeMode
from freezecli.formats.exported.conditions.gathering import LEAST_RECORDED_SIZE

__all__ = ["FakeTensor"]

# What torch's own checks call in place of `all` and `any`.
PUBLIC_OPERATORS = {
    torch.ops.aten._is_all_true.default: torch.ops.aten.all.default,
    torch.ops.aten._is_any_true.default: torch.ops.aten.any.default,
}
# The modules through which a question about a size passes on its way to an answer.
GO_BETWEENS = {"torch", "torch.fx.experimental.sym_node", symbolic_shapes.__name__}
COMPILER = "torch._dynamo"
CHECK_FUNCTION = torch._check_with.__code__


@dataclass(frozen=True)
class Call:
    """An operator call that is about to be recorded."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    proxy_mode: Any
    # torch's own way. It is given the operator and the positional arguments, and returns the fake result.
    record: Callable[[Operator, tuple[Any, ...]], Any]

    @property
    def graph(self) -> fx.Graph:
        graph: fx.Graph = self.proxy_mode.tracer.graph
        return graph

    @property
    def fake_mode(self) -> FakeMode | None:
        """None unless all its tensors are fake, and torch knows the values of none."""
        tensors = [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]
        if tensors and all(isinstance(tensor, FakeTensor) and tensor.constant is None for tensor in tensors):
            return tensors[0].fake_mode
        return None

    def record_with(self, result: Any) -> None:
        """Record it with this fake result, without running torch's rule for its shape."""
        tracer = self.proxy_mode.tracer
        args, kwargs = pytree.tree_map(tracer.unwrap_proxy, (self.args, self.kwargs))
        name = self.operator.overloadpacket.__name__
        proxy = tracer.create_proxy("call_function", self.operator, args, kwargs, name=name)
        proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer)

    def replace_result(self, old: torch.Tensor, new: torch.Tensor) -> None:
        tracer = self.proxy_mode.tracer
        proxy_tensor.track_tensor_tree(new, tracer.unwrap_proxy(old), constant=None, tracer=tracer)


def handling_calls(handle: Callable[[Call], Any]) -> contextlib.AbstractContextManager[Any]:
    record = proxy_tensor.proxy_call

    def proxy_call(proxy_mode: Any, operator: Operator, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        return handle(
            Call(
                operator,
                args,
                kwargs,
                proxy_mode,
                lambda target, positional: record(proxy_mode, target, pre_dispatch, positional, kwargs),
            )
        )

    return mock.patch.object(proxy_tensor, "proxy_call", proxy_call)


def unrecorded() -> contextlib.AbstractContextManager[Any]:
    return proxy_tensor.disable_proxy_modes_tracing()


@contextlib.contextmanager
def outside_the_recording() -> Iterator[None]:
    """Operators run for real."""
    with unrecorded(), unset_fake_temporarily(), torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def give_example(number: object, value: int | float) -> None:
    """Tell torch the example's value of a number that was read from a tensor, so that it can answer questions."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return
    symbols = symbolic_shapes.free_unbacked_symbols(number.node.expr)
    shape_env = number.node.shape_env
    # A truth value is the question whether a symbol is 1.
    is_plain = number.node.expr.is_Symbol or isinstance(number, torch.SymBool)
    if is_plain and len(symbols) == 1:
        example = int(value) if isinstance(value, bool) else value
        shape_env.real_tensor_prop_unbacked_vals.setdefault(next(iter(symbols)), sympy.sympify(example))


def value_in_example(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> object:
    """None if it is not known."""
    shape_env = number.node.shape_env
    value = number.node.expr.xreplace(shape_env.backed_var_to_val).xreplace(shape_env.real_tensor_prop_unbacked_vals)
    if getattr(value, "free_symbols", None):
        return None
    return number.node.pytype(value)


def hearing_answers(hear: Callable[[sympy.Basic, Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Tell of each expression in the inputs' sizes that is replaced by its value for the example.

    torch's list of guards is not enough: it lacks what follows from an earlier guard, whoever asked for that one.
    """
    evaluate = symbolic_shapes.ShapeEnv.evaluate_sym_node

    def evaluate_sym_node(shape_env: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        expression = node.expr
        answer = evaluate(shape_env, node, *args, **kwargs)
        if expression.free_symbols and not symbolic_shapes.free_unbacked_symbols(expression):
            hear(expression, answer)
        return answer

    return mock.patch.object(symbolic_shapes.ShapeEnv, "evaluate_sym_node", evaluate_sym_node)


def without_solving() -> contextlib.AbstractContextManager[Any]:
    """torch solves its guards only to suggest bounds for named axes, which ours are not. sympy fails on many."""
    return mock.patch.object(_trace, "produce_guards_and_solve_constraints", lambda *_, **__: None)


def is_decided_by_data(value: object) -> bool:
    if isinstance(value, FakeTensor):
        return value.constant is None
    return isinstance(value, torch.SymBool) and value.node.hint is None


def is_undecided(truth: torch.SymBool) -> bool:
    known = symbolic_shapes.statically_known_true
    return not (known(truth) or known(torch.sym_not(truth)))


@contextlib.contextmanager
def asserting_plainly() -> Iterator[None]:
    """`torch._assert` hands itself to torch's function modes, and so hides its caller."""

    def check(condition: Any, message: str) -> None:
        if not condition:
            raise AssertionError(message)

    with mock.patch.object(torch, "_assert", check):
        yield


def handling_checks(handle: Callable[[torch.SymBool, Any], bool]) -> contextlib.AbstractContextManager[Any]:
    """Offer each `torch._check` of a boolean that was read from a tensor to `handle`, with its message's function.

    torch would make three assertions of it, none with the message. `handle` returns False to leave it at that.
    """
    check = torch._check_with

    def check_with(error_type: type[Exception], condition: Any, message: Any = None) -> None:
        if not (_is_read_from_a_tensor(condition) and handle(condition, message)):
            check(error_type, condition, message)

    return mock.patch.object(torch, "_check_with", check_with)


def _is_read_from_a_tensor(truth: Any) -> bool:
    if not isinstance(truth, torch.SymBool) or truth.node.hint is not None:
        return False
    spans = [truth.node.shape_env.var_to_range.get(symbol) for symbol in truth.node.expr.free_symbols]
    return bool(spans) and all(span == ValueRanges(0, 1) for span in spans)


def guards_in(mode: FakeMode) -> list[sympy.Basic]:
    return [mode.shape_env.replace(guard.expr) for guard in mode.shape_env.guards]


def set_conditions(program: ExportedProgram, guards: list[str], sizes: list[sympy.Expr]) -> None:
    """Replace the guards, and open the ranges of these sizes, which torch has narrowed by the old ones."""
    program._guards_code = guards
    for size in sizes:
        if size in program.range_constraints:
            least = min(program.range_constraints[size].lower, LEAST_RECORDED_SIZE)
            program.range_constraints[size] = ValueRanges(least, int_oo)
