"""Random tests on the sizes of inputs that depend on each other. A file never takes the wrong arm, verified or not."""

import itertools
import random
import runpy
from pathlib import Path

import pytest
import torch

from tests.support import JOBS, assert_close, load, rand

# How the third input's length follows from the others, and a sum that makes torch learn it.
THIRD_LENGTHS = {
    "a": "a + c",
    "b": "b + c",
    "a + b": "torch.cat([a, b], 1) + c",
    "2 * a": "a.repeat(1, 2) + c",
    "b + 3": "torch.nn.functional.pad(b, (0, 3)) + c",
    "(a + 1) // 2": "a[:, ::2] + c",
    "7 + a % 3": "c * 1",
}
CODE = """
import torch

class Net(torch.nn.Module):
    def forward(self, a, b, c):
        early = {early}
        total = ({total}).sum() + a.sum() * b.sum()
        if early or {late}:
            return -total
        return total
"""
EXAMPLE = (5, 8)
SLOW = pytest.mark.slow


def random_test(chance):
    first, second = (f"{name}.size(1)" for name in chance.sample("abc", 2))
    size = chance.choice([first, first, f"{first} + {second}", f"{first} - {second}", f"{first} // 3"])
    number = chance.randint(2, 12)
    return f"({size}) " + chance.choice([f"% {number} == 0", f"== {number}", f"> {number}", f"< {number}"])


def inputs_at(a, b, third_length):
    return tuple(rand(2, size, seed=size) for size in (a, b, eval(third_length, {"a": a, "b": b})))


# The seeds after the first few have tests that hold at only two or three pairs of sizes.
@pytest.mark.parametrize("seed", [*range(6), 16, 85, 190, *(pytest.param(n, marks=SLOW) for n in range(200, 300))])
def test_a_file_answers_as_its_source_or_not_at_all(seed):
    chance = random.Random(seed)
    third_length, total = chance.choice(list(THIRD_LENGTHS.items()))
    early, late = chance.sample([random_test(chance), chance.choice(["False", random_test(chance)])], 2)
    code = CODE.format(early=f"bool({early})", total=total, late=late)
    Path(f"net{seed}.py").write_text(code)
    model = runpy.run_path(f"net{seed}.py")["Net"]()
    example, free = inputs_at(*EXAMPLE, third_length), {1: torch.export.Dim.AUTO}
    kind = chance.choice(["export", "export", "code"])
    job = chance.choice(["onnx", "onnx", "freeze"])
    if kind == "export":
        torch.export.save(torch.export.export(model, example, dynamic_shapes=(free, free, free)), "model.pt2")
        output = JOBS[job]("model.pt2", verify=False).output
    else:
        labels = ["n", "m", {"a": "n", "b": "m"}.get(third_length, "k")]
        specs = [f"{name}:2,{label}={x.size(1)}" for name, label, x in zip("abc", labels, example, strict=True)]
        output = JOBS[job](f"net{seed}.py:Net", inputs=specs, verify=False).output
    written = load(output.path)
    assert_close(written(*example), model(*example))
    for a, b in itertools.product(range(2, 16), repeat=2):
        inputs = inputs_at(a, b, third_length)
        try:
            actual = written(*inputs)
        except Exception:
            continue
        assert_close(actual, model(*inputs))
