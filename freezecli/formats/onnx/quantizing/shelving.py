"""Tensors that are needed again later wait in files, so that memory does not grow with the model."""

from pathlib import Path

from torch import Tensor

from freezecli.passes.spilling import mapped_copy

SMALLEST_SHELVED_BYTES = 16 << 10


def shelved(tensor: Tensor, folder: Path) -> Tensor:
    if tensor.nbytes < SMALLEST_SHELVED_BYTES:
        return tensor.clone()  # a view would keep all of its base
    return mapped_copy(tensor, folder)
