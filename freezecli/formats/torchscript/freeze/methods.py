"""The graph of a kept method, with every call inlined."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from freezecli.base.errors import UnsupportedError
from freezecli.base.names import join, module_label
from freezecli.core.model import Sample
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript import graph as graphs
from freezecli.formats.torchscript._torch import Function, Graph, Node, Value
from freezecli.formats.torchscript.graph import inputs_of, walk
from freezecli.formats.torchscript.tree import Holder, holders_in, slot_at


@dataclass(frozen=True)
class Check:
    """A condition that a pass has added, and the branch that raises if it is broken."""

    text: str
    branch: Node


@dataclass(eq=False)
class Method:
    path: str
    owner: Holder
    original: Function
    graph: Graph
    # How many axes each argument has in the job's first input, by value id.
    example_ranks: dict[int, int]
    # Results of the branches that passes added, which are not the model's to cover.
    added_branches: set[int] = field(default_factory=set)
    # Ranks that a batch norm insisted on before it was folded away, by value id.
    proven_ranks: dict[int, int] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)

    @property
    def holders(self) -> dict[int, Holder]:
        return holders_in(self.graph, self.owner)

    def place_of(self, node: Node) -> str:
        return f"{module_label(self.module_of(node))}, at `{graphs.source_line(node)}`"

    def module_of(self, node: Node, paths: Sequence[str] = ()) -> str:
        """The path of the module that a node came from.

        torch notes no module on an assignment, and only the last part of the path for code behind an interface.
        """
        if node.kind() == "prim::SetAttr" and (holder := self.holders.get(node.inputsAt(0).unique())):
            return holder.path
        noted = graphs.module_path(graphs.anchor_of(node))
        paths = paths or [path for path, _ in self.owner.modules()]
        if noted not in paths:
            noted = next((path for path in paths if path.endswith(f".{noted}")), noted)
        return join(self.owner.path, noted).rstrip(".")


def inlined_method(path: str, owner: Holder, example: Sample) -> Method:
    original = _torch.methods(owner.handle)[path.rpartition(".")[2]]
    graph = with_hooks(original, owner) if path == "forward" else original.graph.copy()
    _torch.inline_calls(graph)
    tensors = {name: value for name, value in example.items() if isinstance(value, torch.Tensor)}
    arguments = zip(original.schema.arguments, graph.inputs(), strict=True)
    ranks = {value.unique(): tensors[each.name].dim() for each, value in arguments if each.name in tensors}
    return Method(path, owner, original, graph, ranks)


def with_hooks(forward: Function, root: Holder) -> Graph:
    """`forward` as calling the module runs it. The hooks of submodules are already part of their callers' code."""
    before, after = _torch.hooks(root.handle)
    if not (before or after):
        unchanged: Graph = forward.graph.copy()
        return unchanged
    graph, [module, *arguments] = graphs.graph_taking([value.type() for value in forward.graph.inputs()])
    for hook in before:
        inputs = graphs.add_tuple(graph, arguments)
        [changed] = graph.insertGraph(hook.graph, [module, inputs])
        if changed.type().isSubtypeOf(inputs.type()):
            unpacking = graph.insertNode(graph.create("prim::TupleUnpack", [changed], len(arguments)))
            arguments = [new.setType(old.type()) for new, old in zip(unpacking.outputs(), arguments, strict=True)]
        elif changed.type().kind() != "NoneType":
            arguments = [changed]
    [result] = graph.insertGraph(forward.graph, [module, *arguments])
    for hook in after:
        [changed] = graph.insertGraph(hook.graph, [module, graphs.add_tuple(graph, arguments), result])
        if changed.type().kind() != "NoneType":
            result = changed
    graph.registerOutput(result)
    return graph


def inline_interfaces(method: Method, *, allowed: bool) -> bool:
    """Give each interface attribute the type of the module that it holds, and inline the calls on it."""
    holders = method.holders
    changed = False
    for node in method.graph.findAllNodes("prim::GetAttr"):
        if node.output().type().kind() != "InterfaceType":
            continue
        slot = slot_at(node, holders)
        if slot is None or slot.module is None:
            continue
        if not allowed:
            message = f"'{slot.path}' is a module interface, used in {method.place_of(node)}"
            raise UnsupportedError(message, "Leave out --no-freeze-interfaces to inline the module that it holds.")
        node.output().setType(slot.module.type)
        changed = True
    if changed:
        _torch.inline_calls(method.graph)
    return changed


def refuse_dynamic_modules(method: Method) -> None:
    """Refuse any use of a module but as a source of attributes: once calls are inlined, none has one right answer."""
    holders = method.holders
    returns = [block.returnNode() for block in graphs.blocks_in(method.graph)]
    for node in [*walk(method.graph), *returns]:
        slot = slot_at(node, holders)
        if slot and slot.module and node.kind() == "prim::SetAttr":
            _refuse(method, node, f"the module in '{slot.path}' is replaced at run time")
        for value in inputs_of(node)[1 if slot else 0 :]:
            if holder := holders.get(value.unique()):
                _refuse_use(method, node, module_label(holder.path), value)


def _refuse_use(method: Method, node: Node, module: str, value: Value) -> None:
    if node.kind() == "prim::ModuleContainerIndex":
        _refuse(method, node, f"{module} is indexed at run time")
    if node.kind() != "prim::Return":
        _refuse(method, node, f"{module} is used as a value")
    if owner := node.owningBlock().owningNode():
        _refuse(method, owner, f"whether {module} is used is decided at run time")
    _refuse(method, value.node(), f"`{method.path}` returns {module}")


def _refuse(method: Method, node: Node, problem: str) -> None:
    hint = "Ship the file unfrozen, or change the model so that each call names its module directly."
    raise UnsupportedError(f"cannot freeze: {problem}, in {method.place_of(node)}", hint)
