"""torch's tensors as ONNX's, without a copy."""

from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from freezecli.base.limits import MIB
from freezecli.base.mapping import release_pages, trim_heap

PIECE_BYTES = 64 << 20


class StreamedTensor(TorchTensor):
    """Written piece by piece, so that a mapped weight is never in memory whole."""

    def tofile(self, file: Any) -> None:
        rows = max(1, len(self.raw) * PIECE_BYTES // max(self.nbytes, 1)) if self.raw.dim() else 0
        for piece in self.raw.split(rows) if rows else [self.raw]:
            TorchTensor(piece).tofile(file)
            release_pages()
            if piece.nbytes >= MIB and not piece.is_contiguous():
                trim_heap()


def as_onnx_tensor(tensor: torch.Tensor, name: str | None = None) -> ir.TensorProtocol:
    """A view of the same memory. The library holds complex numbers as pairs of reals."""
    return StreamedTensor(torch.view_as_real(tensor) if tensor.is_complex() else tensor.detach(), name=name)
