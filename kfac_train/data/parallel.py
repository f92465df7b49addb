"""A map over all cores that holds only a few items at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import joblib
import torch
from torch.utils.data import DataLoader, Dataset

from kfac_train.runtime.errors import UsageError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _Work(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __getitem__(self, item: Any) -> Any:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        try:
            return self.work(item)
        except UsageError as error:  # Raised here, it would gain a traceback in its message.
            return error


def _unchanged(result: Any) -> Any:
    return result


def map_on_all_cores(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """The results in order. A loader's workers read ahead by two items, and exit with us."""
    loader = DataLoader(
        _Work(work),
        sampler=items,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=joblib.cpu_count(),  # It heeds affinity and a container's quota.
        generator=torch.Generator(),
    )
    try:
        for result in loader:
            if isinstance(result, UsageError):
                raise result
            yield result
    except RuntimeError as error:
        if "DataLoader worker (pid" not in str(error):
            raise
        raise UsageError(
            "a worker process was killed, perhaps for lack of memory. Run the command again, with "
            "fewer cores if need be (taskset)"
        ) from None
