"""What each layer adds to the loss in its narrowest form.

With few layers, each is measured alone. With many, those of one role are measured together, and so are those at one
depth. Each layer's own error is then scaled until both kinds of sum come out as measured.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from freezecli.formats.onnx.quantizing.layers import Layer

MOST_MEASURED_ALONE = 64
DEPTHS = 16
SCALING_ROUNDS = 20
SMALLEST_ERROR = 1e-12

# The loss for each group, when only its layers are quantized.
Measure: TypeAlias = Callable[[Sequence[Sequence[Layer]]], list[float]]


def estimate_harms(errors: Mapping[Layer, float], measure: Measure) -> dict[Layer, float]:
    """`errors` are those in the layers' own results, in the graph's order."""
    layers = list(errors)
    groups = [*_by_depth(layers), *_by_role(layers)]
    if len(layers) <= max(MOST_MEASURED_ALONE, len(groups)):
        return dict(zip(layers, measure([[layer] for layer in layers]), strict=True))
    losses = measure(groups)
    harms = {layer: max(error, SMALLEST_ERROR) for layer, error in errors.items()}
    for _ in range(SCALING_ROUNDS):
        for group, loss in zip(groups, losses, strict=True):
            factor = max(loss, SMALLEST_ERROR) / sum(harms[layer] for layer in group)
            harms |= {layer: harms[layer] * factor for layer in group}
    return harms


def _by_depth(layers: Sequence[Layer]) -> list[list[Layer]]:
    step = math.ceil(len(layers) / DEPTHS)
    return [list(layers[start : start + step]) for start in range(0, len(layers), step)]


def _by_role(layers: Sequence[Layer]) -> list[list[Layer]]:
    roles: dict[object, list[Layer]] = {}
    for layer in layers:
        roles.setdefault((re.sub(r"\d+", "", layer.name), layer.shape), []).append(layer)
    return list(roles.values())
