"""A flat ONNX file as the source of a job. Its modules are read from node metadata or node names."""

import ast
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes import common
from onnx_ir.tensor_adapters import to_torch_dtype

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format, state_path
from freezecli.base.names import join
from freezecli.core.model import CACHE_INPUT, ONNXRUNTIME, Argument, Decoder, FreeAxes, Hints, Runner
from freezecli.formats.exported.graph.nodes import ModuleCall
from freezecli.formats.onnx.files import OWN_IR_VERSION, read_state, summarize, weight_bytes
from freezecli.formats.onnx.loading import as_torch, load_model
from freezecli.formats.onnx.passes.editing import Edit
from freezecli.formats.onnx.passes.reading import operator_of, rank_of
from freezecli.formats.onnx.running.randomness import Randomness, RandomRunner
from freezecli.formats.onnx.running.runner import OnnxRunner
from freezecli.formats.onnx.tidy import tidy
from freezecli.formats.onnx.translating.model import IR_VERSION, LARGEST_LITERAL
from freezecli.report.data import Summary
from freezecli.verify.inputs.samples import axis_symbol

# Sizes to try for the free axes of an input: the first, then the others.
EXAMPLE_SIZES = ((2, 8), (2, 32), (1, 224), (1, 16000), (1, 1))
IMAGE_SIZES = (2, 224)
# Key in the metadata of a model whose shapes come from ONNX's inference, which a simpler graph lets go further.
HAS_INFERRED_SHAPES = "has_inferred_shapes"
Scope = tuple[ModuleCall, ...]


class OnnxSource:
    format = Format.ONNX
    engine = ONNXRUNTIME
    maps_its_loads = False

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path = path
        self.device = device
        self.model = self.load()
        self.state = read_state(path, (each.name for each in self.model.graph.inputs))
        self.files = [path, *self._data_files, *([state_path(path)] if self.state else [])]
        self._randomness = Randomness(self.model)
        graph = self.model.graph
        self.decoder = _decoder(graph)
        self._inputs = [each for each in graph.inputs if not each.is_initializer() and each.name not in self.state]

    def load(self) -> ir.Model:
        model, self._data_files = load_model(self.path)
        return model

    def signature(self, method: str) -> list[Argument] | None:
        arguments = [
            Argument(str(each.name), "tensor", dtype=_dtype(each), shape=_shape(each)) for each in self._inputs
        ]
        return arguments if method == "forward" else None

    def hints(self, method: str) -> Hints:
        free_axes: FreeAxes = {}
        candidates = {}
        for value in self._inputs:
            name, shape = str(value.name), _shape(value) or ()
            free_axes[name] = {axis: size for axis, size in enumerate(shape) if not isinstance(size, int)}
            is_image = len(shape) == 4 and isinstance(shape[1], int)
            examples = (IMAGE_SIZES, *EXAMPLE_SIZES) if is_image else EXAMPLE_SIZES
            candidates[name] = [(_example_shape(shape, *sizes), _dtype(value)) for sizes in examples]
        return Hints(free_axes=free_axes, candidates=candidates, without_noise=self._randomness.without_noise)

    def runner(self) -> Runner:
        runner = OnnxRunner(self.path, self.device)
        return RandomRunner(runner, self._randomness) if self._randomness.has_draws else runner

    reference = runner

    def checker(self) -> None:
        return None

    def weights(self) -> dict[str, torch.Tensor]:
        tensors = {name: value.const_value for name, value in self.model.graph.initializers.items()}
        return {
            name: as_torch(each)
            for name, each in tensors.items()
            if each is not None and each.dtype is not ir.DataType.STRING
        }

    def weight_bytes(self) -> dict[str, int]:
        return weight_bytes(self.model.graph)

    def summary(self) -> Summary:
        return summarize(self.model)

    def module_classes(self) -> dict[str, str]:
        return {call.path: call.cls for _, scope in scopes_in(self.model) for call in scope or ()}

    def check_mode(self, warn: Callable[[str], None]) -> None:
        """An ONNX file has no training mode to leave."""


def _decoder(graph: ir.Graph) -> Decoder | None:
    """By the custom among exporters, each `past_key_values.NAME` comes back as `present.NAME`."""
    inputs = {value.name for value in graph.inputs}
    cache_outputs = set()
    for value in graph.outputs:
        head, _, rest = str(value.name).partition(".")
        if head == "present" and CACHE_INPUT + rest in inputs:
            cache_outputs.add(str(value.name))
    if not cache_outputs:
        return None
    return Decoder(frozenset(cache_outputs))


def _dtype(value: ir.Value) -> torch.dtype:
    if not isinstance(value.type, ir.TensorType) or value.dtype is ir.DataType.STRING:
        raise UsageError(f"input '{value.name}' is not a tensor of numbers", "Only such inputs can be verified.")
    return to_torch_dtype(value.type.dtype)


def _shape(value: ir.Value) -> tuple[int | sympy.Expr, ...] | None:
    if value.shape is None:
        return None
    sizes = []
    for axis, size in enumerate(value.shape):
        if isinstance(size, int):
            sizes.append(size)
        else:
            sizes.append(sympy.Symbol(size.value) if size.value else axis_symbol(str(value.name), axis))
    return tuple(sizes)


