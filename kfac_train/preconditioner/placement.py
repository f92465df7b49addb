"""Which rank decomposes each stack, and which ranks precondition it (KAISA's strategies).

Ranks are dealt into teams: rank r is in team r mod T. Each stack belongs to one team. One member
decomposes it, all members hold the decomposition, and they send the preconditioned gradient to
their neighbours in other teams. "comm-opt" is one team, and "mem-opt" a team for each rank.
"""

from collections.abc import Sequence

from kfac_train.preconditioner.settings import Settings


def share_out(costs: Sequence[int], ranks: int) -> list[int]:
    """An owner for each item: the dearest goes first, to the rank that has least."""
    owners, loads = [0] * len(costs), [0] * ranks
    for item in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        owners[item] = loads.index(min(loads))
        loads[owners[item]] += costs[item] + 1
    return owners


class Placement:
    """A pure function of the settings and the world size, so all ranks agree without talking."""

    def __init__(self, world_size: int, settings: Settings) -> None:
        self.world_size = world_size
        if settings.grad_worker_fraction is not None:
            self.team_count = min(world_size, round(1 / settings.grad_worker_fraction))
        else:
            self.team_count = world_size if settings.strategy == "mem-opt" else 1

    def team_of(self, rank: int) -> int:
        return rank % self.team_count

    def teams(self) -> list[list[int]]:
        count = self.team_count
        return [list(range(team, self.world_size, count)) for team in range(count)]

    def neighbourhoods(self) -> list[list[int]]:
        """Runs of ranks whose t-th member is in team t. Ranks left over join the last run."""
        starts = list(range(0, self.world_size - self.team_count + 1, self.team_count))
        return [list(range(*ends)) for ends in zip(starts, [*starts[1:], self.world_size])]
