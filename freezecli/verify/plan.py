"""The calls that verification makes. Those on the given inputs are planned here, and `probes/` adds the others."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from freezecli.core.model import Argument, Inputs, Sample
from freezecli.core.safeguards import Safeguard
from freezecli.verify.inputs.samples import missing_arguments

CALLS_IN_A_ROW = 3


class Kind(enum.StrEnum):
    """Where a call's inputs come from. The values are the keys of the report's `probes`."""

    GIVEN = "given"
    NEAR = "near"
    SIZES = "sizes"
    CONDITIONS = "conditions"
    MASKS = "masks"
    VALUES = "values"
    ZEROS = "zeros"
    SMALL = "small"
    LARGE = "large"
    EMPTY = "empty"
    NAN = "nan"


@dataclass(frozen=True, eq=False)
class Call:
    method: str
    sample: Sample
    label: str
    # Preserved tensors to edit before the call, in the source and in the output alike.
    edits: Sequence[str] = ()
    kind: Kind = Kind.GIVEN
    # One of the file's conditions is false here, so it may refuse the call, though it must not answer it wrongly.
    breaks_condition: bool = False
    # What would make the file reject this call, should it answer wrongly.
    safeguard: Safeguard | None = None
    # For a job in half precision: some value lies outside the range of its column in the given inputs.
    leaves_range: bool = False
    # It is the call before it once more, which shows something new only where there is state.
    is_repeat: bool = False

    @property
    def is_made_up(self) -> bool:
        return self.kind is not Kind.GIVEN

    @property
    def must_be_answered(self) -> bool:
        return self.kind in (Kind.GIVEN, Kind.NEAR)


@dataclass
class Plan:
    inputs: Inputs
    calls: list[Call] = field(default_factory=list)
    signatures: Mapping[str, Sequence[Argument]] = field(default_factory=dict)
    second_sizes: dict[str, int] = field(default_factory=dict)
    # For a large model: the smaller sizes from which its probes start.
    small_sizes: dict[str, int] = field(default_factory=dict)
    rigid_axes: list[str] = field(default_factory=list)  # called free, but the source took no other size
    unreached_methods: list[str] = field(default_factory=list)
    unprobed: list[str] = field(default_factory=list)


def plan_calls(inputs: Inputs, signatures: Mapping[str, Sequence[Argument]], editable: Sequence[str]) -> Plan:
    plan = Plan(inputs, signatures=signatures)
    for number, sample in enumerate([*inputs.samples, *inputs.steps], start=1):
        plan.calls += round_of(sample, signatures, f"input {number}", Kind.GIVEN)
    if editable and plan.calls:
        first = plan.calls[0]
        plan.calls.append(Call(first.method, first.sample, "a call after editing what is preserved", editable))
    reached = {call.method for call in plan.calls}
    plan.unreached_methods = [method for method in signatures if method not in reached]
    return plan


def round_of(sample: Sample, signatures: Mapping[str, Sequence[Argument]], label: str, kind: Kind) -> list[Call]:
    """Calls of each method that the sample can feed. The first follows each other, to show what that one wrote."""
    methods = [method for method, arguments in signatures.items() if not missing_arguments(arguments, sample)]
    if not methods:
        return []
    # `forward` first, and methods without arguments last.
    first, *others = sorted(methods, key=lambda method: (method != "forward", not signatures[method]))
    repeats = 1
    if kind is Kind.GIVEN:
        repeats = CALLS_IN_A_ROW
    order = [first] * repeats
    for method in others:
        order += [method] * repeats
        order.append(first)
    calls = []
    for number, method in enumerate(order, start=1):
        is_repeat = number > 1 and method == order[number - 2]
        calls.append(Call(method, sample, f"call {number} on {label}", kind=kind, is_repeat=is_repeat))
    return calls
