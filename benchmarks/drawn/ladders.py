"""Our steps to a tuned Muon's loss, as a model grows wider or deeper and a run larger or longer.

python -m benchmarks.drawn.ladders DATA
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.drawn.record import DrawnRuns, Record
from benchmarks.drawn.tasks import shifted_and_flipped
from benchmarks.suite import images, text
from benchmarks.suite.command_line import start
from benchmarks.suite.problem import Problem
from benchmarks.suite.scores import score, steps_to
from benchmarks.suite.search import tuned_settings
from kfac_train.comparison.report import table
from kfac_train.models.llama import Llama
from kfac_train.models.resnet import CifarResNet

RESNET_IMAGES, RESNET_EPOCHS, RESNET_BATCH = 4000, 20, 100


def llama(
    data: Path, width: int = 48, layers: int = 2, rows: int = 16, steps: int = 200
) -> Problem:
    make_model = partial(Llama, context=32, layers=layers, width=width, heads=max(2, width // 48))
    return text.characters(data / text.SHAKESPEARE, make_model, 32, rows, steps)


def resnet(data: Path) -> Problem:
    steps = RESNET_IMAGES * RESNET_EPOCHS // RESNET_BATCH
    problem = images.classify(data, partial(CifarResNet, 8), RESNET_BATCH, steps)
    pixels, labels = images.cifar(data, 16)

    def draw_batch() -> tuple[Tensor, Tensor]:
        index = torch.randint(RESNET_IMAGES, (RESNET_BATCH,))
        return shifted_and_flipped(pixels[index]), labels[index]

    return dataclasses.replace(problem, draw_batch=draw_batch)


RUNGS: dict[str, Callable[[Path], Problem]] = {
    "width-48": llama,
    "width-96": partial(llama, width=96),
    "width-192": partial(llama, width=192),
    "depth-8": partial(llama, width=32, layers=8),
    "batch-4096": partial(llama, rows=128),
    "steps-3000": partial(llama, rows=8, steps=3000),
    "resnet-20-epochs": resnet,
}
# Muon's search starts at what suits the suite's like problems.
START = {"lr": 0.016, "hold": 0.5, "momentum": 0.8, "weight_decay": 0.1}
FOR_TEXT: list[dict[str, Any]] = [{"embedding": 30.0}, {"momentum": 0.9}]
FOR_IMAGES: list[dict[str, Any]] = [{"weight_decay": 0.5}, {"momentum": 0.9}]


def tuned_muon(name: str, runs: DrawnRuns) -> dict[str, Any]:
    if "resnet" in name:
        return tuned_settings(runs, "muon", FOR_IMAGES, START)
    return tuned_settings(runs, "muon", FOR_TEXT, START | {"embedding": 10.0})


def main() -> None:
    options, record, rows = start(__doc__, RUNGS), Record("ladders"), []
    for name in options.problems:
        runs = DrawnRuns(name, RUNGS[name](options.data), record)
        settings = tuned_muon(name, runs)
        muon, ours = score(runs, "muon", settings, seeds=[0]), score(runs, "untuned", seeds=[0])
        rows.append(list(map(str, [name, ours, muon, steps_to(runs, muon, [0]), settings])))
    print(table(["Rung", "Our loss", "Muon's", "Our steps / Muon's", "Muon's settings"], rows))


if __name__ == "__main__":
    main()
