"""Peak resident memory, each case in a fresh process, less what it held before training (Linux)."""

import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from step_cost import training_step
from torch import nn

from kfac_train.comparison.report import table
from kfac_train.imagenet import RECIPE
from kfac_train.models.resnet import CifarResNet


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def steps_of(wide: bool, batch: int, steps: int) -> float:
    model = nn.Linear(32, 60_000) if wide else CifarResNet(8)
    inputs = torch.randn(batch, 32) if wide else torch.randn(batch, 3, 16, 16)
    step, _ = training_step(model, lambda m: m(inputs).square().mean(), {})
    before = peak_megabytes()
    for _ in range(steps):
        step()
    return peak_megabytes() - before


def epoch_of(images: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(images):
            path = Path(scratch, "images", str(number % 2), f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (128, 128), (number % 256, 0, 0)).save(path)
        before = peak_megabytes()
        flags = f"--train-dir {scratch}/images --log-dir {scratch}/run --model resnet8 --quiet"
        RECIPE.run(f"{flags} --image-size 16 --epochs 1 --workers 0 --device cpu".split())
    return peak_megabytes() - before


def in_fresh_process(case: Callable[[], float]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return f"{pool.submit(case).result():.0f}"


def main() -> None:
    cases = {
        "Linear(32, 60000), batch 64": partial(steps_of, True, 64, 3),
        "ResNet-8, batch 16, 100 steps": partial(steps_of, False, 16, 100),
        "ResNet-8, batch 16, 1,000 steps": partial(steps_of, False, 16, 1000),
        "ResNet-8, batch 128": partial(steps_of, False, 128, 2),
        "ResNet-8, batch 1,280": partial(steps_of, False, 1280, 2),
    }
    rows = [[name, in_fresh_process(case)] for name, case in cases.items()]
    for images in (500, 5_000):
        rows.append(
            [f"imagenet recipe, {images:,} images", in_fresh_process(partial(epoch_of, images))]
        )
    print(table(["with K-FAC", "MB"], rows))


if __name__ == "__main__":
    main()
