"""--dtype: what is computed in half precision, what is not, and what happens on overflow."""

import copy
from pathlib import Path

import onnx
import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import freezecli
from tests.cli.test_errors import refusal
from tests.formats.onnx.translating.test_faithful import Running
from tests.support import IMAGE, JOBS, KINDS, Net, X, cli, input_options, load, rand, save, trained

ERRORS = {"float16": 1e-2, "bfloat16": 8e-2, "float32": 1e-2}


def cast(job, model, kind, *inputs, dtype="float16", **options):
    path = save(model, kind, inputs)
    report = JOBS[job](path, dtype=dtype, **input_options(model, [inputs]), **options)
    written, eager = load(report.output.path), copy.deepcopy(model)
    with torch.no_grad():
        for _ in range(3):
            actual, expected = written(*inputs), eager(*inputs)
            actual = actual[0] if job == "onnx" else actual
            torch.testing.assert_close(actual, expected, rtol=0, atol=ERRORS[dtype] * float(expected.abs().max()))
    assert (report.verification.status, report.verification.dtype) == ("passed", dtype)
    return report


class Dtypes(TorchDispatchMode):
    """The dtypes that each kernel returned."""

    def __init__(self, path, *inputs):
        super().__init__()
        self.seen = {}
        model = load(path)
        with self, torch.no_grad():
            model(*inputs)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        self.seen.setdefault(function.__name__.partition(".")[0], set()).add(getattr(first, "dtype", None))
        return result


