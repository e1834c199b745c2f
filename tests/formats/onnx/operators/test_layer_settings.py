"""Layers under their less usual settings, at other sizes than they were exported with."""

import random

import pytest
import torch
from torch import nn

import freezecli
from tests.support import assert_behaves_like, rand, run_job


class Wrapped(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


def check(layer, shape, kind="export", widths=()):
    unseen = [(rand(*shape[:-1], width, seed=3),) for width in widths or shape[-1:]]
    free = {len(shape) - 1: "width"} if widths else None
    run_job("onnx", Wrapped(layer).eval(), kind, rand(*shape), free=free, unseen=unseen)


@pytest.mark.parametrize("kind", ["script", "export"])
@pytest.mark.parametrize("shape", [(2, 4, 5, 5, 6), (4, 5, 5, 6)], ids=["batch", "one volume"])
def test_a_convolution_in_a_volume_without_a_bias(kind, shape):
    check(nn.Conv3d(4, 8, 3, groups=2, bias=False), shape, kind, widths=[9])


def convolution(draw, axes):
    settings = {"dilation": draw([1, 2]), "groups": draw([1, 2]), "bias": draw([True, False]), "padding": draw([0, 1])}
    if draw([True, False]):
        return getattr(nn, f"Conv{axes}d")(4, 6, draw([1, 3]), draw([1, 2]), **settings)
    return getattr(nn, f"ConvTranspose{axes}d")(4, 6, 3, output_padding=settings["dilation"] - 1, **settings)


def pooling(draw, axes):
    """Most of these leave out a last window, which would start in the padding."""
    settings = {"kernel_size": 2, "stride": draw([2, 3]), "padding": draw([0, 1]), "ceil_mode": True}
    if draw([True, False]):
        return getattr(nn, f"AvgPool{axes}d")(count_include_pad=draw([True, False]), **settings)
    return getattr(nn, f"MaxPool{axes}d")(return_indices=draw([True, False]), **settings)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("make", [convolution, pooling])
def test_random_settings(make, seed):
    draw = random.Random(seed).choice
    axes = draw([1, 2, 3])

    check(make(draw, axes), [2, 4, *(draw([6, 7, 9]) for _ in range(axes))], draw(["trace", "script", "export"]))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Unfold((2, 3), stride=(2, 1)), (4, 7, 8)),
        (nn.Fold((4, 5), 2), (8, 12)),
        (nn.AdaptiveAvgPool3d((1, 3, 3)), (2, 4, 9, 6, 9)),
        (nn.MaxPool2d(2, padding=(0, 1), dilation=2), (2, 4, 5, 1)),
    ],
    ids=["unfold without a batch", "fold without a batch", "even windows in a volume", "a window of padding alone"],
)
def test_an_unusual_layer(layer, shape):
    check(layer, shape, "script")


@pytest.mark.parametrize("factor", [0.5, 1.5])
def test_a_traced_scale_factor_follows_a_free_size(factor):
    layer = nn.Upsample(scale_factor=factor, mode="trilinear", recompute_scale_factor=True, align_corners=True)

    check(layer, (2, 2, 4, 5, 9), "trace", widths=[6, 13])


def test_a_recurrent_layer_in_training_mode_without_dropout_is_not_random():
    layer = nn.LSTM(3, 4).requires_grad_(False)

    class Model(nn.Module):
        def forward(self, x):
            return layer(x)[0]

    run_job("onnx", Model(), "trace", rand(5, 2, 3), unseen=[(rand(5, 2, 3, seed=2),)])


def test_batch_norm_folds_where_a_free_size_is_1_in_the_example():
    halving = [part for _ in range(3) for part in (nn.MaxPool2d(2), nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2))]
    model = Wrapped(nn.Sequential(*halving, nn.ReLU(inplace=True))).eval()
    free = [dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)]
    torch.export.save(torch.export.export(model, (rand(2, 2, 8, 10),), dynamic_shapes=free), "model.pt2")

    report = freezecli.freeze("model.pt2")

    assert "batch_norm" not in report.after.operators
    assert_behaves_like(model, report.output.path, [(rand(3, 2, 9, 11),)])


@pytest.mark.parametrize("channels", [4, 12])
@pytest.mark.parametrize("layer", [nn.SiLU(), nn.GLU(1)], ids=str)
def test_a_gate_on_few_numbers_is_not_refused_for_its_approximate_sigmoid(layer, channels):
    check(layer, (3, channels, 1, 1))