def _example_shape(shape: tuple[int | sympy.Expr, ...], first: int, others: int) -> tuple[int, ...]:
    examples = [first] + [others] * (len(shape) - 1)
    return tuple(size if isinstance(size, int) else examples[axis] for axis, size in enumerate(shape))


def prepare(model: ir.Model) -> None:
    """Note on each node the module calls that it lies in, as translation would have, and drop the exporter's notes."""
    common.IdentityEliminationPass()(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    common.RemoveUnusedNodesPass()(model)
    infer_shapes_anew(model)
    while _give_signals_three_axes(model):
        infer_shapes(model)
    model.meta[OWN_IR_VERSION] = model.ir_version
    model.ir_version = max(model.ir_version, IR_VERSION)
    for value in model.graph.initializers.values():
        value.meta["is_literal"] = looks_literal(value)
    sizes: set[ir.Value | None] = set()
    for node, scope in scopes_in(model):
        operands = [value for value in node.inputs if value is not None and not is_literal(value)]
        if node.op_type == "Shape" or (operands and sizes.issuperset(operands) and node.op_type in SIZE_OPERATORS):
            sizes.update(node.outputs)
            scope = None
        node.meta["scope"] = scope
        node.doc_string = None
        for key in [key for key in node.metadata_props if key == "namespace" or key.startswith("pkg.torch.")]:
            del node.metadata_props[key]


def _give_signals_three_axes(model: ir.Model) -> int:
    """torch's exporters give STFT a real signal without its last axis. onnxruntime takes that, but ONNX does not."""
    mended = 0
    for node in list(model.graph.all_nodes()):
        if operator_of(node) == "STFT" and rank_of(node.inputs[0]) == 2:
            node.replace_input_with(0, Edit(model, node).add("Unsqueeze", node.inputs[0], [-1]))
            mended += 1
    return mended


def infer_shapes_anew(model: ir.Model) -> None:
    """Shapes that a file notes for its inner values are often stale, as after its batch axis was freed by hand."""
    for value in (value for node in model.graph.all_nodes() for value in node.outputs if not value.is_graph_output()):
        value.shape = None
    infer_shapes(model)


def infer_shapes(model: ir.Model) -> None:
    tidy(model)  # the library finds values by name
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    model.meta[HAS_INFERRED_SHAPES] = True


SIZE_OPERATORS = {"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Concat", "Cast", "Add", "Sub", "Mul", "Div"}


def looks_literal(initializer: ir.Value) -> bool:
    """Whether it is a small constant rather than a weight, which has a module's path in its name."""
    is_small = initializer.const_value is not None and initializer.const_value.size <= LARGEST_LITERAL
    return is_small and "." not in str(initializer.name) and not initializer.is_graph_input()


def is_literal(value: ir.Value) -> bool:
    producer = value.producer()
    if producer is None:
        return bool(value.meta.get("is_literal"))
    return producer.op_type == "Constant" and not producer.domain


def scopes_in(model: ir.Model) -> Iterator[tuple[ir.Node, Scope | None]]:
    nodes = list(model.graph.all_nodes())
    weights = {str(name) for name in model.graph.initializers}
    folders = {(node.name or "").rpartition("/")[0] for node in nodes}
    for node in nodes:
        if "pkg.torch.onnx.name_scopes" in node.metadata_props:
            yield node, _scope_from_metadata(node)
        else:
            yield node, _scope_from_name(node.name or "", folders, weights)


def _scope_from_metadata(node: ir.Node) -> Scope | None:
    """Read the lists that torch's exporter notes on a node. The last entry of each is the operator."""
    try:
        paths = ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[:-1]
        classes = ast.literal_eval(node.metadata_props["pkg.torch.onnx.class_hierarchy"])[:-1]
        if not paths:
            return None
        return tuple(ModuleCall(path, path, cls) for path, cls in zip(paths, classes, strict=True) if path)
    except (KeyError, ValueError, SyntaxError):
        return None


def _scope_from_name(name: str, folders: set[str], weights: set[str]) -> Scope | None:
    """The TorchScript exporter writes `/blocks/blocks.0/fc/Gemm`, and `/fc_1/Gemm` for a second call. No classes."""
    if not name.startswith("/"):
        return None
    scope: list[ModuleCall] = []
    folder = path = previous = ""
    for part in name.split("/")[1:-1]:
        first_call = re.sub(r"_\d+$", "", part)
        owner = path.removesuffix(previous).rstrip(".") if previous and part.startswith(previous + ".") else path
        has_own_weights = first_call == part or any(weight.startswith(join(owner, part) + ".") for weight in weights)
        is_repeat = not has_own_weights and any(f"{each}/".startswith(f"{folder}/{first_call}/") for each in folders)
        previous = first_call if is_repeat else part
        folder, path = f"{folder}/{part}", join(owner, previous)
        scope.append(ModuleCall(folder, path, ""))
    return tuple(scope)
