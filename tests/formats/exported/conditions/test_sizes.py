"""At every size, a written file gives the eager model's answer or an error."""

import itertools
import math
import random
from pathlib import Path

import onnx
import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import freezecli
from freezecli.formats.exported.conditions import formulas
from tests.support import JOBS, Function, X, assert_close, cli, functions_in, input_options, load, rand, run_job, save

LENGTH = {1: "length"}
# Older shape formulas assume more, so the file rejects more sizes.
HAS_MORE_GUARDS = torch.__version__ < "2.13"
SIZES = set(range(1, 21))


def answered(model, path, sizes=SIZES, sample=lambda size: (rand(2, size, seed=size),)):
    """The sizes at which the file answers as the model does. At no size may it answer otherwise."""
    written, right = load(path), set()
    for size in sizes:
        try:
            expected = model(*sample(size))
            actual = written(*sample(size))
        except Exception:
            continue
        assert_close(actual, expected)
        right.add(size)
    return right


def write(job, model, kind, *inputs, free=LENGTH, **options):
    path = save(model.eval(), kind, inputs, free)
    given = {} if kind == "export" else input_options(model, [inputs], free)
    return JOBS[job](path, verify=False, **given, **options).output


class Blocks(nn.Module):
    def forward(self, x):
        return torch.cat([block.softmax(1) for block in x.split(4, 1)], 1)


class BlocksIfLong(nn.Module):
    def forward(self, x):
        if x.size(1) > 6:
            x = torch.cat([block.softmax(1) for block in x.split(4, 1)], 1)
        return x + 1


class PadsToWindows(nn.Module):
    def forward(self, x):
        if x.size(1) % 4 != 0:
            x = F.pad(x, [0, 4 - x.size(1) % 4])
        return x.reshape(2, -1, 4).mean(2)


class Halves(nn.Module):
    def forward(self, x):
        early, late = x.chunk(2, 1)
        return late.mean(1) - early.mean(1)


class HalvesIfShort(nn.Module):
    def forward(self, x):
        return x.chunk(2, 1)[-1].sum(1) if x.size(1) < 15 else x.sum(1)


class Quarters(nn.Module):
    def forward(self, x):
        return torch.stack([part.sum(1) for part in x.chunk(4, 1)])


class UnevenParts(nn.Module):
    def forward(self, x):
        return torch.stack([part.sum(1) for part in x.tensor_split(2, 1)])


class SqueezesAxis(nn.Module):
    def forward(self, x):
        return x[:, 2:].squeeze(1) * 2


class SqueezesAll(nn.Module):
    def forward(self, x):
        return x.sum(0, keepdim=True).squeeze().sigmoid()


class SqueezesAndReshapes(nn.Module):
    def forward(self, x):
        return x.squeeze(1).reshape(-1)


class SqueezesAndCounts(nn.Module):
    def forward(self, x):
        return x * x.squeeze(1).dim()


class SqueezesSelection(nn.Module):
    def forward(self, x):
        found = (x[0].cumsum(0) * 0 + torch.arange(x.size(1)) > 3).nonzero().squeeze()
        return found.unsqueeze(0)


class BroadcastsHead(nn.Module):
    def forward(self, x):
        y = x[:, :3] + torch.ones(3)
        return y / y.size(1)


class PoolsWholeAxis(nn.Module):
    def forward(self, x):
        return F.max_pool1d(x, x.size(1)) + F.avg_pool2d(x[None], [2, x.size(1)])


