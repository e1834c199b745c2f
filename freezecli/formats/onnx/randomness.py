"""Which outputs of an ONNX source are random. onnxruntime's generator cannot be watched, so the graph is read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch

from freezecli.core.model import Results, Runner, Sample

RANDOM_OPERATORS = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
}


def random_outputs(model: ir.Model) -> frozenset[str]:
    random: set[ir.Value | None] = set()

    def is_random(node: ir.Node) -> bool:
        if node.op_type in RANDOM_OPERATORS or not random.isdisjoint(node.inputs):
            return True
        inner: list[ir.Node] = list(model.functions.get(node.op_identifier(), []))
        for attribute in node.attributes.values():
            if attribute.type is ir.AttributeType.GRAPH:
                inner += attribute.as_graph()
        return any(map(is_random, inner))

    for node in model.graph:
        if is_random(node):
            random.update(node.outputs)
    return frozenset(str(value.name) for value in model.graph.outputs if value in random)


@dataclasses.dataclass(frozen=True)
class RandomRunner:
    """Marks the random results of another runner."""

    runner: Runner
    random: frozenset[str]

    def call(self, method: str, sample: Sample) -> Results:
        return dataclasses.replace(self.runner.call(method, sample), random=self.random)

    def prepare(self, method: str, sample: Sample) -> Any:
        return self.runner.prepare(method, sample)  # type: ignore[attr-defined]

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self.runner.tensors()
