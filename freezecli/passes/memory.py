"""Which tensors share memory, and how much of it they take."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

import torch


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of one buffer."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.untyped_storage().data_ptr()


def view_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements in the same arrangement: tied weights."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""
    if storage_key(first) != storage_key(second):
        return False
    if first is second:
        return True
    (first_start, first_end), (second_start, second_end) = _span(first), _span(second)
    return first_start < second_end and second_start < first_end


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def element_count(tensors: Iterable[torch.Tensor]) -> int:
    """How many numbers the tensors hold, counting tied ones once."""
    return sum({view_key(tensor): tensor.numel() for tensor in tensors}.values())


def is_storable(value: object) -> bool:
    return all(tensor.layout is torch.strided and not tensor.is_quantized for tensor in tensors_in(value))


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with no more memory behind it than it shows, since archives store whole buffers."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.clone() if total_bytes([tensor]) < tensor.untyped_storage().nbytes() else tensor


def bytes_by_name(weights: Mapping[str, object]) -> dict[str, int]:
    sizes = {}
    for name, weight in weights.items():
        if isinstance(weight, torch.Tensor):
            sizes[name] = weight.numel() * weight.element_size()
    return sizes
