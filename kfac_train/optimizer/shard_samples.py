"""A sharded model's samples on their way to each matrix's owner, who sums them.

Ranks may see the same samples, as tensor-parallel ones do outside the layers that they split. That
shows in no placement where activations are plain tensors, so the ranks compare marks of what they
saw, and those who saw the same share one vote.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.capture.kept_samples import MARKS, PartRecorder, Samples, ShardRecorder
from kfac_train.curvature.capture.statistics import Place, Statistics
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.shards import Runs, length_of, overlaps
from kfac_train.optimizer.job import Job, Parcel
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.plan import Round
from kfac_train.optimizer.shard_distributor import owner_of_groups

# Cards may round the same computation differently.
SAME_MARK = 1e-4


class _Label(NamedTuple):
    """What the owner must know of a call's samples. Peers that split a call give equal ones."""

    layer: int  # The first piece of the weight, among the layout's layers.
    groups: range
    transposed: bool
    in_sequence: bool
    is_lookup: bool
    padding_idx: int | None
    weight: float
    # The first of the ranks that saw the call, and its number there.
    call: tuple[int, int]


def _splits(recorder: PartRecorder, pieces: Sequence[Layer], call: Samples) -> list[Runs | None]:
    """For a call's inputs and gradients, the features that this rank has, or `None` for all."""
    part, widths = recorder.part, (pieces[0].inputs, sum(piece.outputs for piece in pieces))
    sides = list(zip((part.inputs, part.outputs), widths))[:: -1 if call.place.transposed else 1]
    splits = [runs if own.shape[2] < width else None for own, (runs, width) in zip(call, sides)]  # type: ignore[union-attr]
    return [None if call.is_lookup else splits[0], splits[1]]


def _are_same(marks: Tensor, own: Tensor) -> Tensor:
    return ((marks - own).abs() <= SAME_MARK * own.abs()).all(-1)


