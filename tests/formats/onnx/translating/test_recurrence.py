"""Recurrent layers, search loops, growing state, and the regions and higher-order operators of a program."""

import onnx
import pytest
import torch
from torch import Tensor, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.nn.utils import rnn

import freezecli
from tests.support import Function, X, assert_close, input_options, load, rand, run_job, save, trained

BOTH_JOBS = pytest.mark.parametrize("job", ["onnx", "convert"])
OTHER_VALUES = [(rand(2, 4, seed=seed),) for seed in range(2, 6)]


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, lengths: Tensor):
        packed, last = self.layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(packed, padding_value=-1.0)[0], last


@BOTH_JOBS
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_packed_sequences(layer, job):
    model = Packed(layer(4, 3, num_layers=2, bidirectional=True)).eval()
    unseen = [(rand(8, 3, 4), torch.tensor([2, 7, 7])), (rand(2, 3, 4), torch.tensor([1, 1, 1]))]

    run_job(job, model, "script", rand(5, 3, 4), torch.tensor([3, 5, 1]), free={0: "steps"}, unseen=unseen)


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, proj_size=3, bidirectional=True)

    def forward(self, x: Tensor):
        return self.lstm(x)


def test_an_lstm_with_a_projection():
    run_job("onnx", Projected().eval(), "script", rand(5, 2, 4), free={0: "steps"}, unseen=[(rand(11, 2, 4),)])


class Halving(nn.Module):
    def forward(self, x: Tensor):
        rows, counts = [x], [0]
        while bool(x.abs().max() > 0.3):
            x = x / 2
            rows.append(x)
            counts.append(int((x > 0.2).sum()))
        return torch.cat(rows), torch.tensor(counts), len(rows)


class ScaleCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(2.0)
        self.gain = torch.ones(4)

    def forward(self, x: Tensor):
        self.gain = self.gain.to(x.dtype)
        self.table = torch.arange(x.size(0)).float()
        return x * self.gain + self.table[:, None]


class WithoutAutocast(nn.Module):
    def forward(self, x: Tensor):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return (x @ x.T).cos()


class SparseMixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.tensor([[0, 2.0], [0, 0], [-1, 3]]).to_sparse())

    def forward(self, x: Tensor):
        return torch.sparse.mm(self.edges, x)


@BOTH_JOBS
@pytest.mark.parametrize("model", [Halving, ScaleCache, WithoutAutocast, SparseMixing])
def test_scripted_code_that_keeps_no_state(model, job, tmp_path):
    run_job(job, model().eval(), "script", X, unseen=[*OTHER_VALUES, (X * 0,)])

    assert not list(tmp_path.glob("*.state.npz"))


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(0, 4)

    def forward(self, x: Tensor):
        self.seen = torch.cat([self.seen, x])
        return self.seen.cumsum(0)


@BOTH_JOBS
def test_state_that_grows_from_call_to_call(job):
    run_job(job, History().eval(), "script", X, free={0: "rows"}, unseen=[(rand(5, 4),), (rand(1, 4),)])


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 1))

    def forward(self, x: Tensor):
        x = x.detach().requires_grad_(True)
        slope = torch.autograd.grad([self.energy(x * x.norm(2, 1, True)).sum()], [x])[0]
        assert slope is not None
        return -slope


@BOTH_JOBS
def test_a_gradient_inside_forward(job):
    model, unseen = Forces().eval(), rand(5, 4, seed=2)
    run = freezecli.export_onnx if job == "onnx" else freezecli.convert

    report = run(save(model, "script", [X]), **input_options(model, [[X]], {0: "atoms"}))

    assert_close(load(report.output.path)(unseen), model(unseen).detach())


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, x: Tensor, is_padding: Tensor):
        return self.encoder(x, src_key_padding_mask=is_padding).masked_fill(is_padding[..., None], 0)


@pytest.mark.parametrize("kind", [pytest.param("script", marks=pytest.mark.slow), "export"])
def test_a_transformer_encoder_with_a_padding_mask(kind):
    mask = torch.arange(5) >= torch.tensor([[5], [3]])

    run_job("onnx", PaddedEncoder().eval(), kind, rand(2, 5, 8), mask, unseen=[(rand(2, 5, 8), mask.flip(1))])


def scanned(x):
    return scan(lambda state, row: ((state + row).tanh(), state * row), torch.ones(4), x)


def mapped(x):
    return map_rows(lambda row, total: (row / total).softmax(0), x, x.abs().sum())


@pytest.mark.parametrize("job", ["onnx", "freeze"])
@pytest.mark.parametrize("function", [scanned, mapped])
def test_scan_and_map_over_a_free_number_of_rows(function, job):
    run_job(job, Function(function), "export", rand(5, 4), free={0: "rows"}, unseen=[(rand(9, 4),)])


class Marked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return self.linear(x).tanh()


def test_marked_regions_become_one_function():
    # Where torch has this setting, the saved program would otherwise hold no region.
    config, setting = torch._dynamo.config, "inline_single_use_invoke_subgraph"
    with config.patch({setting: False} if hasattr(config, setting) else {}):
        report = run_job("onnx", nn.Sequential(Marked(), Marked(), Marked()).eval(), "export", X)

    written = onnx.load(report.output.path)
    assert [function.name for function in written.functions] == ["Marked"]
    assert [node.op_type for node in written.graph.node] == ["Marked"] * 3


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.layers, torch.neg, (x,))


def calls_in_bodies(path):
    modules = list(torch.export.load(path).graph_module.modules())[1:]
    return [node for module in modules for node in module.graph.nodes if node.op == "call_function"]


def test_folding_reaches_into_a_branch():
    report = run_job("freeze", trained(Gated()), "export", X.abs(), unseen=[(-X.abs(),)])

    names = [str(node.target) for node in calls_in_bodies(report.output.path)]
    assert any("linear" in name for name in names)
    assert not any("batch_norm" in name for name in names)


def test_casting_reaches_into_a_branch():
    report = freezecli.freeze(save(trained(Gated()), "export", [X.abs()]), dtype="bfloat16")

    [linear] = [node for node in calls_in_bodies(report.output.path) if "linear" in str(node.target)]
    assert (report.verification.status, linear.meta["val"].dtype) == ("passed", torch.bfloat16)
