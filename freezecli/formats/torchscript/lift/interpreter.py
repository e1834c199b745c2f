"""Run TorchScript graphs node by node."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import has_kernel
from freezecli.base.errors import UnsupportedError, cause_of
from freezecli.base.names import module_label
from freezecli.formats.exported._torch import holds_for_large_counts
from freezecli.formats.exported.graph.nodes import ARGUMENT_OF, RESULT_OF, add_role
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript import graph as graphs
from freezecli.formats.torchscript._torch import Block, Graph, Node
from freezecli.formats.torchscript.graph import inputs_of, outputs_of
from freezecli.formats.torchscript.lift import branches, containers, numbers, sparse, tensors, values
from freezecli.formats.torchscript.lift.builder import Builder, GradMode
from freezecli.formats.torchscript.lift.loops import ENDLESS, Loop
from freezecli.formats.torchscript.lift.quantized import Quantized
from freezecli.formats.torchscript.lift.values import CannotLift, Instance, fake_of, is_tensor, number_type
from freezecli.formats.torchscript.loading import computes_gradients
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.formats.torchscript.tree import Member, read_member

Frame = dict[int, Any]
LONGEST_UNROLLING = 10_000
NUMBER_KINDS = {"IntType": int, "FloatType": float, "BoolType": bool}
PYTHON_KINDS: dict[str, type] = {
    "StringType": str,
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
    "NoneType": type(None),
}
IGNORED = {"prim::Print", "aten::warn", "prim::AddStatValue"}
# Nodes that have no schema, or need none. Each takes the node and its arguments.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda _, *items: list(items),
    "prim::TupleConstruct": lambda _, *items: items,
    "prim::DictConstruct": lambda _, *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "prim::TupleSlice": lambda node, items: items[node.i("beg") : node.i("end")],
    "prim::CreateObject": lambda node: Instance("", node.output().type()),
    "prim::Uninitialized": lambda _: values.Uninitialized,
    "prim::EnumName": lambda _, member: member.name,
    "prim::EnumValue": lambda _, member: member.value,
    "prim::isinstance": lambda node, value: any(_is_instance(value, each) for each in node.tys("types")),
    "aten::__is__": lambda _, left, right: left is right,
    "aten::__isnot__": lambda _, left, right: left is not right,
    # torch's attention layers take their fused path unless autocast is on. That path is one opaque operator.
    "aten::is_autocast_enabled": lambda node, *_: graphs.is_torch_code(node),
    # Only nn.TransformerEncoder asks, on its way to nested tensors. Its other path computes the padding too.
    "aten::_nested_tensor_from_mask_left_aligned": lambda *_: False,
    **dict.fromkeys(("prim::unchecked_cast", "prim::unchecked_unwrap_optional"), lambda _, value: value),
    **dict.fromkeys(("aten::_unwrap_optional", "aten::wait"), lambda _, value: value),
}


class Interpreter:
    def __init__(
        self, builder: Builder, root: Instance, source: ScriptSource, one_armed: set[str], *, for_onnx: bool
    ) -> None:
        """`one_armed` has the places of the branches on counts of which only the arm for large ones is recorded."""
        self._one_armed = one_armed
        self.builder = builder
        self.root = root
        # The attributes whose value from before the call is read, as (instance, name).
        self.read_first: set[tuple[Instance, str]] = set()
        self._assigned: set[tuple[Instance, str]] = set()
        self._functions = source.loaded.functions
        # Tracing gives each submodule a signature of its own making.
        self._has_signatures = not source.is_traced
        self._quantized = Quantized(builder, for_onnx=for_onnx)
        self._device = source.device
        # A model that differentiates is called with grad on.
        builder.grad_mode = GradMode(computes_gradients(function.graph for function in self._functions.values()))
        self._modules = [root]
        self._calls: collections.Counter[str] = collections.Counter()
        self._built_ins: dict[tuple[str, ...], Callable[..., list[Any]]] = {}
        self._handlers: dict[str, Callable[..., Any]] = {
            "prim::Constant": self._constant,
            "prim::GetAttr": self._get_attribute,
            "prim::SetAttr": self._set_attribute,
            "prim::CallMethod": lambda node, instance, *rest: self._call_method(instance, node.s("name"), list(rest)),
            "prim::CallFunction": lambda _, function, *rest: self.run(function.graph, list(rest)),
            "prim::fork": lambda node, *arguments: self.run(node.g("Subgraph"), list(arguments)),
            "prim::ModuleContainerIndex": self._index_modules,
            "prim::RaiseException": self._raise,
            "prim::Enter": lambda _, manager: self._manage(manager, "__enter__", []),
            "prim::Exit": lambda _, manager: self._manage(manager, "__exit__", [None] * 3),
            "aten::is_grad_enabled": self._get_grad_mode,
            "prim::tolist": lambda _, *arguments: tensors.BUILT_INS["tolist"](self.builder, *arguments),
        }

    def run(self, graph: Graph, arguments: list[Any]) -> Any:
        return self._block(graph, {}, arguments)[0]

    def refuse_quantized(self, result: Any) -> None:
        if any(self._quantized.holds(leaf) for _, leaf in values.leaves(result)):
            raise CannotLift("a quantized tensor is returned")

    def _block(self, block: Graph | Block, frame: Frame, arguments: list[Any]) -> list[Any]:
        frame.update(zip((value.unique() for value in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            try:
                results = self._node(node, frame)
            except CannotLift as error:
                raise self._explain(node, error) from error
            frame.update(zip((value.unique() for value in outputs_of(node)), results, strict=False))
        return [frame[value.unique()] for value in block.outputs()]

    @property
    def _module_label(self) -> str:
        return module_label(self._modules[-1].path)

    def _place_of(self, node: Node) -> str:
        return f"{self._module_label}, at `{graphs.source_line(node)}`"

    def _explain(self, node: Node, error: CannotLift) -> UnsupportedError:
        place = self._place_of(node)
        return UnsupportedError(f"{error}, in {place}", error.hint, place=place)

    def _node(self, node: Node, frame: Frame) -> Any:
        kind = node.kind()
        arguments = [frame[value.unique()] for value in inputs_of(node)]
        if kind == "prim::If":
            return self._if(node, frame, _usable(arguments[0]))
        if kind == "prim::Loop":
            return self._loop(node, frame, _usable(arguments[0]), _usable(arguments[1]), arguments[2:])
        if kind == "aten::set_grad_enabled":
            self._set_grad_mode(arguments[0])
            return [None]
        if kind in IGNORED:
            return [None]
        if kind != "prim::SetAttr":
            arguments = [_usable(argument) for argument in arguments]
        if kind in ("prim::TupleUnpack", "prim::ListUnpack"):
            return self._unpack(node, arguments[0])
        if handler := self._handlers.get(kind) or PRIMITIVES.get(kind):
            return [handler(node, *arguments)]
        operate = functools.partial(self._operator, node, arguments)
        if self._quantized.concerns(kind, arguments):
            operate = functools.partial(self._quantized.operate, kind, graphs.schema_of(node), arguments, operate)
        result = operate()
        if node.outputsSize() != 1:
            return result or []
        wanted = NUMBER_KINDS.get(node.output().type().kind())
        if wanted and number_type(result):
            result = numbers.convert(self.builder, result, wanted)
        return [result]

    def _operator(self, node: Node, arguments: list[Any]) -> Any:
        """Do an operator on the spot or record it, by the first of these ways that applies."""
        name = node.kind().partition("::")[2]
        schema = graphs.schema_of(node)
        is_constant = not any(isinstance(leaf, fx.Node) for _, leaf in values.leaves(arguments))
        is_tensor_operator = schema is not None and has_kernel(schema)
        if any(isinstance(each, sparse.Sparse) for each in arguments) and not _is_container(arguments[0]):
            return sparse.operate(self.builder, name, arguments)
        if name == "format" and not is_constant:
            return arguments[0]  # only ever a message
        if name in ("eq", "ne") and isinstance(arguments[0], Member):
            return (arguments[0] == arguments[1]) == (name == "eq")
        if name == "mul" and isinstance(arguments[1], list):
            arguments.reverse()
        if arguments and _is_container(arguments[0]) and not is_tensor_operator:
            result = containers.operate(self.builder, name, arguments[0], arguments[1:])
            if result is not NotImplemented:
                return result
        if schema is None:
            raise CannotLift(f"`{node.kind()}` is not supported")
        if name == "is_contiguous" and _only_chooses_a_copy(node.output()):
            return False
        if name in tensors.PROPERTIES and is_tensor(arguments[0]):
            return self._built_in(node, [tensors.stand_in(self.builder, arguments[0], name)])
        if is_constant and not is_tensor_operator and not schema.is_mutable:
            return self._built_in(node, arguments)
        branches.check_no_conflict(arguments)
        overload = f"{name}.{schema.overload_name or 'default'}"
        if built_in := tensors.BUILT_INS.get(overload) or tensors.BUILT_INS.get(name):
            return built_in(self.builder, *arguments)
        if is_tensor_operator:
            return tensors.call_operator(self.builder, tensors.operator_for(schema), arguments)
        if all(map(number_type, arguments)):
            return numbers.compute(self.builder, name, arguments)
        raise CannotLift(f"`{node.kind()}` is not supported on values that depend on the input")

    def _built_in(self, node: Node, arguments: list[Any]) -> Any:
        """Let TorchScript itself do an operation on constants."""
        key = (node.kind(), *(value.type().annotation_str for value in [*inputs_of(node), *outputs_of(node)]))
        try:
            if key not in self._built_ins:
                self._built_ins[key] = graphs.as_function(node)
            results = values.map_leaves(self._built_ins[key](*arguments), lambda _, leaf: self.builder.own_copy(leaf))
        except RuntimeError as error:
            raise CannotLift(f"`{node.kind()}` fails: {cause_of(error)}") from error
        return results[0] if len(results) == 1 else results

    def _constant(self, node: Node) -> Any:
        script_type = node.output().type()
        if script_type.kind() == "FunctionType":
            return self._functions[script_type.annotation_str]
        if script_type.kind() == "EnumType":
            return read_member(lambda finish: _evaluate_constant(node, finish), script_type)
        if script_type.kind() == "ClassType":
            name = graphs.plain_class_name(script_type.annotation_str)
            raise CannotLift(f"a constant of class {name} is not supported")
        value = node.output().toIValue()
        constant = self.builder.constant
        return values.map_leaves(value, lambda _, leaf: constant(leaf) if isinstance(leaf, torch.Tensor) else leaf)

    def _unpack(self, node: Node, items: Any) -> Any:
        if len(containers.operate(self.builder, "list", items, [])) != node.outputsSize():
            requirement = f"{node.outputsSize()} values are unpacked in {self._module_label}"
            raise values.Raised(f"{len(items)} values are unpacked into {node.outputsSize()}", requirement)
        return items

    def _raise(self, node: Node, message: str, *_: Any) -> None:
        raise values.Raised(f"{message} ({self._place_of(node)})", self._requirement(node))

    def _requirement(self, raising: Node) -> str:
        """Names a check by its author's message: its line of code must not get into the file."""
        if message := graphs.raised_message(raising):
            return f"the check '{message}' in {self._module_label} passes"
        return f"a check in {self._module_label} passes"

    def _get_grad_mode(self, node: Node) -> GradMode | bool:
        """The whole mode if it is only saved, to be set again. A plain False would then read as `no_grad`."""
        if all(use.user.kind() in ("prim::SetAttr", "aten::set_grad_enabled") for use in node.output().uses()):
            return self.builder.grad_mode
        return self.builder.grad_mode.is_enabled

    def _set_grad_mode(self, mode: Any) -> None:
        if not isinstance(mode, GradMode):
            is_off = _usable(mode) is False
            mode = GradMode(is_enabled=not is_off, is_switched_off=is_off)
        self.builder.grad_mode = mode

    def _get_attribute(self, node: Node, instance: Instance) -> Any:
        if (instance, node.s("name")) not in self._assigned:
            self.read_first.add((instance, node.s("name")))
        return instance.fields[node.s("name")]

    def _set_attribute(self, node: Node, instance: Instance, value: Any) -> None:
        if self.builder.region is self.builder.root:
            self._assigned.add((instance, node.s("name")))
        if isinstance(value, GradMode) and instance.handle is not None:
            value = value.is_enabled  # a module's attribute may become state
        instance.fields[node.s("name")] = value

    def _index_modules(self, _: Node, container: Instance, index: Any) -> Any:
        if isinstance(index, fx.Node):
            raise CannotLift(f"{module_label(container.path)} is indexed by a value that depends on the input")
        modules = [name for name, value in container.fields.items() if isinstance(value, Instance)]
        return container.fields[modules[index] if isinstance(index, int) else index]

    def _manage(self, manager: Instance, method: str, arguments: list[Any]) -> Any:
        if "autocast" not in manager.type.qualified_name():
            return self._call_method(manager, method, arguments)
        # torch's own subclasses, one for each kind of device, leave the device to their name.
        device = manager.fields.get("device") or ("cuda" if ".cuda." in manager.type.qualified_name() else "cpu")
        if manager.fields.get("_enabled", True) and device == self._device.type:
            raise CannotLift("`autocast` is switched on in scripted code, where torch casts by rules of its own")
        return manager

    def _call_method(self, instance: Any, name: str, arguments: list[Any]) -> Any:
        function = None
        if isinstance(instance, Instance):
            function = self._functions.get(f"{instance.type.qualified_name()}.{name}")
        if function is None:
            raise CannotLift(f"`{name}` is a method of a native class")
        if instance.handle is None or instance is self._modules[-1]:
            return self.run(function.graph, [instance, *arguments])
        with self._inside_module(instance) as key:
            names = [argument.name for argument in function.schema.arguments[1:]]
            named = values.leaves(dict(zip(names, arguments, strict=True)))
            for position, (path, leaf) in enumerate(named):
                self._mark(leaf, ARGUMENT_OF, [key, position, "_".join(map(str, path))])
            result = self.run(function.graph, [instance, *arguments])
            for position, (_, leaf) in enumerate(values.leaves(result)):
                self._mark(leaf, RESULT_OF, [key, position])
        return result

    def _mark(self, value: Any, kind: str, role: list[Any]) -> None:
        if self._has_signatures and is_tensor(value):
            add_role(self.builder.local(value), kind, role)

    @contextlib.contextmanager
    def _inside_module(self, module: Instance) -> Iterator[str]:
        earlier = self._calls[module.path]
        self._calls[module.path] += 1
        key = f"L__self__{module.path}" + (f"@{earlier}" if earlier else "")
        outer = self.builder.stack
        self.builder.stack = outer | {key: (module.path, graphs.plain_class_name(module.type.qualified_name()))}
        self._modules.append(module)
        try:
            yield key
        finally:
            self._modules.pop()
            self.builder.stack = outer

    def _site(self, node: Node) -> branches.Site:
        line = graphs.source_line(node)
        return branches.Site(line, not graphs.is_torch_code(node), lambda why: self._explain(node, CannotLift(why)))

    def _if(self, node: Node, frame: Frame, condition: Any) -> list[Any]:
        if_true, if_false = graphs.blocks_of(node)
        arms = (lambda: self._block(if_true, frame, []), lambda: self._block(if_false, frame, []))
        if isinstance(condition, bool):
            return self._block(if_true if condition else if_false, frame, [])
        for index, block in enumerate((if_true, if_false)):
            if graphs.always_raises(block):
                raising = next(inner for inner in graphs.walk(block) if inner.kind() == "prim::RaiseException")
                return branches.assertion(self.builder, condition, arms, index, self._requirement(raising))
        site = self._site(node)
        is_taken = holds_for_large_counts(fake_of(condition))
        if is_taken is not None and self.builder.region is self.builder.root:
            if self._place_of(node) in self._one_armed:
                text = f"a branch in {self._module_label} on a count that data decides goes as for large counts"
                return branches.assertion(self.builder, condition, arms, int(is_taken), text, is_assumed=True)
            site = dataclasses.replace(site, explain=functools.partial(self._on_a_count, node))
        return branches.branch(self.builder, values.World([self.root, *frame.values()]), condition, arms, site)

    def _on_a_count(self, node: Node, why: str) -> Exception:
        error = self._explain(node, CannotLift(why))
        return branches.ArmsDisagree(error.message, error.hint, self._place_of(node))

    def _loop(self, node: Node, frame: Frame, turns: Any, goes_on: Any, carried: list[Any]) -> list[Any]:
        [block] = graphs.blocks_of(node)

        def body(index: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
            again, *results = self._block(block, frame, [index, *inputs])
            return _usable(again), results

        index = 0
        is_long = isinstance(turns, int) and LONGEST_UNROLLING < turns < ENDLESS
        while goes_on is True and isinstance(turns, int) and index < min(turns, LONGEST_UNROLLING) and not is_long:
            goes_on, carried = body(index, carried)
            index += 1
        if goes_on is False or (isinstance(turns, int) and index >= turns):
            return carried
        world = values.World([self.root, *frame.values(), *carried])
        return Loop(self.builder, world, body, self._site(node)).run(index, turns, goes_on, carried)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple | dict)


