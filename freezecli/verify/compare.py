"""Compare one output with what the source returned.

An element passes if |actual - expected| <= atol * typical + rtol * |expected|, where `typical` is the output's usual
magnitude. Shapes, dtypes and the places of NaN and infinity must be equal, and so must integers and booleans.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from freezecli.report.data import OutputRecord
from freezecli.verify.inputs.samples import dtype_name

DEFAULT_TOLERANCE = 1e-4
LOW_PRECISION_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
# With --dtype, every layer rounds differently from the source's, and the errors add up through the model.
# These are about 32 times each dtype's epsilon; docs/performance.md has what real models need.
TOLERANCES_FOR_DTYPE: dict[torch.dtype | None, float] = {torch.float16: 3e-2, torch.bfloat16: 2.5e-1}
MOST_VALUES_FOR_MAGNITUDE = 1 << 16


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    # What the layers compute in, if that is not the source's own dtype.
    precision: torch.dtype | None = None

    @property
    def is_widened(self) -> bool:
        """Whether it is meant for layers in half precision, be it by default or by the user's figures."""
        return self.precision in TOLERANCES_FOR_DTYPE

    @property
    def allows_rounding(self) -> bool:
        """A figure that the user gave is final, unless it only loosens the default."""
        default = TOLERANCES_FOR_DTYPE.get(self.precision, DEFAULT_TOLERANCE)
        return all(given is None or given > default for given in (self.rtol, self.atol))

    def without_cast(self) -> "Tolerance":
        """For the same job in the source's precision. Figures meant for half precision may only tighten it."""
        rtol, atol = (
            each if each is not None and each < DEFAULT_TOLERANCE else None for each in (self.rtol, self.atol)
        )
        return Tolerance(rtol, atol)

    def for_dtype(self, dtype: torch.dtype) -> tuple[float, float]:
        default = max(
            LOW_PRECISION_TOLERANCES.get(dtype, 0), TOLERANCES_FOR_DTYPE.get(self.precision, DEFAULT_TOLERANCE)
        )
        return default if self.rtol is None else self.rtol, default if self.atol is None else self.atol


def compare(name: str, expected: Any, actual: Any, tolerance: Tolerance, call: str, floor: float = 0.0) -> OutputRecord:
    """The worst element. The output's typical magnitude is taken to be at least `floor`."""
    expected, actual = as_tensor(expected, like=actual), as_tensor(actual, like=expected)
    rtol, atol = tolerance.for_dtype(getattr(expected, "dtype", torch.float32))
    record = OutputRecord(name, 0.0, 0.0, rtol, atol, call, mismatch_in_kind(expected, actual))
    if record.mismatch or not isinstance(expected, Tensor) or not expected.numel():
        return record
    if not (expected.is_floating_point() or expected.is_complex() or expected.is_quantized):
        if differing := int((expected != actual).sum()):
            record.mismatch = f"{differing} of {expected.numel()} {dtype_name(expected.dtype)} values differ"
        return record
    expected, actual = as_real(expected), as_real(actual)
    errors = (actual - expected).abs()
    if not errors.sum().isfinite():
        record.mismatch = _mismatch_in_special_values(expected, actual)
        finite = expected.isfinite()
        if record.mismatch or not finite.any():
            return record
        expected, errors = expected[finite], errors[finite]
    allowed = atol * max(typical_magnitude(expected), floor) + rtol * expected.abs()
    worst = (errors / allowed).nan_to_num(0.0).argmax()
    record.error, record.allowed = float(errors[worst]), float(allowed[worst])
    return record


def typical_magnitude(values: Tensor) -> float:
    """The median of the distinct magnitudes: neither one huge logit nor many zeros or mask values can sway it."""
    magnitudes = values.flatten() if values.all() else values[values != 0]
    step = max(1, len(magnitudes) // MOST_VALUES_FOR_MAGNITUDE) | 1
    return float(magnitudes[::step].abs().unique().median()) if len(magnitudes) else 0.0


def mismatch_in_kind(expected: Any, actual: Any) -> str | None:
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        is_equal = type(actual) is type(expected) and actual == expected
        return None if is_equal else f"it is {actual!r:.40}, not {expected!r:.40}"
    if actual.shape != expected.shape:
        return f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"its dtype is {dtype_name(actual.dtype)}, not {dtype_name(expected.dtype)}"
    return None


def _mismatch_in_special_values(expected: Tensor, actual: Tensor) -> str | None:
    for label, test in (("NaN", torch.isnan), ("infinity", torch.isposinf), ("-infinity", torch.isneginf)):
        if not test(expected).equal(test(actual)):
            return f"it has {label} in other places"
    return None


def as_tensor(value: Any, like: Any) -> Any:
    """A Python number as a tensor: ONNX returns numbers that way."""
    if isinstance(value, Tensor):
        return value.to_dense()
    if isinstance(value, float):
        is_float = isinstance(like, Tensor) and like.is_floating_point()
        return torch.tensor(value, dtype=like.dtype if is_float else torch.float64)
    return torch.tensor(value) if isinstance(value, int) else value


def as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().flatten()


def is_inexact(value: Any) -> bool:
    """Whether a result is of a type that rounds."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def magnitude_of(value: Any) -> float:
    """The typical magnitude of a result's finite elements, or 0 if it has none that round."""
    value = as_tensor(value, like=None)
    if not is_inexact(value):
        return 0.0
    elements = as_real(value)
    return typical_magnitude(elements[elements.isfinite()])


def is_vacuous(value: Any) -> bool:
    """Whether a result is empty or all NaN, which a wrong file would match as well as a right one."""
    value = as_tensor(value, like=None)
    if is_inexact(value):
        return bool(value.isnan().all())
    return isinstance(value, Tensor) and not value.numel()
