"""Tiny runs and images for the tests of predict, sample and export."""

import re
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from processes import ROOT
from torch import nn

from kfac_train import cifar, imagenet, lm

STORED = ROOT / "tests/fixtures/format-1/recipes"
QUICK = "--max-steps 2 --batch-size 4 --device cpu --quiet --no-download"
TEXT = "the café is open\nand the cat sat on the mat\n" * 20
SHARDED = "--parallel fsdp --optimizer adamw"


def documented(words):
    """The Python example of the manual's page that holds these words."""
    page = (ROOT / "docs/using-a-run.md").read_text()
    [code] = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if words in code]
    return code


def noise(seed=0, height=20, width=28):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def save(image, path, **keywords):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **keywords)
    return str(path)


def train_digits(flags):
    shared = f"--dataset digits --model resnet8 --val-batch-size 512 {QUICK}"
    return cifar.RECIPE.run(f"{shared} {flags}".split())


def train_photos(flags, classes=("cat", "dog"), make=noise):
    """The training images are gone afterwards, and the validation images stay in `val`."""
    for label, name in enumerate(classes):
        for number in range(6):
            split = "train" if number < 4 else "val"
            save(make(10 * label + number), f"{split}/{name}/{number}.png")
    shared = f"--train-dir train --val-dir val --image-size 12 --workers 0 {QUICK}"
    summary = imagenet.RECIPE.run(f"{shared} {flags}".split())
    shutil.rmtree("train")
    return summary


def train_text(flags, data="text.txt"):
    Path("text.txt").write_text(TEXT, "utf-8")
    shape = "--layers 2 --width 16 --heads 2 --context 16"
    return lm.RECIPE.run(f"--data {data} {shape} {QUICK} {flags}".split())


def from_timm(num_classes):
    import timm

    shape = {"img_size": 12, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=num_classes, **shape)


def lazy_and_wide():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(7))


class Viewing(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 2, 5), nn.Linear(128, num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


class Branching(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(3, num_classes)

    def forward(self, images):
        return super().forward(images.mean((2, 3)) * (2 if torch.any(images > 9) else 1))


def bigram(vocab_size):
    return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))
