"""The tuning passes, and how --tune chooses among them. Timings here are made up; real ones are in the benchmarks."""

import json
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn import functional

import freezecli
from freezecli.jobs.tuning import search, timing
from freezecli.passes import fusion, linears, reuse
from freezecli.recipe.pass_table import BUILT_IN_PASSES, TUNING_PASSES
from tests.cli.test_errors import NeedsRate, refusal
from tests.support import IMAGE, KINDS, X, assert_behaves_like, cli, load, rand, run_job, save, trained

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def with_passes(model, kind, *inputs, extra=TUNING_PASSES, **options):
    """The report, and how many nodes each extra pass changed."""
    report = run_job("freeze", model.eval(), kind, *inputs, passes=[*BUILT_IN_PASSES, *extra], **options)
    return report, [step.nodes_changed for step in report.passes if step.name in extra]


def normed(inputs, outputs, size, **options):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, bias=False, **options), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = normed(3, 8, 3), normed(8, 8, 3, padding=1, groups=8)
        self.project, self.gate = normed(8, 8, 1), normed(8, 8, 1)
        self.head = nn.Linear(8 * 4, 2)

    def forward(self, image):
        x = self.stem(functional.pad(image, [1, 1, 1, 1])).relu_()
        y = self.project(functional.hardtanh(self.depthwise(x), 0.0, 1.0))
        y += x
        y = y.relu()
        y = torch.relu(self.gate(functional.adaptive_avg_pool2d(y, 1)) + y)
        return self.head(functional.adaptive_avg_pool2d(y, 2).view(-1, 32)), y


@needs_onednn
@pytest.mark.parametrize("extra", [["channels_last"], ["fuse_conv_activation"], list(TUNING_PASSES)], ids=len)
@pytest.mark.parametrize("kind", KINDS)
def test_a_convolutional_network(kind, extra):
    model, free = trained(Residual()), {0: "batch"}

    report, changes = with_passes(model, kind, IMAGE, extra=extra, free=free, unseen=[(rand(5, 3, 6, 6),)])

    expected = {"fold_padding": 1, "channels_last": 4, "fuse_conv_activation": 3, "merge_linears": 0, "reuse_memory": 1}
    expected["fuse_linear_activation"] = 1
    assert changes == [expected[name] for name in extra if name in expected]
    assert load(report.output.path)(IMAGE)[1].is_contiguous()
    assert "channels_last" not in extra or report.after.operators["contiguous"] == 2


@pytest.mark.parametrize("kind", KINDS)
def test_the_cudnn_calls_by_way_of_stand_in_kernels(kind, monkeypatch):
    def with_relu(x, weight, bias, stride, padding, dilation, groups):
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups).relu()

    def with_sum(x, weight, z, alpha, bias, stride, padding, dilation, groups):
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups).add(z, alpha=alpha).relu()

    monkeypatch.setattr(fusion, "_backend", lambda _: "cudnn")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution_relu", with_relu, "CPU")
        library.impl("cudnn_convolution_add_relu", with_sum, "CPU")

        report, _ = with_passes(trained(Residual()), kind, IMAGE)

    assert [report.after.operators[f"cudnn_convolution_{name}"] for name in ("relu", "add_relu")] == [1, 1]


def test_scripted_code_that_takes_single_images_too_is_not_fused():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())

    _, changes = with_passes(
        model, "script", IMAGE, extra=["channels_last", "fuse_conv_activation"], unseen=[(IMAGE[0],)]
    )

    assert changes == [1, 0]


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(4, 4), nn.Linear(4, 2, bias=False), nn.Linear(4, 6)
        self.kept, self.late = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        results = [self.query(x).view(-1), self.key(x).relu(), self.value(x), self.kept(x)]
        y = x * 2
        results.append(self.late(y))
        y.add_(1)
        return results + [self.late(y)]


@pytest.mark.parametrize("kind", KINDS)
def test_linears_merge_unless_preserved_shared_or_their_input_is_written(kind):
    report, changes = with_passes(Projections(), kind, X, extra=["merge_linears"], preserve=["kept.weight"])

    assert (changes, report.after.operators["linear"]) == ([3], 4)


