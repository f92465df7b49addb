"""Broadcasts `KFAC`'s decompositions and preconditioned gradients between ranks.

The order of the collectives depends only on values that all ranks share.
"""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from kfac_train.curvature.ranks import Ranks
from kfac_train.preconditioner.placement import Placement
from kfac_train.preconditioner.settings import Settings


class _RankGroup(NamedTuple):
    ranks: list[int]  # They are numbered as in the model's process group.
    handle: Any


def _timeout_of(group: Any) -> timedelta | None:
    """The timeout of a process group, for new groups to inherit. torch has no public getter."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


class WorkerExchange:
    """Each tensor is given with its stack's inverse worker. A single process sends nothing."""

    def __init__(self, ranks: Ranks, settings: Settings) -> None:
        self.ranks = ranks
        self.placement = Placement(ranks.world_size, settings)
        self._everyone = _RankGroup(list(range(ranks.world_size)), ranks.group)
        self._workers = self._join(self.placement.worker_groups())
        self._receivers = self._join(self.placement.receiver_groups())

    def _join(self, partition: list[list[int]]) -> _RankGroup:
        """Create a process group for each part of a partition, and return this rank's."""
        if len(partition) == 1:
            return self._everyone
        mine = _RankGroup([self.ranks.rank], None)
        # If the model spans only part of the job, the other ranks will not call `new_group`.
        members_only = self.ranks.world_size != dist.get_world_size()
        for ranks in partition:
            if len(ranks) > 1 and (self.ranks.rank in ranks or not members_only):
                handle = dist.new_group(
                    [self.ranks.global_rank(rank) for rank in ranks],
                    timeout=_timeout_of(self._everyone.handle or dist.group.WORLD),
                    use_local_synchronization=members_only,
                )
                if self.ranks.rank in ranks:
                    mine = _RankGroup(ranks, handle)
        return mine

    def holds(self, solver: int) -> bool:
        """Whether this rank keeps and applies the decompositions that rank `solver` makes."""
        return solver in self._workers.ranks

    def share_decompositions(self, parts: Sequence[tuple[int, Tensor]], symmetric: bool) -> None:
        """Broadcast each decomposition from its inverse worker to the rest of its group."""
        for source in self._workers.ranks if len(self._workers.ranks) > 1 else ():
            tensors = [tensor for solver, tensor in parts if solver == source]
            self._broadcast("decompositions", tensors, source, self._workers, symmetric)

    def share_directions(self, directions: Sequence[tuple[int, Tensor]]) -> None:
        """Fill in the preconditioned gradients that other worker groups computed."""
        placement = self.placement
        for group, source in enumerate(self._receivers.ranks[: placement.worker_group_count]):
            tensors = [v for solver, v in directions if placement.worker_group_of(solver) == group]
            self._broadcast("directions", tensors, source, self._receivers, symmetric=False)

    def _broadcast(
        self, what: str, tensors: Sequence[Tensor], source: int, group: _RankGroup, symmetric: bool
    ) -> None:
        send, ranks = source == self.ranks.rank, self.ranks
        run = functools.partial(dist.broadcast, src=ranks.global_rank(source), group=group.handle)
        ranks.transfer(what, tensors, run, symmetric=symmetric, send=send, receive=not send)