def _usable(value: Any) -> Any:
    if isinstance(value, values.Conflict):
        raise value.error
    if isinstance(value, GradMode):
        return value.is_enabled
    return value


def _only_chooses_a_copy(answer: _torch.Value) -> bool:
    """As in `if not x.is_contiguous(): x = x.contiguous()`, where "no" is a safe answer at any size."""
    for user in (use.user for use in answer.uses()):
        if user.kind() == "aten::__not__":
            if not _only_chooses_a_copy(user.output()):
                return False
            continue
        kinds = {node.kind() for block in graphs.blocks_of(user) for node in block.nodes()}
        if user.kind() != "prim::If" or kinds - {"prim::Constant"} != {"aten::contiguous"}:
            return False
    return True


def _evaluate_constant(node: Node, finish: Callable[..., Any]) -> Any:
    graph = _torch.new_graph()
    constant = graph.insertNode(graph.createClone(node, lambda value: value)).output()
    graph.registerOutput(finish(graph, constant))
    return _torch.as_callable(graph)()


def _is_instance(value: object, script_type: _torch.Type) -> bool:
    kind, parts = script_type.kind(), script_type.containedTypes()
    if kind in ("OptionalType", "UnionType"):
        return (value is None and kind == "OptionalType") or any(_is_instance(value, part) for part in parts)
    if kind == "TensorType":
        return is_tensor(value)
    if kind in NUMBER_KINDS:
        return number_type(value) is NUMBER_KINDS[kind]
    if kind == "ListType" and isinstance(value, list):
        return all(_is_instance(item, parts[0]) for item in value)
    if kind == "ClassType":
        return isinstance(value, Instance) and bool(value.type == script_type)
    return kind == "AnyType" or isinstance(value, PYTHON_KINDS.get(kind.removeprefix("Any"), ()))
