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
        """Whether rounding may excuse a miss. A user's figure is final, unless it only loosens the default."""
        default = TOLERANCES_FOR_DTYPE.get(self.precision, DEFAULT_TOLERANCE)
        return all(given is None or given > default for given in (self.rtol, self.atol))

    def without_cast(self) -> "Tolerance":
        """The tolerance for the same job in the source's precision. Figures for half precision may only tighten it."""
        return Tolerance(_if_tighter(self.rtol), _if_tighter(self.atol))

    def for_dtype(self, dtype: torch.dtype) -> tuple[float, float]:
        """The rtol and atol for an output of this dtype."""
        for_output = LOW_PRECISION_TOLERANCES.get(dtype, 0)
        for_layers = TOLERANCES_FOR_DTYPE.get(self.precision, DEFAULT_TOLERANCE)
        rtol = atol = max(for_output, for_layers)
        if self.rtol is not None:
            rtol = self.rtol
        if self.atol is not None:
            atol = self.atol
        return rtol, atol


def _if_tighter(figure: float | None) -> float | None:
    if figure is not None and figure < DEFAULT_TOLERANCE:
        return figure
    return None


def compare(name: str, expected: Any, actual: Any, tolerance: Tolerance, call: str, floor: float = 0.0) -> OutputRecord:
    """Record the worst element. The output's typical magnitude is taken to be at least `floor`."""
    expected = as_tensor(expected, like=actual)
    actual = as_tensor(actual, like=expected)
    rtol, atol = tolerance.for_dtype(getattr(expected, "dtype", torch.float32))
    record = OutputRecord(name, 0.0, 0.0, rtol, atol, call, mismatch_in_kind(expected, actual))
    if record.mismatch or not isinstance(expected, Tensor) or not expected.numel():
        return record
    if not (expected.is_floating_point() or expected.is_complex() or expected.is_quantized):
        if differing := int((expected != actual).sum()):
            record.mismatch = f"{differing} of {expected.numel()} {dtype_name(expected.dtype)} values differ"
        return record
    expected = as_real(expected)
    actual = as_real(actual)
    errors = (actual - expected).abs()
    if not errors.sum().isfinite():
        record.mismatch = _mismatch_in_special_values(expected, actual)
        finite = expected.isfinite()
        if record.mismatch or not finite.any():
            return record
        expected = expected[finite]
        errors = errors[finite]
    allowed = atol * max(typical_magnitude(expected), floor) + rtol * expected.abs()
    worst = (errors / allowed).nan_to_num(0.0).argmax()
    record.error = float(errors[worst])
    record.allowed = float(allowed[worst])
    return record


def typical_magnitude(values: Tensor) -> float:
    """The median of the distinct magnitudes: neither one huge logit nor many zeros or mask values can sway it."""
    nonzero = values.flatten()
    if not nonzero.all():
        nonzero = nonzero[nonzero != 0]
    if not len(nonzero):
        return 0.0
    odd_step = max(1, len(nonzero) // MOST_VALUES_FOR_MAGNITUDE) | 1
    return float(nonzero[::odd_step].abs().unique().median())


def mismatch_in_kind(expected: object, actual: object) -> str | None:
    """How two tensors differ in shape or dtype, or two other results at all."""
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        if type(actual) is type(expected) and actual == expected:
            return None
        return f"it is {actual!r:.40}, not {expected!r:.40}"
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


def as_tensor(value: object, like: object) -> Any:
    """Turn a Python number into a tensor, since ONNX returns numbers that way. Other results stay as they are."""
    if isinstance(value, Tensor):
        return value.to_dense()
    if isinstance(value, float):
        if isinstance(like, Tensor) and like.is_floating_point():
            return torch.tensor(value, dtype=like.dtype)
        return torch.tensor(value, dtype=torch.float64)
    if isinstance(value, int):
        return torch.tensor(value)
    return value


def as_real(tensor: Tensor) -> Tensor:
    """The elements in a row, as float64. A complex number gives two."""
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.double().flatten()


def is_inexact(value: object) -> bool:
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
