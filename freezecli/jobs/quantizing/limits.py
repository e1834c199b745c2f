"""The gates on a lossy file's metrics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from freezecli.base.errors import UsageError
from freezecli.recipe.schema import Recipe
from freezecli.report.data import OutputMetrics

DEFAULT_INT8_COSINE = 0.99
# Where no gate holds, a file that is further off than this gets a warning.
POOR_CLOSENESS = 0.9


@dataclass(frozen=True)
class Reading:
    """One gate on one output."""

    gate: str
    output: str
    value: float
    limit: float

    @property
    def severity(self) -> float:
        """The loss as a multiple of what is allowed."""
        loss, allowed = (self.value, self.limit) if self.gate == "max_kl" else (1 - self.value, 1 - self.limit)
        return loss / allowed if allowed else math.inf if loss else 0.0

    def __str__(self) -> str:
        return f"{self.value:.6g} in '{self.output}', and the limit is {self.limit:.10g}"


class Limits:
    def __init__(self, recipe: Recipe) -> None:
        self._given = recipe.gates.model_dump(include={"min_cosine", "min_top1", "max_kl"}, exclude_none=True)
        self.by_gate = self._given if recipe.quantize == "int4" else {"min_cosine": DEFAULT_INT8_COSINE} | self._given

    def worst(self, outputs: Sequence[OutputMetrics]) -> Reading | None:
        """None if there is no gate."""
        readings = list(self._readings(outputs))
        for gate in self._given.keys() - {reading.gate for reading in readings} if outputs else ():
            raise UsageError(
                f"gate {gate} fits none of the model's outputs", "It needs scores along an axis. Remove it."
            )
        return max(readings, key=lambda reading: reading.severity, default=None)

    def loss(self, outputs: Sequence[OutputMetrics]) -> float:
        """One number that grows smoothly with the harm, and adds up over layers."""
        if self._given.keys() & {"min_top1", "max_kl"} and (
            kls := [each.kl for each in outputs if each.kl is not None]
        ):
            return max(kls)
        return max((1 - each.closeness for each in outputs), default=0.0)

    def _readings(self, outputs: Sequence[OutputMetrics]) -> Iterator[Reading]:
        for output in outputs:
            values = {"min_cosine": output.closeness, "min_top1": output.top1, "max_kl": output.kl}
            for gate, limit in self.by_gate.items():
                if (value := values[gate]) is not None:
                    yield Reading(gate, output.name, value, limit)
