"""Operators on the values and sizes that break plain translations. The job sees only ordinary ones."""

import math

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnxscript import optimizer
from onnxscript.rewriter.ort_fusions.sdpa import fuse_sdpa
from torch import nn

import freezecli
from tests.support import Function, load, rand, run_job, save

NAN, INF = math.nan, math.inf
T = torch.tensor
FLOATS, POSITIVE, INTEGERS = T([0.5, 1.5, -0.7, 2.0]), T([0.4, 1.2, 0.7, 3.0]), T([5, 17, 3, 4])
WIDE = T([1700000000123, 2**60 + 1999, -(2**55) - 7, 999])


def doubles(*values):
    return T(values, dtype=torch.float64)


# The function, the job's inputs, and inputs that it never sees.
VALUES = {
    "log1p": (torch.log1p, [POSITIVE], [T([1e-8, -2e-9, 3e-8, 1e-7])], [T([-1, INF, 3e38, -2])]),
    "expm1": (torch.expm1, [FLOATS], [T([1e-8, -2e-9, 3e-8, 1e-7])], [T([-INF, INF, -200, 0])]),
    "log2": (lambda x: x.log2().floor(), [POSITIVE], [T([8.0, 8192, 32768, 2**-13])]),
    "log10": (lambda x: x.log10().floor(), [POSITIVE], [T([1000.0, 1e6, 1e9, 100])]),
    "logsigmoid": (F.logsigmoid, [FLOATS], [T([-120.0, -30, -18, 3])], [T([20.0, 21, 22, 23])]),
    "logaddexp": (torch.logaddexp, [FLOATS, POSITIVE], [T([-120, 100, -INF, INF]), T([-121, 99, -INF, INF])]),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), [FLOATS], [T([-200.0, -150, 1, 2])]),
    "atan2": (torch.atan2, [FLOATS, POSITIVE], [T([0.0, 0, -0.0, INF]), T([-1.0, 0, -1, -INF])]),
    "zero quotient": (lambda x: torch.atan2(x // 0.3, x // 0.3), [POSITIVE], [T([-0.0, 0, 0.1, -0.1])]),
    "hypot": (torch.hypot, [FLOATS, POSITIVE], [T([3e30, 0, 1e30, 5e30]), T([4e30, 0, 0, 5e30])]),
    "signbit": (torch.signbit, [FLOATS], [T([0.0, -0.0, -INF, 1e-40])]),
    "erfc": (torch.erfc, [FLOATS], [T([5.0, 5.1, 5.2, 5.3])]),
    "log_ndtr": (torch.special.log_ndtr, [FLOATS], [T([-50.0, -20, -8, 9])]),
    "float remainder": (lambda x: x % (2 * math.pi), [FLOATS], [T([1e6, 3e7, 100000.5, -7e6])]),
    "float floor division": (lambda x: x // 0.1, [FLOATS], [T([1.0, -1.0, 0.3, 7e4])]),
    "integer division": (
        lambda x: (x // 1000, x.div(-7, rounding_mode="trunc"), x % -3, x.fmod(9)),
        [INTEGERS],
        [WIDE],
    ),
    "wide integer constant": (lambda x: (x % (2**40 + 1), x.clamp(max=2**53 + 1)), [INTEGERS], [WIDE]),
    "integer sum": (lambda x: (x.sum(), torch.einsum("i->", x)), [INTEGERS], [WIDE]),
    "integer product": (torch.prod, [INTEGERS], [T([2**20 + 1, 2**20 + 3, -(2**20) - 5, 3])]),
    "integer power": (lambda x: (x**3, 3**x), [INTEGERS], [T([39, -2, 0, 33])], [T([2**20 + 1, 1, 2, 3])]),
    "double constants": (
        lambda x: (x - 1700000001.0, x.clamp(min=1e-300).log(), x > 1700000001.1, torch.full_like(x, 0.1) == 0.1),
        [POSITIVE.double()],
        [doubles(1700000002.0, 1700000001.05, 1700000001.25, 0)],
    ),
    "extremes": (lambda x: (x.amax(), x.min(), x.argmax(), *x.min(0), x.sign()), [FLOATS], [T([1, NAN, 3, NAN])]),
    "extremes of integers": (lambda x: (x.amax(), x.amin(), x.max()), [INTEGERS], [T([39, -2, 0, 33])]),
    "a fraction of a size as a double": (
        lambda x: (torch.scalar_tensor(x.shape[0] / 3, dtype=torch.float64) * 3 - x.shape[0]) * 1e9 + x,
        [FLOATS],
        [T([1.0, 2, 3, 4])],
    ),
    "a fraction and a whole bound": (lambda x: x.clamp(0.25, 2), [FLOATS], [T([-1, 0.3, 5, NAN])]),
    "through float8": (
        lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
        [FLOATS],
        [T([1e-4, 0.3, 99, 500])],
    ),
    "one-sided clamp": (lambda x: (x.clamp(min=0), x.clamp(max=0)), [FLOATS], [T([INF, -INF, NAN, 1])]),
    "max pool": (lambda x: F.max_pool1d(x[None], 2), [FLOATS], [T([-INF, -INF, NAN, 1])]),
    "diagonal": (lambda x: x.view(2, 2).diagonal(), [FLOATS], [T([1, NAN, INF, 2])]),
    "mean of groups": (
        lambda x, group: [x.scatter_reduce(0, group, x * 2, "mean", include_self=each) for each in (True, False)],
        [FLOATS, T([0, 1, 2, 3])],
        [FLOATS, T([1, 1, 0, 1])],
    ),
    "nothing selected": (
        lambda x: ((x[x > 0] > 1).any(), (x[x > 0] > 1).all(), x[x > 0].mean(), x[x > 0].var()),
        [FLOATS],
        [-POSITIVE],
    ),
    "scatter from more than it places": (
        lambda x, at: (x.scatter(0, at, x * 2), x.scatter_add(0, at, x), x.scatter_reduce(0, at, x, "sum")),
        [FLOATS, T([0, 2])],
        [POSITIVE, T([3, 1])],
    ),
    "smoothed labels": (
        lambda x, labels: F.cross_entropy(x.view(2, 2), labels, label_smoothing=0.2),
        [FLOATS, T([0, 1])],
        [POSITIVE, T([1, -100])],
    ),
    "far beyond the border": (
        lambda x, grid: F.grid_sample(x, grid, padding_mode="border", align_corners=False),
        [rand(1, 2, 5, 20), rand(1, 3, 4, 2)],
        [rand(1, 2, 5, 20), rand(1, 3, 4, 2) * 1e7],
    ),
    "divisor": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, divisor_override=2), [rand(1, 2, 6, 5)]),
}


@pytest.mark.parametrize("name", VALUES)
def test_values_that_the_job_never_saw(name):
    function, inputs, *unseen = VALUES[name]

    report = run_job("onnx", Function(function), "export", *inputs, unseen=unseen)

    assert not report.verification.operators.unchecked


COMPLEX = {
    "magnitude": torch.abs,
    "angle": torch.angle,
    "quotients": lambda z: torch.view_as_real(z / z.flip(0) + z / 3 + z / z.real + z / 2j + z.reciprocal()),
    "sums with reals": lambda z: torch.view_as_real((z - z.real) * (z.imag + z) * (2 - z)),
    "there and back": lambda z: torch.fft.irfft(z),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers_inside_a_model(name):
    model = Function(lambda x: COMPLEX[name](torch.view_as_complex(x)))
    on_the_axes = T([[-1.5, 0], [-2, -0.0], [3, 0], [1e-3, 1]]).expand(5, 4, 2).contiguous()

    run_job("onnx", model, "export", rand(3, 4, 2), free={0: "batch"}, unseen=[(on_the_axes,)])


def resized(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


SIZES = {
    "nearest by a fraction": resized("nearest", scale_factor=0.7),
    "nearest by a little": resized("nearest", scale_factor=(1.1, 2.1)),
    "nearest to a size": resized("nearest", size=(46, 22)),
    "nearest, exact": resized("nearest-exact", scale_factor=1.5),
    "bilinear by a fraction": resized("bilinear", scale_factor=(0.7, 1.1)),
    "bilinear, corners": resized("bilinear", scale_factor=0.7, align_corners=True),
    "bicubic by a fraction": resized("bicubic", scale_factor=1.7),
    "antialiased": resized("bilinear", scale_factor=0.7, antialias=True),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
    "roll": lambda x: x.roll((x.size(2) // 2, -9), (2, 3)),
    "meshgrid": lambda x: torch.meshgrid(x[0, 0, 0], x[0, 0, :, 0], indexing="xy"),
    "logcumsumexp": lambda x: (x * 50).logcumsumexp(2),
}


@pytest.mark.parametrize("name", SIZES)
def test_sizes_that_the_job_never_saw(name):
    unseen = [(rand(1, 2, *size),) for size in [(14, 26), (90, 12), (5, 7), (20, 30)]]

    run_job("onnx", Function(SIZES[name]), "export", rand(1, 2, 8, 9), free={2: "height", 3: "width"}, unseen=unseen)


class Grids(nn.Module):
    def forward(self, x: torch.Tensor):
        grid = F.affine_grid(x[:, 0, :2, :3], x.size(), align_corners=False)
        return grid, x + torch.linspace(-1, 1, x.size(3))


def test_grids_as_large_as_a_free_image():
    run_job("onnx", Grids(), "script", rand(1, 2, 8, 9), free={2: "height", 3: "width"}, unseen=[(rand(1, 2, 5, 14),)])


def attention(x, mask):
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), mask)


@pytest.mark.parametrize("opset", [20, 23])
@pytest.mark.parametrize("is_additive", [False, True])
def test_a_query_that_may_see_no_key_gives_zeros(is_additive, opset):
    x, causal = rand(2, 2, 4, 8), torch.ones(2, 1, 4, 4, dtype=torch.bool).tril()
    masks = [causal, causal & T([False, False, True, True])]
    if is_additive:
        masks = [torch.zeros(each.shape).masked_fill(~each, -INF) for each in masks]

    report = run_job("onnx", Function(attention), "export", x, masks[0], unseen=[(x, masks[1])], opset=opset)

    assert ("Attention" in report.after.operators) == (opset == 23)


def test_masked_attention_can_still_be_fused():
    run_job("onnx", Function(attention), "export", rand(2, 2, 4, 8), torch.ones(2, 1, 4, 4, dtype=torch.bool).tril())
    model = optimizer.optimize(ir.load("model.onnx"))

    assert fuse_sdpa(model, apply_shape_inference=True) == 1


def test_ordinary_layers_keep_their_plain_forms():
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)).eval()

    report = run_job("onnx", model, "trace", rand(2, 3, 8, 8), free={2: "height", 3: "width"}, no_checks=True)

    assert report.after.operators == {"Conv": 1, "Relu": 1, "MaxPool": 1, "Resize": 1}


def test_random_operators_draw_as_torch_does():
    def draws(chances):
        return torch.bernoulli(chances), torch.multinomial(chances + 1, 4).sort().values

    freezecli.export_onnx(save(Function(draws), "export", [T([0.5, 0.2, 0.9, 0.5])]))

    assert [each.tolist() for each in load("model.onnx")(T([0.0, 1, 1, 0]))] == [[0, 1, 1, 0], [0, 1, 2, 3]]


def test_a_zero_keeps_its_sign():
    def zeros(x):
        return x.trunc(), x // 3, x // -3, x.div(3, rounding_mode="trunc"), x.log1p(), x.expm1()

    unseen = T([-0.0, 0.0, -0.3, 0.3])

    freezecli.export_onnx(save(Function(zeros), "export", [FLOATS]))

    for found, wanted in zip(load("model.onnx")(unseen), zeros(unseen), strict=True):
        assert found.signbit().equal(wanted.signbit())
