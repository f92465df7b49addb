"""Sending `KFAC`'s decompositions and directions. Their order depends only on what was agreed."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from kfac_train.curvature.ranks import Ranks
from kfac_train.preconditioner.placement import Placement
from kfac_train.preconditioner.settings import Settings


class _Group(NamedTuple):
    ranks: list[int]  # As numbered in the model's process group.
    handle: Any


def _timeout_of(group: Any) -> timedelta | None:
    """A new group would otherwise wait its backend's default. torch has no public way to ask."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


class Exchange:
    """Each tensor comes with the rank that solves its stack. Alone, it does nothing."""

    def __init__(self, ranks: Ranks, settings: Settings) -> None:
        self.ranks = ranks
        self.placement = Placement(ranks.world_size, settings)
        self._everyone = _Group(list(range(ranks.world_size)), ranks.group)
        self._team = self._join(self.placement.teams())
        self._neighbourhood = self._join(self.placement.neighbourhoods())

    def _join(self, partition: list[list[int]]) -> _Group:
        """This rank's part of a partition of the ranks, as a process group."""
        if len(partition) == 1:
            return self._everyone
        mine = _Group([self.ranks.rank], None)
        # Only its members can be asked to make a group if the model spans part of the job.
        members_only = self.ranks.world_size != dist.get_world_size()
        for ranks in partition:
            if len(ranks) > 1 and (self.ranks.rank in ranks or not members_only):
                handle = dist.new_group(
                    [self.ranks.global_rank(rank) for rank in ranks],
                    timeout=_timeout_of(self._everyone.handle or dist.group.WORLD),
                    use_local_synchronization=members_only,
                )
                if self.ranks.rank in ranks:
                    mine = _Group(ranks, handle)
        return mine

    def holds(self, solver: int) -> bool:
        """Whether this rank keeps and applies what that one decomposes."""
        return solver in self._team.ranks

    def share_decompositions(self, parts: Sequence[tuple[int, Tensor]], symmetric: bool) -> None:
        """From each solver to the rest of its team."""
        for source in self._team.ranks if len(self._team.ranks) > 1 else ():
            tensors = [tensor for solver, tensor in parts if solver == source]
            self._broadcast("decompositions", tensors, source, self._team, symmetric)

    def share_directions(self, directions: Sequence[tuple[int, Tensor]]) -> None:
        """Fill in the directions that other teams computed."""
        for team, source in enumerate(self._neighbourhood.ranks[: self.placement.team_count]):
            tensors = [v for solver, v in directions if self.placement.team_of(solver) == team]
            self._broadcast("directions", tensors, source, self._neighbourhood, symmetric=False)

    def _broadcast(
        self, what: str, tensors: Sequence[Tensor], source: int, group: _Group, symmetric: bool
    ) -> None:
        send, ranks = source == self.ranks.rank, self.ranks
        run = functools.partial(dist.broadcast, src=ranks.global_rank(source), group=group.handle)
        ranks.transfer(what, tensors, run, symmetric=symmetric, send=send, receive=not send)
