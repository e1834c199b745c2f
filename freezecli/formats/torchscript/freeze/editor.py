"""An Editor over a kept method. TorchScript records no dtypes, so only those of weights are known."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from freezecli.base._torch import Schema
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript import graph as graphs
from freezecli.formats.torchscript._torch import Node, Value
from freezecli.formats.torchscript.freeze.effects import Effects
from freezecli.formats.torchscript.freeze.evaluation import remove_dead_nodes
from freezecli.formats.torchscript.freeze.grad_mode import GradMode
from freezecli.formats.torchscript.freeze.literals import insert_literal
from freezecli.formats.torchscript.freeze.methods import Check, Method
from freezecli.formats.torchscript.freeze.passes.ranks import infer_ranks
from freezecli.formats.torchscript.graph import outputs_of, walk
from freezecli.formats.torchscript.tree import slot_at
from freezecli.passes.editor import Editor, Varies

SIZE_READERS = {"aten::dim", "aten::size", "aten::numel"}
NARROW_MASK = """
def narrow_mask(mask: Optional[Tensor], largest: float, dtype: int) -> Optional[Tensor]:
    narrowed = mask
    if mask is not None and mask.is_floating_point():
        wide = mask.float()
        narrowed = torch.where(wide.isinf(), wide, wide.clamp(-largest, largest)).to(dtype)
    return narrowed
"""
REQUIRE_FINITE = """
def require_finite(value: Tensor, message: str) -> Tensor:
    if not bool(value.sum(dtype=torch.float32).isfinite()):
        raise ValueError(message)
    return value
