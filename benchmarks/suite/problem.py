"""What a problem of the suite is, and the one loop that trains all of them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.comparison.user_loop import MakeOptimizer
from kfac_train.curvature.batching import cpu_has_bfloat16, sent_to
from kfac_train.runtime.files import atomic_write

Batch = tuple[Tensor, ...]
# A look at the loss waits for a GPU.
STEPS_BETWEEN_LOOKS = 50


@dataclass
class Problem:
    """`held_out` has a "validation" batch, which searches use, and a "test" batch, for scores."""

    make_model: Callable[[], nn.Module]
    draw_batch: Callable[[], Batch]
    loss: Callable[..., Tensor]
    held_out: Mapping[str, Batch]
    steps: int
    batch: str
    # The held-out measure, where it is not the training loss.
    score: Callable[..., Tensor] | None = None
    is_pretrained: bool = field(default=False, kw_only=True)
    # A noisy problem scores each trial of a search on several seeds.
    search_seeds: int = field(default=1, kw_only=True)


def on_device(problem: Problem, device: torch.device) -> Problem:
    """First weights and batches are still drawn on the CPU, so a seed means the same anywhere."""

    def moved(batch: Batch) -> Batch:
        return tuple(sent_to(part, device) for part in batch)

    return replace(
        problem,
        make_model=lambda: problem.make_model().to(device),
        draw_batch=lambda: moved(problem.draw_batch()),
        held_out={name: moved(batch) for name, batch in problem.held_out.items()},
    )


def mixed_precision() -> torch.autocast:
    """The passes run in bfloat16 where that is faster, so that slow passes hide no step's cost."""
    return torch.autocast("cpu", enabled=cpu_has_bfloat16())


def save_cache(value: object, path: Path) -> None:
    """Another benchmark's process may read it at any moment."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        torch.save(value, file)


def split_examples(
    examples: Batch, batch: int, held_out: int
) -> tuple[Callable[[], Batch], dict[str, Batch]]:
    """The last examples are held out. Batches are drawn from the rest, with replacement."""
    count = len(examples[0]) - 2 * held_out

    def draw_batch() -> Batch:
        index = torch.randint(count, (batch,))
        return tuple(part[index] for part in examples)

    starts = {"validation": count, "test": count + held_out}
    return draw_batch, {
        name: tuple(part[start : start + held_out] for part in examples)
        for name, start in starts.items()
    }


def training_steps(problem: Problem, model: nn.Module, optimizer: Any) -> Iterator[Tensor]:
    """Takes one step for each item, which is that step's loss."""
    while True:
        optimizer.zero_grad()
        loss = problem.loss(model, *problem.draw_batch())
        loss.backward()
        optimizer.step()
        yield loss


def untrained(problem: Problem, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return problem.make_model()


def train(problem: Problem, make_optimizer: MakeOptimizer, steps: int, seed: int) -> nn.Module:
    model = untrained(problem, seed).train()
    optimizer: Any = make_optimizer(model)
    is_schedule_free = hasattr(optimizer, "eval")
    if is_schedule_free:
        optimizer.train()
    for step, loss in zip(range(steps), training_steps(problem, model, optimizer)):
        if (loss.is_cpu or step % STEPS_BETWEEN_LOOKS == 0) and not loss.isfinite():
            raise FloatingPointError
    if is_schedule_free:
        # Its authors ask for BatchNorm's statistics to be taken anew at the averaged weights.
        optimizer.eval()
        with torch.no_grad():
            for _ in range(50 * any("running_mean" in name for name in model.state_dict())):
                problem.loss(model, *problem.draw_batch())
    return model


@torch.no_grad()
def held_out_loss(problem: Problem, model: nn.Module, split: str) -> float:
    measure = problem.score or problem.loss
    return measure(model.eval(), *problem.held_out[split]).nan_to_num(math.inf, math.inf).item()
