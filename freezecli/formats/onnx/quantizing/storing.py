"""Put a quantized layer's numbers into a graph. They are laid out only as the file is written."""

from collections.abc import Callable

import onnx_ir as ir
import torch
from torch import Tensor

from freezecli.formats.onnx.passes.editing import Edit
from freezecli.formats.onnx.quantizing.layers import Layer

Arrange = Callable[[Tensor], Tensor]


class Store:
    """Each part of a weight is stored once, however many layers read it."""

    def __init__(self) -> None:
        self._stored: dict[str, ir.Value] = {}

    def put(
        self,
        edit: Edit,
        layer: Layer,
        part: str,
        tensor: Tensor,
        arrange: Arrange = Tensor.detach,
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        """`dtype` is for a type that torch lacks, whose numbers `arrange` gives one to a byte."""
        name = f"{layer.weight.name}_{part}"
        if name not in self._stored or self._stored[name].graph is None:
            self._stored[name] = edit.weight(name, _arranged(tensor, arrange, dtype))
        return self._stored[name]

    def block_scales(self, edit: Edit, layer: Layer, scales: Tensor, arrange: Arrange) -> ir.Value:
        """In float16 if that loses nothing. A runtime widens them once, as it loads the file."""
        if not is_half(scales):
            return self.put(edit, layer, "scale", scales, arrange)
        halves = self.put(edit, layer, "scale", scales, lambda given: arrange(given.half()))
        return edit.add("Cast", halves, to=ir.DataType.FLOAT, dtype=ir.DataType.FLOAT)


def is_half(scales: Tensor) -> bool:
    return torch.equal(scales.half().float(), scales)


def _arranged(tensor: Tensor, arrange: Arrange, dtype: ir.DataType | None) -> ir.TensorProtocol:
    outline = arrange(torch.empty_like(tensor, device="meta"))
    own_type = dtype or ir.tensor(torch.empty(0, dtype=outline.dtype)).dtype

    def made() -> ir.Tensor:  # type: ignore[type-arg]
        return ir.Tensor(arrange(tensor).contiguous().numpy().view(own_type.numpy()))

    return ir.LazyTensor(made, own_type, ir.Shape(outline.shape))


def unless_folded(edit: Edit, codes: ir.Value) -> ir.Value:
    """onnxruntime packs constant codes with their scales, and answers zeros if those are still to be widened.

    That is so when its optimizations are switched off. Behind this node, the codes are then no constant either.
    """
    return edit.add("Identity", codes)


def unsigned(codes: Tensor, bits: int) -> Tensor:
    """As onnxruntime's own operators have them: counted up from the lowest, and with 4 bits, two to a byte."""
    counts = codes.contiguous().view(torch.uint8) + (1 << (bits - 1))
    if bits == 8:
        return counts
    counts = torch.nn.functional.pad(counts, (0, counts.shape[-1] % 2))
    return counts[..., 0::2] | (counts[..., 1::2] << 4)
