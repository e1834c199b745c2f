"""A model that is several parts and a way to run them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from freezecli.core.model import Hints, Results, Runner, Sample


@dataclass(frozen=True)
class Pipeline:
    """Running it on eager parts gives each part's real calls. Running it on the written files verifies the chain."""

    # What a run does, for the report, as in "4 denoising steps".
    action: str
    # The examples of the whole, and how --data becomes such.
    hints: Hints
    # A new load of the source as its author runs it.
    reference: Callable[[], Runner]
    # A new load that calls these runners in place of its parts. They are given by the parts' names.
    chained: Callable[[Mapping[str, Runner]], Runner]
    # The part whose inputs are those of the whole, so that --input fixes and names its axes.
    entry: str | None = None
    # Whether --input and --input-file can describe the whole's inputs.
    takes_inputs: bool = True
    # Examples at other sizes. The files may reject them, but must not answer them wrongly.
    resized: Sequence[Sample] = ()


class FunctionRunner(Runner):
    def __init__(self, run: Callable[[Sample], object]) -> None:
        self._run = run

    def call(self, method: str, sample: Sample) -> Results:
        return Results.of(self._run(sample))
