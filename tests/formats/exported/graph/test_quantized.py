"""Quantized sources go to standard quantized ONNX, and freeze."""

import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.fx import _decomposed  # noqa: F401 (it registers the operators)

import freezecli
from freezecli import UnsupportedError
from tests.support import IMAGE, Function, input_options, load, rand, run_job, save


def calibrated():
    layers = nn.Sequential(
        quantization.QuantStub(),
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 6)),
        quantization.DeQuantStub(),
    ).eval()
    layers.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    layers = quantization.prepare(quantization.fuse_modules(layers, ["1", "2"]))
    layers(rand(32, 3, 6, 6))
    return quantization.convert(layers)


def dynamic(*layers):
    return quantization.quantize_dynamic(nn.Sequential(*layers).eval(), {nn.Linear, nn.LSTM, nn.GRU})


def exported(model, kind, example):
    """The file, with a free first axis, and the operators in it."""
    options = input_options(model, [[example]], {0: "batch"})
    report = freezecli.export_onnx(save(model, kind, [example]), **options)
    graph = onnx.load(report.output.path).graph
    assert report.verification.status == "passed"
    assert {node.domain for node in graph.node} == {""}
    return load(report.output.path), {node.op_type for node in graph.node}


@pytest.mark.parametrize("kind", ["script", "trace"])
def test_a_static_model_is_within_one_step(kind):
    model, unseen = calibrated(), rand(5, 3, 6, 6, seed=2)

    written, operators = exported(model, kind, IMAGE)

    assert {"QuantizeLinear", "DequantizeLinear"} <= operators
    torch.testing.assert_close(written(unseen)[0], model(unseen), rtol=0, atol=1.01 * model[5].scale)


def test_dynamic_linear_layers_keep_their_integer_weights():
    model, unseen = dynamic(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), rand(7, 16, seed=2)

    written, operators = exported(model, "script", rand(3, 16))

    assert "MatMulInteger" in operators
    torch.testing.assert_close(written(unseen)[0], model(unseen), rtol=0, atol=0.01)


class Steps(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = dynamic(layer)[0]

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_dynamic_recurrent_layers(layer):
    model, unseen = Steps(layer(8, 6)).eval(), rand(9, 2, 8, seed=2)

    written, _ = exported(model, "script", rand(4, 2, 8))

    torch.testing.assert_close(written(unseen)[0], model(unseen), rtol=0, atol=0.02)


def decomposed(x):
    operators, grid = torch.ops.quantized_decomposed, (0.05, 3, -128, 127, torch.int8)
    per_row = (torch.tensor([0.1, 0.02]), torch.tensor([0, 0]), 0, -127, 127, torch.int8)
    whole = operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *grid), *grid)
    return whole, operators.dequantize_per_channel(operators.quantize_per_channel(x, *per_row), *per_row)


def faked(x):
    return torch.fake_quantize_per_tensor_affine(x, 0.1, 4, 0, 15)


@pytest.mark.parametrize("job", ["onnx", "freeze"])
@pytest.mark.parametrize("function", [decomposed, faked])
def test_rounding_operators_of_an_exported_program(function, job):
    run_job(job, Function(function), "export", rand(2, 9), unseen=[(rand(2, 9, seed=2) * 5,)])


@pytest.mark.parametrize("kind", ["script", "trace"])
def test_a_static_model_freezes_exactly(kind):
    run_job("freeze", calibrated(), kind, IMAGE, unseen=[(rand(2, 3, 6, 6, seed=2),)])


def test_convert_says_why_it_cannot_take_one():
    with pytest.raises(UnsupportedError, match="quantized"):
        run_job("convert", calibrated(), "trace", IMAGE)
