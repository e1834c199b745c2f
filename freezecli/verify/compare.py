"""Compare one output with what the source returned.

An element passes if |actual - expected| <= atol * typical + rtol * |expected|, where `typical` is the output's usual
magnitude. Shapes, dtypes and the places of NaN and infinity must be equal, and so must integers and booleans.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy
import numpy.typing
import torch
from torch import Tensor

from freezecli.report.data import OutputRecord
from freezecli.verify.inputs.samples import dtype_name

DEFAULT_TOLERANCE = 1e-4
LOW_PRECISION_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
# With --dtype, every layer rounds differently from the source's, and the errors add up through the model.
# These are about 32 times each dtype's epsilon; README.md in this folder has what real models need.
TOLERANCES_FOR_DTYPE: dict[torch.dtype | None, float] = {torch.float16: 3e-2, torch.bfloat16: 2.5e-1}
MOST_VALUES_FOR_MAGNITUDE = 1 << 16
# Outputs are compared in float64, this many elements at a time, which stay in the processor's cache.
BLOCK_ELEMENTS = 1 << 13

Array: TypeAlias = numpy.typing.NDArray[Any]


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
    wanted = as_array(expected)
    found = as_array(actual)
    finite = numpy.isfinite(wanted)
    if not (finite.all() and numpy.isfinite(found).all()):
        record.mismatch = _mismatch_in_special_values(wanted, found)
        if record.mismatch or not finite.any():
            return record
        wanted = wanted[finite]
        found = found[finite]
    least_allowed = atol * max(typical_magnitude(wanted), floor)
    record.error, record.allowed = _worst_element(wanted, found, least_allowed, rtol)
    return record


def _worst_element(wanted: Array, found: Array, least_allowed: float, rtol: float) -> tuple[float, float]:
    """The error of the element that comes closest to its limit, and that limit."""
    worst = (0.0, 0.0)
    worst_share = -1.0
    with numpy.errstate(all="ignore"):
        for start in range(0, len(wanted), BLOCK_ELEMENTS):
            block = wanted[start : start + BLOCK_ELEMENTS].astype(numpy.float64)
            errors = numpy.abs(found[start : start + BLOCK_ELEMENTS] - block)
            allowed = least_allowed + rtol * numpy.abs(block)
            shares = numpy.fmax(errors / allowed, 0.0)  # no error where none is allowed gives NaN, and then 0
            place = shares.argmax()
            if shares[place] > worst_share:
                worst_share = shares[place]
                worst = (float(errors[place]), float(allowed[place]))
    return worst


def typical_magnitude(values: Array) -> float:
    """The median of the distinct magnitudes: neither one huge logit nor many zeros or mask values can sway it."""
    is_nonzero = values != 0
    if not is_nonzero.all():
        values = values[is_nonzero]
    if not len(values):
        return 0.0
    odd_step = max(1, len(values) // MOST_VALUES_FOR_MAGNITUDE) | 1
    magnitudes = numpy.unique(numpy.abs(values[::odd_step]))
    return float(magnitudes[(len(magnitudes) - 1) // 2])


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


def _mismatch_in_special_values(expected: Array, actual: Array) -> str | None:
    tests: dict[str, Callable[[Array], Any]] = {
        "NaN": numpy.isnan,
        "infinity": numpy.isposinf,
        "-infinity": numpy.isneginf,
    }
    for label, test in tests.items():
        if not numpy.array_equal(test(expected), test(actual)):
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
    return _in_a_row(tensor).double()


def as_array(tensor: Tensor) -> Array:
    """The elements in a row, without a copy where numpy has their dtype. It is several times as fast as torch here."""
    elements = _in_a_row(tensor)
    if elements.dtype is not torch.float64:
        elements = elements.float()
    return elements.numpy(force=True)


def _in_a_row(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.flatten()


def is_inexact(value: object) -> bool:
    """Whether a result is of a type that rounds."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def magnitude_of(value: Any) -> float:
    """The typical magnitude of a result's finite elements, or 0 if it has none that round."""
    value = as_tensor(value, like=None)
    if not is_inexact(value):
        return 0.0
    elements = as_array(value)
    return typical_magnitude(elements[numpy.isfinite(elements)])


def has_nan(value: Tensor) -> bool:
    return bool(numpy.isnan(as_array(value)).any())


def has_ordinary_number(value: Tensor) -> bool:
    """Whether some element is finite and not zero."""
    elements = as_array(value)
    return bool((numpy.isfinite(elements) & (elements != 0)).any())


def is_vacuous(value: Any) -> bool:
    """Whether a result is empty or all NaN, which a wrong file would match as well as a right one."""
    value = as_tensor(value, like=None)
    if is_inexact(value):
        return not value.numel() or (has_nan(value) and bool(value.isnan().all()))
    return isinstance(value, Tensor) and not value.numel()
