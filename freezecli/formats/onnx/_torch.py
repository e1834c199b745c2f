"""torch's private names for ONNX: its operator registry, its decompositions and its translation of one graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript.function_libs.torch_lib.ops  # noqa: F401 (it fills the registry)
import sympy
import torch
from onnxscript.function_libs.torch_lib import registration as torch_lib
from torch import fx
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.onnx._internal.exporter import _constants, _core, _decomp, _dispatching, _ir_passes, _registration
from torch.onnx._internal.exporter._torchlib import _torchlib_registry
from torch.onnx._internal.fx.passes import type_promotion

from freezecli.base._torch import schema_of
from freezecli.base.errors import is_out_of_memory
from freezecli.formats.exported._torch import BLANK_RESULTS, SCAN
from freezecli.formats.onnx.translating.wide_numbers import with_constants_for, with_wide_numbers_as_inputs

Tensors = Sequence[torch.Tensor]
Forms = Mapping[Any, Callable[..., Any]]
LIBRARY_OPSET: int = _constants.TORCHLIB_OPSET
ITEMS = {torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default}


@functools.cache
def library_for(opset: int) -> "Library":
    return Library(opset)


class _Registry(_registration.ONNXRegistry):
    """Reads an operator's signature only when it is asked for. torch's own reads all, which takes a second."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset_version = opset
        for meta in _torchlib_registry.get_torchlib_ops():
            self._register(meta.fx_target, meta)
        self._cleanup_registry_based_on_opset_version()
        named = ((name, forms) for name, forms in torch_lib.default_registry.items() if "internal::" not in name)
        self.unread = {target: forms for name, forms in named if (target := _registration._get_overload(name))}

    def get_decomps(self, target: Any) -> Any:
        if forms := self.unread.pop(target, None):
            # A complex tensor is held with one more axis at its end, which leaves the other sizes where they are.
            for_complex = forms.overloads if target is torch.ops.aten.sym_size.int else forms.complex
            for is_complex, functions in ((False, forms.overloads), (True, for_complex)):
                for function in functions:
                    self._register(target, _registration.OnnxDecompMeta(function, target, None, is_complex=is_complex))
            self._cleanup_registry_based_on_opset_version()
        return super().get_decomps(target)


class Library:
    """onnxscript's operators for one opset, and torch's decompositions for all others."""

    def __init__(self, opset: int) -> None:
        self._registry = _Registry(max(opset, LIBRARY_OPSET))
        self._promotions = type_promotion.TypePromotionTable()

    @functools.cached_property
    def _decompositions(self) -> dict[Any, Callable[..., Any]]:
        implemented = {*_decomp.get_onnx_implemented_overloads(self._registry), *self._registry.unread}
        return _decomp.create_onnx_friendly_decomposition_table(implemented)

    def implemented_names(self) -> set[str]:
        return {name.partition(".")[0] for name, _ in torch_lib.default_registry.items()}

    def decomposed_names(self) -> set[str]:
        """Only those of `aten`, and without the ones that write in place."""
        composites = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
        names = [*composites, *(target.name() for target in self._decompositions if schema_of(target))]
        plain = {name.partition(".")[0] for name in names if name.startswith("aten::")}
        return {name for name in plain if not name.endswith("_")}

    def has(self, node: fx.Node) -> bool:
        return _core._is_onnx_op(node.target) or _dispatching.dispatch(node, self._registry)[0] is not None

    def decompose(
        self, function: Callable[..., Any], arguments: Sequence[Any], own_forms: Forms | None = None
    ) -> fx.GraphModule:
        """Trace a function of fake values down to operators that the library has. Call it in fake mode.

        `own_forms` come before torch's decompositions and the library, unless they return NotImplemented.
        """
        table = dict(self._decompositions)
        for target, form in (own_forms or {}).items():
            table[target] = functools.partial(_first_implemented, [form, *filter(None, [table.get(target)])])
        return proxy_tensor.make_fx(function, decomposition_table=table)(*arguments)

    def translate(self, module: fx.GraphModule) -> ir.Model:
        """Translate a graph of one call. ONNX wants operands of one type, so torch's implicit casts come first."""
        if any(map(self._may_need_casts, module.graph.nodes)):
            type_promotion.InsertTypePromotion(module, self._promotions).run()
        graph, numbers = with_wide_numbers_as_inputs(module.graph)
        if numbers:
            try:
                return with_constants_for(numbers, self._translate(graph))
            except Exception as error:  # any kind, where the library needs an attribute: ONNX holds those in float32
                if is_out_of_memory(error):
                    raise
        return self._translate(module.graph)

    def _may_need_casts(self, node: fx.Node) -> bool:
        """torch's pass is slow on free sizes, and has nothing to do for a call that is all in float32."""
        if not type_promotion.get_type_promotion_rule(node, self._promotions):
            return False
        operands = fx.node.map_arg([node, *node.args, *node.kwargs.values()], lambda each: each.meta["val"])
        return not all(type(each) is float or getattr(each, "dtype", None) is torch.float32 for each in operands)

    def _translate(self, graph: fx.Graph) -> ir.Model:
        model = ir.Model(ir.Graph([], [], nodes=[], name="operator"), ir_version=10)
        _core._translate_fx_graph(
            graph, model, graph_like=model.graph, owned_graphs={}, lower="at_conversion", registry=self._registry
        )
        _ir_passes.add_opset_imports(model)
        return model


