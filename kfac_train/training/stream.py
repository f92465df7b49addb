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
        self._seen: int | None = 0  # Examples read. A stored run may not say how many.
        self._must_replay = False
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
        per_step = size * options.batches_per_step

        def read(step: int, count: int) -> list[Any]:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive_seed("stream", options.seed, step))
                return list(itertools.islice(items, count))

        if self._seen is None or not first_step:
            self._seen = first_step * per_step
        if self._must_replay and self._seen:
            # Each step is read under its own seed again, so that a shuffle comes out as it did.
            console.say(f"Reading past the {self._seen:,} examples that this run has trained on")
            for step, start in enumerate(range(0, self._seen, per_step)):
                read(step, min(per_step, self._seen - start))
        for step in itertools.count(first_step):
            examples = read(step, per_step)
            self._seen += per_step
            parts = [examples[start : start + size] for start in range(0, per_step, size)]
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
        checkpoint["stream"] = saved = dict[str, Any](seen=self._seen)
        if hasattr(self._dataset, "state_dict"):
            saved |= {"passes": self._passes, "state": self._dataset.state_dict()}

    def on_load_checkpoint(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("stream", {})
        self._seen = saved.get("seen")
        if "state" not in saved or not hasattr(self._dataset, "load_state_dict"):
            self._must_replay = True
            return
        self._passes, self._resumed = saved["passes"], True
        self._tell_pass()
        self._dataset.load_state_dict(saved["state"])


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
