"""torch's private names for ONNX: its operator registry, its decompositions and its translation of one graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript.function_libs.torch_lib.ops  # noqa: F401 (it fills the registry)
import torch
from onnxscript.function_libs.torch_lib import registration as torch_lib
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.onnx._internal.exporter import _constants, _core, _decomp, _dispatching, _ir_passes, _registration
from torch.onnx._internal.exporter._torchlib import _torchlib_registry
from torch.onnx._internal.fx.passes import type_promotion

LIBRARY_OPSET: int = _constants.TORCHLIB_OPSET
ITEMS = {torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default}
FUSED_ATTENTION = torch.ops.aten._native_multi_head_attention.default
FUSED_ENCODER_LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default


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
            for function in [*forms.overloads, *forms.complex]:
                meta = _registration.OnnxDecompMeta(function, target, None, is_complex=function in forms.complex)
                self._register(target, meta)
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

    def has(self, node: fx.Node) -> bool:
        return _core._is_onnx_op(node.target) or _dispatching.dispatch(node, self._registry)[0] is not None

    def decompose(self, function: Callable[..., Any], arguments: Sequence[Any]) -> fx.GraphModule:
        """Trace a function of fake values down to operators that the library has. Call it in fake mode."""
        return make_fx(function, decomposition_table=self._decompositions)(*arguments)

    def translate(self, module: fx.GraphModule) -> ir.Model:
        """ONNX wants operands of one type, so torch's implicit casts are spelt out first."""
        if any(type_promotion.get_type_promotion_rule(node, self._promotions) for node in module.graph.nodes):
            type_promotion.InsertTypePromotion(module, self._promotions).run()
        model = ir.Model(ir.Graph([], [], nodes=[], name="operator"), ir_version=10)
        _core._translate_fx_graph(
            module.graph, model, graph_like=model.graph, owned_graphs={}, lower="at_conversion", registry=self._registry
        )
        _ir_passes.add_opset_imports(model)
        return model


def is_composite(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._can_decompose()