"""


def editors_for(methods: Sequence[Method]) -> list["MethodEditor"]:
    for method in methods:
        remove_dead_nodes(method)
    editors = [MethodEditor(method) for method in methods]
    as_pure = set()
    for editor in editors:
        as_pure |= {(editor.method, call.output().unique()) for call in editor.calls() if editor.consumes(call)}
    effects = Effects(methods, as_pure)
    for editor in editors:
        values = [value for node in walk(editor.method.graph) for value in outputs_of(node)]
        values += [value for block in graphs.blocks_in(editor.method.graph) for value in block.inputs()]
        editor.written = {value.unique() for value in values if effects.is_written(editor.method, value)}
    return editors


class MethodEditor(Editor):
    def __init__(self, method: Method) -> None:
        self.method = method
        self.written: set[int] = set()
        self._graph = method.graph
        self._holders = method.holders

    def calls(self) -> list[Node]:
        nodes = (node for node in walk(self._graph) if node.outputsSize() == 1 and graphs.schema_of(node))
        return [node for node in nodes if node.output().type().kind() == "TensorType"]

    def schema(self, call: Node) -> Schema | None:
        return graphs.schema_of(call)

    def operands(self, call: Node) -> dict[str, list[Value]]:
        operands = {}
        for name, value in graphs.inputs_by_name(call).items():
            if "Tensor" in str(value.type()) and graphs.constant_of(value) is not None:
                operands[name] = list(value.node().inputs()) if self._is_own_list(value) else [value]
        return operands

    def settings(self, call: Node) -> dict[str, Any]:
        return {name: self._setting(value) for name, value in graphs.inputs_by_name(call).items()}

    def result(self, call: Node) -> Value:
        return call.output()

    def producer(self, value: Value) -> Node | None:
        is_call = value.node().outputsSize() == 1 and value.node().kind().startswith(("aten::", "mkldnn::"))
        return value.node() if is_call else None

    def readers(self, value: Value) -> list[Node]:
        return [use.user for use in value.uses() if use.user.kind() not in SIZE_READERS]

    def is_measured(self, value: Value) -> bool:
        return any(use.user.kind() in SIZE_READERS for use in value.uses())

    def constant(self, value: Value) -> torch.Tensor | None:
        tensor = graphs.constant_of(value)
        return tensor if isinstance(tensor, torch.Tensor) and not self.is_written(value) else None

    def dtype(self, value: Value) -> torch.dtype | None:
        slot = slot_at(value.node(), self._holders)
        tensor = slot.value if slot else graphs.constant_of(value)
        return tensor.dtype if isinstance(tensor, torch.Tensor) else None

    def rank(self, value: Value) -> int | None:
        return self._ranks.get(value.unique())

    def rely_on_dtype(self, call: Node, operands: Sequence[Value]) -> None:
        """Nothing to check: only the dtypes of weights are known."""

    def rely_on_rank(self, value: Value) -> None:
        """Nothing to check: only the ranks that the graph proves are known."""

    def is_written(self, value: Value) -> bool:
        return value.unique() in self.written

    def region(self, call: Node) -> Hashable:
        return call.owningBlock(), self._grad_mode.stretch_of(call)

    def module_of(self, call: Node) -> str:
        return self.method.module_of(call, self._paths)

    def insert(self, beside: Node, operator: str, *arguments: Any, after: bool = False) -> Value:
        with self._graph.insert_point_guard(beside):
            value = self._graph.insert(operator.partition(".")[0], [self._value(each) for each in arguments])
        value.node().copyMetadata(beside)
        if after:
            value.node().moveAfter(beside)
        return value

    def insert_constant(self, before: Node, tensor: torch.Tensor, instead_of: Value) -> Value:
        with self._graph.insert_point_guard(before):
            return insert_literal(self._graph, tensor, torch.TensorType.get())

    def narrow_mask(self, before: Node, mask: Value, dtype: torch.dtype) -> Value:
        with self._graph.insert_point_guard(before):
            settings = map(self._graph.insertConstant, (torch.finfo(dtype).max, dtype))
            [narrowed] = self._graph.insertGraph(_torch.compile_graph(NARROW_MASK), [mask, *settings])
        branches = [narrowed.node(), narrowed.node().input().node()]
        self.method.added_branches.update(value.unique() for branch in branches for value in branch.outputs())
        return narrowed

    def update(self, call: Node, arguments: dict[str, Any]) -> None:
        inputs, operands = graphs.inputs_by_name(call), self.operands(call)
        with self._graph.insert_point_guard(call):
            for name, new in arguments.items():
                if name not in operands:
                    value = self._value(new)
                elif self._is_own_list(inputs[name]):
                    value = graphs.add_node(self._graph, "prim::ListConstruct", new, inputs[name].type())
                else:
                    [value] = new
                call.replaceInput(list(inputs).index(name), value)

    def redirect(self, old: Value, new: Value) -> None:
        for use in old.uses():
            if use.user is not new.node() and use.user.kind() not in SIZE_READERS:
                use.user.replaceInput(use.offset, new)
        if self.is_written(old):
            self.written.add(new.unique())

    def replace(self, call: Node, value: Value) -> None:
        if self.is_written(call.output()):
            self.written.add(value.unique())
        call.output().replaceAllUsesWith(value)
        call.destroy()

    def require_finite(self, before: Node, value: Value, text: str) -> None:
        with self._graph.insert_point_guard(before):
            message = self._graph.insertConstant(f"the file requires that {text}")
            self._graph.insertGraph(_torch.compile_graph(REQUIRE_FINITE), [value, message])
        self.method.checks.append(Check(text, before.prev()))

    def input_name(self, value: Value) -> str | None:
        for argument, given in zip(self.method.original.schema.arguments, self._graph.inputs(), strict=True):
            if given.unique() == value.unique():
                return str(argument.name)
        return None

    def finish(self) -> None:
        remove_dead_nodes(self.method)

    @functools.cached_property
    def _grad_mode(self) -> GradMode:
        return GradMode(self._graph)

    @functools.cached_property
    def _ranks(self) -> dict[int, int]:
        return infer_ranks(self._graph, self.method.proven_ranks)

    @functools.cached_property
    def _paths(self) -> list[str]:
        return [path for path, _ in self.method.owner.modules()]

    def _is_own_list(self, value: Value) -> bool:
        return value.node().kind() == "prim::ListConstruct" and len(value.uses()) == 1

    def _setting(self, value: Value) -> Any:
        if value.node().kind() == "prim::ListConstruct" and not self.is_written(value):
            parts = [self._setting(each) for each in value.node().inputs()]
            return Varies if any(part is Varies for part in parts) else parts
        constant = graphs.constant_of(value)
        return Varies if constant is graphs.Unknown or isinstance(constant, torch.Tensor) else constant

    def _value(self, argument: Any) -> Value:
        if isinstance(argument, Value):
            return argument
        if isinstance(argument, list) and isinstance(argument[0], float):
            parts = [self._graph.insertConstant(each) for each in argument]
            return graphs.add_node(self._graph, "prim::ListConstruct", parts, _torch.OPTIONAL_NUMBERS)
        return self._graph.insertConstant(argument)