class JobSamples:
    """The samples of one batch. Every rank must make it, and it does not wait for the device."""

    def __init__(self, job: Job, layout: Layout, recorder: Any) -> None:
        self._job, self._layers = job, layout.layers
        self._recorder: ShardRecorder = recorder
        self._index = {layer: index for index, layer in enumerate(layout.layers)}
        rank, team, counts, places = dist.get_rank(), dist.get_rank(), [], []
        blank = torch.zeros(MARKS, device=job.device, dtype=torch.float32)
        marks = [blank] * len(layout.layers)
        for index, layer in enumerate(layout.layers):
            count = place = 0.0
            if (own := recorder.parts.get(layer.kind)) and own.kept.calls:
                if any(_splits(own, recorder.pieces[layer.kind], own.kept.calls[0])):
                    place, team = own.part.peers.index(rank), min(team, *own.part.peers)
                count = 0 if place else own.kept.samples_offered * own.layer.groups / layer.groups
                marks[index] = own.kept.marks.to(job.device)
            counts.append(count)
            places.append(place)
        numbers = to_device([*places, *[team] * len(places), *counts], job.device, torch.float32)
        table = torch.cat([torch.stack([blank, *marks])[1:], numbers.view(3, -1).T], 1)
        every = job.gathered(table)
        # For each rank and layer, whether it saw what we saw.
        are_same = _are_same(every[..., : MARKS + 1], table[:, : MARKS + 1])
        self._votes = are_same.sum(0).clamp_min(1).to(layout.dtype).reciprocal()
        self.counts = job.sum_numbers(self._votes * table[:, -1])

        are_copies = (are_same & (table[:, :MARKS] != 0).any(1)).any(1)
        are_copies[job.rank] = True
        teams = every[:, 0, -2] if layout.layers else torch.arange(len(every), device=job.device)
        # For each rank, whether it works on the same batch as we do.
        self.mates = ((teams[:, None] == teams) & are_copies).any(1)

    def usual_count(self) -> Tensor:
        """The samples that the median layer saw, over the whole job."""
        counts = torch.cat([self.counts, self.counts.new_zeros(1)])
        return counts.where(counts > 0, torch.nan).nanquantile(0.5).nan_to_num(0)

    def batches(self) -> Tensor:
        """How many different batches the ranks work on."""
        return self._job.sum_numbers(self.mates.sum().to(self._votes).reciprocal())

    def counted_once(self, sums: Tensor) -> Tensor:
        """This rank's term of a sum over the batch, such as of the gradient at the output.

        Mates have equal sums, unless each has a part of the output, as under `loss_parallel`.
        """
        copies = (_are_same(self._job.gathered(sums), sums.to(self._job.device)) & self.mates).sum()
        return sums / copies.clamp_min(1).to(sums.device)

    def _parcels(self, first: Layer, wanted: range) -> Iterator[Parcel]:
        """What this rank has for some groups of the weight whose first piece is `first`."""
        if (own := self._recorder.parts.get(first.kind)) is None:
            return
        index, rank, peers = self._index[first], dist.get_rank(), own.part.peers
        for number, call in enumerate(own.kept.calls):
            splits = _splits(own, self._recorder.pieces[first.kind], call)
            leader = peers[0] if any(splits) else rank
            used = range(length_of(own.part.groups))[call.place.groups]
            for held, asked in overlaps(own.part.groups, wanted):
                for rows, within in overlaps((used,), range(held.start, held.stop)):
                    groups = wanted[asked][within]
                    kind = call.place.transposed, call.in_sequence, call.is_lookup, call.padding_idx
                    label = _Label(index, groups, *kind, call.weight, (leader, number))
                    for side, runs in enumerate(splits):
                        if runs or leader == rank:
                            values: Any = call[side]
                            values = values[rows]
                            if side:
                                vote = self._votes[index].sqrt().to(values.device)
                                values = values.to(first.dtype) * vote
                            yield (label, side, runs), values

    def sums_for(self, round: Round, statistics: dict[Layer, Statistics]) -> None:
        """Add the job's samples to the statistics of this rank's share. Every rank must call it."""
        outgoing: list[list[Parcel]] = [[] for _ in round.shares]
        owners = owner_of_groups(round.shares)
        for matrix in round.matrices:
            for layer in matrix.layers:
                if layer is self._recorder.pieces[layer.kind][0]:
                    for groups, owner in owners[matrix.weight]:
                        outgoing[owner] += self._parcels(layer, groups)
                    self._recorder.parts.pop(layer.kind, None)

        calls: dict[_Label, list[Any]] = defaultdict(lambda: [None, None])
        for (label, side, runs), values in self._job.swap(outgoing):
            values, sides = values.to(round.device), calls[label]
            if runs is None:
                sides[side] = values
                continue
            if sides[side] is None:
                pieces = self._recorder.pieces[self._layers[label.layer].kind]
                widths = pieces[0].inputs, sum(piece.outputs for piece in pieces)
                sides[side] = values.new_zeros(*values.shape[:2], widths[side != label.transposed])
            for held, whole in overlaps(runs, range(sides[side].shape[2])):
                sides[side][..., whole] = values[..., held]

        alike: dict[_Label, list[list[Tensor]]] = defaultdict(list)
        for label, sides in calls.items():
            alike[label._replace(call=(0, 0))].append(sides)
        layers = defaultdict(list)
        for matrix, piece in round.own.pieces:
            for layer in piece.layers:
                layers[layer.kind].append((matrix.groups, statistics[layer]))
        for label, members in alike.items():
            inputs, gradients = (torch.cat(side, 1) for side in zip(*members))
            for groups, own in layers[self._layers[label.layer].kind]:
                if label.groups.start in groups:
                    _add(own, label, groups.start, inputs, gradients)


def _add(own: Statistics, label: _Label, first: int, inputs: Tensor, gradients: Tensor) -> None:
    own.samples_offered += label.weight * inputs.shape[1]
    if label.is_lookup:
        tokens, gradients = inputs.flatten(), gradients[0] * label.weight**0.5
        index = torch.arange(len(tokens), device=tokens.device)
        own.add_lookup(tokens, gradients, index, label.padding_idx, label.transposed)
        return
    piece = own.layer.piece or slice(None)
    inputs = inputs[..., piece] if label.transposed else inputs
    gradients = gradients if label.transposed else gradients[..., piece]
    place = Place(slice(label.groups.start - first, label.groups.stop - first), label.transposed)
    own.add_samples(inputs, gradients, label.weight, label.in_sequence, place)
