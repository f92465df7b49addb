"""Which examples each rank sees at each step: a function of the seed and the step."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from kfac_train.data.examples import Request, derive_seed, seeded_generator
from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.training.options import LengthOptions


class Plan:
    """Each epoch is a fresh shuffle cut into whole steps; the few examples left over sit it out."""

    def __init__(self, options: LengthOptions, examples: int | None) -> None:
        """A stream has no number of examples, and its whole run counts as one epoch."""
        # Tensor-parallel ranks are neighbours, and count as one.
        self._rank = distributed.rank() // options.tensor_parallel
        self._ranks = distributed.world_size() // options.tensor_parallel
        self._parts = self._ranks * options.batches_per_allreduce
        if examples is None:
            if options.max_steps is None:
                raise UsageError("an IterableDataset has no epochs: give max_steps")
            examples = options.max_steps * options.batch_size * self._parts
        if examples < 1:
            raise UsageError("there are no training examples")
        self.options = options
        self.examples = examples
        # A data set smaller than a step is taken whole, and repeated only as far as it takes to
        # give each batch the two examples that BatchNorm needs.
        self.examples_per_step = min(
            options.batch_size * self._parts, max(examples, 2 * self._parts)
        )
        self.steps_per_epoch = max(1, examples // self.examples_per_step)
        # Non-zero once a run has resumed with another number of steps in an epoch.
        self.step_offset = 0

    @property
    def total_steps(self) -> int:
        if self.options.max_steps is not None:
            return self.options.max_steps
        return math.ceil(self.options.epochs * self.steps_per_epoch) - self.step_offset

    def epoch_at(self, step: int) -> float:
        return (step + self.step_offset) / self.steps_per_epoch

    def resume_at(self, step: int, epoch: float) -> None:
        """Keep a resumed run's place in the data and the schedule, whatever its batch is now."""
        if self.options.max_steps is None:
            self.step_offset = round(epoch * self.steps_per_epoch) - step

    def is_due(self, step: int, every_epochs: int, every_steps: int) -> bool:
        if every_steps and step % every_steps == 0:
            return True
        period = every_epochs * self.steps_per_epoch
        return bool(period) and (step + self.step_offset) % period == 0

    def training_requests(self, first_step: int) -> Iterator[Request]:
        """This rank's batches from a step on, `batches_per_allreduce` of them for each."""
        order, seed = None, 0
        for step in range(first_step, self.total_steps):
            epoch, within = divmod(step + self.step_offset, self.steps_per_epoch)
            if order is None or within == 0:
                generator = seeded_generator("order", self.options.seed, epoch)
                # The same order in either type. A large corpus has billions of windows.
                dtype = torch.int32 if self.examples < 2**31 else torch.int64
                order = torch.randperm(self.examples, generator=generator, dtype=dtype).numpy()
                seed = derive_seed("augmentation", self.options.seed, epoch)
            places = np.arange(self.examples_per_step) + within * self.examples_per_step
            parts = np.array_split(order[places % self.examples], self._parts)
            for part in parts[self._rank :: self._ranks]:
                yield Request(part.tolist(), seed)

    def validation_requests(self, examples: int) -> list[Request]:
        """This rank's share, which may be empty. No example is repeated to even the shares out."""
        mine = range(self._rank, examples, self._ranks)
        size = self.options.val_batch_size or self.options.batch_size
        return [Request(list(mine[start : start + size])) for start in range(0, len(mine), size)]
