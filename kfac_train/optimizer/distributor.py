"""How values travel between the ranks and each matrix's owner: in one process, DDP or FSDP2.

Every rank advances its own momentum and writes its own weights. Between the two, each matrix has
one owner, who sees it whole. Values come as flat buffers by name. Those named for an entry of a
piece's state lie as that entry does, and all others lie as the round's weights do.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer.matrices import PIECE_ENTRIES
from kfac_train.optimizer.tensors import Packing, Tensors

if TYPE_CHECKING:
    from kfac_train.optimizer.plan import Round, Share


def _size(share: "Share", name: str) -> int:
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
        return flat.split([_size(share, name) for share in round.shares])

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


class ShardDistributor(Distributor):
    """FSDP2. The state stays sharded. Shards go to the owner, and results back, by all-to-all."""

    makes_copies = True

    def __init__(self, mesh: Any) -> None:
        self._group = mesh.get_group(mesh.ndim - 1)
        self.rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)
        self._known: dict[tuple[Share, str], tuple[Packing, list[int]]] = {}
        self._own_sizes: dict[tuple[Round, str], list[int]] = {}

    def _wholes(self, share: "Share", name: str) -> tuple[Packing, list[int]]:
        """How a share's whole tensors lie, and the axis along which each is sharded."""
        name = name if name in PIECE_ENTRIES else ""
        if (share, name) not in self._known:
            shapes = [own[name] for _, piece in share.pieces if name in (own := piece.shapes())]
            packing, axes = (
                Packing([torch.empty(s, device="meta") for s in shapes]),
                [0] * len(shapes),
            )
            if not name:
                weights: list[Any] = [matrix.weight for matrix in share.matrices]
                packing, axes = share.packing, [weight.placements[-1].dim for weight in weights]
            self._known[share, name] = packing, axes
        return self._known[share, name]

    def _shards(self, share: "Share", name: str, whole: Tensor) -> list[list[Tensor]]:
        """Each rank's parts of a share's whole tensors, cut as `torch.chunk` cuts them."""
        packing, axes = self._wholes(share, name)
        shards: list[list[Tensor]] = [[] for _ in range(self.size)]
        for tensor, axis in zip(packing.views(whole), axes):
            length = tensor.shape[axis]
            chunk = math.ceil(length / self.size)
            for rank, parts in enumerate(shards):
                start = min(length, rank * chunk)
                parts.append(tensor.narrow(axis, start, min(chunk, length - start)))
        return shards

    def _by_owner(self, round: "Round", name: str, flat: Tensor) -> list[list[Tensor]]:
        """This rank's buffer, cut into its part of each share."""
        if (round, name) not in self._own_sizes:
            wholes = [torch.empty(_size(s, name), device="meta") for s in round.shares]
            own = [self._shards(s, name, w)[self.rank] for s, w in zip(round.shares, wholes)]
            self._own_sizes[round, name] = [sum(map(Tensor.numel, parts)) for parts in own]
        return [[part] for part in flat.split(self._own_sizes[round, name])]

    def to_owner(self, round: "Round", flats: Tensors) -> Tensors:
        wholes = {name: flat.new_empty(_size(round.own, name)) for name, flat in flats.items()}
        self._all_to_all(
            flats,
            {name: self._by_owner(round, name, flat) for name, flat in flats.items()},
            {name: self._shards(round.own, name, whole) for name, whole in wholes.items()},
        )
        return wholes

    def from_owner(self, round: "Round", wholes: Tensors, flats: Tensors) -> None:
        self._all_to_all(
            flats,
            {name: self._shards(round.own, name, wholes[name]) for name in flats},
            {name: self._by_owner(round, name, flat) for name, flat in flats.items()},
        )

    def to_all(self, round: "Round", name: str, flat: Tensor) -> Sequence[Tensor]:
        wholes = [flat.new_empty(_size(share, name)) for share in round.shares]
        shards = [self._shards(share, name, w) for share, w in zip(round.shares, wholes)]
        by_rank = [[part for own in shards for part in own[rank]] for rank in range(self.size)]
        self._all_to_all({name: flat}, {name: [[flat]] * self.size}, {name: by_rank})
        return wholes

    def _all_to_all(
        self,
        flats: Tensors,
        outgoing: dict[str, list[list[Tensor]]],
        incoming: dict[str, list[list[Tensor]]],
    ) -> None:
        """Both have, for each name and rank, what goes to it or comes from it. One call a type."""
        by_dtype = defaultdict(list)
        for name, flat in flats.items():
            by_dtype[flat.dtype].append(name)
        for names in by_dtype.values():
            like = flats[names[0]]
            sent, received = (
                [[t for name in names for t in parts[name][rank]] for rank in range(self.size)]
                for parts in (outgoing, incoming)
            )
            coming, going = ([sum(map(Tensor.numel, own)) for own in s] for s in (received, sent))
            sending = torch.cat([like.new_empty(0), *(t.flatten() for own in sent for t in own)])
            buffer = like.new_empty(sum(coming))
            dist.all_to_all_single(buffer, sending, coming, going, group=self._group)
            if targets := [tensor for own in received for tensor in own]:
                parts = buffer.split([target.numel() for target in targets])
                torch._foreach_copy_(targets, [p.view(t.shape) for p, t in zip(parts, targets)])

    def summed(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self._group)
        return values


def distributor_for(mesh: Any, replicas: Ranks | None) -> Distributor:
    if mesh is not None:
        return ShardDistributor(mesh)
    return ReplicaDistributor(replicas) if replicas else Distributor()
