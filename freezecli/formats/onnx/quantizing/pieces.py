"""Run a graph piece by piece, on all samples, so that only one piece's weights and statistics are in memory."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy
import onnx_ir as ir
import torch
from torch import Tensor

from freezecli.core.model import Sample
from freezecli.formats.onnx import files
from freezecli.formats.onnx.copying import Copier, with_nested
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.passes.reading import Array
from freezecli.formats.onnx.quantizing.layers import Layer, as_tensor
from freezecli.formats.onnx.quantizing.shelving import shelved
from freezecli.formats.onnx.running import sessions
from freezecli.formats.onnx.tidy import tidy
from freezecli.formats.onnx.translating.model import NEXT_STATE, STATE

# Of a piece's weights, and of the rows that calibration keeps for its layers.
MOST_PIECE_BYTES = 192 << 20
MOST_ROWS = 4096
# A float weight of this size is fed to the session. As a constant, it would be copied several times.
SMALLEST_FED_BYTES = 16 << 10
# Each piece repeats these where they read constants alone, since each sample would carry the same large result.
REPEATED = ("Constant", "Transpose", "Cast")

# A sample's values, by name. Each is a tensor or, for a sequence, a list of arrays.
Values: TypeAlias = dict[str, Any]


@dataclass(eq=False)
class Piece:
    nodes: list[ir.Node] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    # Of the wanted values, those that it computes or its layers read.
    watched: list[ir.Value] = field(default_factory=list)
    # All that later pieces need of this one and of earlier ones.
    carried: list[ir.Value] = field(default_factory=list)


def cut(model: ir.Model, layers: Sequence[Layer], wanted: Collection[ir.Value]) -> list[Piece]:
    """Nodes that no wanted value depends on are left out."""
    pieces = _in_pieces(model.graph, layers)
    needed: dict[ir.Value, None] = {}
    for piece in reversed(pieces):
        candidates = [value for node in piece.nodes for value in node.outputs]
        candidates += [value for layer in piece.layers for value in layer.watched]
        if piece is pieces[0]:
            candidates += [value for value in wanted if value.producer() is None]
        piece.watched = [value for value in dict.fromkeys(candidates) if value in wanted]
        piece.carried = list(needed)
        piece.nodes, needed = _computing(piece.nodes, [*piece.watched, *piece.carried])
    return pieces


def _in_pieces(graph: ir.Graph, layers: Sequence[Layer]) -> list[Piece]:
    by_node: dict[ir.Node, list[Layer]] = {}
    for layer in layers:
        by_node.setdefault(layer.node, []).append(layer)
    pieces = [Piece()]
    watched: set[ir.Value] = set()
    size = 0
    for node in graph:
        own = [layer for inner in with_nested([node]) for layer in by_node.get(inner, ())]
        # Layers that read one input stay together, since they are fitted together.
        starts_group = any(not layer.watched or layer.watched[0] not in watched for layer in own)
        rows = sum(MOST_ROWS * layer.width for layer in own if layer.watched and starts_group)
        added = torch.float32.itemsize * (rows + sum(layer.size for layer in own))
        if starts_group and size and size + added > MOST_PIECE_BYTES:
            pieces.append(Piece())
            watched.clear()
            size = 0
        size += added
        watched.update(value for layer in own for value in layer.watched)
        pieces[-1].nodes.append(node)
        pieces[-1].layers += own
    return pieces


def _computing(nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> tuple[list[ir.Node], dict[ir.Value, None]]:
    """The nodes that the results depend on, after the repeated ones that they read, and what comes from outside."""
    needed = dict.fromkeys(results)
    used = []
    for node in reversed(nodes):
        if any(value in needed for value in node.outputs) and not _is_constant(node.outputs[0]):
            used.append(node)
            needed.update(dict.fromkeys(_read_by(node)))
            for value in node.outputs:
                needed.pop(value, None)
    repeated = {node: None for value in needed if _is_constant(value) for node in _making(value)}
    return [*repeated, *reversed(used)], {value: None for value in needed if not _is_constant(value)}


def _read_by(node: ir.Node) -> Iterator[ir.Value]:
    """With what its bodies read from outside."""
    for inner in with_nested([node]):
        for value in inner.inputs:
            if value is not None and value.graph is node.graph:
                yield value


def _is_constant(value: ir.Value) -> bool:
    node = value.producer()
    if node is None:
        return value.is_initializer() and not value.is_graph_input()
    return node.op_type in REPEATED and not node.domain and all(map(_is_constant, _read_by(node)))


def _making(constant: ir.Value) -> list[ir.Node]:
    node = constant.producer()
    if node is None:
        return []
    return [*(earlier for value in _read_by(node) for earlier in _making(value)), node]


def extract(model: ir.Model, piece: Piece) -> tuple[ir.Model, dict[ir.Node, ir.Node]]:
    """The piece as a model, with the copy of each node. It shares the weights, and values keep their names."""
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports), name="piece")

    def copy_of(value: ir.Value) -> ir.Value:
        if value not in copier.values:
            copy = copier.values[value] = ir.Value(name=value.name, type=value.type)
            if _is_constant(value):
                copy.const_value = value.const_value
                graph.register_initializer(copy)
            else:
                graph.inputs.append(copy)
        return copier.values[value]

    copier = Copier(lambda node, position: copy_of(node.inputs[position]))  # type: ignore[arg-type]
    graph.extend([copier.node(node) for node in piece.nodes])
    computed = {value for node in piece.nodes for value in node.outputs}
    for value in dict.fromkeys([*piece.watched, *piece.carried]):
        if value in computed:
            graph.outputs.append(copier.values[value])
        elif _is_constant(value):
            graph.outputs.append(copy_of(value))
    part = ir.Model(graph, ir_version=files.lowest_ir_version(model))
    part.meta.update(model.meta)
    return part, dict(zip(with_nested(piece.nodes), graph.all_nodes(), strict=True))


def float_weights(piece: Piece) -> dict[str, Array]:
    """Those to feed, by name. One that is mapped in the layout that the graph reads is not copied."""
    weights = {}
    for value in dict.fromkeys(value for node in piece.nodes for value in _read_by(node)):
        tensor = value.const_value if value.is_initializer() and _is_constant(value) else None
        if tensor is not None and tensor.dtype is ir.DataType.FLOAT and tensor.nbytes >= SMALLEST_FED_BYTES:
            weights[str(value.name)] = as_tensor(value).contiguous().numpy()
    return weights


class OpenPiece:
    """The session is opened at the first call, whose values tell the types that the graph does not note."""

    def __init__(self, model: ir.Model, weights: Mapping[str, Array]) -> None:
        """`weights` are those of `float_weights`, which several sessions of a piece may share."""
        tidy(model)
        self._model = model
        self._inputs = [value for value in model.graph.inputs if value.uses()]
        self._weights = {}
        model.graph.inputs[:] = self._inputs
        for name, value in list(model.graph.initializers.items()):
            if name in weights and not value.is_graph_output():
                self._weights[name] = weights[name]
                del model.graph.initializers[name]
                value.const_value = None
                value.dtype = ir.DataType.FLOAT
                value.shape = ir.Shape(weights[name].shape)
                model.graph.inputs.append(value)
        self._session: Any = None

    def call(self, values: Values) -> Values:
        names = [str(value.name) for value in self._model.graph.outputs]
        if not names:
            return {}
        feeds = {str(value.name): values[str(value.name)] for value in self._inputs}
        if self._session is None:
            for value in self._inputs:
                value.type = _type_of(feeds[str(value.name)], value)
            self._session = sessions.piece_session(self._model)
        if any(isinstance(value.type, ir.SequenceType) for value in self._inputs) or self._gives_sequences():
            arrays = {name: _as_fed(value) for name, value in feeds.items()}
            results = map(_as_carried, self._session.run(None, arrays | self._weights))
            return dict(zip(names, results, strict=True))
        return dict(zip(names, sessions.prepared(self._session, feeds | self._weights)(), strict=True))

    def _gives_sequences(self) -> bool:
        return any(output.type.startswith("seq") for output in self._session.get_outputs())


def _type_of(given: Any, value: ir.Value) -> ir.TypeProtocol:
    if isinstance(given, Tensor):
        return ir.TensorType(ir.tensor(given.new_empty(0)).dtype)
    if isinstance(value.type, ir.SequenceType):
        return value.type
    return ir.SequenceType(ir.TensorType(ir.tensor(given[0]).dtype))


def _as_fed(value: Any) -> Any:
    return value if isinstance(value, list) else sessions.as_array(value)


def _as_carried(result: Any) -> Any:
    return result if isinstance(result, list) else torch.from_numpy(numpy.asarray(result))


class Passage:
    """Some samples on their way through the pieces. What they carry from one to the next waits on disk."""

    def __init__(self, samples: Iterable[Values], folder: Path) -> None:
        self._samples = list(samples)
        self._folder = folder

    def fork(self) -> "Passage":
        return Passage(self._samples, self._folder)

    def through(self, piece: Piece, opened: OpenPiece) -> Iterator[Values]:
        """Yields each sample's values, among them the watched ones."""
        for index, earlier in enumerate(self._samples):
            results = opened.call(earlier)
            carried = {}
            for name in (str(value.name) for value in piece.carried):
                carried[name] = earlier[name] if name in earlier else self.on_disk(results[name])
            self._samples[index] = carried
            yield earlier | results

    def on_disk(self, value: Any) -> Any:
        return shelved(value, self._folder) if isinstance(value, Tensor) else value


def as_inputs(draft: OnnxDraft, samples: Iterable[Sample]) -> Iterator[Values]:
    """A value for each input of the graph. Each sample starts from the state that the one before has left."""
    state = dict(draft.state)
    runner = dataclasses.replace(draft, state={}).runner() if state else None
    for sample in samples:
        values = {}
        for value in draft.model.graph.inputs:
            name = str(value.name)
            given = (sample | state).get(name, value.const_value)
            if given is not None:
                tensor = given.cpu() if isinstance(given, Tensor) else torch.tensor(numpy.asarray(given))
                values[name] = shelved(tensor.detach(), draft.scratch)
        yield values
        if runner is not None:
            results = runner.call("forward", sample | state).values
            state = {name: results[NEXT_STATE + name.removeprefix(STATE)] for name in state}
