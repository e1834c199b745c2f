"""A float graph with its calibration, from which quantized graphs are made."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir
import torch

from freezecli.base.mapping import release_pages
from freezecli.base.names import counted
from freezecli.core.model import Sample
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.passes.editing import Edit
from freezecli.formats.onnx.passes.reading import operand
from freezecli.formats.onnx.quantizing import activations, balancing, schemes
from freezecli.formats.onnx.quantizing.calibration import calibrate, channel_peaks
from freezecli.formats.onnx.quantizing.layers import Kind, Layer
from freezecli.formats.onnx.quantizing.schemes import Form, Scheme
from freezecli.formats.onnx.quantizing.writing import Writer
from freezecli.formats.onnx.tidy import tidy

Choice = Mapping[Layer, Form]
SWITCH = "quantized layer"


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
        self._progress = progress
        self._schemes: dict[tuple[Layer, Form], Scheme] = {}
        is_static = mode == "int8-static"
        convolutions = [each for each in layers if is_static and each.kind is Kind.CONVOLUTION and each.is_watched]
        ranged = activations.rounded_values(draft.model.graph, [each.node for each in convolutions])
        if streams := balancing.find_streams(convolutions):
            progress("quantizing: evening out channels")
            peaks = channel_peaks(draft, ranged, samples)
            for stream in streams:
                own = torch.stack([peaks[value] for value in stream.values if value in peaks])
                balancing.balance(draft.model, stream, own.amax(0))
        self._calibration = calibrate(draft, layers, ranged, samples, progress)
        self._calibration.ranges = activations.with_pooling_ranges(ranged, self._calibration.ranges)
        self.ladders = {layer: schemes.ladder(layer, mode, self._calibration) for layer in layers}

    def error(self, layer: Layer, form: Form) -> float:
        return 0.0 if form is Form.FLOAT else self._scheme(layer, form).error

    def quantized(self, choice: Choice) -> OnnxDraft:
        model, nodes = self._copy()
        convolutions = [nodes[layer] for layer, form in choice.items() if _has_ranges(layer, form)]
        ranged = activations.rounded_values(model.graph, convolutions)
        limits = {value: self._calibration.ranges[str(value.name)] for value in ranged}
        rounded = activations.round_values(model, limits)
        writer = Writer(model)
        for layer, form in choice.items():
            if form is not Form.FLOAT:
                writer.write(layer, nodes[layer], self._scheme(layer, form))
        activations.shield_float_layers(model, rounded)
        return dataclasses.replace(self._draft, model=model, module_results={})

    def switchable(self, choice: Choice) -> OnnxDraft:
        """A graph in which the input SWITCH says which one layer is quantized, so that one load measures them all."""
        model, nodes = self._copy()
        switch = ir.val(SWITCH, ir.DataType.INT64, [])
        model.graph.inputs.append(switch)
        writer = Writer(model)
        for index, layer in enumerate(self.layers):
            node, form = nodes[layer], choice[layer]
            edit, plain, own = Edit(model, node), _alone(node), _alone(node)
            inner = own[0]
            if _has_ranges(layer, form):
                names = [str(each.name) for each in (operand(layer.node), activations.after_activation(layer.node))]
                given, made = (self._calibration.ranges[name] for name in names)
                inner.replace_input_with(0, writer.rounded(Edit(model, inner), operand(inner), "input", given))
                own.outputs[0] = writer.rounded(Edit(model, inner, is_after=True), own.outputs[0], "result", made)
            writer.write(layer, inner, self._scheme(layer, form))
            is_chosen = edit.add("Equal", switch, edit.constant(torch.tensor(index).numpy()), dtype=ir.DataType.BOOL)
            arms = {"then_branch": own, "else_branch": plain}
            results = edit.add_node("If", [is_chosen], arms, count=len(own.outputs)).outputs
            for old, new in zip(_results(node), results, strict=True):
                new.type = old.type
                edit.replace(old, new)
            # A further weight of the same node is switched inside the float arm.
            nodes |= {other: plain[0] for other in self.layers if nodes[other] is node}
        return dataclasses.replace(self._draft, model=model, module_results={})

    def _scheme(self, layer: Layer, form: Form) -> Scheme:
        if (layer, form) not in self._schemes:
            position = f"{self.layers.index(layer) + 1} of {counted(len(self.layers), 'layer')}"
            self._progress(f"quantizing: fitting {position} to {form}")
            self._schemes[layer, form] = schemes.fit(layer, form, self._calibration)
            release_pages()
        return self._schemes[layer, form]

    def _copy(self) -> tuple[ir.Model, dict[Layer, ir.Node]]:
        original = self._draft.model
        model = self._draft.copy().model
        copies = dict(zip(original.graph.all_nodes(), model.graph.all_nodes(), strict=True))
        return model, {layer: copies[layer.node] for layer in self.layers}


def _has_ranges(layer: Layer, form: Form) -> bool:
    return form is Form.STATIC and layer.kind is Kind.CONVOLUTION


def _results(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name]


def _alone(node: ir.Node) -> ir.Graph:
    """A branch that computes a copy of the node."""
    outputs = [ir.Value(name=value.name and f"{value.name}_in_arm", type=value.type) for value in node.outputs]
    copy = ir.Node(node.domain, node.op_type, node.inputs, node.attributes.values(), outputs=outputs, name=node.name)
    return ir.Graph([], [value for value in outputs if value.name], nodes=[copy], name="arm")
