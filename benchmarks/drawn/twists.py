"""Changes to a task that hide what it is: augmented inputs, and losses that compare outputs."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.drawn.dice import Dice
from benchmarks.drawn.tasks import Criterion, Task, cross_entropy

Augment = Callable[[Tensor, float], Tensor]
Twist = TypeVar("Twist", Criterion, Augment)
# A contrastive loss compares the examples in groups of this many, whatever the batch.
GROUP, TEMPERATURE = 16, 0.2


def noise(inputs: Tensor, strength: float) -> Tensor:
    return inputs + strength * inputs.std(0) * torch.randn_like(inputs)


def masking(inputs: Tensor, strength: float) -> Tensor:
    return F.dropout(inputs, strength / 2)


def colours(images: Tensor, strength: float) -> Tensor:
    gains = 1 + strength * torch.randn(len(images), 1, 1, 1)
    return images * gains + strength * torch.randn(len(images), 3, 1, 1)


def resized_crops(images: Tensor, strength: float) -> Tensor:
    sides = 1 - strength * torch.rand(len(images), 2)
    centres = (1 - sides) * (2 * torch.rand_like(sides) - 1)
    maps = torch.cat([sides.diag_embed(), centres[:, :, None]], 2)
    grid = F.affine_grid(maps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def ranking(outputs: Tensor, targets: Tensor) -> Tensor:
    """Bradley and Terry's loss, as a reward model has."""
    return F.softplus(-outputs.diff(dim=0) * targets.diff(dim=0).sign())[::2].mean()


def hinge(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.multi_margin_loss(outputs, labels)


def _in_groups(values: Tensor) -> Tensor:
    return values[: len(values) // GROUP * GROUP].unflatten(0, (-1, GROUP))


def contrastive(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each output must pick its own target vector, or else the other outputs of its class."""
    outputs, targets = _in_groups(F.normalize(outputs)), _in_groups(targets)
    is_own = torch.eye(GROUP, dtype=torch.bool)
    if targets.is_floating_point():
        logits, is_right = (
            outputs @ F.normalize(targets, dim=2).mT,
            is_own.expand(len(targets), -1, -1),
        )
    else:
        logits = (outputs @ outputs.mT).masked_fill(is_own, -10)
        is_right = (targets[:, :, None] == targets[:, None]) & ~is_own
    return -(logits / TEMPERATURE).log_softmax(2)[is_right].mean()


def _losses_for(task: Task) -> list[Criterion]:
    if task.criterion is cross_entropy:
        return [hinge, contrastive] if task.targets.ndim == 1 else []
    if task.criterion is F.binary_cross_entropy_with_logits or not task.can_be_compared:
        return []
    return [ranking, contrastive] if task.targets.shape[1] >= 10 else [ranking]


def _augmentations_for(task: Task) -> list[Augment]:
    if not task.inputs.is_floating_point():
        return []
    return [noise, masking, colours, resized_crops] if task.inputs.ndim == 4 else [noise, masking]


def _sometimes(dice: Dice, name: str, options: list[Twist]) -> Twist | None:
    """One of the options for about a quarter of the tasks that have any."""
    by_name = {option.__name__: option for option in options}
    return by_name.get(dice.pick(name, *by_name, *[""] * max(1, 3 * len(options))))


def twisted(task: Task, dice: Dice) -> Task:
    if criterion := _sometimes(dice, "other loss", _losses_for(task)):
        task = task._replace(criterion=criterion)
    if augment := _sometimes(dice, "augmentation", _augmentations_for(task)):
        first, strength = task.augment or torch.clone, dice.between("strength", 0.05, 0.4)
        task = task._replace(augment=lambda inputs: augment(first(inputs), strength))
    return task
