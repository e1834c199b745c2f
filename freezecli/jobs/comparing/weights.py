"""Which weights two files share, and by how much the others changed."""

import collections
import hashlib
import math
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from freezecli.base.mapping import release_pages
from freezecli.core.model import UNNAMED
from freezecli.report.data import WeightChange, Weights
from freezecli.verify.inputs.samples import dtype_name

PIECE = 1 << 22


def compare_weights(first: Mapping[str, Tensor], second: Mapping[str, Tensor], *, has_onnx: bool = False) -> Weights:
    """Pair weights by name, then by content, since freezing loses names, and then numbered constants by number.

    An ONNX file may hold a linear layer's weight transposed, which is no change.
    """
    only_a = _plain_tensors(first)
    only_b = _plain_tensors(second)
    pairs = {}
    for name in list(only_a):
        if name in only_b and not name.startswith(UNNAMED):
            pairs[name] = (only_a.pop(name), only_b.pop(name))
    twins = _take_twins(only_a, only_b)
    for name in list(only_a):
        if name in only_b and only_a[name].shape == only_b[name].shape:
            pairs[name] = (only_a.pop(name), only_b.pop(name))
    changed = []
    for name, (old, new) in pairs.items():
        if change := _change(name, old, new, has_onnx):
            changed.append(change)
    changed.sort(key=_gravity, reverse=True)
    renamed = [[old, new] for old, new in twins.items() if old != new]
    equal = len(pairs) - len(changed) + len(twins) - len(renamed)
    return Weights(equal, changed, renamed, list(only_a), list(only_b))


def _plain_tensors(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: _plain(weight) for name, weight in weights.items() if isinstance(weight, Tensor)}


def _gravity(change: WeightChange) -> float:
    """A change of shape, or from zero, counts as the largest."""
    return math.inf if change.relative_change is None else change.relative_change


def _take_twins(first: dict[str, Tensor], second: dict[str, Tensor]) -> dict[str, str]:
    """Remove the weights that hold the same numbers on both sides, and pair their names."""
    if not (first and second):
        return {}
    by_content = collections.defaultdict(list)
    for name, tensor in second.items():
        by_content[_content(tensor)].append(name)
    twins = {}
    for name in list(first):
        if candidates := by_content[_content(first[name])]:
            twins[name] = name if name in candidates else candidates[0]
            candidates.remove(twins[name])
            del first[name], second[twins[name]]
    return twins


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _content(tensor: Tensor) -> Hashable:
    digest = hashlib.sha256()
    if tensor.numel():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    release_pages()
    return tensor.shape, tensor.dtype, digest.digest()


def _change(name: str, old: Tensor, new: Tensor, may_be_transposed: bool) -> WeightChange | None:
    """A matrix that may be transposed is taken the way round that fits better."""
    change = _change_as_stored(name, old, new)
    if change is None or not may_be_transposed or old.dim() != 2 or old.shape != new.shape[::-1]:
        return change
    turned = _change_as_stored(name, old, new.t())
    if turned is None or old.shape != new.shape:
        return turned
    return min(change, turned, key=lambda candidate: candidate.relative_change or 0)


def _change_as_stored(name: str, old: Tensor, new: Tensor) -> WeightChange | None:
    if old.shape != new.shape:
        return WeightChange(name, note=f"shape {list(old.shape)} -> {list(new.shape)}")
    notes = []
    if old.dtype != new.dtype:
        notes.append(f"{dtype_name(old.dtype)} -> {dtype_name(new.dtype)}")
    largest = moved = size = 0.0
    old = old.flatten()
    new = new.flatten()
    for start in range(0, len(old), PIECE):
        before = old[start : start + PIECE].cpu().double()
        after = new[start : start + PIECE].cpu().double()
        is_finite = before.isfinite() & after.isfinite()
        if not (is_finite | (before == after) | (before.isnan() & after.isnan())).all():
            notes.append("NaN or infinity in other places")
        change = (after - before).where(is_finite, 0)
        largest = max(largest, float(change.abs().max()))
        moved = math.hypot(moved, float(change.norm()))
        size = math.hypot(size, float(before.where(is_finite, 0).norm()))
        release_pages()
    if not (largest or notes):
        return None
    return WeightChange(name, largest, moved / size if size else None, ", ".join(dict.fromkeys(notes)) or None)