class PoolsHalves(nn.Module):
    def forward(self, x):
        return F.avg_pool1d(x, x.size(1) // 4)


class AsksContiguity(nn.Module):
    def forward(self, x):
        return x + 1 if x.t().is_contiguous() else x - 1


class MakesContiguous(nn.Module):
    def forward(self, x):
        x = x.t()
        if not x.is_contiguous():
            x = x.contiguous()
        return x.view(-1)


class BranchesAfterConvolution(nn.Module):
    """torch chooses a kernel by whether the batch is below 16."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        y = self.conv(x.t()[:, :, None, None].expand(-1, -1, 3, 3))
        return y * 2 if y.size(0) > 17 else y


class ChangesRankAfterConvolution(BranchesAfterConvolution):
    def forward(self, x):
        y = self.conv(x.t()[:, :, None, None].expand(-1, -1, 3, 3))
        return y.sum(0) if y.size(0) > 17 else y


class Asserts(nn.Module):
    def forward(self, x):
        assert x.size(1) > 4
        return x[:, :5].sum(1)


class AssignsNumbers(nn.Module):
    def forward(self, x):
        x = x.clone()
        x[:, :2] = 0
        x[:, 4:] = 1.5
        x[0, 1::2] = x.size(1)
        return x


class AssignsRows(nn.Module):
    def forward(self, x):
        y = x.clone()
        y[:, 1:] = x[:, :-1]
        y[:, :3] = x.mean()
        return y


class RoundsSizes(nn.Module):
    def forward(self, x):
        third, most = math.ceil(x.size(1) / 3), math.floor(x.size(1) * 0.7)
        return x[:, :third], x[:, :most], x[:, : math.ceil(x.size(1) * 0.3)], x[:, : int(math.sqrt(x.size(1)))]


class Clamps(nn.Module):
    def forward(self, x):
        return x[:, -6:].sum(1) / min(x.size(1), 8)


class Frames(nn.Module):
    def forward(self, x):
        return x.unfold(1, 3, 2).sum(2)


def without(*sizes):
    return SIZES - set(sizes)


# The model, the kinds of source, and the sizes at which ONNX and converted files have to answer.
MODELS = [
    (Blocks, "script trace export", {10, 11, 12}),
    (BlocksIfLong, "script", {1, 2, 3, 4, 5, 6, 9, 10, 11, 12}),
    (PadsToWindows, "script", SIZES),
    (PadsToWindows, "export", {10, 11, 13, 14, 15}),
    (Halves, "script trace", without(1)),
    (HalvesIfShort, "script", without(1)),
    (Quarters, "script", without(1, 2, 3, 5, 6, 9)),
    (UnevenParts, "script export", {10, 12, 20}),
    (SqueezesAxis, "script export", set(range(4, 21))),
    (SqueezesAll, "script export", SIZES),
    (SqueezesAndReshapes, "script", SIZES),
    (SqueezesAndCounts, "script", without(1)),
    (SqueezesSelection, "script", without(5)),
    (BroadcastsHead, "script", without(1, 2)),
    (PoolsWholeAxis, "script", SIZES),
    (PoolsHalves, "script", {8, 10} if HAS_MORE_GUARDS else {8, 9, 10, 11}),
    (AsksContiguity, "script", without(1)),
    (MakesContiguous, "script", SIZES),
    (BranchesAfterConvolution, "script", SIZES),
    (Asserts, "script export", set(range(6, 21))),
    (AssignsNumbers, "script", without(1, 2, 3) if HAS_MORE_GUARDS else SIZES),
    (AssignsRows, "script", without(1, 2) if HAS_MORE_GUARDS else SIZES),
    (RoundsSizes, "script", SIZES),
    (Clamps, "script", SIZES),
    (Frames, "script", without(1, 2)),
]
if torch.__version__ < "2.16":  # later convolutions take no guard on the batch that would settle the branch
    MODELS.append((ChangesRankAfterConvolution, "script", set(range(1, 18))))
CASES = [
    pytest.param(job, cls, kind, sizes, id=f"{cls.__name__}-{kind}-{job}")
    for cls, kinds, sizes in MODELS
    for kind in kinds.split()
    for job in (("onnx",) if kind == "export" else ("onnx", "convert"))
]


@pytest.mark.parametrize(("job", "cls", "kind", "sizes"), CASES)
def test_a_file_is_right_or_fails_at_every_size(job, cls, kind, sizes):
    model = cls()
    output = write(job, model, kind, rand(2, 10))

    assert answered(model, output.path) >= sizes, output.conditions


class FlipsOddLengths(nn.Module):
    def forward(self, x):
        return -x if x.size(1) % 2 else x


@pytest.mark.parametrize("opset", [13, 18, 23])
def test_the_error_of_an_onnx_file_names_the_condition(opset):
    output = write("onnx", FlipsOddLengths(), "export", rand(2, 9), opset=opset)

    assert output.conditions == ["x_dim1 is not a multiple of 2"]
    assert answered(FlipsOddLengths(), output.path) == set(range(1, 21, 2))
    with pytest.raises(Exception, match="requires x_dim1 is not a multiple of 2"):
        load(output.path)(rand(2, 12))


class ShortPair(nn.Module):
    def forward(self, first, second):
        if second.size(1) > 12:
            raise ValueError("too long")
        return first + second


def test_a_condition_on_axes_that_agree_uses_their_name():
    Path("net.py").write_text(f"from {__name__} import ShortPair")

    report = freezecli.export_onnx("net.py:ShortPair", inputs=["first:2,length=5", "second:2,length=5"])

    assert report.output.conditions == ["second.shape[1] == length", "length <= 12"]
    assert answered(ShortPair(), "net.onnx", sample=lambda size: (rand(2, size), rand(2, size))) == set(range(1, 13))


class AsksOfItsSecondInput(nn.Module):
    def __init__(self, test, times):
        super().__init__()
        self.test, self.times = test, times

    def forward(self, first, second):
        total = first.repeat(1, self.times) + second
        return -total if self.test(second.size(1)) else total


@pytest.mark.parametrize("times", [1, 2], ids=["equal", "derived"])
@pytest.mark.parametrize("test", [lambda n: n % 6 == 0, lambda n: n == 14], ids=["remainder", "equation"])
@pytest.mark.parametrize("job", ["onnx", "freeze"])
def test_a_test_on_an_axis_that_follows_another_is_kept(job, test, times):
    model, free = AsksOfItsSecondInput(test, times), {1: torch.export.Dim.AUTO}
    program = torch.export.export(model, (rand(2, 5), rand(2, 5 * times)), dynamic_shapes=(free, free))
    torch.export.save(program, "model.pt2")

    output = JOBS[job]("model.pt2", verify=False).output

    right = answered(model, output.path, SIZES - {1}, lambda size: (rand(2, size), rand(2, size * times)))
    assert right == {size for size in SIZES - {1} if not test(size * times)}


class Encodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.positions = nn.Parameter(torch.randn(1, 50, 8))

    def forward(self, x):
        return self.layer(self.conv(x.transpose(1, 2)).transpose(1, 2) + self.positions[:, : x.size(1)])


@pytest.mark.parametrize("job", ["onnx", "convert"])
def test_an_ordinary_model_has_no_condition_on_its_sizes(job):
    model = Encodes()
    output = write(job, model, "script", rand(2, 6, 8), free={0: "batch", 1: "length"})

    assert not [text for text in output.conditions if "batch" in text or "length" in text]
    assert answered(model, output.path, {1, 17}, lambda size: (rand(size, size, 8),)) == {1, 17}


class Adds(nn.Module):
    def forward(self, x, y):
        return x.sum(1) + y.sum(1) / y.size(1)


def test_an_onnx_file_checks_the_ranges_and_derived_axes_of_its_source():
    length = torch.export.Dim("length", min=2, max=9)
    shapes = [{1: length}, {1: 2 * length}]
    torch.export.save(torch.export.export(Adds(), (rand(2, 4), rand(2, 8)), dynamic_shapes=shapes), "model.pt2")
    output = freezecli.export_onnx("model.pt2").output

    assert output.conditions == ["y.shape[1] == 2 * x_dim1", "x_dim1 <= 9"]
    assert answered(Adds(), output.path, sample=lambda size: (rand(2, size), rand(2, 2 * size))) == set(range(1, 10))
    assert answered(Adds(), output.path, sample=lambda size: (rand(2, 3), rand(2, size))) == {6}
    assert freezecli.freeze("model.pt2").output.conditions == output.conditions


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Blocks(), Blocks())

    def forward(self, x):
        return self.layers(x)


def test_checks_stay_outside_functions():
    report = run_job("onnx", TwoLayers(), "script", rand(2, 10), free=LENGTH, functions=["Blocks"], unseen=[])

    [function] = functions_in(report).values()
    assert report.output.conditions == ["9 <= length <= 12"]
    assert not [node for node in function.node if node.name.startswith("requires")]
    assert [node for node in onnx.load(report.output.path).graph.node if node.name.startswith("requires")]


class ChecksValues(nn.Module):
    def forward(self, x):
        assert bool((x < 50).all())
        return x * 2


def test_an_onnx_file_keeps_an_assertion_on_values():
    report = run_job("onnx", ChecksValues(), "script", X)

    with pytest.raises(Exception, match="requires a check in the top module"):
        load(report.output.path)(X + 100)


class AddsSelections(nn.Module):
    def forward(self, x):
        total = x[0][x[0] > 0] + x[1][x[1] > 0]
        return total / total.size(0)


@pytest.mark.parametrize("job", ["onnx", "convert"])
def test_sizes_that_depend_on_data_are_not_broadcast_unseen(job):
    model = AddsSelections()
    output = write(job, model, "script", torch.ones(2, 4), free=None)

    def sample(count):
        return (torch.stack([torch.arange(4.0) + count - 3, torch.arange(4.0)]),)

    assert 3 in answered(model, output.path, {1, 2, 3}, sample)


class ScalesBytes(nn.Module):
    def forward(self, x):
        return x / 255 if x.dtype == torch.uint8 else x * 1


class MixesChannels(nn.Module):
    def forward(self, x):
        return x.mean(2) if x.dim() == 3 else x.tanh()


@pytest.mark.parametrize(
    ("cls", "other", "condition"),
    [
        (ScalesBytes, X.abs().to(torch.uint8), "x.dtype == float32"),
        (MixesChannels, rand(2, 4, 3), "x.dim() == 2"),
    ],
)
def test_a_converted_file_checks_the_types_that_recording_relied_on(cls, other, condition):
    converted = run_job("convert", cls(), "script", X, free={0: "batch"}).output
    frozen = freezecli.freeze(converted.path).output

    for output in (converted, frozen):
        assert condition in output.conditions
        with pytest.raises((AssertionError, RuntimeError)):
            load(output.path)(other)
    assert freezecli.export_onnx(converted.path).output.conditions == []


def test_a_converted_file_takes_any_dtype_that_recording_did_not_rely_on():
    output = run_job("convert", nn.Tanh(), "script", X).output

    assert output.conditions == []
    assert_close(load(output.path)(X.double()), X.double().tanh())


def test_the_conditions_of_a_converted_file_reach_onnx():
    converted = write("convert", Blocks(), "script", rand(2, 10))

    assert answered(Blocks(), freezecli.export_onnx(converted.path, verify=False).output.path) == {9, 10, 11, 12}


def test_a_job_gives_the_same_bytes_whatever_ran_before_it():
    save(AssignsRows(), "export", (rand(2, 10),), LENGTH)
    Path("freezecli.yaml").write_text("model: model.pt2\ntargets: [a.pt2, b.onnx, c.onnx, d.pt2]\n")
    assert cli("build").exit_code == 0

    assert Path("a.pt2").read_bytes() == Path("d.pt2").read_bytes()
    assert Path("b.onnx").read_bytes() == Path("c.onnx").read_bytes()


@pytest.mark.parametrize(
    "text",
    ["(n - 7) // 2 % 3 != 0", "2 < n <= 9 or n % 5 == 0", "max(4, n) == min(n, 11)", "math.trunc(n * 0.7) > 3"],
)
def test_a_formula_means_what_python_does(text):
    formula = formulas.parse(text, {"n": "n"}.get)
    relation = formulas.as_sympy(formula, {"n": sympy.Symbol("n")})

    for n in SIZES:
        expected = bool(eval(text))
        assert formulas.holds(formula, {"n": n}) == bool(relation.subs("n", n)) == expected


@pytest.mark.parametrize(
    ("text", "is_provable"),
    [
        ("min(64 * n + 64 * m, 192 * n + 192 * m) == 64 * n + 64 * m", True),
        ("768 * n * m != 96 * n", True),
        ("768 * n != 96 * m", False),
        ("n <= 100000", False),
        ("min(n, 100000) == n", False),
        ("100 * integer >= integer", False),
    ],
)
def test_algebra_shows_which_comparisons_always_hold(text, is_provable):
    assert formulas.is_provable(formulas.parse(text, str), positive={"n", "m"}) == is_provable


def test_a_comparison_that_is_proved_holds_everywhere():
    choose = random.Random(0).choice

    def size(depth):
        if not depth:
            return choose(["n", "m", "integer", "n", 1, 2, 100])
        return formulas.apply(choose(sorted(formulas.PROVABLE)), size(depth - 1), size(choose(range(depth))))

    signs = list(formulas.COMPARISONS)
    comparisons = [formulas.Operation(choose(signs), (size(2), size(1))) for _ in range(400)]
    proved = [each for each in comparisons if formulas.is_provable(each, positive={"n", "m"})]

    assert len(proved) > 20
    sizes = [1, 2, 3, 99, 100, 101, 20000]
    for n, m, integer in itertools.product(sizes, sizes, [-20000, -1, 0, *sizes]):
        assert all(formulas.holds(each, {"n": n, "m": m, "integer": integer}) for each in proved)


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, x: Tensor, padding: Tensor):
        return self.encoder(x, src_key_padding_mask=padding).masked_fill(padding[:, :, None], 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["onnx", "convert"])
def test_an_encoder_with_a_padding_mask_is_lifted(job):
    padding = torch.tensor([[False, False, True], [False, False, False]])

    run_job(job, PaddedEncoder().eval(), "script", rand(2, 3, 8), padding, unseen=[(rand(2, 3, 8), padding.flip(1))])


class SqueezesBesideAnother(nn.Module):
    def forward(self, x, fewer):
        return (x[: fewer.size(0)] + fewer).sum() + x.squeeze(0).sum(0)


def test_a_condition_is_kept_that_breaks_only_together_with_another_axis():
    model, axes = SqueezesBesideAnother(), {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (rand(5, 4), rand(3, 4)), dynamic_shapes=(axes, axes)), "model.pt2")

    path = freezecli.export_onnx("model.pt2", verify=False).output.path

    assert answered(model, path, {1, 2, 6}, lambda size: (rand(size, 4), rand(size, 4))) >= {2, 6}


class Windows(nn.Module):
    """The guards on whether the cropped tensor is dense hold only where nothing was padded."""

    def forward(self, x):
        length = x.size(1)
        padded = F.pad(x[..., None].expand(-1, -1, 3), [0, 0, 0, (4 - length % 4) % 4])
        windows = padded.reshape(2, -1, 4, 3).softmax(2)
        return windows.reshape(2, -1, 3)[:, :length].contiguous() + 1


@pytest.mark.skipif(HAS_MORE_GUARDS, reason="older shape formulas assume more")
@pytest.mark.parametrize("job", ["onnx", "convert"])
def test_a_guard_on_strides_is_no_condition(job):
    assert answered(Windows(), write(job, Windows(), "trace", rand(2, 8)).path) == SIZES


@pytest.mark.parametrize(
    ("test", "sizes"),
    [
        (lambda a, b: a + b == 5, (2, 3)),
        (lambda a, b: a - b == 60, (68, 8)),
        (lambda a, b: (a + b) % 60 == 0, (52, 8)),
        (lambda a, _: a + (a + 15) // 16 == 56, (52, 8)),
    ],
    ids=["sum", "difference", "remainder", "one axis"],
)
def test_an_equation_that_few_sizes_meet_is_a_condition(test, sizes):
    model = Function(lambda a, b: a.sum() - b.sum() if test(a.size(0), b.size(0)) else a.sum() + b.sum())
    free = {0: torch.export.Dim.AUTO}
    program = torch.export.export(model, (rand(5), rand(8)), dynamic_shapes=((free, free),))
    torch.export.save(program, "model.pt2")

    written = load(freezecli.export_onnx("model.pt2", verify=False).output.path)

    assert_close(written(rand(6), rand(9)), model(rand(6), rand(9)))
    with pytest.raises(Exception, match="requires"):
        written(*map(rand, sizes))


class WithHalfMask(nn.Module):
    """It runs at another length only if the mask's moves too."""

    def forward(self, x, mask):
        return (x[:, ::2] * mask).split(4, 1)[-1].sum(1) + x[:, :6].sum(1)


def with_half_mask(size):
    return rand(2, size), rand(2, (size + 1) // 2)


@pytest.mark.parametrize("source", ["model.pt", "net.py:WithHalfMask"])
def test_what_recording_assumed_is_tested_at_sizes_that_keep_the_inputs_in_step(source):
    torch.jit.script(WithHalfMask()).save("model.pt")
    Path("net.py").write_text(f"from {__name__} import WithHalfMask")

    report = freezecli.export_onnx(source, inputs=["x:2,length=5", "mask:2,half=3"], verify=False)

    assert {5, 6} <= answered(WithHalfMask(), report.output.path, sample=with_half_mask)


def test_probes_keep_the_inputs_in_step():
    model = Function(lambda x, mask: x[:, ::2] * mask)
    save(model, "trace", with_half_mask(5))

    report = freezecli.export_onnx("model.pt", inputs=["x:2,length=5", "mask:2,half=3"])

    assert report.verification.second_sizes == {"length": 10, "half": 5}


class Truncates(nn.Module):
    def forward(self, x):
        return x[:, :7].softmax(1), x[:, -4:] * 2, x[:, :9:2] + 1


class BlanksItsStart(nn.Module):
    def forward(self, x):
        y = x.clone()
        y[:, :7] = 0
        return y


@pytest.mark.parametrize("example", [3, 12])
@pytest.mark.parametrize("job", ["onnx", "freeze"])
def test_code_that_truncates_takes_lengths_on_both_sides_of_its_limit(job, example):
    Path("net.py").write_text(f"from {__name__} import Truncates")

    output = JOBS[job]("net.py:Truncates", inputs=f"x:2,length={example}", verify=False).output

    assert answered(Truncates(), output.path) == SIZES


def test_a_write_to_the_first_positions_takes_lengths_beyond_them():
    output = write("onnx", BlanksItsStart(), "script", rand(2, 5))

    assert answered(BlanksItsStart(), output.path) == SIZES
