"""Data served by example number, so that a run needs no loader state to resume."""

import hashlib
import signal
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


def derive_seed(*parts: object) -> int:
    """A seed that depends on all of its parts, with no overlap between neighbouring seeds."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def seeded_generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


class Request(NamedTuple):
    """The examples of one batch. `seed` drives their augmentation; `None` means none."""

    indices: list[int]
    seed: int | None = None


class Examples:
    """A data set that makes whole batches. A subclass implements `__len__` and `load`."""

    workers = 0

    def __len__(self) -> int:
        raise NotImplementedError

    def load(self, request: Request) -> Any:
        """The batch. An example's augmentation must depend only on the seed and its number."""
        raise NotImplementedError

    def batches(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        if not self.workers:
            yield from map(self.load, requests)
            return
        yield from DataLoader(
            _Requests(self),
            sampler=requests,
            batch_size=None,
            num_workers=self.workers,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),
        )


class _Requests(Dataset[Any]):
    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __getitem__(self, request: Request) -> Any:
        return self.examples.load(request)


def _ignore_stop_signals(worker_number: int) -> None:
    """Signals reach the whole process group, and the trainer still needs to finish its step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class DatasetExamples(Examples):
    """Any map-style torch dataset. torch's generator is seeded for each item."""

    def __init__(self, dataset: Any, workers: int = 0) -> None:
        self.dataset = dataset
        self.workers = workers

    def __len__(self) -> int:
        return len(self.dataset)

    def item(self, index: int, training: bool) -> Any:
        return self.dataset[index]

    def load(self, request: Request) -> Any:
        items = []
        with torch.random.fork_rng(devices=[]):
            for index in request.indices:
                torch.default_generator.manual_seed(derive_seed(request.seed, index))
                items.append(self.item(index, training=request.seed is not None))
        return default_collate(items)


class Subset(Examples):
    def __init__(self, whole: Examples, indices: Tensor) -> None:
        self.whole = whole
        self.indices = indices
        self.workers = whole.workers

    def __len__(self) -> int:
        return len(self.indices)

    def load(self, request: Request) -> Any:
        return self.whole.load(Request(self.indices[request.indices].tolist(), request.seed))


def hold_out(examples: Examples, share: float) -> tuple[Examples, Examples]:
    """Split into training and validation parts, at least one example each, the same every run."""
    order = torch.randperm(len(examples), generator=seeded_generator("holdout"))
    held = min(max(1, round(share * len(examples))), len(examples) - 1)
    return Subset(examples, order[held:]), Subset(examples, order[:held])
