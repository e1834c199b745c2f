"""A float graph with its layers fitted, from which quantized graphs are made."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import onnx_ir as ir
from torch import Tensor

from freezecli.base.mapping import release_pages, trim_heap
from freezecli.core.examples import real_tokens
from freezecli.core.model import Sample
from freezecli.core.results import Results
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.passes.target import target_of
from freezecli.formats.onnx.quantizing import activations, answering, balancing, encoding, fitting, pieces
from freezecli.formats.onnx.quantizing.absorbing import absorb_factors
from freezecli.formats.onnx.quantizing.calibration import Watcher, channel_peaks, in_groups
from freezecli.formats.onnx.quantizing.fitting import Fit
from freezecli.formats.onnx.quantizing.layers import Kind, Layer
from freezecli.formats.onnx.quantizing.pieces import OpenPiece, Passage, Piece, Values
from freezecli.formats.onnx.quantizing.ranges import Histogram, Range
from freezecli.formats.onnx.quantizing.schemes import Form, Scheme
from freezecli.formats.onnx.quantizing.writing import Writer
from freezecli.formats.onnx.quantizing.writing_experts import write_experts
from freezecli.formats.onnx.tidy import tidy

Choice = Mapping[Layer, Form]


class Quantizer:
    def __init__(
        self,
        draft: OnnxDraft,
        layers: list[Layer],
        mode: str,
        samples: Sequence[Sample],
        progress: Callable[[str], None],
    ) -> None:
        tidy(draft.model)  # values are known by name from here on
        self.layers = layers
        self._draft = draft
        self._mode = mode
        self._is_signed = target_of(draft.model).is_signed
        self._progress = progress
        self._fits: dict[Layer, Fit] = {}
        self._wider: dict[tuple[Layer, Form], Scheme] = {}
        self._ranges: dict[str, Range] = {}
        # A shared weight has the codes of its tied head, or else those of its first reader.
        self._owners = {layer.weight: layer for layer in reversed(layers)}
        self._owners |= {layer.weight: layer for layer in layers if layer.is_tied_head}
        self._calibrate(list(pieces.as_inputs(draft, samples)))
        self.ladders = {layer: self._fits[layer].ladder for layer in layers}

    def error(self, layer: Layer, form: Form) -> float:
        return self._fits[layer].errors[form]

    def quantized(self, choice: Choice) -> OnnxDraft:
        model = self._draft.copy().model
        copies = dict(zip(self._draft.model.graph.all_nodes(), model.graph.all_nodes(), strict=True))
        self._write(model, copies, choice)
        absorb_factors(model)
        return dataclasses.replace(self._draft, model=model, module_results={})

    def answers(
        self, samples: Sequence[Sample], variants: Sequence[Collection[Layer]], left_out: Collection[str], label: str
    ) -> list[list[Results]]:
        """The float graph's results, and then for each variant those with its layers in their narrowest forms."""

        def rewrite(model: ir.Model, copies: Mapping[ir.Node, ir.Node], layers: list[Layer]) -> None:
            self._write(model, copies, {layer: self.ladders[layer][0] for layer in layers})

        def report(done: int, total: int) -> None:
            self._progress(f"quantizing: {label}: {done} of {total}")

        return answering.answers(self._draft, self.layers, samples, variants, rewrite, left_out, report)

    def _calibrate(self, inputs: list[Values]) -> None:
        is_static = self._mode == "int8-static"
        static = [layer for layer in self.layers if is_static and layer.kind is Kind.CONVOLUTION and layer.watched]
        ranged = activations.rounded_values(self._draft.model.graph, [layer.node for layer in static])
        if streams := balancing.find_streams(static):
            self._balance(streams, set(ranged), inputs)
        masks = [real_tokens(values) for values in inputs]
        tokens = [1 if mask is None else int(mask.sum()) for mask in masks]
        wanted = {*ranged, *(value for layer in self.layers for value in layer.watched)}
        for piece, results in self._float_run(wanted, inputs):
            watchers = [Watcher(group) for group in in_groups(piece.layers)]
            histograms = {str(value.name): Histogram() for value in ranged if value in piece.watched}
            for values, mask, count in zip(results, masks, tokens, strict=True):
                self._report_fitting()
                for name, histogram in histograms.items():
                    histogram.add(values[name].nan_to_num(0, 0, 0))
                for watcher in watchers:
                    watcher.note(values, mask, count / max(sum(tokens), 1))
            for name, histogram in histograms.items():
                self._ranges[name] = histogram.best_range(is_signed=self._is_signed)
            self._ranges = activations.with_pooling_ranges(ranged, self._ranges)
            while watchers:
                self._fit(watchers.pop(0), static)
                trim_heap()

    def _fit(self, watcher: Watcher, static: Collection[Layer]) -> None:
        self._report_fitting()
        first = watcher.group[0]
        input_range = self._ranges[str(first.watched[0].name)] if first in static else None
        is_owner = self._owners[first.weight] is first
        folder = self._draft.scratch if is_owner else None
        self._fits |= fitting.fit(watcher, self._mode, input_range, folder, self._is_signed)

    def _report_fitting(self) -> None:
        self._progress(f"quantizing: fitting layers: {len(self._fits) + 1} of {len(self.layers)}")

    def _balance(self, streams: Sequence[balancing.Stream], ranged: set[ir.Value], inputs: list[Values]) -> None:
        peaks: dict[ir.Value, Tensor] = {}
        for piece, results in self._float_run(ranged, inputs):
            for values in results:
                self._progress(f"quantizing: evening out channels: {len(peaks)} of {len(ranged)}")
                peaks |= {value: channel_peaks(values[str(value.name)], peaks.get(value)) for value in piece.watched}
        for stream in streams:
            balancing.balance(self._draft.model, stream, [peaks[value] for value in stream.values if value in peaks])

    def _float_run(self, wanted: set[ir.Value], inputs: list[Values]) -> Iterator[tuple[Piece, Iterator[Values]]]:
        """Each piece, with each sample's values in it."""
        model = self._draft.model
        passage = Passage(inputs, self._draft.scratch)
        for piece in pieces.cut(model, self.layers, wanted):
            yield piece, passage.through(piece, OpenPiece(pieces.extract(model, piece)[0], pieces.float_weights(piece)))
            release_pages()

    def _write(self, model: ir.Model, copies: Mapping[ir.Node, ir.Node], choice: Choice) -> None:
        """`model` is a copy of the graph, or of a piece."""
        schemes = {layer: self._scheme(layer, form) for layer, form in choice.items() if form is not Form.FLOAT}
        nodes = {layer: copies[layer.node] for layer in schemes}
        static = [nodes[layer] for layer in schemes if layer.kind is Kind.CONVOLUTION and choice[layer] is Form.STATIC]
        # A piece may end between a convolution and its activation, which is the value that has a range.
        ranged = [value for value in activations.rounded_values(model.graph, static) if value.name in self._ranges]
        rounded = activations.round_values(model, {value: self._ranges[str(value.name)] for value in ranged})
        writer = Writer(model)
        for layer, scheme in schemes.items():
            if layer.kind is not Kind.EXPERTS:
                writer.write(layer, nodes[layer], scheme)
        write_experts(model, nodes, {layer: schemes[layer] for layer in schemes if layer.kind is Kind.EXPERTS})
        activations.shield_float_layers(model, rounded)

    def _scheme(self, layer: Layer, form: Form) -> Scheme:
        intake = self._fits[layer].intake
        owner = self._fits[self._owners[layer.weight]]
        assert owner.narrowest is not None
        if layer.is_shared and layer.kind is Kind.EMBEDDING:
            intake = owner.intake
        if layer.is_shared or form is self.ladders[layer][0] or form is Form.INT8:
            return dataclasses.replace(owner.narrowest, form=form, intake=intake)
        if (layer, form) not in self._wider:
            self._progress(f"quantizing: widening {layer.name}")
            self._wider[layer, form] = encoding.encode(layer, form, intake, self._draft.scratch)
        return self._wider[layer, form]
