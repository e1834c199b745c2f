"""Choose which layers to widen, from estimates alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from freezecli.formats.onnx.quantizing.layers import Layer
from freezecli.formats.onnx.quantizing.quantizer import Choice, Quantizer
from freezecli.formats.onnx.quantizing.schemes import Form, stored_bytes

# A file with more of its weights in float32 is not what was asked for.
MOST_FLOAT_SHARE = 0.5
# What a step to each form costs in time or size, for each weight, relative to going from integers to floats.
STEP_COSTS = {Form.INT8_BLOCKS: 0.15, Form.INT8: 0.15, Form.WEIGHTS: 1.0, Form.FLOAT: 2.0}


@dataclass(frozen=True)
class _Step:
    layers: list[Layer]
    form: Form
    added_bytes: float


class Widening:
    def __init__(self, quantizer: Quantizer, harms: Mapping[Layer, float]) -> None:
        """`harms` are those of the layers' narrowest forms."""
        self._quantizer = quantizer
        self.harms = harms
        self._units = _widened_together(quantizer.layers)
        # In int4 the bytes count. Otherwise it is time, of which a small layer takes more than its share.
        is_int4 = any(forms[0] is Form.INT4 for forms in quantizer.ladders.values())
        self._size_exponent = 1.0 if is_int4 else 0.5

    def harm(self, layer: Layer, form: Form) -> float:
        """From the harm that was measured, and the error that each form leaves in the layer's own result."""
        measured = self._quantizer.error(layer, self._quantizer.ladders[layer][0])
        if not measured:
            return 0.0
        return self.harms[layer] * min(self._quantizer.error(layer, form) / measured, 1)

    def spending(self, start: Choice, room: float) -> Choice:
        """Give 8 bits to the int4 layers that gain most for their bytes, as far as there is room."""
        choice = dict(start)
        steps = [step for step in self._next_steps(start, room) if step.form is Form.INT8_BLOCKS]
        for step in sorted(steps, key=lambda step: -self._gain(step, start) / step.added_bytes):
            if step.added_bytes <= room:
                choice |= dict.fromkeys(step.layers, step.form)
                room -= step.added_bytes
        return choice

    def widened(self, start: Choice, share: float, least_steps: int, room: float) -> Choice:
        """Widen where it buys most for its cost, until the harms add up to this share of what they were."""
        choice = dict(start)
        wanted = self._total(choice, choice) * max(share * 0.95, 0.25)
        taken = 0
        while self._total(choice, choice) > wanted or taken < max(least_steps, 1):
            steps = self._next_steps(choice, room)
            if not steps:
                break
            # A step that gains little itself may open the way to one that does.
            best = max(steps, key=lambda step: self._total(step.layers, choice) / self._cost(step))
            choice |= dict.fromkeys(best.layers, best.form)
            room -= best.added_bytes
            taken += 1
        return choice

    def _total(self, layers: Iterable[Layer], choice: Choice) -> float:
        return sum(self.harm(layer, choice[layer]) for layer in layers)

    def _gain(self, step: _Step, choice: Choice) -> float:
        return self._total(step.layers, choice) - self._total(step.layers, dict.fromkeys(step.layers, step.form))

    def _cost(self, step: _Step) -> float:
        return float(STEP_COSTS[step.form] * sum(layer.size for layer in step.layers) ** self._size_exponent)

    def _next_steps(self, choice: Choice, room: float) -> list[_Step]:
        floats = MOST_FLOAT_SHARE * sum(layer.size for layer in choice)
        floats -= sum(layer.size for layer, form in choice.items() if form is Form.FLOAT)
        steps = []
        for layers in self._units:
            form = choice[layers[0]]
            ladder = self._quantizer.ladders[layers[0]]
            if form is ladder[-1]:
                continue
            wider = ladder[ladder.index(form) + 1]
            added = sum(stored_bytes(layer, wider) - stored_bytes(layer, form) for layer in layers)
            if added <= room and (wider is not Form.FLOAT or sum(layer.size for layer in layers) <= floats):
                steps.append(_Step(layers, wider, added))
        return steps


def _widened_together(layers: Iterable[Layer]) -> list[list[Layer]]:
    """onnxruntime's operator for a mixture takes both of its stacks in one width."""
    units: dict[object, list[Layer]] = {}
    for layer in layers:
        units.setdefault(layer.grouped.owners if layer.grouped and not layer.is_shared else layer, []).append(layer)
    return list(units.values())
