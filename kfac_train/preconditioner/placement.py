"""Decides which rank decomposes each stack, and which ranks precondition it.

The strategies and terms are those of KAISA (Pauloski et al., 2021). Rank r belongs to gradient
worker group r mod N, and each stack is assigned to one group. One member, the inverse worker,
decomposes its factors. All members hold the decomposition and precondition the gradient, and each
broadcasts the result to its receiver group, which has a rank of every other worker group.
"comm-opt" has one worker group, and "mem-opt" has one for each rank.
"""

from collections.abc import Sequence

from kfac_train.preconditioner.settings import Settings


def share_out(costs: Sequence[int], ranks: int) -> list[int]:
    """Assign each item to a rank greedily: the costliest first, to the least loaded rank."""
    owners, loads = [0] * len(costs), [0] * ranks
    for item in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        owners[item] = loads.index(min(loads))
        loads[owners[item]] += costs[item] + 1
    return owners


class Placement:
    """It depends only on the settings and the world size, so ranks agree without communicating."""

    def __init__(self, world_size: int, settings: Settings) -> None:
        self.world_size = world_size
        if settings.grad_worker_fraction is not None:
            self.worker_group_count = min(world_size, round(1 / settings.grad_worker_fraction))
        else:
            self.worker_group_count = world_size if settings.strategy == "mem-opt" else 1

    def worker_group_of(self, rank: int) -> int:
        return rank % self.worker_group_count

    def worker_groups(self) -> list[list[int]]:
        count = self.worker_group_count
        return [list(range(first, self.world_size, count)) for first in range(count)]

    def receiver_groups(self) -> list[list[int]]:
        """Consecutive ranks, whose i-th is in worker group i. Leftover ranks join the last one."""
        starts = list(
            range(0, self.world_size - self.worker_group_count + 1, self.worker_group_count)
        )
        return [list(range(*ends)) for ends in zip(starts, [*starts[1:], self.world_size])]
