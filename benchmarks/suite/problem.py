"""What a problem of the suite is, and the one loop that trains all of them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.comparison.user_loop import MakeOptimizer
from kfac_train.curvature.batching import cpu_has_bfloat16, sent_to
from kfac_train.runtime.files import atomic_write

Batch = tuple[Tensor, ...]
# It starts a run's batches, which never end.
Batches = Callable[[], Iterator[Batch]]
# A look at the loss waits for a GPU.
STEPS_BETWEEN_LOOKS = 50


@dataclass
class Problem:
    """`held_out` has a "validation" batch, which searches use, and a "test" batch, for scores."""

    make_model: Callable[[], nn.Module]
    batches: Batches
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
        batches=lambda: map(moved, problem.batches()),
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


def indices(count: int, batch: int, is_shuffled: bool = False) -> Iterator[Tensor]:
    """Examples are drawn with replacement, or in shuffled epochs as a `DataLoader` draws them."""
    waiting = torch.empty(0, dtype=torch.long)
    while True:
        while len(waiting) < batch:
            more = torch.randperm(count) if is_shuffled else torch.randint(count, (batch,))
            waiting = torch.cat([waiting, more])
        yield waiting[:batch]
        waiting = waiting[batch:]


def split_examples(
    examples: Batch, batch: int, held_out: int, is_shuffled: bool = False
) -> tuple[Batches, dict[str, Batch]]:
    """The last examples are held out, and batches are drawn from the rest."""
    count = len(examples[0]) - 2 * held_out

    def batches() -> Iterator[Batch]:
        for index in indices(count, batch, is_shuffled):
            yield tuple(part[index] for part in examples)

    starts = {"validation": count, "test": count + held_out}
    return batches, {
        name: tuple(part[start : start + held_out] for part in examples)
        for name, start in starts.items()
    }


def training_steps(problem: Problem, model: nn.Module, optimizer: Any) -> Iterator[Tensor]:
    """Takes one step for each item, which is that step's loss."""
    for batch in problem.batches():
        optimizer.zero_grad()
        loss = problem.loss(model, *batch)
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
            count = 50 * any("running_mean" in name for name in model.state_dict())
            for batch in islice(problem.batches(), count):
                problem.loss(model, *batch)
    return model


@torch.no_grad()
def held_out_loss(problem: Problem, model: nn.Module, split: str) -> float:
    measure = problem.score or problem.loss
    return measure(model.eval(), *problem.held_out[split]).nan_to_num(math.inf, math.inf).item()