class Wired(nn.Module):
    """Steps that each read any two earlier values, some in place, some through views."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.convolutions = nn.ModuleList(nn.Conv2d(3, 3, 3) for _ in steps)
        self.linears = nn.ModuleList(nn.Linear(6, 6) for _ in steps)

    def forward(self, image: Tensor):
        values = [image * 1]
        for (name, first, second), convolution, linear in zip(self.steps, self.convolutions, self.linears, strict=True):
            x, y = values[-1 - first % len(values)], values[-1 - second % len(values)]
            values.append(STEPS[name](x, y, convolution, linear))
        return values[-1], values[len(values) // 2]


STEPS = {
    "conv": lambda x, y, convolution, _: convolution(functional.pad(x, [1] * 4)),
    "conv relu": lambda x, y, convolution, _: convolution(functional.pad(x, [1] * 4)).relu(),
    "uneven conv": lambda x, y, convolution, _: convolution(functional.pad(x, [2, 0, 1, 1])),
    "linear": lambda x, y, _, linear: linear(x),
    "relu": lambda x, *_: x.relu(),
    "relu_": lambda x, *_: x.relu_(),
    "add": lambda x, y, *_: x + y,
    "add_": lambda x, y, *_: x.add_(y),
    "view": lambda x, *_: x.view(-1).view(-1, 3, 6, 6),
    "write to a part": lambda x, *_: (x[:, 0].mul_(2), x)[1],
    "cat": lambda x, y, *_: torch.cat([x, y], 1)[:, 1:4] * 1,
}


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.sampled_from([0, 0, 1, 2]), st.integers(0, 3)),
        min_size=3,
        max_size=8,
    ),
    st.sampled_from(["trace", "export"]),
    st.lists(st.sampled_from(list(TUNING_PASSES)), min_size=2, unique=True),
    st.booleans(),
)
def test_tuned_equals_eager(steps, kind, extra, in_half):
    torch.manual_seed(0)
    model = Wired(steps).eval()
    if in_half:
        torch.save(IMAGE, "real.pth")
        passes = [*BUILT_IN_PASSES, *extra]
        report = freezecli.freeze(save(model, kind, [IMAGE]), passes=passes, dtype="float16", data="real.pth")
        torch.testing.assert_close(list(load(report.output.path)(IMAGE)), list(model(IMAGE)), rtol=2e-2, atol=2e-2)
    else:
        with_passes(model, kind, IMAGE, extra=extra)


def made_up_races(monkeypatch, *speedups, are_right=True):
    remaining = iter(speedups)

    def race(before, after, device, **_):
        if are_right:
            torch.testing.assert_close(after(), before(), rtol=1e-3, atol=1e-4)
        speedup, noise = next(remaining), random.Random(0)
        return timing.Race([0.01 * speedup * noise.uniform(0.95, 1.05) for _ in range(15)], [0.01] * 15)

    monkeypatch.setattr(timing, "race", race)


@needs_onednn
@pytest.mark.parametrize("kind", [pytest.param("script", marks=pytest.mark.slow), "export"])
def test_only_winners_are_kept_and_the_printed_lines_pin_them(kind, monkeypatch):
    model = trained(Residual())
    path = save(model, kind, [IMAGE])
    made_up_races(monkeypatch, 1.0, 0.8, 1.005, 1.5, 1.0, 1.0)

    done = cli("freeze", "--tune", "--report", "report.json", "--report", "report.md")

    tuning = json.loads(Path("report.json").read_text())["tuning"]
    assert [(each["passes"], each["reason"]) for each in tuning["candidates"]] == [
        (["fold_padding"], "within the noise"),
        (["channels_last"], "slower"),
        (["fuse_conv_activation"], "within the noise"),
        (["channels_last", "fuse_conv_activation"], "faster"),
        (["merge_linears"], "nothing to change"),
        (["fuse_linear_activation"], "within the noise"),
        (["reuse_memory"], "within the noise"),
    ]
    assert "-> 10 ms, 1.5" in done.stdout and tuning["recipe"][1] in Path("report.md").read_text()
    assert_behaves_like(model, f"model.frozen{path.suffix}", [(IMAGE,)])
    Path("freezecli.yaml").write_text(done.stdout.partition("put in the recipe:")[2])
    assert cli("freeze", "-o", "pinned").exit_code == 0
    assert Path("pinned").read_bytes() == Path(f"model.frozen{path.suffix}").read_bytes()


def test_a_candidate_that_is_wrong_or_breaks_is_dropped_however_fast(monkeypatch):
    def drop_activations(editor):
        calls = [call for call in editor.calls() if editor.name(call) == "relu"]
        for call in calls:
            editor.replace(call, editor.operands(call)["self"][0])
        return len(calls)

    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()
    monkeypatch.setattr(reuse, "reuse_memory", drop_activations)
    monkeypatch.setattr(linears, "merge_linears", lambda editor: 1 // 0)
    made_up_races(monkeypatch, 9.0, 9.0, are_right=False)

    report = run_job("freeze", model, "trace", X, tune=True)

    reasons = {each.passes[-1]: each.reason.partition(":")[0] for each in report.tuning.candidates}
    assert (reasons["merge_linears"], reasons["reuse_memory"]) == ("fails", "does not verify")


def test_real_calls_are_warmed_up_and_take_turns(monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_TIMING", 1e-9)
    order = []

    race = timing.race(lambda: order.append("a"), lambda: order.append("b"), torch.device("cpu"))

    assert "".join(order).startswith("aaaabbbb" + "baab" * 5)
    assert len(race.before) == len(race.after) >= timing.FEWEST_ROUNDS


@pytest.mark.parametrize(("speedup", "rounds"), [(0.5, 5), (1.0, 11), (1.05, 41), (2.0, 11)])
def test_a_race_ends_once_it_is_decided(speedup, rounds, monkeypatch):
    monkeypatch.setattr(timing, "seconds_per_call", lambda call, *_: call())

    race = timing.race(lambda: 0.02 * speedup, lambda: 0.02, torch.device("cpu"), ends_once_decided=True)

    assert (len(race.before), race.is_won) == (rounds, speedup > 1)


def test_no_loser_is_verified(monkeypatch):
    made_up_races(monkeypatch, 0.8, 0.8)
    monkeypatch.setattr(search, "verifier_for", None)

    report = run_job("freeze", nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval(), "trace", X, tune=True)

    assert {candidate.reason for candidate in report.tuning.candidates} == {"slower", "nothing to change"}


def test_noise_alone_seldom_wins_and_a_clear_gain_does():
    noise = random.Random(0)

    def wins(speedup):
        draw = lambda scale: [scale * noise.lognormvariate(0, 0.1) for _ in range(21)]  # noqa: E731
        return sum(timing.Race(draw(speedup), draw(1)).is_won for _ in range(500))

    assert wins(1.0) <= 10
    assert wins(1.25) >= 475


def test_tuning_needs_inputs_and_each_kind_of_file_has_its_own_passes():
    save(NeedsRate().eval(), "script", [])
    assert "--input audio:SIZES" in refusal(2, "freeze", "--tune")

    report = run_job("onnx", nn.Conv2d(3, 3, 1), "export", IMAGE, tune=True, passes=["channels_last"])

    assert report.warnings == ["channels_last: not applied, since this kind of file is tuned in other ways"]


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.up, self.gate, self.down = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x: Tensor):
        hidden = functional.gelu(self.up(self.query(x) * self.key(x)), approximate="tanh")
        return self.down(functional.silu(self.gate(hidden), inplace=True)).relu()


@needs_onednn
@pytest.mark.parametrize("kind", KINDS)
def test_linear_layers_run_in_onednn_with_their_activations(kind):
    model, extra = FeedForward(), ["merge_linears", "fuse_linear_activation"]

    report, changed = with_passes(model, kind, X, extra=extra, unseen=[(X * float("nan"),)])

    assert changed == [2, 4]
    assert not {"linear", "gelu", "silu_"} & report.after.operators.keys()
    assert report.after.parameters <= report.before.parameters + 4
