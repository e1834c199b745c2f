"""Small transformers, spelt as their usual authors spell them."""

import math

import torch
from torch import nn
from torch.nn import functional

from tests.support import rand

WIDTH, HEADS = 32, 4
LOWEST = torch.finfo(torch.float32).min


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def attend(how, query, key, value, visible):
    if how == "boolean":
        return functional.scaled_dot_product_attention(query, key, value, visible)
    bias = torch.where(visible, 0.0, LOWEST if "lowest" in how else -math.inf)
    if not how.startswith("spelt"):
        return functional.scaled_dot_product_attention(query, key, value, bias)
    return (query @ key.transpose(2, 3) / math.sqrt(WIDTH // HEADS) + bias).softmax(-1) @ value


class DecoderLayer(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.first, self.second = how, RmsNorm(), RmsNorm()
        self.query, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.key, self.value = nn.Linear(WIDTH, WIDTH // 2), nn.Linear(WIDTH, WIDTH // 2)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, visible, cos, sin):
        batch, length, normed, width = x.shape[0], x.shape[1], self.first(x), WIDTH // HEADS
        query, key, value = (
            layer(normed).view(batch, length, -1, width).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        query, key = rotated(query, cos, sin), rotated(key, cos, sin)
        key, value = (
            each[:, :, None].expand(batch, 2, 2, length, width).reshape(batch, HEADS, length, width)
            for each in (key, value)
        )
        x = x + self.out(attend(self.how, query, key, value, visible).transpose(1, 2).reshape(batch, length, WIDTH))
        return x + self.down(functional.gelu(self.up(self.second(x))))


class Decoder(nn.Module):
    """Token 0 is padding. Padding at the start of a row sees no key at all."""

    def __init__(self, how="boolean", depth=2, has_equal_halves=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(DecoderLayer(how) for _ in range(depth))
        self.register_buffer("rates", rand(WIDTH // HEADS // 2))
        self.has_equal_halves = has_equal_halves

    def forward(self, ids):
        places = torch.arange(ids.shape[1])
        angles = places[:, None] * self.rates
        angles = torch.cat([angles, angles if self.has_equal_halves else -angles], -1)
        visible = (places[:, None] >= places) & (ids != 0)[:, None, None, :]
        x, cos, sin = self.embedding(ids), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, visible, cos, sin)
        return self.head(x)


def tokens(batch, length, padding=0, seed=0):
    ids = torch.randint(1, 50, (batch, length), generator=torch.Generator().manual_seed(seed))
    ids[0, :padding] = 0
    return ids


FREE = {0: "batch", 1: "length"}
