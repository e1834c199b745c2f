"""Files that are held to TensorRT's documented rules. They are run in onnxruntime only."""

import json
from pathlib import Path

import onnx_ir as ir
import pytest
import torch.nn.functional as F
from torch import nn

from freezecli import UsageError, VerificationError
from tests.formats.onnx.transformers_by_hand import FREE, Decoder, tokens
from tests.jobs.quantizing.test_quantizing import cosine, perceptron, quantized
from tests.support import Function, X, cli, rand, run_job, save


def test_a_file_for_tensorrt_keeps_to_its_operators_and_says_that_it_was_not_run():
    def function(x):
        return F.avg_pool1d(x[None], 2), (x > 0).cumsum(1)

    result = cli("export-onnx", save(Function(function), "export", (X,)), "--runtime", "tensorrt", "--report", "r.json")

    assert "VERIFIED" in result.stdout and "NOT RUN in tensorrt" in " ".join(result.stdout.split())
    record = json.loads(Path("r.json").read_text())["runtimes"][-1]
    assert record["status"] == "not_run"
    assert record["swaps"] == ["AveragePool with a second axis", "CumSum in float32"]
    with pytest.raises(VerificationError, match=r"tensorrt does not support `aten::__xor__`.*no such operator"):
        run_job("onnx", Function(lambda x: x ^ 5), "export", X.long(), runtime="tensorrt")


def assert_signed_pairs_only(path="model.onnx"):
    graph = ir.load(path).graph
    narrow = [value for value in graph.initializers.values() if value.dtype.itemsize == 1]
    assert {value.dtype for value in narrow} == {ir.DataType.INT8}
    assert {node.op_type for value in narrow for node in value.consumers()} == {"QuantizeLinear", "DequantizeLinear"}
    for node in graph:
        if node.op_type.endswith("uantizeLinear"):
            scale, zero = (value.const_value.numpy() for value in node.inputs[1:])
            assert (scale > 0).all() and zero.dtype == "int8" and not zero.any()


@pytest.mark.parametrize("mode", ["int8", pytest.param("int8-static", marks=pytest.mark.slow)])
def test_linear_layers_and_a_tied_embedding_are_quantized_in_signed_int8(mode):
    model = Decoder()

    report = quantized(model, tokens(8, 12), mode, FREE, runtime="tensorrt")

    assert report.quantization.layers[mode] >= 12
    assert_signed_pairs_only()
    assert cosine(model, tokens(3, 20, padding=2, seed=5)) > 0.99


def test_convolutions_are_quantized_in_signed_int8():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3), nn.ConvTranspose2d(16, 8, 2)]
    model = nn.Sequential(*layers, nn.Flatten())

    report = quantized(model, rand(16, 3, 12, 12), "int8-static", {0: "batch"}, runtime="tensorrt")

    assert report.quantization.layers["int8-static"] == 2
    assert_signed_pairs_only()
    assert cosine(model, rand(3, 3, 12, 12, seed=5)) > 0.99


def test_int4_is_refused_before_any_work():
    with pytest.raises(UsageError, match="int4 cannot go with --runtime tensorrt"):
        quantized(perceptron(64, 64), rand(8, 64), "int4", runtime="tensorrt")
