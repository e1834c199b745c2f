"""Sources in bfloat16 and float16, whose files keep those types at their inputs and outputs."""

import numpy
import onnx
import pytest
import torch
from torch import nn

import freezecli
from freezecli.formats.onnx.running.runner import OnnxRunner
from tests.formats.onnx.transformers_by_hand import Decoder, tokens
from tests.formats.onnx.translating.test_faithful import Running
from tests.support import X, rand, save

TYPES = {torch.bfloat16: onnx.TensorProto.BFLOAT16, torch.float16: onnx.TensorProto.FLOAT16}


def answer(tmp_path, **sample):
    [result] = OnnxRunner(tmp_path / "model.onnx", torch.device("cpu")).call("forward", sample).values.values()
    return result


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("kind", ["trace", "export"])
def test_inputs_outputs_and_weights_keep_their_type(kind, dtype, tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8)).to(dtype).eval()
    x = rand(2, 3, 16, seed=2).to(dtype)

    report = freezecli.export_onnx(save(model, kind, [rand(2, 3, 16).to(dtype)]))

    graph = onnx.load("model.onnx").graph
    types = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    assert types == {each.data_type for each in graph.initializer if len(each.dims) == 2} == {TYPES[dtype]}
    assert (report.verification.status, report.verification.operators.unchecked) == ("passed", [])
    torch.testing.assert_close(answer(tmp_path, input=x), model(x), rtol=0.03, atol=0.02)


@pytest.mark.parametrize("options", [{"functions": ["DecoderLayer"]}, {"quantize": "int8"}], ids=["functions", "int8"])
def test_a_decoder_in_bfloat16(options, tmp_path):
    model = Decoder().bfloat16().eval()
    (tmp_path / "real").mkdir()
    for seed in range(24):
        numpy.savez(f"real/{seed}.npz", ids=tokens(2, 5, seed=seed))

    report = freezecli.export_onnx(save(model, "export", [tokens(2, 5)]), data="real", **options)

    unseen = tokens(2, 5, padding=2, seed=3)
    assert torch.cosine_similarity(answer(tmp_path, ids=unseen).float(), model(unseen).float(), dim=-1).min() > 0.99
    assert len(report.functions) == len(options.get("functions", ()))


def test_state_in_bfloat16_is_kept_in_float32():
    report = freezecli.export_onnx(save(Running().bfloat16().eval(), "export", [X.bfloat16()]))

    assert report.verification.status == "passed"
    assert onnx.load("model.onnx").graph.input[-1].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
