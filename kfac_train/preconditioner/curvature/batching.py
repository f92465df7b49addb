"""Doing the same to many tensors in few calls. On a GPU, a small call costs its launch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

MAX_BATCH_ELEMENTS = 1 << 26

_Item = TypeVar("_Item")


def batches_of_alike(
    items: Iterable[_Item], tensors_of: Callable[[_Item], Sequence[Tensor]]
) -> list[list[_Item]]:
    """Items whose tensors can be stacked, in batches of bounded memory.

    On a CPU each stays alone. Stacking gains nothing there, and a result's last bits could depend
    on its neighbours, which would spoil an exact resume.
    """
    alike: dict[Hashable, list[_Item]] = defaultdict(list)
    for number, item in enumerate(items):
        tensors = tensors_of(item)
        form = tuple((t.shape, t.dtype, t.device) for t in tensors)
        alike[form if pays_to_batch(tensors[0]) else number].append(item)
    batches = []
    for members in alike.values():
        size = max(1, MAX_BATCH_ELEMENTS // max(1, sum(t.numel() for t in tensors_of(members[0]))))
        batches += [members[start : start + size] for start in range(0, len(members), size)]
    return batches


def pays_to_batch(tensor: Tensor) -> bool:
    return tensor.is_cuda


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without a copy of a lone tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def stack_scalars(scalars: Sequence[Tensor]) -> Tensor:
    """Scalars that may lie on several devices, as one vector."""
    if not scalars:
        return torch.empty(0)
    device = scalars[0].device
    return torch.stack([t if t.device == device else t.to(device) for t in scalars])


def are_finite(tensors: Sequence[Tensor]) -> Tensor:
    """For each tensor, whether it is free of `nan` and `inf`. The answer stays on the device."""
    tensors = [t._values() if t.is_sparse else t for t in tensors]
    by_type: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for i, tensor in enumerate(tensors):
        by_type[tensor.device, tensor.dtype].append(i)
    totals: dict[int, Tensor] = {}
    for (_, dtype), members in by_type.items():
        alike, wide = [tensors[i] for i in members], dtype if dtype.itemsize >= 4 else torch.float32
        if pays_to_batch(alike[0]) and dtype.itemsize > 1:  # float8 has no norm.
            totals.update(zip(members, torch._foreach_norm(alike, 1, dtype=wide)))
        else:  # A CPU sums faster than it takes norms.
            totals.update(zip(members, (t.sum(dtype=wide) for t in alike)))
    return stack_scalars([totals[i] for i in range(len(tensors))]).isfinite()