class Encoder(nn.Module):
    """Its activations are large enough for a variance to overflow float16."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.query, self.key, self.value, self.up = (nn.Linear(16, 16) for _ in range(4))
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.up.weight.data *= 2000

    def forward(self, ids: Tensor, mask: Tensor):
        x = self.embedding(ids)
        bias = (1 - mask[:, None, :]) * -3e38
        x = x + functional.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x), bias)
        y = self.up(x)
        y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-12)
        return self.head(self.norm(x + y) / 16).softmax(-1)


TEXT = torch.arange(12).view(2, 6), torch.tensor([[1.0] * 6, [1.0] * 3 + [0.0] * 3])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_change_and_sensitive_operators_do_not(kind, dtype):
    report = cast("freeze", Encoder().eval(), kind, *TEXT, dtype=dtype)

    seen = Dtypes(report.output.path, *TEXT).seen
    assert seen["addmm"] == seen["embedding"] == {getattr(torch, dtype)}
    assert seen["_softmax"] == seen["native_layer_norm"] == seen["mean"] == seen["rsqrt"] == {torch.float32}
    assert "branch" not in " ".join(report.warnings) and "no input reached" not in " ".join(report.warnings)


def test_onnx_keeps_its_interface_ties_and_softmax():
    report = cast("onnx", Encoder().eval(), "export", *TEXT)

    graph = onnx.shape_inference.infer_shapes(onnx.load(report.output.path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.input, *graph.output]}
    weights = {each.name: each.data_type for each in graph.initializer}
    assert weights["embedding.weight"] == weights["query.weight"] == onnx.TensorProto.FLOAT16
    assert "head.weight" not in weights and weights["norm.weight"] == onnx.TensorProto.FLOAT
    sensitive = [node.output[0] for node in graph.node if node.op_type in ("Softmax", "LayerNormalization")]
    assert {types[name] for name in [*sensitive, "mask", "output"]} == {onnx.TensorProto.FLOAT}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_layers_is_cast_once_and_the_file_halves(kind):
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(inplace=True))]

    report = cast("freeze", nn.Sequential(*layers).eval(), kind, rand(1, 64, 4, 4))

    assert report.after.operators["to"] == 2
    assert report.after.bytes < 0.6 * report.before.bytes


def test_repeated_modules_keep_one_definition():
    report = cast("onnx", trained(Net()), "script", IMAGE, functions=["Block"])

    assert [(function.name, function.calls) for function in report.functions] == [("Block", 3)]


class WritesThroughAView(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.state = nn.Linear(4, 4), nn.Linear(4, 4), Running()

    def forward(self, x):
        y = self.first(x)
        before = self.second(y)
        y[:, :2].mul_(3)
        return self.state(before + self.second(y))


@pytest.mark.parametrize("job", ["freeze", "onnx"])
@pytest.mark.parametrize("kind", ["script", "export"])
def test_writes_and_state_stay_right(job, kind):
    cast(job, WritesThroughAView().eval(), kind, X)


@pytest.mark.parametrize("kind", KINDS)
def test_a_preserved_weight_keeps_its_dtype_and_stays_live(kind):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).eval()
    frozen = load(cast("freeze", model, kind, X, preserve=["1.weight"]).output.path)

    assert frozen.state_dict()["1.weight"].dtype is torch.float32
    frozen.state_dict()["1.weight"].zero_()
    torch.testing.assert_close(frozen(X), model[1].bias.expand(2, 2), rtol=1e-3, atol=0)


def test_float32_widens_a_half_model_and_keeps_its_interface():
    report = cast("freeze", nn.Linear(4, 2).half(), "export", X.half(), dtype="float32")

    assert Dtypes(report.output.path, X.half()).seen["addmm"] == {torch.float32}


def overflowing(factor):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)).eval()
    model[0].weight.data *= 1000
    model[1].weight.data *= factor
    return model


@pytest.mark.parametrize("command", ["freeze", "export-onnx"])
@pytest.mark.parametrize("kind", KINDS)
def test_overflow_is_blamed_on_its_module_and_can_be_avoided(kind, command):
    save(overflowing(2000), kind, [X])
    torch.save(X, "real.pth")
    half = [command, f"model.{'pt2' if kind == 'export' else 'pt'}", "--dtype", "float16", "--data", "real.pth"]

    message = refusal(1, *half)

    assert "first in module '1'" in message and "overflow float16. Add --keep-float32 1" in message
    assert cli(*half, "--keep-float32", "[12]").exit_code == 0


def cast_output(*options):
    torch.save(X, "real.pth")
    return cli("freeze", "model.pt", "--data", "real.pth", *options).stdout


def test_a_weight_that_overflows_is_refused_even_unverified():
    save(overflowing(1e6), "trace", [X])

    assert "a weight of module '1' overflows float16" in refusal(1, "freeze", "--dtype", "float16", "--no-verify")
    assert "--data" in refusal(2, "freeze", "--dtype", "bfloat16")
    assert "computing in bfloat16" in cast_output("--dtype", "bfloat16")


@pytest.mark.parametrize("command", ["freeze", "export-onnx"])
def test_the_wider_tolerance_does_not_hide_a_faulty_pass(command):
    save(nn.Sequential(nn.Linear(4, 4, bias=False)), "export", [X])
    Path("slightly_off.py").write_text("def scale(module):\n    module.get_submodule('0').weight.data *= 1.005\n")
    assert "without the cast: worst error" in cli(command, "--dtype", "float16").stdout
    Path("freezecli.yaml").write_text("passes: ['slightly_off:scale']")

    message = refusal(1, command, "--dtype", "float16")

    assert "rtol 0.0001" in message and "pass 'slightly_off:scale'" in message


def test_settings_that_do_not_fit():
    save(nn.Sequential(nn.Tanh()), "trace", [X])

    assert "Use float16" in refusal(2, "export-onnx", "--dtype", "bfloat16")
    assert "'float32', 'float16' or 'bfloat16'" in refusal(2, "freeze", "--dtype", "int8")
    assert "no module 'tanh'" in refusal(2, "freeze", "--dtype", "half", "--keep-float32", "tanh")
    assert "changed nothing" in cast_output("--dtype", "float16")


def test_half_precision_is_held_to_the_range_of_each_column():
    """With a count where a fraction belongs, the first layer would overflow."""
    table = torch.stack([rand(32) * 1e3 + 3e4, rand(32, seed=2) * 1e-3], 1)
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 4)).eval()
    model[0].weight.data *= torch.tensor([1e-3, 1e3])

    report = freezecli.export_onnx(save(model, "export", [table], free={0: "rows"}), dtype="float16")

    assert report.verification.status == "passed" and report.verification.probes["values"]
