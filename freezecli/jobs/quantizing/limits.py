"""The gates on a lossy file's metrics. Each is held at the 95% bound of its estimate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from freezecli.base.errors import UsageError
from freezecli.recipe.schema import Gates, Recipe
from freezecli.report.data import OutputMetrics, Quantization
from freezecli.verify.metrics import HUGE

GATES = ("max_error", "max_kl", "min_cosine", "min_top1")
HALF_PRECISION_GATES = {"max_error": 0.2, "max_kl": 0.05}
INT8_GATES = {**HALF_PRECISION_GATES, "min_cosine": 0.99}
DEFAULT_GATES = {"int8": INT8_GATES, "int8-static": INT8_GATES, "int4": {"max_error": 0.3, "max_kl": 0.2}}


@dataclass(frozen=True)
class Reading:
    """One gate on one output."""

    gate: str
    output: str
    value: float
    bound: float
    limit: float

    @property
    def severity(self) -> float:
        """The loss at the bound, as a multiple of what is allowed. Like harms, it grows with the error's square."""
        return self._severity(self.bound)

    @property
    def lacks_examples(self) -> bool:
        """The estimate holds the gate, and only its bound does not."""
        return self._severity(self.value) <= 1 < self.severity

    def _severity(self, value: float) -> float:
        loss = value
        allowed = self.limit
        if self.gate.startswith("min_"):
            loss = 1 - loss
            allowed = 1 - allowed
        if not allowed:
            return math.inf if loss else 0.0
        if self.gate == "max_error":
            return (loss / allowed) ** 2
        return loss / allowed

    def __str__(self) -> str:
        if self.bound >= HUGE:
            return f"NaN, infinity or a shape in '{self.output}' that the source does not have"
        figures = f"{self.value:.6g} in '{self.output}' ({self.bound:.6g} at the 95% bound)"
        text = f"{figures}, and the limit is {self.limit:.10g}"
        if self.lacks_examples:
            return f"{text}; more examples in --data would narrow the bound"
        return text


def tightened(record: Quantization, factor: float) -> dict[str, float]:
    """The gates that a file was held to, at a loss so many times smaller than it has."""
    worst = Limits(Recipe(gates=Gates.model_validate(record.gates))).worst(record.outputs)
    share = min(worst.severity if worst else 1.0, 1.0) / factor
    gates = {}
    for gate, limit in record.gates.items():
        if gate == "max_error":
            gates[gate] = limit * math.sqrt(share)
        elif gate.startswith("min_"):
            gates[gate] = 1 - (1 - limit) * share
        else:
            gates[gate] = limit * share
    return gates


class Limits:
    def __init__(self, recipe: Recipe, *, is_quantized: bool = True) -> None:
        self._given: dict[str, float] = recipe.gates.model_dump(include=set(GATES), exclude_none=True)
        mode = recipe.quantize_mode
        defaults = DEFAULT_GATES[mode] if is_quantized and mode else HALF_PRECISION_GATES
        self.by_gate = dict(self._given or defaults)

    def worst(self, outputs: Sequence[OutputMetrics]) -> Reading | None:
        """None if there are no outputs."""
        readings = list(self._readings(outputs))
        unused_gates = sorted(self._given.keys() - {reading.gate for reading in readings})
        if outputs and unused_gates:
            hint = "It needs scores along an axis. Remove it."
            raise UsageError(f"gate {unused_gates[0]} fits none of the model's outputs", hint)
        return max(readings, key=lambda reading: reading.severity, default=None)

    def in_force(self, outputs: Sequence[OutputMetrics]) -> dict[str, float]:
        """The gates that some output is held to."""
        return {reading.gate: reading.limit for reading in self._readings(outputs)}

    def loss(self, outputs: Sequence[OutputMetrics]) -> float:
        """One number that grows smoothly with the harm, and adds up over layers."""
        losses = [0.0]
        for output in outputs:
            if output.kl is not None and (output.is_scores or self._given.keys() & {"min_top1", "max_kl"}):
                losses.append(output.kl / (self.by_gate.get("max_kl") or HALF_PRECISION_GATES["max_kl"]))
            elif output.error is not None and self.by_gate.get("max_error"):
                losses.append((output.error / self.by_gate["max_error"]) ** 2)
            elif "min_cosine" in self.by_gate:
                losses.append(1 - output.closeness)
        return max(losses)

    def _readings(self, outputs: Sequence[OutputMetrics]) -> Iterator[Reading]:
        for output in outputs:
            figures = {"max_error": (output.error, output.error_bound), "min_top1": (output.top1, output.top1_bound)}
            if output.is_scores or "max_kl" in self._given:
                figures["max_kl"] = (output.kl, output.kl_bound)
            if output.cosine is not None:
                figures["min_cosine"] = (output.cosine, output.cosine_bound)
            elif "min_cosine" in self._given and output.error is not None and output.error_bound is not None:
                figures["min_cosine"] = (1 - output.error, 1 - output.error_bound)  # of integers: the share that agree
            for gate, limit in self.by_gate.items():
                value, bound = figures.get(gate, (None, None))
                if value is not None and bound is not None:
                    yield Reading(gate, output.name, value, bound, limit)
