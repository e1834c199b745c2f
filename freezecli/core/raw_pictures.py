"""A picture input that the file takes raw, and normalizes itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.recipe.preprocess_spec import PreprocessSpec

WHITE = 255.0


@dataclass(frozen=True)
class RawPicture:
    spec: PreprocessSpec
    # Of the input as the model takes it, with channels, height and width last.
    rank: int
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def raw_dtype(self) -> torch.dtype:
        return torch.uint8 if self.spec.is_uint8 else torch.float32

    @property
    def raw_axes(self) -> list[int]:
        """For each of the model's axes, the raw picture's. It is the permutation that the file applies."""
        axes = list(range(self.rank))
        if self.spec.is_channels_last:
            axes.insert(-2, axes.pop())
        return axes

    @property
    def model_axes(self) -> list[int]:
        """For each of the raw picture's axes, the model's."""
        return [self.raw_axes.index(axis) for axis in range(self.rank)]

    @property
    def mean(self) -> Tensor:
        return torch.tensor(self.spec.mean).view(-1, 1, 1)

    @property
    def std(self) -> Tensor:
        return torch.tensor(self.spec.std).view(-1, 1, 1)

    def normalized(self, raw: Tensor) -> Tensor:
        """What the model is given."""
        pixels = raw.float().permute(self.raw_axes).contiguous()
        return ((pixels / WHITE - self.mean) / self.std).to(self.dtype)

    def nearest_raw(self, normalized: Tensor) -> Tensor:
        pixels = (normalized.float().cpu() * self.std + self.mean) * WHITE
        pixels = pixels.nan_to_num(0).round().clamp(0, WHITE)
        return pixels.permute(self.model_axes).contiguous().to(normalized.device, self.raw_dtype)
