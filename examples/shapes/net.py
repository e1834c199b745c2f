"""A small classifier of pictures: is it a disc, a square or a bar?"""

from torch import Tensor, nn


class Block(nn.Sequential):
    def __init__(self, channels: int, wider: int) -> None:
        super().__init__(nn.Conv2d(channels, wider, 3, stride=2, padding=1), nn.BatchNorm2d(wider), nn.ReLU())


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(Block(3, 16), Block(16, 64), Block(64, 128))
        self.head = nn.Linear(128, 3)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        features = self.blocks(image).mean((2, 3))
        return {"logits": self.head(features), "features": features}
