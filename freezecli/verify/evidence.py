"""How a candidate answered, and the judging of one answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from freezecli.core.results import Results, without_fields
from freezecli.core.safeguards import Safeguard, implies
from freezecli.report.data import OutputRecord, RefereeRecord
from freezecli.verify.compare import Tolerance, as_tensor, has_nan, has_ordinary_number, is_inexact, magnitude_of
from freezecli.verify.plan import Call, Kind
from freezecli.verify.recording import Recording

# The part of an output's usual magnitude to which the tolerance is tied where the output is zero, or nearly so.
FLOOR = 0.1
# Large inputs make tiny results too: most of a softmax, for one.
OUT_OF_SCALE = (Kind.ZEROS, Kind.SMALL, Kind.LARGE)


@dataclass
class Evidence:
    """How a candidate answered, up to the first call that it failed."""

    worst_by_output: dict[str, OutputRecord] = field(default_factory=dict)
    failed_call: Call | None = None
    first_results: Results | None = None
    warnings: list[str] = field(default_factory=list)
    answered: list[Call] = field(default_factory=list)
    rejected: list[Call] = field(default_factory=list)
    ambiguous: list[Call] = field(default_factory=list)
    refereed: dict[str, RefereeRecord] = field(default_factory=dict)
    # Calls that missed the tolerance by no more than rounding allowed in another call.
    by_precedent: list[Call] = field(default_factory=list)
    # Outputs that some call compared by value, and that were then neither empty nor all NaN.
    substantial: set[str] = field(default_factory=set)
    # Outputs of a quantized model that some call missed by no more than a step of each rounding.
    stepped: set[str] = field(default_factory=set)
    # Outputs that some call could not compare by value.
    random: set[str] = field(default_factory=set)
    # What the candidate needs so as not to answer some calls wrongly. Until it has them, it has not passed.
    safeguards: list[Safeguard] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.failed_call is None and not self.safeguards

    @property
    def outputs(self) -> list[OutputRecord]:
        return list(self.worst_by_output.values())

    def why_no_proof(self) -> str | None:
        """Why a candidate that passed is not verified for all that."""
        if self.substantial:
            return None
        if self.random:
            return "the model is random by design"
        if self.worst_by_output:
            return "every output is empty or NaN on all the inputs that were tried. Give real inputs."
        return "the model returns nothing"

    def need(self, safeguard: Safeguard) -> None:
        if not any(implies(known, safeguard) for known in self.safeguards):
            self.safeguards.append(safeguard)

    def add(self, record: OutputRecord, call: Call) -> None:
        known = self.worst_by_output.get(record.name)
        if known is None or record.rank > known.rank:
            self.worst_by_output[record.name] = record
        if record.severity > 1:
            self.failed_call = call


class Floors:
    """The least magnitudes that the tolerance is tied to. Kernels err by a few epsilons however small a result is."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._usual: dict[tuple[str, str], float] = {}

    def of(self, call: Call, name: str, expected: Any) -> float:
        expected = as_tensor(expected, like=None)
        if not is_inexact(expected):
            return 0.0
        if call.kind not in OUT_OF_SCALE and has_ordinary_number(expected):
            return 0.0
        if (call.method, name) not in self._usual:
            self._usual[call.method, name] = next(filter(None, self._magnitudes(call.method, name)), 1.0)
        return FLOOR * self._usual[call.method, name]

    def _magnitudes(self, method: str, name: str) -> Iterator[float]:
        """The output's on the given inputs or on ordinary probes. For one that is always zero, the inputs'."""
        answers = self._recording.answers
        for call, answer in answers.items():
            if call.method == method and call.kind not in OUT_OF_SCALE:
                yield magnitude_of(answer.results.values.get(name))
        yield min(1.0, max(map(magnitude_of, next(iter(answers)).sample.values()), default=0.0))


def mismatch_in_form(expected: Results, actual: Results, *, changes_format: bool) -> str | None:
    if len(actual.values) != len(expected.values):
        return f"it has {len(actual.values)} results, not {len(expected.values)}"
    if None not in (expected.structure, actual.structure) and actual.structure != expected.structure:
        # `convert` returns plain tuples for named ones, so that its file loads without the author's class.
        if changes_format and actual.structure == without_fields(expected.structure):
            return None
        return f"it returns {actual.structure}, not {expected.structure}".replace("Ellipsis", "...")
    for wanted, found in zip(expected.values, actual.values, strict=True):
        # In ONNX a result gets a suffix if an input or a weight has its name.
        if not re.fullmatch(re.escape(wanted.rstrip("_")) + r"(_*|_\d+)", found):
            return f"it has a result named '{found}' in the place of '{wanted}'"
    return None


def with_nans_of(expected: Any, actual: Any) -> Any:
    """NaN on a made-up input is the source's way to reject it, so there the file may answer anything."""
    expected = as_tensor(expected, like=actual)
    own = as_tensor(actual, like=expected)
    if not (is_inexact(expected) and is_inexact(own) and (expected.shape, expected.dtype) == (own.shape, own.dtype)):
        return actual
    if not has_nan(expected):
        return actual
    return torch.where(expected.isnan(), expected, own)


def fault(name: str, mismatch: str, call: Call, tolerance: Tolerance) -> OutputRecord:
    return OutputRecord(name, 0.0, 0.0, *tolerance.for_dtype(torch.float32), call.label, mismatch)
