"""What a file turns out to need so as to answer no input wrongly. Verification finds that, and the job runs again."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import sympy


class Special(enum.StrEnum):
    """The values of a float that are not finite."""

    NAN = "NaN"
    INFINITY = "infinity"
    NEGATIVE_INFINITY = "-infinity"


NOT_FINITE = frozenset(Special)


def named(specials: Collection[Special]) -> str:
    if set(specials) == NOT_FINITE:
        return "NaN or infinity"
    return " or ".join(special for special in Special if special in specials)


@dataclass(frozen=True)
class NotEmpty:
    """Reject inputs in which all of these free axes are empty."""

    axes: frozenset[sympy.Symbol]


@dataclass(frozen=True)
class NoNanInInput:
    """Reject NaN in this input."""

    name: str

    @property
    def text(self) -> str:
        return f"{self.name} holds no NaN"


@dataclass(frozen=True)
class CheckedOperands:
    """Reject inputs that bring this special value to a call of the operator."""

    operator: str
    special: Special
    # Attention's mask may hide positions with -infinity, unless it is just that which goes wrong.
    in_mask: bool = False


@dataclass(frozen=True)
class ExactSigmoid:
    """Spell the sigmoid out. onnxruntime's kernel errs by 1e-7, which matters where small results are magnified."""


@dataclass(frozen=True)
class Swap:
    """Write an operator in another way, since a runtime lacks the usual one or gets it wrong."""

    operator: str
    # The one that asked for it.
    runtime: str = field(default="", compare=False, kw_only=True)

    def because_of(self, runtime: str) -> Self:
        return replace(self, runtime=runtime)


@dataclass(frozen=True)
class OtherForm(Swap):
    """For the nodes of an ONNX operator."""

    name: str

    @property
    def text(self) -> str:
        return f"{self.operator} {self.name}"


class Route(enum.StrEnum):
    """The ways to translate a call, beside the usual one."""

    LIBRARY = "as onnxscript writes it"
    DECOMPOSITION = "as torch takes it apart"


@dataclass(frozen=True)
class OtherRoute(Swap):
    """For the calls of a torch operator."""

    route: Route

    @property
    def text(self) -> str:
        return f"{self.operator} {self.route}"


Safeguard: TypeAlias = NotEmpty | NoNanInInput | CheckedOperands | ExactSigmoid | OtherForm | OtherRoute


def implies(known: Safeguard, other: Safeguard) -> bool:
    """A file that rejects one empty axis also rejects it together with others."""
    if isinstance(known, NotEmpty) and isinstance(other, NotEmpty):
        return known.axes <= other.axes
    return known == other
