"""torch's own layers, scripted, with a free batch axis: each converts, exports and freezes."""

import pytest
import torch
from torch import Tensor, nn

from tests.support import rand, run_job, trained

FLAT, SEQUENCE, SIGNAL, IMAGE, VOLUME = (2, 8), (2, 5, 8), (2, 4, 9), (2, 4, 8, 6), (2, 4, 4, 6, 4)
LARGE = ("transformer", "decoder")
ACTIVATIONS = (
    *("CELU", "ELU", "GELU", "GLU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "LogSigmoid"),
    *("Mish", "PReLU", "ReLU", "ReLU6", "RReLU", "SELU", "SiLU", "Sigmoid", "Softplus", "Softshrink", "Softsign"),
    *("Tanh", "Tanhshrink", "Identity", "Dropout", "AlphaDropout"),
)


class Together(nn.Module):
    """Several layers on one input, so that one job covers them all."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor):
        return [layer(x) for layer in self.layers]


class One(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor):
        return self.layer(x)


class Two(One):
    def forward(self, x: Tensor):
        return self.layer(x, x.cos())


class Attending(One):
    def forward(self, x: Tensor):
        padding = torch.arange(x.size(1)).expand(x.size(0), -1) > 3
        return self.layer(x, x.cos(), x.sin(), key_padding_mask=padding), self.layer(x, x, x, need_weights=False)[0]


class Indexed(One):
    def forward(self, x: Tensor):
        return self.layer((x.abs() * 3).long().clamp(max=9))


class Unpooled(nn.Module):
    def forward(self, x: Tensor):
        values, indices = nn.functional.max_pool2d_with_indices(x, 2)
        return nn.functional.max_unpool2d(values, indices, [2, 2])


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


LAYERS = {
    "activations": (FLAT, lambda: Together(*(getattr(nn, name)() for name in ACTIVATIONS))),
    "softmax": (FLAT, lambda: Together(nn.Softmax(1), nn.LogSoftmax(-1), nn.Softmin(1), nn.Threshold(0.1, 2.0))),
    "flat norms": (FLAT, lambda: Together(nn.BatchNorm1d(8), nn.LayerNorm(8), nn.RMSNorm(8), nn.GroupNorm(2, 8))),
    "reshaping": (IMAGE, lambda: Together(nn.Flatten(), nn.Unflatten(1, (2, 2)), nn.ChannelShuffle(2))),
    "pixel shuffle": (IMAGE, lambda: Together(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.Softmax2d())),
    "conv1d": (
        SIGNAL,
        lambda: Together(
            nn.Conv1d(4, 6, 3, padding="same"),
            nn.Conv1d(4, 4, 3, 2, 1, groups=4, padding_mode="reflect"),
            nn.ConvTranspose1d(4, 2, 3, 2, output_padding=1),
        ),
    ),
    "conv2d": (
        IMAGE,
        lambda: Together(
            nn.Conv2d(4, 6, 3, dilation=2, bias=False),
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
            nn.ConvTranspose2d(4, 4, 2, 2, groups=2),
        ),
    ),
    "conv3d": (VOLUME, lambda: Together(nn.Conv3d(4, 2, 2), nn.ConvTranspose3d(4, 2, 2), nn.BatchNorm3d(4))),
    "pool1d": (
        SIGNAL,
        lambda: Together(
            nn.MaxPool1d(2), nn.AvgPool1d(3, 2, 1), nn.AdaptiveAvgPool1d(3), nn.AdaptiveAvgPool1d(1), nn.LPPool1d(2, 2)
        ),
    ),
    "pool2d": (
        IMAGE,
        lambda: Together(
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.AdaptiveAvgPool2d((3, 4)),
            nn.AdaptiveAvgPool2d(1),
            nn.AdaptiveMaxPool2d(2),
            nn.AdaptiveMaxPool2d((3, 1)),
        ),
    ),
    "pool3d": (VOLUME, lambda: Together(nn.MaxPool3d(2), nn.AvgPool3d(2), nn.AdaptiveAvgPool3d(1))),
    "unpool": (IMAGE, Unpooled),
    "image norms": (
        IMAGE,
        lambda: Together(
            nn.BatchNorm2d(4),
            nn.BatchNorm2d(4, affine=False, track_running_stats=False),
            nn.InstanceNorm2d(4, affine=True),
            nn.InstanceNorm2d(4, track_running_stats=True),
            nn.GroupNorm(2, 4),
            nn.LocalResponseNorm(2),
            nn.Dropout2d(),
        ),
    ),
    "padding": (
        IMAGE,
        lambda: Together(
            nn.ZeroPad2d(1),
            nn.ConstantPad2d((1, 0, 2, 1), 0.5),
            nn.ReflectionPad2d(2),
            nn.ReplicationPad2d(1),
            nn.CircularPad2d(1),
        ),
    ),
    "interpolate2d": (
        IMAGE,
        lambda: Together(
            nn.Upsample(scale_factor=2.0),
            nn.Upsample(size=(5, 9), mode="bilinear"),
            nn.Upsample(scale_factor=2.0, mode="bilinear", align_corners=True),
            nn.Upsample(scale_factor=2.0, mode="bicubic"),
            nn.Upsample(size=(4, 3), mode="area"),
        ),
    ),
    "interpolate1d": (SIGNAL, lambda: Together(nn.Upsample(scale_factor=2.0, mode="linear"), nn.Upsample(size=4))),
    "interpolate3d": (VOLUME, lambda: One(nn.Upsample(scale_factor=2.0, mode="trilinear"))),
    "fold": (IMAGE, lambda: One(nn.Sequential(nn.Unfold(2, stride=2), nn.Fold((8, 6), 2, stride=2)))),
    "embedding": (FLAT, lambda: Indexed(nn.Embedding(10, 4, padding_idx=0))),
    "embedding bag": (FLAT, lambda: Indexed(nn.EmbeddingBag(10, 4))),
    "bilinear": (FLAT, lambda: Two(nn.Bilinear(8, 8, 3))),
    "cosine": (FLAT, lambda: Two(nn.CosineSimilarity())),
    "distance": (FLAT, lambda: Two(nn.PairwiseDistance())),
    "loss": (FLAT, lambda: Two(nn.MSELoss())),
    "lstm": (SEQUENCE, lambda: One(nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True))),
    "gru": (SEQUENCE, lambda: One(nn.GRU(8, 3, batch_first=True))),
    "gru, time first": (SEQUENCE, lambda: One(nn.GRU(8, 3, 2))),
    "rnn": (SEQUENCE, lambda: One(nn.RNN(8, 3, batch_first=True))),
    "lstm cell": (FLAT, lambda: One(nn.LSTMCell(8, 3))),
    "cells": (FLAT, lambda: Together(nn.GRUCell(8, 3), nn.RNNCell(8, 3))),
    "attention": (SEQUENCE, lambda: Attending(nn.MultiheadAttention(8, 2, batch_first=True))),
    "encoder": (SEQUENCE, lambda: One(nn.TransformerEncoder(encoder_layer(norm_first=True, activation="gelu"), 2))),
    "decoder": (SEQUENCE, lambda: Two(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True))),
    "transformer": (SEQUENCE, lambda: Two(nn.Transformer(8, 2, 1, 1, 16, batch_first=True))),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
# An export to ONNX goes through all that `convert` does.
@pytest.mark.parametrize("job", ["onnx", *(pytest.param(job, marks=pytest.mark.slow) for job in ("convert", "freeze"))])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in LARGE else []) for name in LAYERS]
)
def test_scripted_layer(name, job):
    shape, make = LAYERS[name]

    run_job(job, trained(make()), "script", rand(*shape), free={0: "batch"}, unseen=[(rand(5, *shape[1:]),)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "attention", "encoder"])
@pytest.mark.parametrize("kind", ["script", "trace"])
def test_sequence_layers_keep_a_free_length(name, kind):
    model = trained(LAYERS[name][1]())

    with torch.no_grad():
        run_job("onnx", model, kind, rand(*SEQUENCE), free={0: "batch", 1: "length"}, unseen=[(rand(3, 9, 8),)])


@pytest.mark.parametrize("name", ["conv2d", "padding", pytest.param("interpolate2d", marks=pytest.mark.slow)])
def test_image_layers_keep_free_sides(name):
    model = trained(LAYERS[name][1]())

    run_job("onnx", model, "script", rand(*IMAGE), free={2: "height", 3: "width"}, unseen=[(rand(2, 4, 13, 10),)])
