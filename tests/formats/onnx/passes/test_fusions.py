"""Fused operators: where they appear, and that they keep the source's answers."""

import math
import os
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import freezecli
from freezecli.jobs.tuning import timing
from freezecli.recipe.pass_table import BUILT_IN_PASSES
from tests.formats.onnx.transformers_by_hand import FREE, Decoder, tokens
from tests.support import Function, assert_behaves_like, rand, run_job, save, trained

STANDARD, RUNTIME = {"opset": 23}, {"runtime": "onnxruntime"}
TARGETS = pytest.mark.parametrize("target", [STANDARD, RUNTIME], ids=["standard", "runtime"])
SLOW_MASKS = [pytest.param(how, marks=pytest.mark.slow) for how in ("lowest", "spelt, infinite")]
PADDED = [(tokens(3, 7, padding=3),), (tokens(1, 2, padding=1),)]


def domains(report):
    model = onnx.load(report.output.path)
    return {node.domain for graph in [model.graph, *model.functions] for node in graph.node}


def count(report, *names):
    return sum(report.after.operators.get(name, 0) for name in names)


@TARGETS
@pytest.mark.parametrize("how", ["boolean", "spelt, lowest", "infinite", *SLOW_MASKS])
def test_fused_attention_keeps_the_answers_on_wholly_masked_rows(how, target):
    report = run_job("onnx", Decoder(how, depth=1).eval(), "export", tokens(2, 5), free=FREE, unseen=PADDED, **target)

    assert (count(report, "Attention", "MultiHeadAttention"), count(report, "Softmax")) == (1, 0)


@pytest.mark.parametrize("kind", [pytest.param("trace", marks=pytest.mark.slow), "export"])
def test_opset_23_has_the_standard_operators_and_no_others(kind):
    options = {"functions": ["DecoderLayer"], **STANDARD}

    report = run_job("onnx", Decoder().eval(), kind, tokens(2, 5), free=FREE, unseen=PADDED, **options)

    assert [count(report, name) for name in ("Attention", "RMSNormalization", "RotaryEmbedding")] == [2, 4, 4]
    assert "com.microsoft" not in domains(report)
    assert [each.calls for each in report.functions] == [2]
    [attention] = [node for node in onnx.load("model.onnx").functions[0].node if node.op_type == "Attention"]
    assert {each.name: each.i for each in attention.attribute}["kv_num_heads"] == 2


def test_the_runtimes_operators_need_its_flag():
    model, options = Decoder().eval(), {"free": FREE, "unseen": PADDED, "functions": ["DecoderLayer"]}

    plain = run_job("onnx", model, "export", tokens(2, 5), **options)
    assert "com.microsoft" not in domains(plain)
    fused = run_job("onnx", model, "export", tokens(2, 5), **options, **RUNTIME)

    names = ("MultiHeadAttention", "RotaryEmbedding", "SkipSimplifiedLayerNormalization", "BiasGelu")
    assert [count(fused, name) for name in names] == [2, 4, 2, 2]
    assert [each.calls for each in fused.functions] == [2]


@pytest.mark.slow
@TARGETS
def test_an_onnx_source_is_fused_too(target):
    model = Decoder("spelt, lowest", depth=1).eval()
    run_job("onnx", model, "export", tokens(2, 5), free=FREE, passes=[], opset=target.get("opset", 20))

    report = freezecli.export_onnx("model.onnx", "fused.onnx", runtime=target.get("runtime"))

    assert count(report, "Attention", "MultiHeadAttention") == 1
    assert_behaves_like(model, "fused.onnx", PADDED)


def test_a_rotation_whose_halves_differ_is_left_alone():
    report = run_job("onnx", Decoder(depth=1, has_equal_halves=False).eval(), "export", tokens(2, 5), **STANDARD)

    assert count(report, "RotaryEmbedding") == 0


ATTENTIONS = {
    "causal": lambda q, k: functional.scaled_dot_product_attention(q, k, k, is_causal=True),
    "no mask": lambda q, k: functional.scaled_dot_product_attention(q, k, k[..., :2], scale=0.3),
    "by key": lambda q, k: functional.scaled_dot_product_attention(q, k, k, k[:, :1, None, :, 0] > 0),
    "by head": lambda q, k: functional.scaled_dot_product_attention(q, k, k, (q @ k.mT) > 1),
    "one row": lambda q, k: functional.scaled_dot_product_attention(q, k, k, k[0, 0, None, :, 0]),
    "grouped": lambda q, k: functional.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], enable_gqa=True),
}


