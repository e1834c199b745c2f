"""Narrow a runtime's failure on a whole graph down to the fewest nodes that still show it.

1. Search for the first node that fails, with all that it depends on. Each trial halves the suspects.
2. Take that node alone, on the values that onnxruntime gives its operands, and add the nodes before it until it fails.
3. Drop each added node that is not needed for that.
"""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from freezecli.formats.onnx.copying import with_nested
from freezecli.formats.onnx.portable import pieces
from freezecli.jobs.porting.trials import Failure, Feeds, Symptom, Trials
from freezecli.runtimes.further import Array
from freezecli.verify.compare import Tolerance

# How many nodes back from the one that fails a piece may reach. Beyond that it is all that the node depends on.
REACHES = (0, 1, 2, 4, 8)
MOST_NODES_TO_DROP = 24
SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32)


@dataclass(frozen=True)
class Fault:
    """The smallest graph and input that were found to show a failure."""

    runtime: str
    failure: Failure
    model: ir.Model
    feeds: Feeds
    # The node at fault, in the graph that the piece was cut from.
    node: ir.Node
    # That node with all that it depends on, unless the piece is that already. It takes the whole graph's inputs.
    uncut: ir.Model | None = None


def locate(
    trials: Trials, model: ir.Model, feeds: Feeds, tolerance: Tolerance | None, failure: Failure
) -> Fault | None:
    """`model` is flat, has a name of its own for each value, and shows `failure` on `feeds`."""
    search = _Search(trials, model, feeds, tolerance if failure.symptom is Symptom.WRONG else None, failure)
    if objected := trials.objected_node(model):
        outermost = next(node for node in model.graph if objected[0] in with_nested([node]))
        return search.smallest(outermost, objected[0])
    culprit = search.first_to_fail()
    if culprit is None:
        return None
    return search.smallest(culprit, culprit)


class _Search:
    def __init__(
        self, trials: Trials, model: ir.Model, feeds: Feeds, tolerance: Tolerance | None, failure: Failure
    ) -> None:
        self._trials = trials
        self._model = model
        self._arrays: dict[str, Array] = dict(feeds)
        self._tolerance = tolerance
        self._failure = failure

    def first_to_fail(self) -> ir.Node | None:
        suspects = [node for node in self._model.graph if _can_be_watched(node)]
        culprit = None
        while suspects:
            middle = suspects[len(suspects) // 2]
            needed = pieces.with_ancestors([middle])
            failure = self._try(needed, middle)
            # A graph may have several faults, and the runtime may meet a later one first.
            if failure and (failure.symptom is self._failure.symptom or failure.symptom is Symptom.REFUSES):
                culprit = middle
                self._failure = failure
                suspects = [node for node in suspects if node in needed and node is not middle]
            else:
                suspects = [node for node in suspects if node not in needed]
        return culprit

    def smallest(self, last: ir.Node, culprit: ir.Node) -> Fault:
        ancestors = nodes = pieces.with_ancestors([last])
        for reach in REACHES:
            near = _within(reach, last)
            if near == nodes or self._shows_it(near, last):
                nodes = self._thinned(near, last)
                break
        piece = self._piece(nodes, last)
        feeds = {str(value.name): self._arrays[str(value.name)] for value in piece.graph.inputs}
        uncut = None if nodes == ancestors else self._piece(ancestors, last)
        return Fault(self._trials.name, self._try(nodes, last) or self._failure, piece, feeds, culprit, uncut)

    def _thinned(self, nodes: set[ir.Node], last: ir.Node) -> set[ir.Node]:
        droppable = [node for node in self._model.graph if node in nodes and node is not last and _can_be_fed(node)]
        for node in droppable[:MOST_NODES_TO_DROP]:
            fewer = _reachable(last, nodes - {node})
            if node in nodes and self._shows_it(fewer, last):
                nodes = fewer
        return nodes

    def _shows_it(self, nodes: set[ir.Node], last: ir.Node) -> bool:
        if not self._compute(pieces.inputs_of(nodes)):
            return False
        failure = self._try(nodes, last)
        return failure is not None and failure.is_like(self._failure)

    def _try(self, nodes: Collection[ir.Node], last: ir.Node) -> Failure | None:
        return self._trials.failure(self._piece(nodes, last), self._arrays, self._tolerance)

    def _piece(self, nodes: Collection[ir.Node], last: ir.Node) -> ir.Model:
        return pieces.cut_out(self._model, nodes, pieces.results_of(last), self._arrays)

    def _compute(self, values: list[ir.Value]) -> bool:
        """Have onnxruntime compute those that are not known yet. Returns whether it could."""
        missing = [value for value in values if value.name not in self._arrays]
        if not missing:
            return True
        nodes = pieces.with_ancestors(filter(None, (value.producer() for value in missing)))
        piece = pieces.cut_out(self._model, nodes, missing, self._arrays)
        arrays = self._trials.in_onnxruntime(piece, self._arrays)
        if arrays is not None:
            self._arrays.update(zip((str(value.name) for value in missing), arrays, strict=True))
        return arrays is not None


def _can_be_watched(node: ir.Node) -> bool:
    results = pieces.results_of(node)
    return node.op_type != "Constant" and bool(results) and all(map(pieces.is_tensor, results))


def _can_be_fed(node: ir.Node) -> bool:
    """Runtimes treat constants, sizes and casts in ways of their own, so a piece computes those as the whole does."""
    if not _can_be_watched(node) or node.op_type in ("Shape", "Size", "Cast"):
        return False
    if all(value.dtype in SIZE_TYPES and len(value.shape or ()) < 2 for value in node.outputs):
        return False
    return not (node.op_type == "DequantizeLinear" and all(value.is_initializer() for value in pieces.reads(node)))


def _within(reach: int, last: ir.Node) -> set[ir.Node]:
    steps_back = {last: 0}
    pending = [last]
    while pending:
        node = pending.pop()
        for producer in pieces.producers(node):
            steps = steps_back[node] + _can_be_fed(producer)
            if steps < steps_back.get(producer, reach + 1):
                steps_back[producer] = steps
                pending.append(producer)
    return set(steps_back)


def _reachable(last: ir.Node, allowed: set[ir.Node]) -> set[ir.Node]:
    found = {last}
    pending = [last]
    while pending:
        earlier = allowed.intersection(pieces.producers(pending.pop())) - found
        found |= earlier
        pending += earlier
    return found
