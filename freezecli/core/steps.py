"""The steps that a job is made of, and the draft that each hands to the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import sympy
import torch

from freezecli.base.errors import UsageError
from freezecli.core.model import Inputs, Runner, Sample, Source
from freezecli.core.raw_pictures import RawPicture
from freezecli.core.safeguards import Safeguard
from freezecli.recipe.pass_table import Level
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report, Signature, Summary


@dataclass(frozen=True)
class Observation:
    """What happened inside a model during some calls."""

    # What each module returned, by `path@call`, in the order in which they finished.
    module_outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    # Each arm of each branch, and whether a call reached it.
    arms: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Condition:
    """Something that a file asks of its inputs, beyond its signature."""

    text: str  # for the report
    # For a condition on sizes: the relation, over the symbols of the job's free axes. The file fails where it is false.
    sizes: sympy.Basic | None = None


@dataclass(frozen=True)
class Written:
    """A staged file. It does not keep its draft in memory."""

    path: Path
    summary: Summary
    # The tensors in its state dict that users may edit.
    editable: Sequence[str] = ()
    conditions: Sequence[Condition] = ()
    # Further relations on the free axes at which the file changes course, such as the tests of its branches.
    turning_points: Sequence[sympy.Basic] = ()
    # Each is None for a format that does not state it.
    opset: int | None = None
    signature: Signature | None = None
    weight_bytes: Mapping[str, int] | None = None
    # For a file that is not frozen: its floating-point parameters, whose gradients are the source's.
    parameters: Sequence[str] = ()
    # For a program, which knows its inputs only by position: the names that samples have for them.
    input_names: Sequence[str] = ()
    # The file's names for inputs and results, by those that samples and the source have.
    renames: Mapping[str, str] = field(default_factory=dict)

    @property
    def size_conditions(self) -> list[sympy.Basic]:
        return [condition.sizes for condition in self.conditions if condition.sizes is not None]


@dataclass(frozen=True)
class LoadedPass:
    """A pass's function with its options filled in, so that it takes only the graph."""

    name: str
    function: Callable[[Any], Any]
    is_custom: bool = False
    takes_editor: bool = False

    def cannot_return(self, result: object, allowed: str) -> UsageError:
        return UsageError(f"pass '{self.name}' returned a {type(result).__name__}", f"A pass returns {allowed}.")


class Draft(Protocol):
    """The copy of a model that a job works on."""

    level: Level

    def apply(self, loaded: LoadedPass) -> int:
        """Run a pass of this draft's level, and return how many nodes it changed."""

    def problems(self) -> list[str]:
        """What the checks find wrong with the graph."""

    def remove_checks(self) -> None:
        """Leave the checks of its conditions out of the file. The conditions are still listed."""

    def take_raw(self, picture: RawPicture) -> None:
        """Have the finished file take that input raw."""

    def runner(self) -> Runner:
        """Run the draft as it stands, leaving its state as it was."""

    def has_branches(self) -> bool: ...

    def observe(self, calls: Sequence[tuple[str, Sample]], *, outputs: bool) -> Observation: ...

    def write(self, path: Path) -> Written: ...


@dataclass(frozen=True)
class Context:
    """What a step may consult besides its draft, and where it reports."""

    source: Source
    recipe: Recipe
    inputs: Inputs | None
    report: Report
    # A folder beside the output for files that are not published.
    scratch: Path
    # The steps have run once, and now run again for blame or for a further comparison.
    is_replay: bool = False
    # For a long step, to say how far it is.
    progress: Callable[[str], None] = lambda _: None
    # What earlier runs of the steps have shown the file to need.
    safeguards: Sequence[Safeguard] = ()


@dataclass(frozen=True)
class Step:
    name: str
    # How messages refer to it, as the place of a mismatch. Nothing is decided by it.
    label: str
    # From a draft to a draft. A job's first step is given the source.
    run: Callable[[Any, Context], Draft]
    is_pass: bool = False