def decomposition_of(target: Any) -> Callable[..., Any] | None:
    if target in decomposition_table:
        return decomposition_table[target]
    return target.decompose if is_composite(target) else None


def as_one_call(operator: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """While a form is traced: record the operator as it is, for the library, though torch would take it apart."""
    tracer = proxy_tensor.get_proxy_mode().tracer
    with proxy_tensor.disable_proxy_modes_tracing(), args[0].fake_mode.shape_env.suppress_guards():
        result = BLANK_RESULTS.get(operator, operator)(*args, **kwargs)
        result = result.new_empty(result.shape)
    proxies = fx.node.map_aggregate((args, kwargs), tracer.unwrap_proxy)
    call = tracer.create_proxy("call_function", operator, *proxies)
    return proxy_tensor.track_tensor_tree(result, call, constant=None, tracer=tracer)


def as_scan(step: Callable[..., Any], carried: Tensors, sequences: Tensors, operands: Tensors) -> Any:
    """While a form is traced: record a loop over the rows of some sequences. torch's own `scan` needs its compiler."""
    mode = proxy_tensor.get_proxy_mode()
    # torch 2.11 keeps it in a global.
    table = getattr(proxy_tensor, "CURRENT_DECOMPOSITION_TABLE", None) or mode.decomposition_table
    with proxy_tensor.disable_proxy_modes_tracing():
        shapes = [*(each.shape for each in carried), *(each.shape[1:] for each in sequences)]
        shapes += [each.shape for each in operands]
        blanks = [each.new_empty(shape) for each, shape in zip([*carried, *sequences, *operands], shapes, strict=True)]
        body = proxy_tensor.make_fx(lambda *values: list(step(*values)), table)(*blanks)
        body.graph.eliminate_dead_code()
        returned: Any = body.graph.output_node().args[0]
        rows = [node.meta["val"] for node in returned[len(carried) :]]
        results = [*blanks[: len(carried)], *(row.new_empty(sequences[0].shape[0], *row.shape) for row in rows)]
    mode.tracer.root.register_module(mode.tracer.get_fresh_qualname("step"), body)
    proxies = fx.node.map_aggregate((list(carried), list(sequences), list(operands)), mode.tracer.unwrap_proxy)
    call = mode.tracer.create_proxy("call_function", SCAN, (body, *proxies), {})
    return proxy_tensor.track_tensor_tree(results, call, constant=None, tracer=mode.tracer)


def is_tracing() -> bool:
    return proxy_tensor.get_proxy_mode() is not None


def is_composite(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._can_decompose()


def _first_implemented(functions: Sequence[Callable[..., Any]], *args: Any, **kwargs: Any) -> Any:
    results = (function(*args, **kwargs) for function in functions)
    return next((result for result in results if result is not NotImplemented), NotImplemented)


@contextlib.contextmanager
def assuming_nothing(mode: FakeTensorMode) -> Iterator[None]:
    """What is worked out inside puts no condition on the free sizes."""
    with mode.shape_env.suppress_guards():
        yield


class SizeFacts:
    """What has been assumed of the free sizes so far."""

    def __init__(self, mode: FakeTensorMode) -> None:
        shape_env = mode.shape_env
        asserted = [each.expr for group in shape_env.deferred_runtime_asserts.values() for each in group]
        self._relations = [shape_env.replace(each) for each in [*(guard.expr for guard in shape_env.guards), *asserted]]
        self._ranges = dict(shape_env.var_to_range)
        # torch 2.11 has only the second name.
        self._examples = dict(getattr(shape_env, "backed_var_to_val", None) or getattr(shape_env, "var_to_val", {}))

    def example(self, symbol: sympy.Symbol) -> int | None:
        """None for a number that depends on data."""
        return int(self._examples[symbol]) if symbol in self._examples else None

    def allow(self, assignment: Mapping[sympy.Symbol, Any]) -> bool:
        """Other sizes are taken at their examples. torch does not enforce the lower bound of 2 that it assumes."""
        for symbol, value in assignment.items():
            span = self._ranges.get(symbol)
            if span is not None and value not in span and not (value == 1 and span.lower == 2):
                return False
        values = self._examples | dict(assignment)
        relevant = (each for each in self._relations if each.free_symbols & assignment.keys())
        try:
            return all(each.xreplace(values) is not sympy.false for each in relevant)
        except (ArithmeticError, AssertionError):
            return False
