"""Draw some pictures into pictures/, train the classifier on them, and save a checkpoint as best.pt."""

import random
from pathlib import Path

import numpy
import torch
from net import Net
from PIL import Image, ImageDraw

SIDE = 32
PICTURES = 240
BATCH = 16
STEPS = 120


def draw(label: int) -> Image.Image:
    background = tuple(random.randrange(100) for _ in range(3))
    colour = tuple(random.randrange(140, 256) for _ in range(3))
    size = random.randrange(12, 20)
    left = random.randrange(SIDE - size)
    top = random.randrange(SIDE - size)
    height = size // 4 if label == 2 else size
    picture = Image.new("RGB", (SIDE, SIDE), background)
    pen = ImageDraw.Draw(picture)
    shape = pen.ellipse if label == 0 else pen.rectangle
    shape([left, top, left + size, top + height], fill=colour)
    return picture


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    labels = torch.arange(PICTURES) % 3
    pictures = [draw(int(label)) for label in labels]
    Path("pictures").mkdir(exist_ok=True)
    for number, picture in enumerate(pictures):
        picture.save(f"pictures/{number}.png")
    pixels = torch.from_numpy(numpy.stack(pictures)).permute(0, 3, 1, 2) / 255
    images = (pixels - 0.5) / 0.25

    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(STEPS):
        chosen = torch.randint(PICTURES, [BATCH])
        loss = torch.nn.functional.cross_entropy(model(images[chosen])["logits"], labels[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save({"steps": STEPS, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}, "best.pt")
    print(f"saved best.pt and {PICTURES} pictures")


if __name__ == "__main__":
    main()
