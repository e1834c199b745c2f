"""Which weights two files share, and by how much the others changed."""

import collections
import hashlib
import math
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from freezecli.base.mapping import release_pages
from freezecli.commands.diff.data import WeightChange, Weights
from freezecli.verify.inputs.samples import dtype_name

PIECE = 1 << 22
UNNAMED = "constant "


def compare_weights(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> Weights:
    """Weights pair by name, then by content: freezing loses names. Numbered constants that are left pair by number."""
    result = Weights()
    first, second = (
        {name: _plain(each) for name, each in side.items() if isinstance(each, Tensor)} for side in (first, second)
    )
    pairs = [name for name in first if name in second and not name.startswith(UNNAMED)]
    left = [[name for name in side if name not in set(pairs)] for side in (first, second)]
    by_content = collections.defaultdict(list)
    for name in left[1] if left[0] else ():
        by_content[_content(second[name])].append(name)
    for name in left[0] if by_content else ():
        if twins := by_content[_content(first[name])]:
            result.renamed.append([name, twins.pop(twins.index(name) if name in twins else 0)])
    matched = [{pair[side] for pair in result.renamed} for side in (0, 1)]
    left = [[name for name in names if name not in done] for names, done in zip(left, matched, strict=True)]
    numbered = [name for name in left[0] if name in set(left[1]) and first[name].shape == second[name].shape]
    result.only_in_a, result.only_in_b = ([name for name in names if name not in numbered] for names in left)
    result.equal = sum(old == new for old, new in result.renamed)
    result.renamed = [pair for pair in result.renamed if pair[0] != pair[1]]
    for name in pairs + numbered:
        if change := _change(name, first[name], second[name]):
            result.changed.append(change)
        else:
            result.equal += 1
    result.changed.sort(key=lambda each: -(math.inf if each.relative_change is None else each.relative_change))
    return result


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _content(tensor: Tensor) -> Hashable:
    digest = hashlib.sha256(
        tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data if tensor.numel() else b""
    ).digest()
    release_pages()
    return tensor.shape, tensor.dtype, digest


def _change(name: str, old: Tensor, new: Tensor) -> WeightChange | None:
    if old.shape != new.shape:
        return WeightChange(name, note=f"shape {list(old.shape)} -> {list(new.shape)}")
    notes = [f"{dtype_name(old.dtype)} -> {dtype_name(new.dtype)}"] * (old.dtype != new.dtype)
    largest = moved = size = 0.0
    for pieces in zip(old.flatten().split(PIECE), new.flatten().split(PIECE), strict=True) if old.numel() else ():
        before, after = (piece.cpu().double() for piece in pieces)
        is_finite = before.isfinite() & after.isfinite()
        if not (is_finite | (before == after) | (before.isnan() & after.isnan())).all():
            notes.append("NaN or infinity in other places")
        change = (after - before).where(is_finite, 0)
        largest = max(largest, float(change.abs().max()))
        moved, size = (
            math.hypot(moved, float(change.norm())),
            math.hypot(size, float(before.where(is_finite, 0).norm())),
        )
        release_pages()
    if not (largest or notes):
        return None
    return WeightChange(name, largest, moved / size if size else None, ", ".join(dict.fromkeys(notes)) or None)
