"""Save a small model, then freeze it and export it with the two commands from the README."""

import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.jit._script import script  # the public name is gone in torch 2.16

COMMANDS = ("freeze model.pt --preserve fc.weight", "export-onnx --functions Block")


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm = nn.BatchNorm2d(channels)
        self.drop = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.relu(self.drop(self.norm(self.conv(x))))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3)
        self.blocks = nn.Sequential(*(Block(16) for _ in range(4)))
        self.fc = nn.Linear(16, 10)

    def forward(self, image: Tensor) -> Tensor:
        return torch.softmax(self.fc(self.blocks(self.stem(image)).mean((2, 3))), 1)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        script(Classifier().eval()).save(str(folder / "model.pt"))
    for command in COMMANDS:
        print(f"\n$ freezecli {command}", flush=True)
        subprocess.run([sys.executable, "-m", "freezecli", *shlex.split(command)], cwd=folder, check=True)
    print(f"\nThe files are in {folder}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))
