"""From a seed to a problem: a task, an amount of data, a batch, a length and a second loss."""

from collections.abc import Iterator
from itertools import count as counting
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.drawn.densities import densities
from benchmarks.drawn.dice import Dice
from benchmarks.drawn.structured import forecasts, graphs, sequences
from benchmarks.drawn.tasks import fine_tuning, images, ratings, reconstruction, table, text
from benchmarks.drawn.twists import twisted
from benchmarks.suite.problem import Batch, Problem, indices

MIN_STEPS, MIN_EXAMPLES, HELD_OUT_VALUES = 100, 100, 3000
FAMILIES = {
    family.__name__: family
    for family in (table, ratings, images, reconstruction, text, fine_tuning)
    + (sequences, forecasts, graphs, densities)
}
ORDERS = [*["shuffled"] * 10, *["with replacement"] * 4, "fixed"]


def _indices(order: str, targets: Tensor, batch: int, steps: int) -> Iterator[Tensor]:
    """A loader that does not shuffle gives its data as it is stored, which may be by class."""
    if order in ("shuffled", "with replacement"):
        return indices(len(targets), batch, order == "shuffled")
    stored = torch.arange(len(targets))
    if order == "sorted":  # A run of under one epoch must still see every class.
        stored = targets[: steps * batch].flatten().argsort(stable=True)
    return (stored[(start + torch.arange(batch)) % len(stored)] for start in counting(0, batch))


def draw(seed: int, data: Path) -> tuple[Problem, Dice]:
    dice = Dice(seed)
    torch.manual_seed(seed)
    family = dice.pick("family", "table", "table", "images", "text", *FAMILIES)
    task = FAMILIES[family](dice, data)
    batch = dice.pick("batch", *task.batches)
    steps = int(dice.between("steps", MIN_STEPS, task.max_steps))
    held_out = HELD_OUT_VALUES // (4 if task.targets[0].numel() > 10 else 1)
    is_repeated = dice.pick("repeats", True, False)
    epochs = dice.between("epochs", *((2, 300) if is_repeated else (0.2, 1)))
    count = int(min(max(steps * batch / epochs, MIN_EXAMPLES), len(task.inputs) - 2 * held_out))
    dice.choices["epochs"] = float(f"{steps * batch / count:.2g}")
    seconds = ("frozen net", "second head") if task.takes_twists else ()
    second = dice.pick("second loss", *seconds, *[None] * 8)
    weight = dice.between("second weight", 1e-3, 0.3) if second else 0.0
    loss_scale = dice.pick("loss scale", 1, 1, 1, 1, batch, 0.01)
    has_classes = task.targets[0].numel() == 1 and len(task.targets[:count].unique()) <= 10
    order = dice.pick("order", *ORDERS, *["sorted"] * has_classes)
    task = twisted(task, dice) if task.takes_twists else task

    def make_model() -> nn.Module:
        model: Any = task.make_model()
        if second == "frozen net":
            layers = [nn.Linear(model.head.out_features, 16), nn.Tanh(), nn.Linear(16, 16)]
            model.second = nn.Sequential(*layers).requires_grad_(False)
        elif second:
            model.second = nn.Linear(model.head.in_features, model.head.out_features)
        return model

    def batches() -> Iterator[Batch]:
        for index in _indices(order, task.targets[:count], batch, steps):
            inputs = task.inputs[index]
            yield task.augment(inputs) if task.augment else inputs, task.targets[index]

    def loss(model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
        if not second:
            return loss_scale * score(model, inputs, targets)
        features = model.body(*task.arguments(inputs))
        outputs = model.head(features)
        if second == "second head":
            light = task.criterion(model.second(features), targets)
        else:
            wanted = (
                targets if targets.is_floating_point() else F.one_hot(targets, outputs.size(-1))
            )
            light = F.mse_loss(model.second(outputs), model.second(wanted.float()))
        return loss_scale * (task.criterion(outputs, targets) + weight * light)

    def score(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return task.criterion(model(*task.arguments(inputs)), targets)

    parts = {"validation": slice(-2 * held_out, -held_out), "test": slice(-held_out, None)}
    splits = {name: (task.inputs[part], task.targets[part]) for name, part in parts.items()}
    return Problem(make_model, batches, loss, splits, steps, str(batch), score=score), dice
