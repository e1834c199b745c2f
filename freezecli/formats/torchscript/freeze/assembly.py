"""Build the frozen module: a new class for each instance, with only what that instance keeps."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from freezecli.base.errors import UnsupportedError
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Graph, Module
from freezecli.formats.torchscript.freeze.methods import Method
from freezecli.formats.torchscript.graph import add_assignment, add_node, graph_taking, walk
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.formats.torchscript.tree import Holder, Slot, holders_in


@contextlib.contextmanager
def assembled(
    source: ScriptSource, methods: Sequence[Method], slots: Mapping[Slot, str], whole: Collection[Holder]
) -> Iterator[Module]:
    """Build the frozen module, for use inside the `with` only. `slots` has the attributes to keep, with their kinds."""
    root = source.root
    names = _torch.class_namer(source.archive.declarations)
    needed = {method.owner for method in methods} | {root}
    needed |= {holder for method in methods for holder in method.holders.values()}
    built: dict[Holder, Module | None] = {holder: holder.handle for holder in whole}

    def build(holder: Holder) -> Module | None:
        if holder not in built:
            modules = {name: build(slot.module) for name, slot in holder.slots.items() if slot.module}
            children = {name: module for name, module in modules.items() if module is not None}
            own = {name: slot for name, slot in holder.slots.items() if slot in slots and name != "training"}
            built[holder] = None
            if own or children or holder in needed:
                built[holder] = _new_module(names(holder.class_name), holder, own, slots, children)
        return built[holder]

    frozen = build(root)
    with contextlib.ExitStack() as cleanup:
        # torch never frees a class, so the weights in its methods would stay in memory for good.
        for method in methods:
            cleanup.callback(_empty, _add_method(method, built))
        yield frozen


def _new_module(
    class_name: str, holder: Holder, own: Mapping[str, Slot], kinds: Mapping[Slot, str], children: Mapping[str, Module]
) -> Module:
    types = {name: slot.type for name, slot in own.items()}
    module = _torch.new_module(class_name, types, {name: kinds[slot] for name, slot in own.items()}, children)
    # Copied inside TorchScript: a trip through Python would need the author's classes, and would untie containers.
    graph, [new, old] = graph_taking([_torch.type_of(module), holder.type])
    for name, slot in own.items():
        add_assignment(graph, new, name, add_node(graph, "prim::GetAttr", [old], slot.type, name))
    graph.registerOutput(graph.insertConstant(None))
    _torch.as_callable(graph)(module, holder.handle)
    return module


def _add_method(method: Method, built: Mapping[Holder, Module]) -> Graph:
    body = method.graph.copy()
    holders = holders_in(body, method.owner)
    for value in [next(body.inputs()), *(node.output() for node in walk(body) if node.kind() == "prim::GetAttr")]:
        if holder := holders.get(value.unique()):
            value.setType(_torch.type_of(built[holder]))
    schema = method.original.schema
    result, declared = next(body.outputs()).type(), schema.returns[0].type
    types = {"Result": declared if result.isSubtypeOf(declared) else result}
    parameters = ["self"]
    for index, argument in enumerate(schema.arguments[1:]):
        types[f"T{index}"] = argument.type
        default = f" = {_as_code(argument.default_value)}" if argument.has_default_value() else ""
        parameters.append(f"{argument.name}: T{index}{default}")
    header = f"def {method.original.name}({', '.join(parameters)}) -> Result:"
    try:
        graph = _torch.declare_method(built[method.owner], header, types)
    except RuntimeError as error:
        message = f"cannot freeze `{method.path}`: a default value in its signature cannot be written again"
        raise UnsupportedError(message, "Script the model without that default.") from error
    _empty(graph)
    [output] = graph.insertGraph(body, list(graph.inputs()))
    graph.registerOutput(output)
    return graph


def _empty(graph: Graph) -> None:
    graph.eraseOutput(0)
    for node in reversed(list(graph.nodes())):
        node.destroy()


def _as_code(value: object) -> str:
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.numel():
        return f"torch.tensor({value.tolist()}, dtype={value.dtype})"
    return f"torch.tensor([0], dtype={value.dtype})[:0].reshape({list(value.shape)})"
