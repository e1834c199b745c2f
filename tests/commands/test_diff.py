"""`diff` between files of one format and of two."""

import copy
import itertools
import json
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

from tests.cli.test_errors import NeedsRate
from tests.support import IMAGE, Net, X, cli, rand, run_job, save, trained


def saved(model, name, inputs=(IMAGE,), kind="trace", free=None):
    kind = kind if name.endswith(".pt") else "export"
    path = save(model, kind, inputs, free)
    if name.endswith(".onnx"):
        assert cli("export-onnx", path, "-o", name).exit_code == 0
    else:
        path.rename(name)
    return name


def diff(*arguments, code):
    done = cli("diff", *arguments, "--json")
    assert done.exit_code == code, done.output
    return json.loads(done.stdout)


@pytest.mark.slow
def test_any_two_formats():
    model = trained(Net(1))
    other = copy.deepcopy(model)
    other.fc.weight.data[0, 0] += 0.5
    suffixes = (".pt", ".pt2", ".onnx")
    for suffix in suffixes:
        saved(model, f"old{suffix}", free={0: "batch"})
        saved(other, f"new{suffix}", free={0: "batch"})

    for first, second in itertools.product(suffixes, repeat=2):
        same = diff(f"old{first}", f"old{second}", code=0)
        changed = diff(f"old{first}", f"new{second}", code=1)

        assert same["outputs"]["status"] == "passed" and same["outputs"]["second_sizes"]
        assert same["a"]["results"] == same["b"]["results"] == ["output:2,5:float32"]
        [weight] = [each for each in changed["weights"]["changed"] if each["name"] == "fc.weight"]
        assert weight["largest_change"] == pytest.approx(0.5)
        assert weight["relative_change"] == pytest.approx(0.5 / model.fc.weight.norm().item())


def test_a_frozen_file_against_its_source_on_the_screen_and_in_markdown():
    saved(trained(Net()), "model.pt", kind="script")
    cli("freeze")

    done = cli("diff", "model.pt", "model.frozen.pt", "--report", "diff.md")

    screen = " ".join(done.stdout.split())
    assert done.exit_code == 0
    assert "batch_norm 3 0" in screen and "equal under another name 4" in screen and "outputs SAME" in screen
    assert r"| batch\_norm | 3 | 0 |" in Path("diff.md").read_text()


def test_constants_of_two_frozen_files_pair_by_their_place():
    model = nn.Linear(4, 2)
    for name in "ab":
        cli("freeze", saved(model, f"{name}.pt", [X]))
        model.bias.data += 1

    weights = diff("a.frozen.pt", "b.frozen.pt", code=1)["weights"]

    assert (weights["equal"], [each["largest_change"] for each in weights["changed"]]) == (1, [pytest.approx(1)])


class Renamed(nn.Module):
    def forward(self, features):
        return {"high": features.relu(), "low": features.tanh()}


class Reordered(nn.Module):
    def forward(self, x):
        return {"low": x.tanh(), "high": x.relu()}


def test_inputs_pair_by_position_and_results_by_name():
    found = diff(saved(Renamed(), "a.pt2", [X]), saved(Reordered(), "b.pt", [X], "script"), code=0)

    assert found["a"]["inputs"] == ["features: float32 of shape [2, 4]"]
    assert [each["name"] for each in found["outputs"]["outputs"]] == ["high", "low"]


def test_files_that_take_other_inputs_differ():
    found = diff(saved(nn.Linear(4, 2), "a.pt2", [X]), saved(nn.Linear(3, 2), "b.pt2", [X[:, :3]]), code=1)

    assert "it raises" in found["outputs"]["outputs"][0]["mismatch"]
    assert found["weights"]["changed"][0]["note"] == "shape [2, 4] -> [2, 3]"


def test_a_fixed_axis_against_a_free_one_is_compared_where_both_work():
    model = nn.Linear(4, 2)

    found = diff(saved(model, "free.pt2", [X], free={0: "batch"}), saved(model, "fixed.onnx", [X]), code=0)

    assert any("at one size only" in warning for warning in found["warnings"])


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        result = x + self.count
        self.count.add_(self.step)
        return result


def test_state_counts():
    saved(Counting(1), "a.pt2", [X])

    assert diff(saved(Counting(1), "b.onnx", [X]), "a.pt2", code=0)["outputs"]["calls"] >= 3
    [output] = diff("a.pt2", saved(Counting(2), "c.pt2", [X]), code=1)["outputs"]["outputs"]
    assert output["call"] == "call 2 on input 1"


def test_without_inputs_it_does_not_claim_that_they_agree():
    saved(NeedsRate().eval(), "a.pt", [], "script")

    done = cli("diff", "a.pt", "a.pt")

    assert done.exit_code == 2
    assert "NOT COMPARED" in done.stdout and "--input rate=VALUE" in done.stderr
    assert cli("diff", "a.pt", "a.pt", "--no-verify").exit_code == 0
    assert cli("diff", "a.pt", "a.pt", "--input", "audio:3", "--input", "rate=2").exit_code == 0


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.register_buffer("factor", torch.tensor([factor, float("nan")]))

    def forward(self, x: Tensor):
        return x * self.factor[0]


def test_the_tolerance_decides():
    files = saved(Scaled(1.0), "a.pt", [X]), saved(Scaled(1.001), "b.pt", [X])

    assert diff(*files, code=1)["weights"]["changed"][0]["note"] is None
    assert diff(*files, "--rtol", "0.01", code=0)["outputs"]["tolerance"]["rtol"] == 0.01
    assert diff(*files, "--dtype", "float16", code=0)["outputs"]["dtype"] == "float16"


def test_a_weight_that_onnx_holds_transposed_has_not_changed():
    run_job("onnx", nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 6)).eval(), "export", rand(2, 3, 4))

    weights = json.loads(cli("diff", "model.pt2", "model.onnx", "--json").stdout)["weights"]

    assert (weights["equal"], weights["changed"]) == (4, [])
