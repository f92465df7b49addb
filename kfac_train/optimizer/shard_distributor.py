"""How values travel between the shards of a matrix and its owner, in any layout.

The state stays sharded. An owner takes each region of its matrices from the nearest rank that holds
it, and sends results to all that do. Stacked experts are cut where their shards are, so an expert
that one rank holds is that rank's to compute, and nothing of it is sent.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.shards import Region, overlaps, shape_of
from kfac_train.optimizer.distributor import Distributor, size_in
from kfac_train.optimizer.job import Job
from kfac_train.optimizer.matrices import PIECE_ENTRIES, MatrixWeight
from kfac_train.optimizer.tensors import Packing, Tensors, row_placements

if TYPE_CHECKING:
    from kfac_train.optimizer.plan import Round, Share

Slices = tuple[slice, ...]


class _Block(NamedTuple):
    """A box of a tensor, as it lies in a shard and in what its owner has."""

    holders: list[int]
    in_shard: Slices
    in_whole: Slices


class _Leg(NamedTuple):
    """One end of a block's way: which of that end's tensors it is in, and where."""

    tensor: int
    slices: Slices
    # All holders get results, but only one sends to the owner.
    is_source: bool


class _Route(NamedTuple):
    """For one kind of buffer of a round."""

    shards: Packing
    wholes: Packing
    # For each owner, this rank's blocks of its share. And for each holder, its blocks of ours.
    to_owners: list[list[_Leg]]
    to_holders: list[list[_Leg]]
    # Whether no rank has anything to send.
    is_local: bool


def _meta(shape: Sequence[int]) -> Tensor:
    return torch.empty(tuple(shape), device="meta")


def _blocks(holders: dict[Region, list[int]], rows: range, shape: Sequence[int]) -> list[_Block]:
    """Of the given rows of a tensor."""
    wanted = rows, *map(range, shape[1:])
    return [
        _Block(ranks, *zip(*pairs))
        for region, ranks in holders.items()
        for pairs in itertools.product(*map(overlaps, region, wanted))
    ]


class ShardDistributor(Distributor):
    makes_copies = True

    def __init__(self, job: Job) -> None:
        self.job, self.rank, self.size = job, job.rank, job.world_size
        self._routes: dict[tuple[Round, str], _Route] = {}

    def parts_of(self, matrix: MatrixWeight) -> list[tuple[MatrixWeight, list[int]]]:
        """The parts of a weight that have one owner each, and the ranks that hold any of each."""
        weight: Any = matrix.weight
        holders = self.job.holders(weight, weight.shape, getattr(weight, "placements", ()))
        if not matrix.is_stack:
            return [(matrix, list(range(self.size)))]
        ends = sorted({0} | {run.stop for region in holders for run in region[0]})
        parts = []
        for groups in itertools.starmap(range, itertools.pairwise(ends)):
            blocks = _blocks(holders, groups, weight.shape)
            parts.append((matrix.of_groups(groups), sorted({r for b in blocks for r in b.holders})))
        return parts

    def _tensors(self, members: Sequence[Any], name: str) -> list[tuple[Any, MatrixWeight, Any]]:
        """For each tensor of this name that the weights or pieces have: a key, weight and shape."""
        if not name:
            return [((m.weight, ""), m, m.dense.shape) for m in members]
        shapes = [piece.shapes().get(name) for _, piece in members]
        return [((m.weight, p.suffix), m, s) for (m, p), s in zip(members, shapes) if s]

    def route(self, round: "Round", name: str) -> _Route:
        name = name if name in PIECE_ENTRIES else ""
        if (round, name) not in self._routes:
            self._routes[round, name] = self._find_route(round, name)
        return self._routes[round, name]

    def _find_route(self, round: "Round", name: str) -> _Route:
        held = {}
        forms: list[Tensor] = []
        for key, matrix, shape in self._tensors(round.pieces if name else round.matrices, name):
            weight: Any = matrix.weight
            placements = getattr(weight, "placements", ())
            placements = row_placements(weight, shape[0]) if name and placements else placements
            holders = self.job.holders(weight, shape, placements)
            held[id(key[0]), key[1]] = len(forms), holders
            forms.append(_meta(shape_of(next(r for r in holders if self.rank in holders[r]))))

        to_owners: list[list[_Leg]] = [[] for _ in range(self.size)]
        to_holders: list[list[_Leg]] = [[] for _ in range(self.size)]
        known: dict[tuple[int, range], tuple[list[_Block], list[_Block]]] = {}
        wholes: list[Tensor] = []
        is_local = True
        for owner, share in enumerate(round.shares):
            for key, matrix, shape in self._tensors(share.pieces if name else share.matrices, name):
                index, holders = held[id(key[0]), key[1]]
                start = shape[0] // len(matrix.groups) * matrix.groups.start
                if (form := (id(holders), range(start, start + shape[0]))) not in known:
                    blocks = _blocks(holders, form[1], shape)
                    known[form] = blocks, [b for b in blocks if self.rank in b.holders]
                blocks, own_blocks = known[form]
                is_local = is_local and all(block.holders == [owner] for block in blocks)
                for block in blocks if owner == self.rank else own_blocks:
                    source = min(block.holders, key=lambda rank: abs(rank - owner))
                    if self.rank in block.holders:
                        to_owners[owner].append(_Leg(index, block.in_shard, source == self.rank))
                    for rank in block.holders if owner == self.rank else ():
                        to_holders[rank].append(_Leg(len(wholes), block.in_whole, source == rank))
                if owner == self.rank:
                    wholes.append(_meta(shape))
        packings = (Packing(forms), Packing(wholes)) if name else (round.packing, round.own.packing)
        return _Route(*packings, to_owners, to_holders, is_local)

    def to_owner(self, round: "Round", flats: Tensors) -> Tensors:
        wholes = {name: flat.new_empty(size_in(round.own, name)) for name, flat in flats.items()}
        self._move(round, flats, wholes, to_owner=True)
        return wholes

    def from_owner(self, round: "Round", wholes: Tensors, flats: Tensors) -> None:
        self._move(round, flats, wholes, to_owner=False)

    def _move(self, round: "Round", flats: Tensors, wholes: Tensors, to_owner: bool) -> None:
        """With one collective for each type, or none if every block is its owner's."""
        names_by_type = defaultdict(list)
        for name, flat in flats.items():
            names_by_type[flat.dtype].append(name)
        for names in names_by_type.values():
            in_shards: list[list[Tensor]] = [[] for _ in range(self.size)]
            in_wholes: list[list[Tensor]] = [[] for _ in range(self.size)]
            for name in names:
                route = self.route(round, name)
                for ends, views, legs in (
                    (in_shards, route.shards.views(flats[name]), route.to_owners),
                    (in_wholes, route.wholes.views(wholes[name]), route.to_holders),
                ):
                    for end, own in zip(ends, legs):
                        end += [
                            views[x.tensor][x.slices] for x in own if x.is_source or not to_owner
                        ]
            sent, received = (in_shards, in_wholes) if to_owner else (in_wholes, in_shards)
            targets, sources = received[self.rank], sent[self.rank]
            sent[self.rank], received[self.rank] = [], []
            if not all(self.route(round, name).is_local for name in names):
                coming = [sum(map(Tensor.numel, own)) for own in received]
                buffer = self.job.all_to_all("matrices", sent, coming, flats[names[0]])
                remote = [target for own in received for target in own]
                parts = buffer.split([target.numel() for target in remote])
                targets += remote
                sources += [part.view(target.shape) for part, target in zip(parts, remote)]
            if targets:
                torch._foreach_copy_(targets, sources)

    def summed(self, values: Tensor) -> Tensor:
        return self.job.sum_numbers(values)


def owner_of_groups(shares: Sequence["Share"]) -> dict[Tensor, list[tuple[range, int]]]:
    """For each weight of a round, which rank computes which of its groups."""
    owners = defaultdict(list)
    for rank, share in enumerate(shares):
        for matrix in share.matrices:
            owners[matrix.weight].append((matrix.groups, rank))
    return owners