@TARGETS
@pytest.mark.parametrize("name", ATTENTIONS)
def test_other_masks_and_lengths(name, target):
    report = run_job("onnx", Function(ATTENTIONS[name]), "export", rand(2, 4, 3, 8), rand(2, 4, 5, 8, seed=2), **target)

    assert count(report, "Attention", "MultiHeadAttention") == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k: (q @ k[:1].mT).softmax(-1) @ k[:1],
        lambda q, k: (q @ k.mT).softmax(-2) @ k,
        lambda q, k: ((weights := (q @ k.mT).softmax(-1)) @ k, weights),
    ],
    ids=["one key for the batch", "over the queries", "weights returned"],
)
def test_what_only_looks_like_attention_is_left_alone(function):
    report = run_job("onnx", Function(function), "export", rand(2, 4, 3, 8), rand(2, 4, 5, 8, seed=2), **STANDARD)

    assert count(report, "Attention") == 0


def by_tanh(x, bend=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + bend * x.pow(3))))


@pytest.mark.parametrize(
    ("function", "fused"),
    [(lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), 1), (by_tanh, 1), (lambda x: by_tanh(x, 0.04), 0)],
    ids=["erf", "tanh", "another curve"],
)
@pytest.mark.parametrize("target", [{}, RUNTIME], ids=["standard", "runtime"])
def test_gelu_that_is_spelt_out(function, fused, target):
    report = run_job("onnx", Function(function), "export", rand(2, 9) * 3, **target)

    assert count(report, "Gelu", "FastGelu") == fused


def encoder():
    return trained(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True))


@pytest.mark.parametrize(
    ("options", "sums", "fused"),
    [({}, 0, 0), (RUNTIME, 2, 0), ({**RUNTIME, "passes": BUILT_IN_PASSES}, 0, 2)],
    ids=["standard", "runtime", "passes listed"],
)
def test_a_file_for_onnxruntime_on_a_cpu_keeps_sums_and_norms_apart(options, sums, fused):
    report = run_job("onnx", encoder(), "export", rand(2, 5, 16), free=FREE, unseen=[(rand(3, 7, 16),)], **options)

    assert (count(report, "Sum"), count(report, "SkipLayerNormalization")) == (sums, fused)


def test_onnxruntime_does_not_fuse_them_again():
    run_job("onnx", encoder(), "export", rand(2, 5, 16), free=FREE, **RUNTIME)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"

    onnxruntime.InferenceSession("model.onnx", options)

    operators = [node.op_type for node in onnx.load("optimized.onnx").graph.node]
    assert operators.count("LayerNormalization") == 2


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        heads = [layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in self.layers]
        return functional.scaled_dot_product_attention(*heads, x[:, None, None, :, 0] > 0).transpose(1, 2).flatten(2)


def test_packed_attention_takes_in_its_three_layers():
    options = {"passes": [*BUILT_IN_PASSES, "pack_attention"], "unseen": [(-rand(3, 7, 16).abs(),)], **RUNTIME}

    report = run_job("onnx", SelfAttention(), "export", rand(2, 5, 16), free=FREE, **options)

    assert (count(report, "Attention"), count(report, "MatMul")) == (1, 0)
    assert report.after.parameters == report.before.parameters


def test_tuning_keeps_only_winners_and_its_lines_pin_them(monkeypatch):
    wins = iter([False, False, True, True])
    monkeypatch.setattr(timing, "race", lambda *_, **__: timing.Race([2.0] * 11, [1.0 if next(wins) else 3.0] * 11))
    save(encoder(), "export", [rand(2, 5, 16)])

    report = freezecli.export_onnx("model.pt2", tune=True, **RUNTIME)

    tried = {each.passes[0]: each.kept for each in report.tuning.candidates if each.nodes_changed}
    assert tried == {"fuse_attention": False, "fuse_skip_norm": False, "fuse_gelu": True, "avoid_skip_norm": True}
    assert [count(report, name) for name in ("MultiHeadAttention", "BiasGelu", "Sum")] == [0, 1, 2]
    Path("freezecli.yaml").write_text("\n".join(report.tuning.recipe))
    assert freezecli.export_onnx("model.pt2", "pinned.onnx").output.sha256 == report.output.sha256


def test_sessions_keep_to_the_limit_on_threads():
    run_job("onnx", nn.Tanh(), "export", rand(2))
    script = (
        "import pathlib, torch; from freezecli.formats.onnx.running.sessions import file_session;"
        "session = file_session(pathlib.Path('model.onnx'), torch.device('cpu'));"
        "print(session.get_session_options().intra_op_num_threads)"
    )

    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "1"})

    assert int(printed) == 1
