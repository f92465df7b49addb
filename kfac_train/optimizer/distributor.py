"""How values travel between the ranks and each matrix's owner: in one process or DDP.

Every rank advances its own momentum and writes its own weights. Between the two, each matrix has
one owner, who sees it whole. Values come as flat buffers by name. Those named for an entry of a
piece's state lie as that entry does, and all others lie as the round's weights do.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer.matrices import PIECE_ENTRIES
from kfac_train.optimizer.tensors import Tensors

if TYPE_CHECKING:
    from kfac_train.optimizer.plan import Round, Share


def size_in(share: "Share", name: str) -> int:
    return share.sizes[name] if name in PIECE_ENTRIES else share.packing.size


class Distributor:
    """One process, which computes everything."""

    rank, size = 0, 1
    # Whether an owner gets copies. Otherwise it gets views, and works on the state itself.
    makes_copies = False

    def to_owner(self, round: "Round", flats: Tensors) -> Tensors:
        """From this rank's part of a round, the whole of its own share."""
        return dict(flats)

    def from_owner(self, round: "Round", wholes: Tensors, flats: Tensors) -> None:
        """Write into each of `flats` what the owners have made of it."""

    def to_all(self, round: "Round", name: str, flat: Tensor) -> Sequence[Tensor]:
        """The whole of every share."""
        return flat.split([size_in(share, name) for share in round.shares])

    def summed(self, values: Tensor) -> Tensor:
        """Over the ranks that share the rounds."""
        return values


class ReplicaDistributor(Distributor):
    """DDP. Owners broadcast steps and the state that changed, so replicas stay bit-equal."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.rank, self.size = ranks, ranks.rank, ranks.world_size

    def to_owner(self, round: "Round", flats: Tensors) -> Tensors:
        return {name: self.to_all(round, name, flat)[self.rank] for name, flat in flats.items()}

    def from_owner(self, round: "Round", wholes: Tensors, flats: Tensors) -> None:
        ranks = self._ranks
        pending: list[Any] = [
            dist.broadcast(part, ranks.global_rank(owner), ranks.group, async_op=True)
            for name, flat in flats.items()
            for owner, part in enumerate(self.to_all(round, name, flat))
            if len(part)
        ]
        for work in pending:
            work.wait()

    def summed(self, values: Tensor) -> Tensor:
        return self._ranks.sum_numbers(values)
