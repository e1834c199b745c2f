"""What a rewrite needs from a graph, so that one rewrite serves both TorchScript and exported programs."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch

from freezecli.base._torch import Schema
from freezecli.passes.effects import aliased_arguments, written_arguments

# A format's own objects for an operator call and for a tensor in the graph.
Call: TypeAlias = Any
Value: TypeAlias = Any


class Varies:
    """The setting of an argument that is computed at run time."""


class Editor(abc.ABC):
    @abc.abstractmethod
    def calls(self) -> list[Call]:
        """The operator calls that have one tensor as their result, in order."""

    @abc.abstractmethod
    def schema(self, call: Call) -> Schema | None: ...

    @abc.abstractmethod
    def operands(self, call: Call) -> dict[str, list[Value]]:
        """The tensors that a call reads, by argument. An argument that is one tensor has a list of one."""

    @abc.abstractmethod
    def settings(self, call: Call) -> dict[str, Any]:
        """Each argument's plain value, or Varies."""

    @abc.abstractmethod
    def result(self, call: Call) -> Value: ...

    @abc.abstractmethod
    def producer(self, value: Value) -> Call | None: ...

    @abc.abstractmethod
    def readers(self, value: Value) -> list[Call]:
        """One entry for each use of the value's numbers, returning it included. Asking for its size is no such use."""

    @abc.abstractmethod
    def is_measured(self, value: Value) -> bool:
        """Whether anything asks for its size."""

    @abc.abstractmethod
    def constant(self, value: Value) -> torch.Tensor | None: ...

    @abc.abstractmethod
    def dtype(self, value: Value) -> torch.dtype | None: ...

    @abc.abstractmethod
    def rank(self, value: Value) -> int | None: ...

    @abc.abstractmethod
    def rely_on_dtype(self, call: Call, operands: Sequence[Value]) -> None:
        """Say that a rewrite is right only if these operands of the call have the dtype that `dtype` gives."""

    @abc.abstractmethod
    def rely_on_rank(self, value: Value) -> None:
        """Likewise for what `rank` gives. A format that knows it only from an example has the file check it."""

    @abc.abstractmethod
    def is_written(self, value: Value) -> bool:
        """Whether its memory may change, other than by a call that consumes it."""

    @abc.abstractmethod
    def region(self, call: Call) -> Hashable:
        """Equal for calls in one block of code and one ONNX function."""

    @abc.abstractmethod
    def module_of(self, call: Call) -> str: ...

    @abc.abstractmethod
    def insert(self, beside: Call, operator: str, *arguments: Any, after: bool = False) -> Value:
        """Add a call of an operator such as `aten::to.dtype`. Arguments are values of the graph, or plain ones."""

    @abc.abstractmethod
    def insert_constant(self, before: Call, tensor: torch.Tensor, instead_of: Value) -> Value: ...

    @abc.abstractmethod
    def narrow_mask(self, before: Call, mask: Value, dtype: torch.dtype) -> Value:
        """An attention mask for that dtype: a boolean one as it is, another with its finite values kept finite."""

    @abc.abstractmethod
    def update(self, call: Call, arguments: dict[str, Any]) -> None:
        """Change some arguments of a call: operands as `operands` gives them, or settings."""

    @abc.abstractmethod
    def redirect(self, old: Value, new: Value) -> None:
        """Give `new`, which is computed from `old`, to the other readers of `old`."""

    @abc.abstractmethod
    def replace(self, call: Call, value: Value) -> None:
        """Remove a call, and give the value to all that used its result."""

    @abc.abstractmethod
    def require_finite(self, before: Call, value: Value, text: str) -> None:
        """Have the file raise if the value holds NaN or infinity, and list that condition."""

    @abc.abstractmethod
    def input_name(self, value: Value) -> str | None:
        """The name of the model's input that the value is, if it is one."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Remove what the edits left unused."""

    def name(self, call: Call) -> str:
        """`relu` for both `aten::relu` and `aten::relu_`."""
        schema = self.schema(call)
        return str(schema.name).removeprefix("aten::").removesuffix("_") if schema else ""

    def origin(self, value: Value) -> Call | None:
        """As `producer`, but the value may also be one of the call's several results."""
        return self.producer(value)

    def writes(self, call: Call) -> bool:
        schema = self.schema(call)
        return schema is not None and bool(written_arguments(schema, self.settings(call)))

    def only_reader(self, call: Call) -> Call | None:
        readers = self.readers(self.result(call))
        return readers[0] if len(readers) == 1 and self.region(readers[0]) == self.region(call) else None

    def owns(self, call: Call, value: Value) -> bool:
        """Whether the value is fresh memory that nothing but this call reads."""
        while (producer := self.producer(value)) is not None and self.only_reader(producer) is call:
            schema = self.schema(producer)
            if schema is None or not aliased_arguments(schema, self.settings(producer)):
                return schema is not None
            if (value := self._overwritten(producer)) is None:
                return False
            call = producer
        return False

    def consumes(self, call: Call) -> bool:
        """Whether a call writes in place where nobody can tell, as `relu_` does on a convolution's result."""
        value = self._overwritten(call)
        return value is not None and self.owns(call, value)

    def _overwritten(self, call: Call) -> Value | None:
        schema = self.schema(call)
        if schema is None or not schema.is_mutable or written_arguments(schema, self.settings(call)) != ["self"]:
            return None
        operands: Sequence[Value] = self.operands(call).get("self", [])
        return operands[0] if len(operands) == 1 else None
