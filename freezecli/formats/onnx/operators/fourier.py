"""Fourier transforms. A short one is a matrix product, which runs in more runtimes than `DFT` does."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.exported import _torch
from freezecli.formats.onnx.operators.complex_numbers import joined, parts
from freezecli.formats.onnx.operators.tools import is_fixed, number, onnx_node

LONGEST_PRODUCT = 1024
# The real and the imaginary part. Real values have None for the second.
Pair = tuple[Tensor, Tensor | None]
# The power of the length that a transform is divided by, for each `norm`, going forward.
SCALINGS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _resized(x: Tensor, length: Any) -> Tensor:
    """Cut or padded with zeros along the last axis."""
    if _torch.is_known(x.shape[-1] == length):
        return x
    if not _torch.is_known(x.shape[-1] >= length):
        x = torch.cat([x, x.new_zeros(*x.shape[:-1], torch.sym_max(length - x.shape[-1], 0))], -1)
    return x.index_select(-1, torch.arange(length, device=x.device))


def _each(function: Any, pair: Pair) -> Pair:
    return function(pair[0]), None if pair[1] is None else function(pair[1])


def _transform(pair: Pair, length: Any, count: Any, sign: int) -> tuple[Tensor, Tensor]:
    """The first `count` sums of x[j] exp(sign 2πi jk / length) along the last axis, which may be shorter than that."""
    real, imaginary = pair
    if is_fixed(length, real.shape[-1]) and length <= LONGEST_PRODUCT:
        turns = torch.arange(real.shape[-1], device=real.device)[:, None] * torch.arange(count, device=real.device)
        angles = (turns % length).double() * (sign * 2 * math.pi / length)
        cosines, sines = angles.cos().to(real.dtype), angles.sin().to(real.dtype)
        if imaginary is None:
            return real @ cosines, real @ sines
        return real @ cosines - imaginary @ sines, real @ sines + imaginary @ cosines
    # In float32, onnxruntime's kernel loses digits on lengths that are no power of two.
    imaginary = torch.zeros_like(real) if imaginary is None else imaginary * -sign
    rows = torch.stack([_resized(each, length).reshape(-1, length) for each in (real, imaginary)], -1).double()
    spectrum = onnx_node("DFT", rows, like=rows, axis=1).to(real.dtype).reshape(*real.shape[:-1], length, 2)
    return _resized(spectrum[..., 0], count), _resized(spectrum[..., 1], count) * -sign


def _is_own_mirror(count: Any, length: Any, beside: Tensor) -> Tensor:
    """Of the frequencies of a real signal, 0 and the highest of an even length have no mirror image."""
    return torch.arange(count, device=beside.device) * 2 % number(length, torch.int64, beside) == 0


def _from_real(pair: Pair, length: Any, sign: int, count: Any = None) -> Pair:
    count = length // 2 + 1 if count is None else count
    real, imaginary = _transform(_each(lambda x: _resized(x, length), pair), length, count, sign)
    # Exactly zero, or the phase would be π or -π by chance.
    return real, torch.where(_is_own_mirror(count, length, real), 0, imaginary)


def _from_complex(pair: Pair, length: Any, sign: int) -> Pair:
    if pair[1] is None:
        return _from_real(pair, length, sign, length)
    return _transform(_each(lambda x: _resized(x, length), pair), length, length, sign)


def _to_real(pair: Pair, length: Any, sign: int) -> Pair:
    count = length // 2 + 1
    real, imaginary = _each(lambda x: _resized(x, count), pair)
    is_single = _is_own_mirror(count, length, real)
    doubled = (
        torch.where(is_single, real, real * 2),
        None if imaginary is None else imaginary.masked_fill(is_single, 0) * 2,
    )
    return _transform(doubled, length, length, sign)[0], None


def _as_pair(x: Tensor) -> Pair:
    if x.is_complex():
        return parts(x)
    return x if x.is_floating_point() else x.float(), None


def _scaled(pair: Pair, length: Any, power: float) -> Pair:
    return _each(lambda x: x / number(length, x.dtype, x) ** power, pair) if power else pair


def _fft(last_axis: Any, sign: int, x: Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Tensor:
    """Along several axes. `last_axis` transforms the last of them, and `_from_complex` the others."""
    axes = list(dim if dim is not None else range(x.dim() - len(s) if s is not None else 0, x.dim()))
    lengths = [x.shape[axis] for axis in axes]
    if last_axis is _to_real:
        lengths[-1] = 2 * (lengths[-1] - 1)
    for position, length in enumerate(s or ()):
        if not (is_fixed(length) and length == -1):
            lengths[position] = length
    steps = list(zip([*[_from_complex] * (len(axes) - 1), last_axis], axes, lengths, strict=True))
    pair, power = _as_pair(x), SCALINGS[norm] if sign < 0 else 1 - SCALINGS[norm]
    for transform, axis, length in steps if last_axis is _to_real else reversed(steps):
        pair = transform(_each(functools.partial(torch.movedim, source=axis, destination=-1), pair), length, sign)
        pair = _each(functools.partial(torch.movedim, source=-1, destination=axis), pair)
    real, imaginary = _scaled(pair, math.prod(lengths), power)
    return real if imaginary is None else joined(real, imaginary)


def _family(name: str, last_axis: Any, sign: int) -> dict[str, Any]:
    def along_one(x: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return _fft(last_axis, sign, x, None if n is None else [n], [dim], norm)

    def along_two(x: Tensor, s: Any = None, dim: Sequence[int] = (-2, -1), norm: str | None = None) -> Tensor:
        return _fft(last_axis, sign, x, s, dim, norm)

    return {
        f"fft_{name}": along_one,
        f"fft_{name}2": along_two,
        f"fft_{name}n": functools.partial(_fft, last_axis, sign),
    }


def _norm_for(code: int, sign: int) -> str:
    """torch's kernels number the scalings: none, by the root of the length, by the length."""
    return ("backward", "ortho", "forward")[code if sign < 0 else 2 - code]


