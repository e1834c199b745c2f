"""The table of built-in passes. The recipe's schema, `freezecli passes`, the default order and the tuner read it.

A row names its code by module, so that reading the table imports no torch.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ByteSize, ConfigDict, Field


class Level(enum.StrEnum):
    """The kind of graph that a pass works on."""

    TORCHSCRIPT = "torchscript"
    PROGRAM = "program"
    ONNX = "onnx"


class Kind(enum.Enum):
    EXACT = enum.auto()  # runs by default, in the table's order
    FUSION = enum.auto()  # runs by default where the opset or the runtime has the operator; --tune times it first
    LOSSY = enum.auto()  # changes results, so only its own flag adds it, and the tolerance follows that flag
    TUNING = enum.auto()  # exact, but whether it helps depends on the device and the inputs


class Options(BaseModel):
    """A pass's keyword arguments."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class FoldOptions(Options):
    # Small results are always worth folding: a node in the graph takes about as much room.
    max_growth: Annotated[float | ByteSize, Field(union_mode="left_to_right")] = 1024


class PrecisionOptions(Options):
    dtype: str
    keep: list[str]
    attention: bool


@dataclass(frozen=True)
class Pass:
    name: str
    kind: Kind
    # For each level, the module below `freezecli` that has a function of the pass's name.
    modules: Mapping[Level, str]
    summary: str
    options: type[Options] = Options
    # For a tuning pass: an earlier one to try it with, if that one loses alone.
    partner: str | None = None
    # Its operator holds weights that --quantize cannot reach.
    hides_layers: bool = False

    @property
    def takes_editor(self) -> bool:
        """Whether one function serves several levels, which it does through an Editor."""
        return len(set(self.modules.values())) < len(self.modules)


def _shared(module: str) -> dict[Level, str]:
    return dict.fromkeys((Level.TORCHSCRIPT, Level.PROGRAM), f"passes.{module}")


def _for_each_format(torchscript: str, program: str) -> dict[Level, str]:
    return {
        Level.TORCHSCRIPT: f"formats.torchscript.freeze.passes.{torchscript}",
        Level.PROGRAM: f"formats.exported.passes.{program}",
    }


def _onnx(module: str) -> dict[Level, str]:
    return {Level.ONNX: f"formats.onnx.passes.{module}"}


_REMOVAL = _for_each_format("simplify", "removal")
_CONSTANTS = _for_each_format("constants", "constants")
_LAYERS = _for_each_format("layers", "layers")
# fmt: off
_ROWS = [
    Pass("remove_dropout", Kind.EXACT, _REMOVAL, "Remove dropout that is switched off."),
    Pass("remove_no_ops", Kind.EXACT, _REMOVAL, "Remove casts, detaches and checks that change nothing."),
    Pass("fold_constants", Kind.EXACT, _CONSTANTS,
         "Compute what depends on constants alone, unless the file would grow.", FoldOptions),
    Pass("fold_batch_norm", Kind.EXACT, _LAYERS, "Fold batch norm into the convolution or linear layer before it."),
    Pass("fold_arithmetic", Kind.EXACT, _LAYERS,
         "Fold a constant add, subtract, multiply or divide into the layer before it."),
    Pass("remove_dead_code", Kind.EXACT, _REMOVAL, "Remove work whose result nothing reads."),
    Pass("remove_onnx_no_ops", Kind.EXACT, _onnx("no_ops"),
         "Remove casts, slices and transposes that change nothing, and join those that follow each other."),
    Pass("simplify_shapes", Kind.EXACT, _onnx("shapes"),
         "Fold arithmetic on sizes, and remove reshapes and expansions that keep the shape."),
    Pass("fold_onnx_constants", Kind.EXACT, _onnx("constants"),
         "Compute what depends on constants alone, unless the file would grow.", FoldOptions),
    Pass("transpose_weights", Kind.EXACT, _onnx("weights"), "Store a linear layer's weight transposed, unless tied."),
    Pass("fold_onnx_batch_norm", Kind.EXACT, _onnx("batch_norm"), "Fold batch norm into the layer before it."),
    Pass("merge_duplicates", Kind.EXACT, _onnx("duplicates"), "Compute once what one function computes twice."),
    Pass("fuse_rotary", Kind.FUSION, _onnx("rotary"), "Apply rotary position embeddings in one operator."),
    Pass("fuse_attention", Kind.FUSION, _onnx("attention"), "Compute attention in one operator."),
    Pass("fuse_rms_norm", Kind.FUSION, _onnx("norms"), "Compute an RMS norm in one operator."),
    Pass("fuse_skip_norm", Kind.FUSION, _onnx("norms"), "Compute a residual sum and its norm in one operator."),
    Pass("fuse_gelu", Kind.FUSION, _onnx("gelu"), "Compute GELU in one operator."),
    Pass("fuse_experts", Kind.FUSION, _onnx("experts"), "With --runtime: compute a mixture's experts in one operator.",
         hides_layers=True),
    Pass("set_precision", Kind.LOSSY, _shared("precision"),
         "With --dtype: compute convolutions and matrix products in that precision.", PrecisionOptions),
    Pass("fold_padding", Kind.TUNING, _shared("convolutions"),
         "Let a convolution do the zero padding that comes before it."),
    Pass("channels_last", Kind.TUNING, _shared("convolutions"),
         "Keep convolutions' weights and results with the channels innermost."),
    Pass("fuse_conv_activation", Kind.TUNING, _shared("fusion"),
         "Compute a convolution, a residual sum and an activation in one call of oneDNN or cuDNN.",
         partner="channels_last"),
    Pass("merge_linears", Kind.TUNING, _shared("linears"), "Compute linear layers that read one input as one."),
    Pass("fuse_linear_activation", Kind.TUNING, _shared("linear_fusion"),
         "Compute a linear layer, and the activation after it, in one call of oneDNN.", partner="merge_linears"),
    Pass("reuse_memory", Kind.TUNING, _shared("reuse"),
         "Let an activation overwrite an input that nothing else reads."),
    Pass("pack_attention", Kind.TUNING, _onnx("packing"),
         "With --runtime: compute self-attention and its query, key and value layers in one operator.",
         hides_layers=True),
    Pass("avoid_skip_norm", Kind.TUNING, _onnx("norms"),
         "Keep onnxruntime from fusing a residual sum with its norm, which is slower on many CPUs."),
]
# fmt: on
PASSES = {row.name: row for row in _ROWS}
BUILT_IN_PASSES = [row.name for row in _ROWS if row.kind in (Kind.EXACT, Kind.FUSION)]
FUSION_PASSES = [row.name for row in _ROWS if row.kind is Kind.FUSION]
TUNING_PASSES = [row.name for row in _ROWS if row.kind is Kind.TUNING]
PRECISION_PASS = "set_precision"
