"""Record `forward` as a program: its inputs, its state and its results."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.base.errors import UnsupportedError
from freezecli.base.names import listing
from freezecli.core.model import Inputs
from freezecli.core.results import fresh_copy, named_leaves
from freezecli.core.safeguards import NotEmpty
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.graph.aliasing import Aliases
from freezecli.formats.exported.graph.nodes import graph_modules
from freezecli.formats.exported.graph.weights import weight_nodes, weights_of
from freezecli.formats.exported.passes.removal import remove_dead_code
from freezecli.formats.exported.program import Program, empty_module
from freezecli.formats.exported.safeguards import add_safeguards
from freezecli.formats.torchscript._torch import Type
from freezecli.formats.torchscript.freeze.methods import with_hooks
from freezecli.formats.torchscript.lift import branches
from freezecli.formats.torchscript.lift.assertions import NestedAssertions
from freezecli.formats.torchscript.lift.builder import NUMBER_DTYPES, Builder, TestsForEmpty
from freezecli.formats.torchscript.lift.conditions import add_conditions
from freezecli.formats.torchscript.lift.interpreter import Interpreter
from freezecli.formats.torchscript.lift.state import Heap, StatePlan
from freezecli.formats.torchscript.lift.values import (
    Appended,
    CannotLift,
    Instance,
    Raised,
    describe,
    leaves,
    map_leaves,
    number_type,
    value_at,
)
from freezecli.formats.torchscript.loading import call_arguments, find_method
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.formats.torchscript.tree import Member


@dataclass(frozen=True)
class _Course:
    """What earlier recordings of the model have settled."""

    for_onnx: bool
    # The numbers among the inputs that keep their example values.
    fixed: Sequence[str] = ()
    trusts_guards: bool = False
    # The places of the branches of which only one arm is recorded.
    one_armed: frozenset[str] = frozenset()
    # The free axes that the model tests for 0: those for which that case is recorded, and those for which it cannot be.
    may_be_empty: frozenset[sympy.Expr] = frozenset()
    never_empty: frozenset[sympy.Expr] = frozenset()


def lift(source: ScriptSource, inputs: Inputs, warn: Callable[[str], None], *, for_onnx: bool) -> Program:
    """Numbers among the inputs stay variable if the code allows it, and else are fixed to their example values."""
    numbers = [name for name, value in inputs.samples[0].items() if number_type(value)]
    try:
        return _with_empty_axes(source, inputs, _Course(for_onnx))
    except UnsupportedError as error:
        numbers_vary = any(sample.get(name) != inputs.samples[0][name] for sample in inputs.samples for name in numbers)
        if numbers_vary or not numbers:
            raise
        program = _with_empty_axes(source, inputs, _Course(for_onnx, fixed=numbers))
        warn(f"{listing(numbers)} cannot vary: {error.message}")
        return program


def _with_empty_axes(source: ScriptSource, inputs: Inputs, course: _Course) -> Program:
    """Free axes are taken to be positive, which keeps sizes short, until the model is seen to test one for 0."""
    try:
        program = _with_state(source, inputs, course)
    except TestsForEmpty as test:
        try:
            return _with_empty_axes(source, inputs, replace(course, may_be_empty=course.may_be_empty | test.axes))
        except UnsupportedError:
            return _with_empty_axes(source, inputs, replace(course, never_empty=course.never_empty | test.axes))
    checks = [NotEmpty(frozenset([axis])) for axis in sorted(course.never_empty, key=str)]
    add_safeguards(program, checks, inputs.free_axes)
    return program


def _with_state(source: ScriptSource, inputs: Inputs, course: _Course) -> Program:
    """Record until every attribute that carries over from one call to the next is known."""
    plan = StatePlan()
    while True:
        recording = _Recording(source, inputs, course)
        try:
            if program := _run(recording, plan):
                return program
        except branches.ArmsDisagree as error:
            plan = StatePlan()
            course = replace(course, one_armed=course.one_armed | {error.place})
        except UnsupportedError:
            # Both arms of a branch could not be recorded, so the one that the example takes becomes a condition.
            if not recording.builder.has_doubted_guards:
                raise
            plan = StatePlan()
            course = replace(course, trusts_guards=True)


def _run(recording: "_Recording", plan: StatePlan) -> Program | None:
    try:
        return recording.run(plan)
    except Raised as error:
        hint = "Check the inputs, and which of their axes are free."
        raise UnsupportedError(f"the model raises: {error}", hint) from error
    except CannotLift as error:
        raise UnsupportedError(f"{error}, in the top module", error.hint) from error


class _Recording:
    def __init__(self, source: ScriptSource, inputs: Inputs, course: _Course) -> None:
        self._source = source
        self._inputs = inputs
        self._course = course
        self._module = empty_module(_torch.new_fake_mode())
        self.builder = Builder(self._module, trusts_guards=course.trusts_guards, never_empty=course.never_empty)
        self._sizes: dict[sympy.Expr, torch.SymInt] = {}
        self._placeholders: dict[str, fx.Node] = {}
        self._forward: Any = find_method(source.loaded.module, source.entry)

    def run(self, plan: StatePlan) -> Program | None:
        """None if the plan had to be extended."""
        sample = fresh_copy(self._inputs.samples[0], self._source.device)
        names = [argument.name for argument in self._forward.schema.arguments[1:]]
        examples = dict(zip(names, call_arguments(self._forward, sample), strict=True))
        given = {
            name: value for name, value in examples.items() if any(key.partition(".")[0] == name for key in sample)
        }
        nodes = map_leaves(given, self._placeholder)
        self.builder.variables = Variables(self._placeholders, self._inputs.free_axes)
        heap = Heap(self.builder, self._source.root, plan)
        interpreter = Interpreter(
            self.builder, heap.root, self._source, set(self._course.one_armed), for_onnx=self._course.for_onnx
        )
        *path, _ = self._source.entry.split(".")
        owner = functools.reduce(lambda module, name: module.fields[name], path, heap.root)
        graph = with_hooks(self._forward, self._source.root) if self._source.entry == "forward" else self._forward.graph

        def forward() -> Any:
            arguments = map_leaves(examples | nodes, lambda path, leaf: self._argument(leaf, path[0] in given, path))
            return interpreter.run(graph, [owner, *arguments.values()])

        result = heap.call(forward)
        if heap.learn(interpreter.read_first, result, forward):
            return None
        branches.check_no_conflict(result)
        interpreter.refuse_quantized(result)
        return self._program(heap.write_back(result), next(graph.outputs()).type(), names, given)

    def _placeholder(self, path: tuple[Any, ...], example: Any) -> fx.Node:
        name = ".".join(map(str, path))
        node = self._placeholders[name] = self._module.graph.placeholder(name)
        node.target = node.name
        mode, kind = self.builder.mode, number_type(example)
        if isinstance(example, torch.Tensor):
            sizes = [self._size(name, axis, size) for axis, size in enumerate(example.shape)]
            with _torch.faking(mode):
                node.meta["val"] = torch.empty(sizes, dtype=example.dtype, device=example.device)
        elif kind is int and name not in self._course.fixed:
            node.meta["val"] = self.builder.free_sizes[f"input '{name}'"] = _torch.new_size(
                mode, node.name, example, None
            )
        elif kind and self._course.for_onnx and name not in self._course.fixed:
            node.meta["val"] = _torch.as_fake(mode, torch.tensor(example, dtype=NUMBER_DTYPES[kind]))
        else:
            node.meta["val"] = example
        return node

    def _size(self, name: str, axis: int, example: int) -> Any:
        symbol = self._inputs.free_axes.get(name, {}).get(axis)
        if symbol is not None and symbol not in self._sizes:
            least = 0 if symbol in self._course.may_be_empty else 1
            size = self._sizes[symbol] = _torch.new_size(self.builder.mode, str(symbol), example, least)
            self.builder.free_sizes[f"axis '{symbol}'"] = size
        return example if symbol is None else self._sizes[symbol]

    def _argument(self, leaf: Any, is_given: bool, path: tuple[Any, ...]) -> Any:
        if not is_given:
            return self.builder.constant(leaf) if isinstance(leaf, torch.Tensor) else leaf
        value = leaf.meta["val"]
        if not isinstance(value, torch.Tensor):
            return leaf if isinstance(value, torch.SymInt) else value
        is_number = number_type(self._inputs.samples[0].get(".".join(map(str, path))))
        return self.builder.number_in(leaf) if is_number else leaf

    def _program(self, result: Any, result_type: Type, names: list[str], given: dict[str, Any]) -> Program:
        if any(isinstance(value_at(result, path[:-1]), Appended) for path, _ in leaves(result)):
            raise CannotLift("`forward` returns a list whose length depends on the input")
        result = map_leaves(result, lambda _, leaf: self._result(leaf))
        self._module.graph.output(tuple(leaf for _, leaf in leaves(result)))
        positional = next((index for index, name in enumerate(names) if name not in given), len(names))
        example = (
            tuple(given[name] for name in names[:positional]),
            {n: given[n] for n in names[positional:] if n in given},
        )
        free = self.builder.variables.by_name.values()
        sizes = [each.size for each in free if each.axis is not None]
        numbers = [each.size for each in free if each.axis is None]
        program = Program(
            self._module,
            input_names=list(self._placeholders),
            output_names=[name for name, _ in named_leaves(self._with_field_names(result, result_type))],
            in_spec=pytree.tree_structure(example),
            out_spec=pytree.tree_structure(result),
            argument_names=list(given),
            example_inputs=example,
            module_classes=self._source.module_classes(),
            range_constraints=_torch.ranges(self.builder.mode, sizes, numbers),
        )
        NestedAssertions(self.builder.mode, self.builder.variables).settle(self._module)
        add_conditions(program, self.builder, for_onnx=self._course.for_onnx)
        self._settle_weights()
        return program

    def _result(self, leaf: Any) -> Any:
        if isinstance(leaf, fx.Node):
            return self.builder.local(leaf)
        if isinstance(leaf, Instance | Member) or not isinstance(leaf, int | float | str | None):
            raise CannotLift(f"`forward` returns {describe(leaf)}, which is not a tensor or a number")
        return leaf

    def _with_field_names(self, value: Any, script_type: Type) -> Any:
        """Named tuples as dictionaries. The program returns plain tuples, which load without the author's class."""
        if script_type.kind() == "OptionalType":
            return self._with_field_names(value, script_type.containedTypes()[0])
        if script_type.kind() == "ListType" and value:
            return [self._with_field_names(item, script_type.containedTypes()[0]) for item in value]
        if script_type.kind() == "DictType" and value:
            return {key: self._with_field_names(item, script_type.containedTypes()[1]) for key, item in value.items()}
        if not isinstance(value, tuple) or script_type.kind() != "TupleType":
            return value
        parts = list(map(self._with_field_names, value, script_type.containedTypes()))
        declaration = self._source.archive.declarations.get(script_type.annotation_str)
        return dict(zip(declaration.fields, parts, strict=True)) if declaration else parts

    def _settle_weights(self) -> None:
        """Only a buffer may be written, and a plain tensor that nothing reads need not be kept."""
        aliases = Aliases(self._module.graph)
        for node in weight_nodes(self._module):
            weight = weights_of(self._module)[str(node.target)]
            if weight.kind == "constant" and aliases.writers(node):
                weight.kind, weight.live = "buffer", True
        remove_dead_code(self._module)
        for each in graph_modules(self._module):
            for node in each.graph.find_nodes(op="get_attr"):
                if node.meta["val"] is None:
                    del node.meta["val"]
            each.recompile()
