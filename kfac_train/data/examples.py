"""Data served by example number, so that a run needs no loader state to resume."""

import hashlib
import signal
from collections.abc import Generator, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from kfac_train.data.identity import extended, fingerprint, is_held_out, key_of, scrambled
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError

SplitRule = Literal["content", "shuffled"]
FINGERPRINT_SAMPLE = 128
# A user's own data set is read whole before training only up to these sizes.
READ_WHOLE_EXAMPLES, READ_WHOLE_BYTES = 100_000, 1 << 30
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

    def key(self, index: int) -> int:
        """64 bits that depend on this example's content alone."""
        return key_of(self.load(Request([index])))

    def keys(self) -> np.ndarray | None:
        """Every example's key, or `None` if an example is not the same each time it is read."""
        if self._sampled_keys() is None:
            return None
        return np.fromiter(map(self.key, range(len(self))), np.uint64, len(self))

    def identities(self) -> list[np.ndarray]:
        """Arrays with a key for each example. Examples that agree in any array are copies.

        There is none if the data set is too large to read once more, or changes as it is read.
        """
        if not 0 < len(self) <= READ_WHOLE_EXAMPLES:
            return []
        size = sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(self.load(Request([0]))))
        keys = self.keys() if size * len(self) <= READ_WHOLE_BYTES else None
        return [] if keys is None else [keys]

    def fingerprint(self) -> str:
        """A short text that changes with the data. A very large data set is only sampled."""
        return extended(fingerprint(len(self), "examples", self._sampled_keys()), self.identities())

    def _sampled_keys(self) -> list[int] | None:
        count = min(len(self), FINGERPRINT_SAMPLE)
        sample = np.linspace(0, len(self) - 1, count).round().astype(int).tolist()
        first, again = (list(map(self.key, sample)) for _ in range(2))
        return first if first == again else None

    def batches(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        # Only from pinned memory does a copy to a card overlap with the card's work.
        pin = torch.cuda.is_initialized()
        if not self.workers:
            for batch in map(self.load, requests):
                yield tree_map_only(Tensor, _pinned, batch) if pin else batch
            return
        yield from DataLoader(
            _Requests(self),
            sampler=requests,
            batch_size=None,
            num_workers=self.workers,
            pin_memory=pin,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),
        )


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor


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

    def key(self, index: int) -> int:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # One draw of any augmentation for all.
            return key_of(self.item(index, training=False))

    def fingerprint(self) -> str:
        if isinstance(self.dataset, TensorDataset):
            return fingerprint(len(self), "examples", self.dataset.tensors)
        return super().fingerprint()


class Subset(Examples):
    def __init__(self, whole: Examples, indices: Tensor) -> None:
        self.whole = whole
        self.indices = indices
        self.workers = whole.workers

    def __len__(self) -> int:
        return len(self.indices)

    def load(self, request: Request) -> Any:
        return self.whole.load(Request(self.indices[request.indices].tolist(), request.seed))

    def keys(self) -> np.ndarray | None:
        """Scrambled, since these examples may have been picked by their keys."""
        keys = self.whole.keys()
        return None if keys is None else scrambled(keys[self.indices.numpy()])

    def identities(self) -> list[np.ndarray]:
        return [keys[self.indices.numpy()] for keys in self.whole.identities()]

    def fingerprint(self) -> str:
        return fingerprint(len(self), "examples", self.whole.fingerprint(), self.indices)


def copies_in(valid: Examples, train: Examples) -> np.ndarray:
    """For each validation example, whether the training set holds it too."""
    found = np.zeros(len(valid), bool)
    own = valid.identities()
    for keys, trained in zip(own, train.identities() if own else ()):
        found |= np.isin(keys, trained)
    return found


def only(examples: Examples, wanted: np.ndarray) -> Subset:
    """The examples for which `wanted` is true."""
    indices = torch.from_numpy(np.flatnonzero(wanted))
    if isinstance(examples, Subset):
        return Subset(examples.whole, examples.indices[indices])
    return Subset(examples, indices)


def without_copies(valid: Examples, train: Examples) -> Examples | None:
    """The validation examples that are not trained on, or `None` if there is none."""
    copies = copies_in(valid, train)
    if not copies.any():
        return valid
    if copies.all():
        return None
    console.warn(
        f"{copies.sum():,} of {len(valid):,} validation examples are also in the training data, "
        "and are left out of the score"
    )
    return only(valid, ~copies)


def must_leave_out(leaked: np.ndarray, found: str, remedy: str, split_version: int) -> bool:
    """Whether to drop the validation examples that `leaked` marks. It refuses to drop them all."""
    if not leaked.any():
        return False
    found = f"{leaked.sum():,} of {len(leaked):,} {found}"
    if split_version == 1:
        console.warn(f"{found}. This run keeps its split, and a new run would leave them out")
        return False
    if leaked.all():
        raise UsageError(f"{found}, so the score would mean nothing. {remedy}")
    return True


def hold_out(
    examples: Examples, share: float, rule: SplitRule = "shuffled"
) -> tuple[Examples, Examples]:
    """Split into training and validation parts, at least one example each, the same every run.

    With `content`, each example goes to a part by its hash, and about `share` are held out.
    With `shuffled`, a fixed shuffle of the examples' positions decides.
    """
    keys = examples.keys() if rule == "content" and len(examples) > 1 else None
    if keys is not None and keys.min() < keys.max():
        held = is_held_out(keys, share)
        if held.all() or not held.any():
            side = "training" if held.any() else "validation"
            held = keys < keys.max() if held.any() else keys == keys.min()
            console.warn(
                f"holding out {share:g} of {len(keys):,} examples would leave the {side} set "
                "empty, so one example and its copies go there. Add data, or change the share"
            )
        parts = [torch.from_numpy(np.flatnonzero(side)) for side in (~held, held)]
        return Subset(examples, parts[0]), Subset(examples, parts[1])
    if rule == "content" and len(examples) > 1:
        why = "differ each time that they are read" if keys is None else "are all the same"
        console.warn(
            f"the examples {why}, so they are held out by position: adding, removing or "
            "reordering some will move others"
        )
    order = torch.randperm(len(examples), generator=seeded_generator("holdout"))
    count = min(max(1, round(share * len(examples))), len(examples) - 1)
    return Subset(examples, order[count:]), Subset(examples, order[:count])
