"""Random small models: each is exported, and its file equals the eager model on inputs that the job never saw.

`make properties` runs 5,000 of them.
"""

import copy
import importlib.util
import random
import sys
from pathlib import Path

import pytest
import torch

import freezecli
from tests.formats.onnx.random_models import random_source
from tests.support import input_options, load, save

NAMES = ("x", "n", "mask")
# The scale of the floats, and the bits of the integers.
MAGNITUDES = [(1, 6), (1e-6, 2), (60, 27), (1e5, 56)]


def draw(shape, dtype, scale=1, bits=6, padding="right"):
    x = torch.randn(shape, dtype=dtype) * scale
    lengths = torch.randint(0 if padding == "any" else 1, shape[1] + 1, (shape[0], 1))
    mask = torch.arange(shape[1]) >= lengths
    if padding == "any":
        x = (x * 2).round() / 2 if scale == 1 else x
    return x, torch.randint(-(2**bits), 2**bits, shape), mask if padding == "right" else mask.flip(1)


def imported(source, seed, monkeypatch):
    path = Path(f"model_{seed}.py").absolute()
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def saved(model, kind, inputs, free):
    """The file, and the options that give it its inputs."""
    if kind != "export":
        sizes = ",".join(
            f"{free[axis]}={size}" if axis in free else str(size) for axis, size in enumerate(inputs[0].shape)
        )
        return save(model, kind, inputs), input_options(model, [inputs]) | {"inputs": [f"{n}:{sizes}" for n in NAMES]}
    shapes = [dict.fromkeys(free, torch.export.Dim.AUTO)] * len(inputs)
    try:
        torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), "model.pt2")
    except Exception as error:
        pytest.skip(f"torch cannot export it: {type(error).__name__}")
    return Path("model.pt2"), {}


def answer(model, inputs):
    """None if it raises."""
    try:
        with torch.no_grad():
            return list(model(*inputs))
    except Exception:
        return None


def assert_equal_but_for_rounding(found, wanted, exact):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if not (wanted.is_floating_point() and wanted.numel()):
        assert found.equal(wanted)
        return
    typical = float(wanted.double().nan_to_num(0, 0, 0).abs().mean())
    # A step such as `floor` may go another way in float64. That is no rounding to allow for.
    rounding = min(float((wanted - exact).nan_to_num(0, 0, 0).abs().max()), 1e-3 * typical)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4 * typical + 10 * rounding, equal_nan=True)


def test_a_random_model_equals_eager_on_unseen_inputs(model_seed, monkeypatch):
    choose = random.Random(model_seed)
    torch.manual_seed(model_seed)
    dtype = choose.choice([torch.float32, torch.float32, torch.float64])
    source = random_source(choose, dtype is torch.float32)
    model = imported(source, model_seed, monkeypatch).Model().to(dtype).eval()
    kind = choose.choice(["script", "script", "trace", "export"])
    free = choose.choice([{}, {0: "batch"}, {1: "length"}, {0: "batch", 1: "length"}])
    shape = (choose.randint(2, 3), choose.randint(4, 9))
    print(kind, dtype, free, shape, source[source.index("    def forward") :])
    path, options = saved(model, kind, draw(shape, dtype), free)

    report = freezecli.export_onnx(path, **options)

    assert report.verification.status == "passed"
    written, original, referee = load(report.output.path), load(path), copy.deepcopy(model).double()

    def assert_equal_on(inputs):
        # A trace keeps the course that it took, so there the file's source decides and not the eager model.
        # So does a program on an empty axis, which torch.export takes not to occur.
        is_as_recorded = kind == "trace" or (kind == "export" and not inputs[0].numel())
        wanted, found = answer(original if is_as_recorded else model, inputs), answer(written, inputs)
        if wanted is None:
            return
        if found is None:
            is_announced = report.output.conditions or any("the file rejects" in text for text in report.warnings)
            assert is_announced or answer(original, inputs) is None, f"it rejects {inputs}"
            return
        exact = answer(referee, (inputs[0].double(), *inputs[1:]))
        for results in zip(found, wanted, exact, strict=True):
            assert_equal_but_for_rounding(*results[:2], results[2] if results[2].shape == results[1].shape else 0)

    def sized(*other):
        return [other[axis] if axis in free else shape[axis] for axis in (0, 1)]

    for scale, bits in MAGNITUDES:
        for padding in ("right", "left", "any"):
            other = sized(choose.choice([1, 2, 5]), choose.choice([1, 2, 3, 7, 12, 17, 40]))
            assert_equal_on(draw(other, dtype, scale, bits, padding))
    for empty in [(0, 5), (2, 0), (0, 0)]:
        assert_equal_on(draw(sized(*empty), dtype, padding="any"))
    for share in (0.1, 0.5):
        x, *others = draw(sized(3, 7), dtype)
        assert_equal_on((x.masked_fill(torch.rand(x.shape) < share, torch.nan), *others))
