"""Notice where code asks for a dtype or a rank. A capture keeps the example's answer, so a .pt2 must check it."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from freezecli.base._torch import pytree
from freezecli.formats.exported.conditions.input_types import Dtypes, require_rank
from freezecli.formats.exported.graph.nodes import all_calls, bodies_of
from freezecli.formats.exported.program import Program

ASKS_DTYPE = {
    *("dtype", "type", "result_type", "element_size", "itemsize", "nbytes"),
    *("is_floating_point", "is_complex", "is_signed"),
}
# A negative axis in `x.shape[-1]` is counted from the front when it is recorded.
ASKS_RANK = {"dim", "ndim", "ndimension", "shape", "size", "stride"}
# They copy the dtype of a tensor into the program.
COPIES_DTYPE = {"new_tensor", "new", "as_tensor", "asarray"}
SETS_DTYPE = {"float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"}
TENSOR_TYPE = re.compile("(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Tensor")
SETS_RANK = {"view", "reshape"}


@dataclass
class Deciders:
    """Positions among the flat inputs: those that decide a dtype, and those that decide a rank."""

    for_dtype: set[int] = field(default_factory=set)
    for_rank: set[int] = field(default_factory=set)


def watch_for_questions(module: nn.Module) -> Deciders:
    """The result is filled in while the module runs."""
    asked = Deciders()
    forward = module.forward

    @functools.wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        inputs = pytree.tree_leaves((args, kwargs))
        if any(map(_tests_for_a_tensor_type, module.modules())):
            asked.for_dtype.update(range(len(inputs)))
        with _Watcher(inputs, asked):
            return forward(*args, **kwargs)

    module.forward = watched
    return asked


def _tests_for_a_tensor_type(module: nn.Module) -> bool:
    """`isinstance(x, torch.ByteTensor)` asks for the dtype without any call that a mode would see."""
    for method in [*vars(type(module)).values(), inspect.unwrap(type(module).forward)]:
        words = getattr(getattr(method, "__code__", None), "co_names", ())
        if "isinstance" in words and any(map(TENSOR_TYPE.fullmatch, words)):
            return True
    return False


class _Watcher(TorchFunctionMode):
    def __init__(self, inputs: Sequence[object], asked: Deciders) -> None:
        super().__init__()
        self._asked = asked
        # By id. The tensor is kept so that the id stays its own.
        self._origins: dict[int, tuple[object, Deciders]] = {}
        for position, value in enumerate(inputs):
            self._origins[id(value)] = value, Deciders({position}, {position})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # The arms of torch.cond are compiled, and this would be compiled with them.
        if not torch.compiler.is_dynamo_compiling():
            self._note(func, args, kwargs, result)
        return result

    def _note(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(function, "__self__", None), "__name__", "")
        operands = pytree.tree_leaves((args, kwargs))
        behind = self._behind(operands)
        # What torch's own Python functions ask is not passed to a mode, but shows in their code.
        words = {name, *getattr(getattr(function, "__code__", None), "co_names", ())}
        takes_a_dtype = any(isinstance(operand, torch.dtype) for operand in operands)
        if (words & ASKS_DTYPE and not takes_a_dtype) or name in COPIES_DTYPE:
            self._asked.for_dtype |= behind.for_dtype
        if name == "to":
            self._asked.for_dtype |= self._behind(operands[1:]).for_dtype
        counts_from_the_front = name == "size" and isinstance(operands[-1], int) and operands[-1] >= 0
        if (words & ASKS_RANK and not counts_from_the_front) or any(operand is ... for operand in operands):
            self._asked.for_rank |= behind.for_rank
        if name in SETS_DTYPE or takes_a_dtype:
            behind.for_dtype = set()
        elif name == "embedding":
            behind.for_dtype = self._behind(operands[1:2]).for_dtype
        elif name == "__getitem__":
            behind.for_dtype = self._behind(operands[:1]).for_dtype
        if name in SETS_RANK:
            behind.for_rank = set()
        for value in pytree.tree_leaves(result):
            # A cast that changes nothing for the example returns its operand, whose origins stay.
            if isinstance(value, Tensor):
                self._origins.setdefault(id(value), (value, behind))

    def _behind(self, operands: Sequence[object]) -> Deciders:
        behind = Deciders()
        for operand in operands:
            if isinstance(operand, Tensor) and id(operand) in self._origins:
                _, origins = self._origins[id(operand)]
                behind.for_dtype |= origins.for_dtype
                behind.for_rank |= origins.for_rank
        return behind


def add_type_checks(program: Program, asked: Deciders) -> None:
    module = program.module
    # What the arms of a branch or the body of a loop asked was not seen.
    has_bodies = any(map(bodies_of, all_calls(module)))
    dtypes = Dtypes(module)
    start = next(node for node in module.graph.nodes if node.op != "placeholder")
    for position, node in enumerate(program.placeholders):
        if not isinstance(node.meta["val"], Tensor):
            continue
        if has_bodies or position in asked.for_dtype:
            dtypes.require(node, start)
        if has_bodies or position in asked.for_rank:
            require_rank(module, node)
