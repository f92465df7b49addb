"""Token sequences as a padded batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from kfac_train.runtime.scores import IGNORE_INDEX


class TokenBatch(tuple[Tensor, Tensor]):
    """(inputs, targets), with a copy of the targets that stays on the host.

    From that copy, a model picks the positions that its head must score, and so never waits for
    the device to tell it.
    """

    host_targets: np.ndarray

    def __new__(cls, tensors: Sequence[Tensor], host_targets: Any = None) -> "TokenBatch":
        batch = super().__new__(cls, tensors)
        batch.host_targets = host_targets
        return batch


register_pytree_node(
    TokenBatch,
    lambda batch: ([*batch, batch.host_targets], None),
    lambda leaves, _: TokenBatch((parts := list(leaves))[:2], parts[2]),
)


def pad_sequences(
    sequences: Sequence[Sequence[int] | np.ndarray], starts: Sequence[int]
) -> TokenBatch:
    """Inputs and next-token targets, padded on the right. Targets before `starts` are ignored."""
    shape = len(sequences), max(map(len, sequences)) - 1
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE_INDEX, np.int64)
    for row, (tokens, start) in enumerate(zip(sequences, starts)):
        inputs[row, : len(tokens) - 1] = tokens[:-1]
        targets[row, start - 1 : len(tokens) - 1] = tokens[start:]
    return TokenBatch((torch.from_numpy(inputs), torch.from_numpy(targets)), targets)
