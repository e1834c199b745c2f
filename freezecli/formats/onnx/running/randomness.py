"""Which outputs of an ONNX source are random. onnxruntime's generator cannot be watched, so the graph is read."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch

from freezecli.core.model import Results, Runner, Sample
from freezecli.formats.onnx.copying import subgraphs

RANDOM_OPERATORS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)
SIZE_READERS = frozenset({"Shape", "Size"})
# For each operator, the first of its inputs from which on their values decide the shape of its result.
FIRST_SHAPING_INPUT = {
    **dict.fromkeys(("Range", "ConstantOfShape", "NonZero", "Unique", "NonMaxSuppression", "If", "Loop", "Scan"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "Pad", "Resize", "Upsample", "TopK"), 1),
    **dict.fromkeys(("Compress", "OneHot", "Squeeze", "Unsqueeze", "SplitToSequence", "CenterCropPad"), 1),
}
# These keep a number as it is.
CARRIERS = frozenset({"Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape"})


@dataclass(frozen=True)
class Dial:
    """An input, or one entry of it, that noise is multiplied with. Voices have such, to set how much they vary."""

    input: str
    index: int | None = None

    def part_of(self, value: Any) -> torch.Tensor:
        tensor = torch.as_tensor(value)
        return tensor if self.index is None else tensor[self.index]


@dataclass
class _Reach:
    """The values that chance decides, and those of which it decides even the shape."""

    is_at_zero: Callable[[Dial], bool]
    values: set[ir.Value | None] = field(default_factory=set)
    shapes: set[ir.Value | None] = field(default_factory=set)
    dials: list[Dial] = field(default_factory=list)


class Randomness:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._dials = self._follow(lambda _: True).dials
        self._known: dict[frozenset[Dial], _Reach] = {}
        self.has_draws = self._draws(model.graph)

    def marked(self, results: Results, sample: Sample) -> Results:
        at_zero = frozenset(dial for dial in self._dials if not dial.part_of(sample[dial.input]).any())
        if at_zero not in self._known:
            self._known[at_zero] = self._follow(at_zero.__contains__)
        reach = self._known[at_zero]
        outputs = self._model.graph.outputs
        random = frozenset(str(value.name) for value in outputs if value in reach.values)
        random_shapes = frozenset(str(value.name) for value in outputs if value in reach.shapes)
        return dataclasses.replace(results, random=random, random_shapes=random_shapes)

    def without_noise(self, sample: Sample) -> Sample:
        """The sample with each dial at zero, on which results can be compared by value."""
        quiet = dict(sample)
        for dial in self._dials:
            quiet[dial.input] = torch.as_tensor(quiet[dial.input]).clone()
            dial.part_of(quiet[dial.input]).zero_()
        return quiet

    def _follow(self, is_at_zero: Callable[[Dial], bool]) -> _Reach:
        reach = _Reach(is_at_zero)
        for node in self._model.graph:
            inputs = {value for inner in [node, *_nodes_inside(node)] for value in inner.inputs}
            has_bodies = any(subgraphs(node)) or node.op_identifier() in self._model.functions
            has_random_shape = not reach.shapes.isdisjoint(inputs)
            is_random = self._draws([node]) or not reach.values.isdisjoint(inputs)
            if node.op_type in SIZE_READERS:
                is_random = has_random_shape
                has_random_shape = False
            elif is_random and has_bodies:
                has_random_shape = True
            elif is_random and node.op_type in FIRST_SHAPING_INPUT:
                has_random_shape |= not reach.values.isdisjoint(node.inputs[FIRST_SHAPING_INPUT[node.op_type] :])
            elif is_random and node.op_type == "Mul" and not has_random_shape:
                is_random = not _is_silenced(node, reach)
            if is_random:
                reach.values.update(node.outputs)
            if has_random_shape:
                reach.shapes.update(node.outputs)
        return reach

    def _draws(self, nodes: Iterable[ir.Node]) -> bool:
        for node in nodes:
            function = self._model.functions.get(node.op_identifier(), ())
            if node.op_type in RANDOM_OPERATORS or self._draws(function) or self._draws(_nodes_inside(node)):
                return True
        return False


def _nodes_inside(node: ir.Node) -> list[ir.Node]:
    return [inner for body in subgraphs(node) for inner in body.all_nodes()]


def _is_silenced(product: ir.Node, reach: _Reach) -> bool:
    for factor in product.inputs:
        dial = None if factor in reach.values else _dial_behind(factor)
        if dial is not None and reach.is_at_zero(dial):
            reach.dials.append(dial)
            return True
    return False


def _dial_behind(value: ir.Value | None) -> Dial | None:
    """Only a number or a short list of them: a picture that noise is multiplied with is no setting."""
    if value is None:
        return None
    producer = value.producer()
    if producer is None:
        sizes = list(value.shape or ())
        is_setting = value.shape is not None and len(sizes) <= 1 and all(isinstance(size, int) for size in sizes)
        is_given = value.is_graph_input() and not value.is_initializer() and not str(value.name).startswith("state.")
        return Dial(str(value.name)) if is_setting and is_given else None
    if producer.op_type in CARRIERS:
        return _dial_behind(producer.inputs[0])
    if producer.op_type != "Gather" or producer.inputs[0] is None or not producer.inputs[0].is_graph_input():
        return None
    whole = _dial_behind(producer.inputs[0])
    assert producer.inputs[1] is not None
    index = ir.convenience.get_const_tensor(producer.inputs[1])
    if whole is None or index is None or index.size != 1:
        return None
    return Dial(whole.input, int(index.numpy().item()))


@dataclass(frozen=True)
class RandomRunner(Runner):
    """Marks the random results of another runner."""

    runner: Runner
    randomness: Randomness

    def call(self, method: str, sample: Sample) -> Results:
        return self.randomness.marked(self.runner.call(method, sample), sample)

    def prepare(self, method: str, sample: Sample) -> Callable[[], object]:
        return self.runner.prepare(method, sample)
