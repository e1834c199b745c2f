"""Save one benchmark model, with seeded weights: `python -m benchmarks.models NAME PATH [BATCH]`.

Beside it goes PATH.npz, with inputs that the saved file has not seen and the eager model's result for them.
"""

import sys
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor, nn
from torch.jit._trace import trace  # the public name is gone in torch 2.16

VOCABULARY = 1000


class Text(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class Vision(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Fresh batch norms would let the signal die out, and denormal numbers would then decide the timings.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                nn.init.constant_(layer.weight, 0.5)
                nn.init.constant_(layer.bias, 0.5)
        self.train()(*images(8))

    def forward(self, image: Tensor) -> Any:
        return self.model(image)[0]


def tokens(batch: int, length: int) -> tuple[Tensor, ...]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length // 2 :] = 0
    return torch.randint(VOCABULARY, (batch, length)), mask


def images(batch: int) -> tuple[Tensor, ...]:
    return (torch.randn(batch, 3, 224, 224),)


def llama(layers: int, width: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=max(4, width // 128),
        num_key_value_heads=max(2, width // 256),
        use_cache=False,
    )
    return Text(transformers.LlamaForCausalLM(config))


def unrepeated() -> nn.Module:
    """No two layers have one shape, so no translation can be used twice."""
    activations = [nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Hardswish, nn.ELU]
    layers: list[nn.Module] = []
    for index in range(24):
        layers += [nn.Conv2d(3 + index, 4 + index, 3, padding=1), nn.GroupNorm(1, 4 + index), activations[index % 6]()]
    return nn.Sequential(*layers)


class Recurrence(nn.Module):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.cell, self.steps = nn.GRUCell(16, 16), steps

    def forward(self, x: Tensor) -> Tensor:
        state = torch.zeros_like(x)
        for _ in range(self.steps):
            state = self.cell(x, state)
        return state


class Table(nn.Module):
    def forward(self, *features: Tensor) -> Tensor:
        return torch.cat([feature.sigmoid() for feature in features], 1)


def growing(kind: str, count: int) -> tuple[nn.Module, int]:
    """A model with this many steps, layers or inputs, and its number of inputs."""
    if kind == "layers":
        return nn.Sequential(
            *(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh()) for _ in range(count))
        ), 1
    return (Recurrence(count), 1) if kind == "steps" else (Table(), count)


def build(name: str, batch: int) -> tuple[nn.Module, tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The model, its example inputs, and other inputs."""
    if name.startswith("llama-"):
        model = llama(13, 2048) if name == "llama-large" else llama(int(name.removeprefix("llama-")), 64)
        return model, tokens(2, 9), tokens(3, 14)
    if name.startswith(("steps-", "layers-", "inputs-")):
        kind, _, count = name.partition("-")
        model, inputs = growing(kind, int(count))
        return model, tuple(torch.randn(inputs, 2, 16)), tuple(torch.randn(inputs, 2, 16))
    if name == "unrepeated":
        return unrepeated(), (torch.randn(2, 3, 16, 16),), (torch.randn(3, 3, 16, 16),)
    if name == "bert-base":
        return Text(transformers.BertModel(transformers.BertConfig())), tokens(batch, 128), tokens(batch, 128)
    if name == "bert-small":
        config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        return Text(transformers.BertModel(config)), tokens(batch, 128), tokens(batch, 128)
    family = {"resnet-50": "ResNet", "mobilenet-v2": "MobileNetV2", "swin-tiny": "Swin"}[name]
    config = getattr(transformers, f"{family}Config")(num_labels=1000)
    return Vision(getattr(transformers, f"{family}ForImageClassification")(config)), images(batch), images(batch)


def save(name: str, path: Path, batch: int) -> None:
    torch.manual_seed(0)
    model, example, unseen = build(name, batch)
    model.eval()
    if path.suffix == ".pt":
        trace(model, example, check_trace=False).save(str(path))
    else:
        free = {0: torch.export.Dim.DYNAMIC} | ({1: torch.export.Dim.DYNAMIC} if isinstance(model, Text) else {})
        torch.export.save(torch.export.export(model, example, dynamic_shapes=[free] * len(example)), path)
    numpy.savez(f"{path}.inputs.npz", *(value.numpy() for value in unseen))  # a lossy job is measured on these
    numpy.savez(f"{path}.npz", *(each.numpy() for each in unseen), expected=model(*unseen).numpy())


if __name__ == "__main__":
    with torch.no_grad():
        save(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 8)
