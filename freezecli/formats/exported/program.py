"""An exported program in the form that passes work on, and the way back.

An ExportedProgram takes its weights as inputs and may return their new values. A Program's module takes only the
caller's inputs, flattened, reads weights as attributes, and writes state in place, so that it can simply be run.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as spec

from freezecli.base._torch import TreeSpec
from freezecli.base.errors import UnsupportedError
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import (
    ARGUMENT_OF,
    INPUT_NAME,
    LINE,
    RESULT_OF,
    add_role,
    fetch,
    graph_modules,
    insert_call,
)
from freezecli.formats.exported.graph.weights import Weight, add_weight, weight_of, weights_of

INPUT_KINDS = {
    "parameter": spec.InputKind.PARAMETER,
    "buffer": spec.InputKind.BUFFER,
    "transient buffer": spec.InputKind.BUFFER,
    "constant": spec.InputKind.CONSTANT_TENSOR,
}
SCALAR_ARGUMENTS = {
    torch.SymInt: spec.SymIntArgument,
    torch.SymFloat: spec.SymFloatArgument,
    torch.SymBool: spec.SymBoolArgument,
}


@dataclass
class Program:
    module: fx.GraphModule
    input_names: list[str]  # one per placeholder
    output_names: list[str]  # one per flat output
    in_spec: TreeSpec
    out_spec: TreeSpec
    argument_names: list[str] | None
    example_inputs: Any
    module_classes: dict[str, str]  # by path; empty where the file does not say
    range_constraints: dict[Any, Any] = field(default_factory=dict)
    guards: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for node, name in zip(self.placeholders, self.input_names, strict=False):
            node.meta[INPUT_NAME] = name

    @property
    def fake_mode(self) -> _torch.FakeMode:
        mode: _torch.FakeMode = self.module.meta["fake_mode"]
        return mode

    @property
    def placeholders(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @property
    def results(self) -> list[Any]:
        return list(self.module.graph.output_node().args[0])  # type: ignore[arg-type]


def empty_module(fake_mode: _torch.FakeMode) -> fx.GraphModule:
    module = fx.GraphModule(torch.nn.Module(), fx.Graph())
    module.meta["fake_mode"] = fake_mode
    return module


def unlift(exported: ExportedProgram) -> fx.GraphModule:
    """A module with a copy of the program's graph, over the program's own tensors. It is not compiled yet."""
    module = empty_module(_torch.fake_mode_of(exported.graph))
    module.meta.update({key: value for key, value in exported.graph_module.meta.items() if key not in module.meta})
    _copy_bodies(exported.graph_module, module)
    graph = module.graph
    copies: dict[fx.Node, fx.Node] = {}
    by_target: dict[str, fx.Node] = {}
    placeholders = exported.graph.find_nodes(op="placeholder")
    inputs = list(zip(placeholders, exported.graph_signature.input_specs, strict=True))
    for node, input_spec in sorted(inputs, key=lambda pair: pair[1].kind is not spec.InputKind.USER_INPUT):
        if input_spec.kind is spec.InputKind.USER_INPUT:
            copies[node] = by_target[node.name] = graph.node_copy(node)
            copies[node].meta.setdefault("val", getattr(input_spec.arg, "value", None))
        else:
            weight = weight_for(input_spec)
            tensor = exported.state_dict.get(weight.name, exported.constants.get(weight.name))
            copies[node] = by_target[weight.name] = add_weight(module, weight, tensor, node.meta["val"])
    outputs: Any = graph.graph_copy(exported.graph, copies)
    results = []
    for value, output_spec in zip(outputs, exported.graph_signature.output_specs, strict=True):
        if output_spec.kind is spec.OutputKind.USER_OUTPUT:
            results.append(value)
        elif output_spec.kind.name.endswith("_MUTATION"):
            written = by_target[str(output_spec.target)]
            insert_call(value, torch.ops.aten.copy_.default, (written, value), written.meta["val"])
        else:
            raise UnsupportedError(f"the program has a {output_spec.kind.name} output", "Export it for inference.")
    graph.output(tuple(results))
    _record_signatures(exported, {node.name: copied for node, copied in copies.items()})
    return module


def weight_for(input_spec: spec.InputSpec) -> Weight:
    name = str(input_spec.target)
    if input_spec.kind is spec.InputKind.PARAMETER:
        return Weight(name, "parameter")
    if input_spec.kind is spec.InputKind.BUFFER:
        return Weight(name, "buffer" if input_spec.persistent else "transient buffer")
    if input_spec.kind is spec.InputKind.CONSTANT_TENSOR:
        return Weight(name, "constant", named=not name.rpartition(".")[2].startswith(("lifted_tensor", "folded_")))
    raise UnsupportedError(
        f"the program takes a {input_spec.kind.name} input, '{input_spec.arg.name}'",
        "Export it without script objects and operators with side effects.",
    )


def _copy_bodies(origin: fx.GraphModule, destination: fx.GraphModule) -> None:
    for name, body in origin.named_children():
        if isinstance(body, fx.GraphModule):
            copied = fx.GraphModule(body, copy.deepcopy(body.graph))
            _copy_bodies(body, copied)
            setattr(destination, name, copied)


def _record_signatures(exported: ExportedProgram, nodes: dict[str, fx.Node]) -> None:
    """Note the arguments and results of modules that were exported with `preserve_module_call_signature`."""
    keys = {
        path + "".join(key.partition("@")[1:]): key
        for node in nodes.values()
        for key, (path, _) in node.meta.get("nn_module_stack", {}).items()
    }
    for entry in exported.module_call_graph[1:]:
        if entry.signature is None or entry.fqn not in keys:
            continue
        names = entry.signature.forward_arg_names or []
        for position, argument in enumerate(entry.signature.inputs):
            if argument.name in nodes:
                name = names[position] if len(names) == len(entry.signature.inputs) else None
                add_role(nodes[argument.name], ARGUMENT_OF, [keys[entry.fqn], position, name])
        for position, argument in enumerate(entry.signature.outputs):
            if argument.name in nodes:
                add_role(nodes[argument.name], RESULT_OF, [keys[entry.fqn], position])


def to_exported(program: Program) -> ExportedProgram:
    module = program.module
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    # The caller's inputs claim their names first, and the weights go in before them.
    user_inputs = [copies.setdefault(node, graph.node_copy(node)) for node in program.placeholders]
    with graph.inserting_before(user_inputs[0] if user_inputs else None):
        input_specs, state_dict, constants = _lift_weights(module, graph, copies)
    input_specs += [spec.InputSpec(spec.InputKind.USER_INPUT, argument_for(node), None) for node in user_inputs]
    results = tuple(graph.graph_copy(module.graph, copies))  # type: ignore[arg-type]
    graph.output(results)
    root = fx.GraphModule(module, graph)
    _copy_bodies(root, root)
    root.meta.update({key: module.meta[key] for key in ("custom", "treespec_namedtuple_fields") if key in module.meta})
    _drop_provenance(root)
    signature = ModuleCallSignature([], [], program.in_spec, program.out_spec, program.argument_names)
    output_specs = [spec.OutputSpec(spec.OutputKind.USER_OUTPUT, argument_for(value), None) for value in results]
    return _torch.assemble(
        program.guards,
        root=root,
        graph=root.graph,
        graph_signature=spec.ExportGraphSignature(input_specs, output_specs),
        state_dict=state_dict,
        constants=constants,
        range_constraints=program.range_constraints,
        module_call_graph=[ModuleCallEntry("", signature), *map(ModuleCallEntry, filter(None, program.module_classes))],
        example_inputs=program.example_inputs,
    )


def _lift_weights(
    module: fx.GraphModule, graph: fx.Graph, copies: dict[fx.Node, fx.Node]
) -> tuple[list[spec.InputSpec], dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    input_specs = []
    state_dict: dict[str, torch.Tensor] = {}
    constants: dict[str, torch.Tensor] = {}
    placeholders: dict[str, fx.Node] = {}
    read = {node.target for node in module.graph.find_nodes(op="get_attr") if node.users}
    order = list(INPUT_KINDS)
    for target, weight in sorted(weights_of(module).items(), key=lambda item: order.index(item[1].kind)):
        if not (weight.live or target in read):
            continue
        tensor = _padded(fetch(module, target))
        tensor = tensor if weight.kind == "parameter" else tensor.detach()
        node = placeholders[target] = graph.placeholder(f"{weight.kind[0]}_{weight.name}")
        node.target = node.name
        node.meta["val"] = _torch.as_fake(module.meta["fake_mode"], tensor)
        kind = INPUT_KINDS[weight.kind]
        persistent = weight.kind == "buffer" if kind is spec.InputKind.BUFFER else None
        input_specs.append(spec.InputSpec(kind, spec.TensorArgument(node.name), weight.name, persistent))
        holder = state_dict if weight.kind in ("parameter", "buffer") else constants
        holder[weight.name] = tensor
    for node in module.graph.find_nodes(op="get_attr"):
        if weight_of(module, node):
            copies[node] = placeholders.get(node.target, node)  # an unread constant is not copied
    return input_specs, state_dict, constants


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    """torch 2.11 loads a lone byte into Python's shared object for it, so writing to it would corrupt the process."""
    if isinstance(tensor, torch.nn.Parameter) or tensor.untyped_storage().nbytes() != 1:
        return tensor
    return tensor.flatten().repeat(2)[:1].view(tensor.shape)


def argument_for(value: Any) -> Any:
    if not isinstance(value, fx.Node):
        return spec.ConstantArgument("", value)
    example = value.meta["val"]
    if isinstance(example, torch.Tensor):
        return spec.TensorArgument(value.name)
    if type(example) in SCALAR_ARGUMENTS:
        return SCALAR_ARGUMENTS[type(example)](value.name)
    return spec.ConstantArgument(value.name, example)


def _drop_provenance(module: fx.GraphModule) -> None:
    """Remove the author's code and paths, and `from_node`, whose ids differ between runs."""
    for owner in graph_modules(module):
        for node in owner.graph.nodes:
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
            if LINE in node.meta.get("custom", {}):
                # A new dictionary, since the draft's node has the same one.
                node.meta["custom"] = {key: value for key, value in node.meta["custom"].items() if key != LINE}
            if node.op == "call_function":
                node.meta.setdefault("nn_module_stack", {})
