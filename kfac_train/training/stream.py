"""An `IterableDataset` as batches. Every rank reads the same stream, and keeps its own turns."""

import hashlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from kfac_train.data.examples import derive_seed
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.training.callbacks import Callback
from kfac_train.training.options import TrainingOptions


class Stream(Callback):
    """As a callback, it saves and restores its place."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._passes = 0
        self._resumed = False
        self.examples_scored = 0

    def _endless(self) -> Iterator[Any]:
        while True:
            empty = True
            for item in self._dataset:
                empty = False
                yield item
            if empty and not self._resumed:
                raise UsageError("the training stream is empty, or cannot be read a second time")
            self._resumed = False
            self._passes += 1
            self._tell_pass()

    def _tell_pass(self) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._passes)

    def training_batches(
        self, options: TrainingOptions, first_step: int
    ) -> Generator[Any, None, None]:
        """Whole steps are read at once, so that all ranks are at the same place between them."""
        items, size = self._endless(), options.batch_size
        for step in itertools.count(first_step):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed("stream", options.seed, step))
                parts = [list(itertools.islice(items, size)) for _ in range(options.workers)]
            if step == first_step:
                _check_ranks_agree(parts)
            yield from map(default_collate, parts[distributed.rank() :: distributed.world_size()])

    def validation_batches(self, size: int) -> Generator[Any, None, None]:
        items, self.examples_scored = iter(self._dataset), 0
        for number, part in enumerate(iter(lambda: list(itertools.islice(items, size)), [])):
            self.examples_scored += len(part)
            if number % distributed.world_size() == distributed.rank():
                yield default_collate(part)

    def first_batch(self) -> Any:
        return default_collate([next(iter(self._dataset))])

    def on_save_checkpoint(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        if hasattr(self._dataset, "state_dict"):
            checkpoint["stream"] = {"passes": self._passes, "state": self._dataset.state_dict()}

    def on_load_checkpoint(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        if "stream" not in checkpoint or not hasattr(self._dataset, "load_state_dict"):
            console.warn(
                "the training stream has no state_dict() and load_state_dict(), so it starts "
                "from its beginning and this run will see those examples again"
            )
            return
        self._passes, self._resumed = checkpoint["stream"]["passes"], True
        self._tell_pass()
        self._dataset.load_state_dict(checkpoint["stream"]["state"])


def _check_ranks_agree(parts: list[list[Any]]) -> None:
    if distributed.world_size() == 1:
        return
    leaves = tree_leaves(default_collate(parts[0]))
    text = repr([leaf.tolist() if isinstance(leaf, Tensor) else leaf for leaf in leaves])
    if len(set(distributed.gather_json(hashlib.sha256(text.encode()).hexdigest()))) > 1:
        raise UsageError(
            "the ranks' training streams differ. Give each the whole stream, with the same seed: "
            "Trainer deals it out"
        )
