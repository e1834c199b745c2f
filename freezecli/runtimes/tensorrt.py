"""TensorRT's rules. It needs a GPU, so a file is held to what its ONNX parser documents, and is not run.

The facts are from the table of operators of onnx-tensorrt for TensorRT 10.15.
"""

from collections.abc import Callable

import onnx_ir as ir

from freezecli.runtimes.further import FurtherRuntime

Type = ir.DataType
NEWEST_OPSET = 24
MOST_TOP_K = 3839
FLOATS = frozenset({Type.FLOAT, Type.FLOAT16, Type.BFLOAT16})
NUMBERS = FLOATS | {Type.INT32, Type.INT64}
ANY = NUMBERS | {Type.BOOL}
# These exist only between quantizing and dequantizing.
QUANTIZED = frozenset({Type.INT8, Type.INT4, Type.FLOAT8E4M3FN, Type.FLOAT4E2M1})
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_OPERATORS_BY_TYPES = {
    frozenset({Type.BOOL}): "And Not Or Xor",
    frozenset({Type.FLOAT}): "STFT",
    frozenset({Type.FLOAT, Type.FLOAT16}): "DeformConv GridSample Mish NonMaxSuppression NonZero RoiAlign",
    FLOATS: """
        Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh Erf Exp Log Sqrt Reciprocal Ceil Floor Round Clip
        Celu Elu HardSigmoid HardSwish Hardmax LeakyRelu PRelu Selu Sigmoid Softplus Softsign ThresholdedRelu
        Softmax LogSoftmax Attention RotaryEmbedding Conv ConvTranspose Einsum Gemm MatMul GRU LSTM RNN Scan
        AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool Resize Upsample CumSum Dropout IsInf
        BatchNormalization GroupNormalization InstanceNormalization LayerNormalization LpNormalization LRN
        MeanVarianceNormalization RMSNormalization QuantizeLinear
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    """,
    FLOATS | {Type.INT32}: "TensorScatter",
    NUMBERS: """
        Abs Neg Sign Add Sub Mul Div Mod Pow Max Min Mean Sum Relu Gelu Shrink Range ArgMax ArgMin TopK IsNaN
        Equal Greater GreaterOrEqual Less LessOrEqual DepthToSpace SpaceToDepth Pad Scatter ScatterElements ScatterND
        BlackmanWindow HammingWindow HannWindow
    """
    + " ".join(f"Reduce{name}" for name in REDUCTIONS.split()),
    ANY: """
        Concat ConstantOfShape Expand EyeLike Flatten Gather GatherElements GatherND Identity If Loop OneHot Reshape
        ReverseSequence Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where
    """,
    ANY | {Type.UINT8}: "Cast CastLike",
    ANY | QUANTIZED: "Constant",
    QUANTIZED: "DequantizeLinear",
}
# For each operator, the types that the values which it works on may have.
TYPES = {name: types for types, names in _OPERATORS_BY_TYPES.items() for name in names.split()}
# The operands that must be known when the engine is built, by position.
CONSTANT_OPERANDS = {
    **{f"Reduce{name}": (1,) for name in REDUCTIONS.split()},
    **dict.fromkeys(("CumSum", "OneHot", "Squeeze", "Unsqueeze"), (1,)),
    "STFT": (1, 2),
}
ONE_RESULT_ONLY = ("Attention", "LayerNormalization", "MaxPool")
# The values that an attribute may have, beside being left out.
SETTINGS: dict[str, dict[str, tuple[object, ...]]] = {
    "Attention": {"qk_matmul_output_mode": (0,), "softcap": (0.0,)},
    "LSTM": {"input_forget": (0,), "layout": (0,)},
    "Resize": {
        "antialias": (0,),
        "mode": ("nearest", "linear"),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": (
            *("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
        ),
    },
    "ScatterND": {"reduction": ("none",)},
    "TopK": {"sorted": (1,)},
}


