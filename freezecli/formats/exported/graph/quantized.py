"""Two operators that stand for all of torch's ways to quantize, on the way to ONNX's pair of the same meaning.

    fake_quantize(x, scale, zero_point)    ->    dequantize(quantize(x, scale, zero_point), scale, zero_point)

Folding then turns a quantized weight into integers, and never goes back through `dequantize`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from freezecli.base.errors import UnsupportedError
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.aliasing import written_by
from freezecli.formats.exported.graph.nesting import outermost, readers_of
from freezecli.formats.exported.graph.nodes import (
    all_calls,
    arguments_of,
    fetch,
    insert_call,
    operator_name,
    place_of,
    replace,
)
from freezecli.formats.exported.graph.weights import add_constant_for, weight_of

aten = torch.ops.aten
LIBRARY = torch.library.Library("freezecli", "FRAGMENT")


def own_operator(schema: str, function: Callable[..., Any], shapes: Callable[..., Any] | None = None) -> Any:
    """Define an operator that exists only between the lifter and ONNX. `shapes` gives its results on fake tensors."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"freezecli::{name}", shapes or function, lib=LIBRARY)
    return getattr(torch.ops.freezecli, name).default


def _along(parameter: Tensor, axis: int, x: Tensor) -> Tensor:
    """A scale or zero point has no axes, or one element for each position on an axis of the tensor."""
    return parameter.reshape(-1, *[1] * (x.dim() - 1 - axis)) if parameter.dim() else parameter


def _quantize(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, lowest: int, highest: int) -> Tensor:
    steps = (x / _along(scale, axis, x)).round() + _along(zero_point, axis, x)
    return steps.clamp(lowest, highest).to(zero_point.dtype)


def _dequantize(steps: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    return (steps.int() - _along(zero_point, axis, steps)).float() * _along(scale, axis, steps)


PARAMETERS = "Tensor scale, Tensor zero_point, int axis"
QUANTIZE = own_operator(f"quantize(Tensor self, {PARAMETERS}, int lowest, int highest) -> Tensor", _quantize)
DEQUANTIZE = own_operator(f"dequantize(Tensor self, {PARAMETERS}) -> Tensor", _dequantize)
OBSERVING = "aten::fused_moving_avg_obs_fake_quant"
FAKE = {
    f"aten::{prefix}fake_quantize{kind}_per_{part}_affine"
    for prefix, kind in (("", ""), ("_", "_learnable"))
    for part in ("tensor", "channel")
}
DECOMPOSED = {
    f"quantized_decomposed::{way}_per_{part}" for way in ("quantize", "dequantize") for part in ("tensor", "channel")
}


def unify_quantization(module: fx.GraphModule) -> None:
    for node in all_calls(module):
        if (name := operator_name(node)) == OBSERVING or name in FAKE | DECOMPOSED:
            with node.graph.inserting_before(node):
                _Rewrite(module, node).run()


class _Rewrite:
    def __init__(self, module: fx.GraphModule, node: fx.Node) -> None:
        self._module = module
        self._node = node
        self._arguments = arguments_of(node)

    def run(self) -> None:
        name, arguments, x = operator_name(self._node), self._arguments, self._node.args[0]
        if name == OBSERVING and not self._settle_observer():
            return replace(self._node, x)  # type: ignore[arg-type]
        lowest, highest = arguments["quant_min"], arguments["quant_max"]
        dtype = arguments.get("dtype") or _narrowest(lowest, highest)
        axis = arguments.get("axis", 0) % max(self._node.meta["val"].dim(), 1)
        scale = self._parameter(arguments.get("scale", arguments.get("scales")), torch.float32)
        zero_point = self._parameter(arguments.get("zero_point", arguments.get("zero_points")), dtype, like=scale)
        if "dequantize" not in name:
            x = self._call(
                QUANTIZE, self._call(aten.to.dtype, x, torch.float32), scale, zero_point, axis, lowest, highest
            )
        if not name.startswith("quantized_decomposed::quantize"):
            x = self._call(
                aten.to.dtype, self._call(DEQUANTIZE, x, scale, zero_point, axis), self._node.meta["val"].dtype
            )
        return replace(self._node, x)  # type: ignore[arg-type]

    def _settle_observer(self) -> bool:
        """Work out the scale that an observer which is switched off gives in every call. Whether it is applied."""
        arguments = self._arguments
        stored = {name: self._stored(arguments[name]) for name in list(arguments)[1:7]}
        if stored["observer_on"].any():
            hint = "Switch the observers off before saving: model.apply(torch.ao.quantization.disable_observer)"
            raise UnsupportedError(f"the observer in {place_of(self._node)} changes its scale with each call", hint)
        per_channel, fake = arguments["per_row_fake_quant"], arguments["self"].meta["val"]
        sizes = [
            int(size) if per_channel and axis == arguments["ch_axis"] else 1 for axis, size in enumerate(fake.shape)
        ]
        self._node.target(torch.zeros(sizes, device=fake.device), *stored.values(), *list(arguments.values())[7:])  # type: ignore[operator]
        arguments |= {"scale": stored["scale"], "zero_point": stored["zero_point"], "axis": arguments["ch_axis"]}
        return bool(stored["fake_quant_on"].any())

    def _stored(self, node: fx.Node) -> Tensor:
        readers = readers_of(outermost(self._module, node))
        if not weight_of(self._module, node) or any(
            written_by(each) and operator_name(each) != OBSERVING for each in readers
        ):
            hint = "Convert the model with torch.ao.quantization.convert, or `freezecli freeze` it as it is."
            raise UnsupportedError(f"the model computes the settings of the observer in {place_of(self._node)}", hint)
        return fetch(self._module, outermost(self._module, node).target).detach().clone()  # type: ignore[no-any-return]

    def _parameter(self, value: Any, dtype: torch.dtype, like: fx.Node | None = None) -> fx.Node:
        if value is None:
            return self._call(aten.to.dtype, self._call(aten.zeros_like.default, like), dtype)
        if not isinstance(value, fx.Node):
            tensor = torch.as_tensor(value, device=self._node.meta["val"].device)
            value = add_constant_for(self._node, self._module, "lifted_tensor", tensor, named=False)
        if value.meta["val"].is_floating_point() and not dtype.is_floating_point:
            value = self._call(aten.round.default, value)
        if value.meta["val"].numel() == 1:
            value = self._call(aten.reshape.default, value, [])
        return self._call(aten.to.dtype, value, dtype)

    def _call(self, target: Any, *args: Any) -> fx.Node:
        if target is aten.to.dtype and args[0].meta["val"].dtype is args[1]:
            return args[0]  # type: ignore[no-any-return]
        fakes = fx.node.map_arg(args, lambda each: each.meta["val"])
        return insert_call(
            self._node, target, args, _torch.fake_call(self._module.meta["fake_mode"], target, fakes, {})[0]
        )


def _narrowest(lowest: int, highest: int) -> torch.dtype:
    dtypes = (torch.uint8, torch.int8, torch.int32)
    return next(each for each in dtypes if torch.iinfo(each).min <= lowest and highest <= torch.iinfo(each).max)
