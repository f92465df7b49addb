"""Which rank decomposes each layer, and which ranks precondition it (KAISA's strategies).

Ranks are dealt into teams: rank r is in team r mod T. Each layer belongs to one team. One member
decomposes it, all members hold the decomposition, and they send the preconditioned gradient to
their neighbours in other teams. "comm-opt" is one team, and "mem-opt" a team for each rank.
"""

from collections.abc import Sequence

from kfac_train.preconditioner.layers.layer import Layer
from kfac_train.preconditioner.settings import Settings


def _solve_cost(layer: Layer) -> int:
    if not layer.weight.requires_grad:
        return 0
    return sum(side.groups * side.blocks * side.block_size**3 for side in layer.sides)


class Placement:
    """A pure function of the layers and the world size, so all ranks agree without talking."""

    def __init__(self, layers: Sequence[Layer], world_size: int, settings: Settings) -> None:
        self.world_size = world_size
        if settings.grad_worker_fraction is not None:
            self.team_count = min(world_size, round(1 / settings.grad_worker_fraction))
        else:
            self.team_count = world_size if settings.strategy == "mem-opt" else 1
        self.solver_rank: dict[Layer, int] = {}
        loads = [0] * world_size
        for layer in sorted(layers, key=_solve_cost, reverse=True):
            rank = loads.index(min(loads))
            self.solver_rank[layer] = rank
            loads[rank] += _solve_cost(layer) + 1

    def team_of(self, layer: Layer) -> int:
        return self.solver_rank[layer] % self.team_count

    def holds(self, rank: int, layer: Layer) -> bool:
        return rank % self.team_count == self.team_of(layer)

    def teams(self) -> list[list[int]]:
        count = self.team_count
        return [list(range(team, self.world_size, count)) for team in range(count)]

    def neighbourhoods(self) -> list[list[int]]:
        """Runs of ranks whose t-th member is in team t. Ranks left over join the last run."""
        starts = list(range(0, self.world_size - self.team_count + 1, self.team_count))
        return [list(range(*ends)) for ends in zip(starts, [*starts[1:], self.world_size])]