class TensorRt(FurtherRuntime):
    reads_functions = True
    why_not_run = "it needs a GPU, so the file was only held to its documented operators and types"
    only_dequantizes = True

    def is_installed(self) -> bool:
        return True

    def version(self) -> str:
        return "10.15"

    def objection(self, node: ir.Node) -> str | None:
        if node.domain or node.op_type not in TYPES:
            return "it has no such operator"
        if node.graph is not None and node.graph.opset_imports.get("", 0) > NEWEST_OPSET:
            return f"it reads opsets up to {NEWEST_OPSET}"
        rules = [_types, _constant_operands, _settings, _results, *OWN_RULES.get(node.op_type, ())]
        return next(filter(None, (rule(node) for rule in rules)), None)


def _types(node: ir.Node) -> str | None:
    allowed = TYPES[node.op_type]
    if node.op_type in ("Cast", "CastLike"):
        values = [node.inputs[0], *node.outputs]
    elif node.op_type in ("Constant", "ConstantOfShape", "If", "Loop", "Where") or not node.inputs:
        values = list(node.outputs)
    else:
        values = [node.inputs[0]]
    for value in values:
        if value is not None and value.dtype is not None and value.dtype not in allowed:
            return f"it does not take {value.dtype.numpy().name} there"
    return None


def _constant_operands(node: ir.Node) -> str | None:
    for position in CONSTANT_OPERANDS.get(node.op_type, ()):
        value = _operand(node, position)
        if value is not None and ir.convenience.get_const_tensor(value) is None:
            return f"operand {position + 1} must be a constant"
    return None


def _settings(node: ir.Node) -> str | None:
    for name, allowed in SETTINGS.get(node.op_type, {}).items():
        if name in node.attributes and node.attributes[name].value not in allowed:
            return f"it does not take {name}={node.attributes[name].value}"
    return None


def _results(node: ir.Node) -> str | None:
    if node.op_type in ONE_RESULT_ONLY and any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return "it gives only the first result"
    return None


def _pooling(node: ir.Node) -> str | None:
    if len(node.attributes["kernel_shape"].as_ints()) not in (2, 3):
        return "it pools over two or three axes only"
    if set(node.attributes.get_ints("dilations", [1])) != {1}:
        return "it does not pool with dilations"
    return None


def _four_axes(node: ir.Node) -> str | None:
    operands = node.inputs[:4] if node.op_type == "Attention" else node.inputs[:1]
    if any(value is not None and value.shape is not None and len(value.shape) != 4 for value in operands):
        return "its operands must have four axes"
    return None


def _no_cache(node: ir.Node) -> str | None:
    return "it takes no cache and no lengths" if any(node.inputs[4:]) else None


def _top_k(node: ir.Node) -> str | None:
    count = _constant(node, 1)
    if count is not None and count.numpy().max() > MOST_TOP_K:
        return f"it selects at most {MOST_TOP_K} values"
    return None


def _symmetric(node: ir.Node) -> str | None:
    zero_point = _operand(node, 2)
    if zero_point is None:
        is_unsigned = node.op_type == "QuantizeLinear" and not node.attributes.get_int("output_dtype")
        return "it quantizes to signed types only" if is_unsigned else None
    if zero_point.dtype is not None and zero_point.dtype not in QUANTIZED:
        return "it quantizes to signed types only"
    known = _constant(node, 2)
    return "the zero point must be 0" if known is None or known.numpy().astype(int).any() else None


def _arms_alike(node: ir.Node) -> str | None:
    arms = [node.attributes[name].as_graph().outputs for name in ("then_branch", "else_branch")]
    for first, second in zip(*arms, strict=True):
        if first.shape is not None and second.shape is not None and len(first.shape) != len(second.shape):
            return "the results of its two arms must have one rank"
    return None


def _operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _constant(node: ir.Node, position: int) -> ir.TensorProtocol | None:
    value = _operand(node, position)
    return None if value is None else ir.convenience.get_const_tensor(value)


OWN_RULES: dict[str, list[Callable[[ir.Node], str | None]]] = {
    "Attention": [_four_axes, _no_cache],
    "AveragePool": [_pooling],
    "DequantizeLinear": [_symmetric],
    "GridSample": [_four_axes],
    "If": [_arms_alike],
    "LpPool": [_pooling],
    "MaxPool": [_pooling],
    "QuantizeLinear": [_symmetric],
    "TopK": [_top_k],
}