def _real_kernel(x: Tensor, dim: list[int], normalization: int, onesided: bool) -> Tensor:
    return _fft(_from_real if onesided else _from_complex, -1, x, None, dim, _norm_for(normalization, -1))


def _complex_kernel(x: Tensor, dim: list[int], normalization: int, forward: bool) -> Tensor:
    sign = -1 if forward else 1
    return _fft(_from_complex, sign, x, None, dim, _norm_for(normalization, sign))


def _to_real_kernel(x: Tensor, dim: list[int], normalization: int, last_dim_size: int) -> Tensor:
    return _fft(_to_real, 1, x, [*[-1] * (len(dim) - 1), last_dim_size], dim, _norm_for(normalization, 1))


def _window(window: Tensor | None, width: int, n_fft: int, like: Tensor) -> Tensor:
    window = torch.ones(width, dtype=like.dtype.to_real(), device=like.device) if window is None else window
    return functional.pad(window, [(n_fft - width) // 2, (n_fft - width + 1) // 2]) if width < n_fft else window


def _frame_positions(frames: Any, n_fft: int, hop: int, beside: Tensor) -> Tensor:
    return torch.arange(frames, device=beside.device)[:, None] * hop + torch.arange(n_fft, device=beside.device)


def _stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    if align_to_window:
        x = functional.pad(x, [(n_fft - width) // 2] * 2)
    positions = _frame_positions(1 + (x.shape[-1] - n_fft) // hop, n_fft, hop, x)
    frames = x[..., positions] * _window(window, width, n_fft, x)
    is_onesided = not frames.is_complex() if onesided is None else onesided
    transform = _from_real if is_onesided else _from_complex
    spectrum = _fft(transform, -1, frames, None, [-1], "ortho" if normalized else None).transpose(-1, -2)
    return (
        spectrum if return_complex or (return_complex is None and frames.is_complex()) else torch.view_as_real(spectrum)
    )


def _istft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    hop, count = hop_length or n_fft // 4, spectrum.shape[-1]
    window = _window(window, win_length or n_fft, n_fft, spectrum)
    transform = _from_complex if return_complex else _to_real
    frames = _fft(transform, 1, spectrum.transpose(-1, -2), [n_fft], [-1], "ortho" if normalized else None) * window
    positions, total = _frame_positions(count, n_fft, hop, window).flatten(), n_fft + hop * (count - 1)

    def overlapped(rows: Tensor) -> Tensor:
        flat = rows.flatten(-2)
        return flat.new_zeros(*flat.shape[:-1], total).scatter_add(-1, positions.expand(flat.shape), flat)

    signal = overlapped(frames) / overlapped((window * window).expand(count, n_fft))
    start = n_fft // 2 if center else 0
    signal = signal.index_select(-1, torch.arange(start, total, device=signal.device))
    return _resized(signal, total - 2 * start if length is None else length)


FORMS = {
    **_family("fft", _from_complex, -1),
    **_family("ifft", _from_complex, 1),
    **_family("rfft", _from_real, -1),
    **_family("irfft", _to_real, 1),
    **_family("hfft", _to_real, -1),
    **_family("ihfft", _from_real, 1),
    "_fft_r2c": _real_kernel,
    "_fft_c2c": _complex_kernel,
    "_fft_c2r": _to_real_kernel,
    "stft.default": _stft,
    "istft": _istft,
}
