"""Work out the ONNX nodes for one operator call. Calls with equal arguments and shapes are worked out once.

That is what makes repeated layers cheap: the second layer of a transformer finds every one of its calls here.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.base.errors import cause_of, is_out_of_memory
from freezecli.core.safeguards import OtherRoute, Route
from freezecli.formats.exported import _torch as exported
from freezecli.formats.exported.conditions.emptiness import EmptyAxes
from freezecli.formats.exported.graph.nodes import graph_modules, is_scalar, operator_name
from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.copying import constant_node, subgraphs
from freezecli.formats.onnx.operators.table import OVERLOADS, apply_form, may_have_form
from freezecli.formats.onnx.operators.tools import tracing
from freezecli.formats.onnx.translating import numbers
from freezecli.formats.onnx.translating.calls import alone, blank, call_key, spell_out_arguments
from freezecli.formats.onnx.translating.empty_batches import RECURRENT_OPERATORS, fill_empty_batches
from freezecli.formats.onnx.translating.kernels import widen_for_kernels
from freezecli.passes.effects import UNDECLARED_VIEWS

# A constant that translation computes is stored only up to this many elements.
LARGEST_FOLDED = 1024
# Composite views are best left to torch to take apart, as its own exporter does. These are simple enough as they are.
PLAIN_VIEWS = {"aten::reshape", "aten::contiguous"}
# Either finished ONNX, or simpler operators that are lowered in turn. Both take the call's distinct input nodes.
Lowered = ir.Graph | fx.GraphModule


class NoTranslation(Exception):
    """Completes the sentence "`operator` in module ..."."""

    hint = (
        "Try another --opset, or replace the operator in the model or in a pass of your own. "
        "`freezecli operators` lists those that can be translated."
    )


class AxisFixed(NoTranslation):
    hint = "Give that axis a fixed size: in --input, or for a .pt2 file by exporting it again."


class _Declined(Exception):
    """Our own form leaves this call to the library."""


class Lowering:
    def __init__(
        self, opset: int, mode: exported.FakeMode, free_sizes: dict[str, torch.SymInt], empty_axes: EmptyAxes
    ) -> None:
        self.opset_imports = {"": opset}
        self.mode = mode
        # The first of each kind of call in the program, without the parts that decompositions give.
        self.calls: dict[Hashable, fx.Node] = {}
        self._library = _torch.library_for(opset)
        self._free_sizes = free_sizes
        self._empty_axes = empty_axes
        self._cache: dict[Hashable, Lowered] = {}
        self._failures: dict[Hashable, NoTranslation] = {}
        self._other_routes: dict[str, Route] = {}

    def with_route(self, choice: OtherRoute) -> "Lowering":
        """One that translates an operator's calls by this route first."""
        other = copy.copy(self)
        other.calls = dict(self.calls)
        other._other_routes = self._other_routes | {choice.operator: choice.route}
        other._cache = {}
        other._failures = {}
        return other

    def lower(self, node: fx.Node, *, may_decompose: bool) -> Lowered:
        key = call_key(node), may_decompose
        if key in self._failures:
            raise self._failures[key]
        if key not in self._cache:
            try:
                self._cache[key] = self._lower(node, may_decompose)
            except NoTranslation as error:
                self._failures[key] = error
                raise
            for label, size in self._free_sizes.items():
                if isinstance(fixed := exported.expression_of(size), int):
                    raise AxisFixed(f"fixes {label} to {fixed}, so it cannot stay free")
            if may_decompose:
                self.calls[key] = node
        return self._cache[key]

    def _lower(self, node: fx.Node, may_decompose: bool) -> Lowered:
        if function := numbers.on_tensors(node):
            return self._decompose(node, function, numbers_as_tensors=True)
        part = "" if may_decompose else f" for its part `{operator_name(node)}`"
        failure = NoTranslation(f"has no ONNX translation{part}")
        for route in self._routes(node, may_decompose):
            try:
                return route(node)
            except _Declined:
                continue
            except NoTranslation as error:
                failure = error
            except Exception as error:  # onnxscript and the decompositions raise any kind for a call that they lack
                if is_out_of_memory(error):
                    raise
                failure = NoTranslation(f"cannot be translated to ONNX: {cause_of(error)}")
                failure.__cause__ = error
            if route == self._own_form:
                break  # the other routes are known to be wrong for this call
        raise failure

    def _routes(self, node: fx.Node, may_decompose: bool) -> list[Callable[[fx.Node], Lowered]]:
        """The ways to lower a call, in the order in which they are tried."""
        routes: list[Callable[[fx.Node], Lowered]] = [self._translate] if self._library.has(node) else []
        if not may_decompose:
            return routes
        if not routes or _torch.is_composite(node.target):
            routes.insert(0 if _is_composite_view(node) else len(routes), self._expand)
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) and any(map(is_scalar, node.all_input_nodes)):
            routes.append(self._with_numbers_as_tensors)
        if may_have_form(node):
            routes.insert(0, self._own_form)
        chosen = self._other_routes.get(operator_name(node))
        if chosen is Route.LIBRARY and self._library.has(node):
            routes.insert(0, self._translate)
        if chosen is Route.DECOMPOSITION:
            routes.insert(0, self._taken_apart)
        return routes

    def _taken_apart(self, node: fx.Node) -> fx.GraphModule:
        """By torch's decomposition, even if we or the library have a form of the operator."""
        decomposition = _torch.decomposition_of(node.target)
        if decomposition is None:
            raise _Declined
        return self._decompose(node, decomposition)

    def _own_form(self, node: fx.Node) -> fx.GraphModule:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = apply_form(node.target, *args, **kwargs)
            if result is NotImplemented:
                raise _Declined
            return result

        return self._decompose(node, call)

    def _expand(self, node: fx.Node) -> fx.GraphModule:
        # What the operator itself demands of free sizes is no fault of its decomposition.
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        exported.fake_call(self.mode, node.target, args, kwargs)  # type: ignore[arg-type]
        assumed = len(exported.equalities(self.mode))
        expanded = self._decompose(node, node.target)
        if len(exported.equalities(self.mode)) > assumed:
            raise AxisFixed("has an ONNX translation only for some sizes, so a free axis cannot stay free")
        return expanded

    def _with_numbers_as_tensors(self, node: fx.Node) -> fx.GraphModule:
        """Some of the library's operators take a number only if it is a constant."""
        overloads, dtype = node.target.overloadpacket, node.meta["val"].dtype  # type: ignore[union-attr]
        return self._decompose(
            node, lambda *args, **kwargs: overloads(*args, **kwargs).to(dtype), numbers_as_tensors=True
        )

    def _decompose(self, node: fx.Node, function: Any, *, numbers_as_tensors: bool = False) -> fx.GraphModule:
        inputs = node.all_input_nodes

        def call(*values: Any) -> Any:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).get)
            return function(*args, **kwargs)

        with exported.faking(self.mode), tracing(node, self._empty_axes):
            values = [blank(each.meta["val"]) for each in inputs]
            if numbers_as_tensors:
                values = list(map(numbers.as_blank_tensor, values))
            module = self._library.decompose(call, values, own_forms=OVERLOADS)
            if any((schema := schema_of(each.target)) and schema.is_mutable for each in module.graph.nodes):
                module = self._library.decompose(torch.func.functionalize(module), values)
        for each in graph_modules(module):
            each.graph.eliminate_dead_code()
            numbers.spell_out_products(each.graph)
        return module

    def _translate(self, node: fx.Node) -> ir.Graph:
        call = alone(node, self.mode)
        spell_out_arguments(call)
        module = fx.GraphModule(torch.nn.Module(), call.graph)
        with exported.faking(self.mode):
            model = self._library.translate(module)
        if model.functions:
            common.InlinePass()(model)
        opset = self.opset_imports[""]
        model.opset_imports.setdefault("", _torch.LIBRARY_OPSET)
        if opset > _torch.LIBRARY_OPSET:
            version_converter.convert_version(model, opset, fallback=True)
        optimizer.fold_constants(model, onnx_shape_inference=True, output_size_limit=LARGEST_FOLDED)
        common.RemoveUnusedNodesPass()(model)
        # Going back turns inputs into attributes, so it needs them folded to constants first.
        if opset < _torch.LIBRARY_OPSET:
            _spell_out_initializers(model.graph)
            version_converter.convert_version(model, opset, fallback=True)
            common.RemoveUnusedNodesPass()(model)
        if model.opset_imports[""] != opset:
            raise NoTranslation(f"cannot be expressed in opset {opset}")
        _spell_out_initializers(model.graph)
        if self._may_have_empty_batch(node):
            fill_empty_batches(model.graph)
        widen_for_kernels(model.graph, opset)
        domains = {each.domain for each in model.graph.all_nodes()}
        self.opset_imports |= {domain: model.opset_imports[domain] for domain in domains if domain}
        return model.graph

    def _may_have_empty_batch(self, node: fx.Node) -> bool:
        if operator_name(node) not in RECURRENT_OPERATORS:
            return False
        last_state = node.meta["val"][1]
        return self._empty_axes.can_be_zero(last_state.shape[1])


def _spell_out_initializers(graph: ir.Graph) -> None:
    """Folding leaves its results as initializers. As nodes they can be copied with the rest."""
    for body in [body for node in graph for body in subgraphs(node)]:
        _spell_out_initializers(body)
    for value in list(graph.initializers.values()):
        assert value.const_value is not None
        node = constant_node(value.const_value)
        if len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        del graph.initializers[str(value.name)]


def _is_composite_view(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    if schema is None or operator_name(node) in PLAIN_VIEWS or operator_name(node) == "aten::einsum":
        return False
    return schema.name in UNDECLARED_VIEWS or any(each.alias_info is not None for each in schema.arguments)
