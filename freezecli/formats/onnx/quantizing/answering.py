"""Run many variants of a graph side by side, each with some of its layers quantized, a piece at a time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from freezecli.base.mapping import release_pages, trim_heap
from freezecli.core.model import Sample
from freezecli.core.results import Results
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.quantizing import pieces
from freezecli.formats.onnx.quantizing.layers import Layer
from freezecli.formats.onnx.quantizing.pieces import OpenPiece, Passage, Piece, Values
from freezecli.formats.onnx.translating.model import NEXT_STATE

# Quantizes these layers in a copy of a piece. It is told the copy of each node.
Rewrite: TypeAlias = Callable[[ir.Model, Mapping[ir.Node, ir.Node], list[Layer]], None]


class _Run:
    """One variant on its way."""

    def __init__(self, passage: Passage, results: Sequence[Values]) -> None:
        self._passage = passage
        self.results = [dict(values) for values in results]

    def fork(self) -> "_Run":
        return _Run(self._passage.fork(), self.results)

    def advance(self, piece: Piece, opened: OpenPiece) -> None:
        for results, values in zip(self.results, self._passage.through(piece, opened), strict=True):
            for name in (str(value.name) for value in piece.watched):
                results[name] = self._passage.on_disk(values[name])


def answers(
    draft: OnnxDraft,
    layers: Sequence[Layer],
    samples: Sequence[Sample],
    variants: Sequence[Collection[Layer]],
    rewrite: Rewrite,
    left_out: Collection[str],
    report: Callable[[int, int], None],
) -> list[list[Results]]:
    """The float graph's results, and then each variant's. They are mapped from disk."""
    model = draft.model
    states = {value.name for value in model.graph.outputs if draft.state and str(value.name).startswith(NEXT_STATE)}
    outputs = [value for value in model.graph.outputs if value.name not in {*left_out, *states}]
    plain = _Run(Passage(pieces.as_inputs(draft, samples), draft.scratch), [{}] * len(samples))
    # A variant is the float graph up to its first layer.
    runs: dict[int, _Run] = {}
    cut = pieces.cut(model, layers, set(outputs))
    for place, piece in enumerate(cut):
        report(place + 1, len(cut))
        weights = pieces.float_weights(piece)
        changing = [index for index, variant in enumerate(variants) if any(layer in variant for layer in piece.layers)]
        for index in changing:
            copy, nodes = pieces.extract(model, piece)
            rewrite(copy, nodes, [layer for layer in piece.layers if layer in variants[index] and layer.node in nodes])
            runs.setdefault(index, plain.fork()).advance(piece, OpenPiece(copy, weights))
            trim_heap()
        # Opened last, so that only one copy of a large layer is in memory at a time.
        unchanged = OpenPiece(pieces.extract(model, piece)[0], weights)
        for run in [plain, *(run for index, run in runs.items() if index not in changing)]:
            run.advance(piece, unchanged)
        del unchanged
        release_pages()
    names = [str(value.name) for value in outputs]
    finished = [plain, *(runs.get(index, plain) for index in range(len(variants)))]
    return [[Results({name: values[name] for name in names}) for values in run.results] for run in finished]
