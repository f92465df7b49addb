"""What the hooks of a sharded model do: they keep a few samples, and sum nothing.

A rank under tensor parallelism sees only some of a sample's features, and no rank of a large job
has room for the sums of all layers. So samples wait for `step()`, which sends them to each matrix's
owner. The hooks see a weight as the `Part` of it that this rank computes with.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kfac_train.curvature.capture.recorder import Recorder
from kfac_train.curvature.capture.statistics import Place, Statistics
from kfac_train.curvature.diagnostics import PhaseTimer
from kfac_train.curvature.layers.kinds import LayerKind
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.shards import (
    Runs,
    is_sharded,
    length_of,
    local,
    own_region,
    shape_of,
    sharded_axis,
)

# All ranks together take this many times `max_rows` from a matrix, and none more than `max_rows`.
ROWS_OF_A_JOB = 4
MARKED_ENTRIES = 4096
# Two marks of a layer's inputs, and two of the gradient at its output.
MARKS = 4


class Part(NamedTuple):
    """The groups, outputs and inputs of a weight that one rank computes with."""

    groups: Runs
    outputs: Runs
    inputs: Runs
    # The ranks that hold the other features of the same samples, and this one, in the mesh's order.
    peers: tuple[int, ...]


def part_of(layer: Layer, live: Any) -> Part | None:
    """`live` is the weight as the module holds it. It is `None` for a cut that we cannot follow."""
    shape, rank = layer.weight_shape, dist.get_rank()
    dense = torch.empty(shape, device="meta")
    view = layer.kind.weight_view(dense)
    runs: list[Runs] = [(range(n),) for n in (*view.shape[:2], view.shape[2:].numel())]
    if not is_sharded(live) and live.shape == shape:
        return Part(runs[0], runs[1], runs[2], (rank,))
    weight: Any = live if is_sharded(live) else layer.weight
    if not is_sharded(weight):
        return None
    mesh, placements = weight.device_mesh, list(weight.placements)
    # A plain shard is what is left once FSDP2 has gathered along the mesh's first axes.
    for gathered in range(0 if is_sharded(live) else mesh.ndim):
        placements[gathered] = None
        if shape_of(own_region(shape, placements, mesh)) == live.shape:
            break
    region, place = own_region(shape, placements, mesh), list(mesh.get_coordinate())
    if shape_of(region) != local(live).shape or not local(live).numel():
        return None
    for mesh_axis, placement in enumerate(placements):
        if (axis := sharded_axis(placement, len(shape))) is None or shape[axis] == 1:
            continue
        forms = list(zip(view.shape, view.stride()))
        if view.ndim != 3 or (form := (shape[axis], dense.stride(axis))) not in forms:
            return None
        runs[forms.index(form)] = region[axis]
        place[mesh_axis] = slice(None) if forms.index(form) else place[mesh_axis]
    return Part(runs[0], runs[1], runs[2], tuple(mesh.mesh[tuple(place)].flatten().tolist()))


def _marks_of(tensor: Tensor) -> Tensor:
    """Two numbers that are equal on ranks that see the same tensor, and otherwise differ."""
    flat = tensor.reshape(-1)
    flat = flat if flat.is_floating_point() else flat.float()
    dtype = torch.promote_types(flat.dtype, torch.float32)
    sample = flat[:: len(flat) // MARKED_ENTRIES | 1].to(dtype)
    signs = torch.arange(len(sample), device=flat.device, dtype=dtype).cos()
    return torch.stack([torch.linalg.vector_norm(flat, dtype=dtype), sample.dot(signs)]).float()


class Samples(NamedTuple):
    """Of one call, shaped (groups, samples, features). A lookup's one input is its token."""

    inputs: Tensor
    gradients: Tensor
    # How many of the batch's samples each stands for.
    weight: float
    place: Place
    in_sequence: bool = False
    is_lookup: bool = False
    padding_idx: int | None = None


class KeptSamples(Statistics):
    """They are thinned to `limit` for each matrix, so memory does not grow with micro-batches."""

    def __init__(self, layer: Layer, limit: int | None) -> None:
        self._limit = limit or math.inf
        super().__init__(layer)

    def clear(self) -> None:
        super().clear()
        self.calls: list[Samples] = []
        self.marks: Tensor | None = None

    def accepts(self, source: int) -> bool:
        return not (self.calls and source > self.source) and super().accepts(source)

    def mark(self, tensor: Tensor, *, is_input: bool) -> None:
        if self.marks is None:
            self.marks = torch.zeros(MARKS, device=tensor.device, dtype=torch.float32)
        if tensor.layout == torch.strided:
            self.marks.view(2, -1)[0 if is_input else 1] += _marks_of(tensor).to(self.marks.device)

    def add_samples(
        self, inputs: Tensor, gradients: Tensor, weight: float, in_sequence: bool, place: Place
    ) -> None:
        self._keep(Samples(inputs.clone(), gradients.clone(), weight, place, in_sequence))

    def add_lookup(
        self,
        tokens: Tensor,
        gradients: Tensor,
        index: Tensor,
        padding_idx: int | None,
        transposed: bool,
        bags: Sequence[Tensor] = (),
    ) -> None:
        picked = gradients[bags[0][index]] * bags[1][index, None] if bags else gradients[index]
        pair = tokens[index].long().view(1, -1, 1), picked[None]
        place, weight = Place(transposed=transposed), len(tokens) / len(index)
        self._keep(Samples(*pair, weight, place, is_lookup=True, padding_idx=padding_idx))

    def _keep(self, new: Samples) -> None:
        self.calls.append(new)
        counts = {
            number: call.inputs.shape[1]
            for number, call in enumerate(self.calls)
            if call.place.groups == new.place.groups
        }
        while sum(counts.values()) > max(self._limit, len(counts)):
            call = self.calls[number := max(counts, key=counts.__getitem__)]
            inputs, gradients = (own[:, ::2].clone() for own in call[:2])
            weight, counts[number] = call.weight * counts[number] / inputs.shape[1], inputs.shape[1]
            self.calls[number] = call._replace(inputs=inputs, gradients=gradients, weight=weight)


class PartRecorder(Recorder):
    """It records one part of one weight, as a `layer` of the part's shape that is not cut up."""

    def __init__(self, whole: "ShardRecorder", pieces: Sequence[Layer], part: Part) -> None:
        self._whole, self._pieces, self.part = whole, pieces, part
        first, limit = pieces[0], whole.sampler.max_rows
        self.layer = first.resized(local(whole.live_weight(first)).shape, piece=None)
        if limit is not None:
            # This many ranks give the matrix samples of their own.
            ranks = whole.ranks * self.layer.groups / first.groups / len(part.peers)
            limit = min(limit, math.ceil(ROWS_OF_A_JOB * limit / ranks))
        super().__init__([self.layer], limit, whole.timer, None)
        self.statistics[self.layer] = self.kept = KeptSamples(self.layer, limit)
        # Peers must pick the same samples.
        self.restart(whole.step, part.peers[0])

    def live_weight(self, layer: Layer) -> Tensor:
        return self._whole.live_weight(self._pieces[0])

    def as_in_whole_table(self, tokens: Tensor) -> Tensor:
        """From indices into this rank's rows of an embedding."""
        return (
            tokens + (self.part.inputs if self.layer.is_embedding else self.part.outputs)[0].start
        )

    def begin(
        self,
        layer: Layer,
        weight: Tensor,
        source: int,
        batch: Tensor | None,
        grad: Tensor,
        samples: float,
        examples: int,
    ) -> Statistics | None:
        self.inputs, self.hash_inputs = (
            list(map(local, self._whole.inputs)),
            self._whole.hash_inputs,
        )
        self.is_sequence_first = self._whole.is_sequence_first
        begun = super().begin(layer, weight, source, batch, grad, samples, examples)
        self._whole.saw_derivatives |= self.saw_derivatives
        if begun:
            self.kept.mark(grad, is_input=False)
            self._whole.inputs, self._whole.statistics[self._pieces[0]].hashes = [], begun.hashes
            for piece in self._pieces:
                self._whole.statistics[piece].samples_offered = begun.samples_offered
        return begun

    def fits(self, inputs: Tensor, grad: Tensor) -> bool:
        """Whether a module's input and output are of the same samples, with known features."""
        first, part = self._pieces[0], self.part
        if type(first.kind).count_rows is not LayerKind.count_rows:  # As for a convolution.
            return len(part.peers) == 1
        outputs = length_of(part.outputs), sum(piece.outputs for piece in self._pieces)
        if first.is_embedding:
            return inputs.shape == grad.shape[:-1] and grad.shape[-1] in outputs
        is_known = inputs.shape[-1] in (length_of(part.inputs), first.inputs)
        return inputs.shape[:-1] == grad.shape[:-1] and is_known and grad.shape[-1] in outputs


class ShardRecorder(Recorder):
    """Its own `statistics` only count samples. `parts` has those of the present batch."""

    keeps_samples = True

    def __init__(
        self, layers: Sequence[Layer], max_rows: int | None, timer: PhaseTimer, grad_scaler: Any
    ) -> None:
        super().__init__(layers, max_rows, timer, grad_scaler)
        self.pieces: dict[LayerKind, list[Layer]] = {}
        for layer in layers:
            self.pieces.setdefault(layer.kind, []).append(layer)
        meshes = [layer.weight.device_mesh for layer in layers if is_sharded(layer.weight)]  # type: ignore[attr-defined]
        self.ranks = max([mesh.size() for mesh in meshes], default=1)
        self.parts: dict[LayerKind, PartRecorder] = {}

    def restart(self, step: int, rank: int) -> None:
        super().restart(step, rank)
        self.parts = {}

    def live_weight(self, layer: Layer) -> Tensor:
        """transformers has a module hold `weight.to_local()` while it runs."""
        parameters, name = self._holders.get(layer, ({}, ""))
        if node := getattr(parameters.get(name), "grad_fn", None):
            return getattr(node.next_functions[0][0], "variable", layer.weight)
        return super().live_weight(layer)

    def of_part(self, layer: Layer) -> PartRecorder | None:
        """The recorder for all pieces of the layer's weight, if the layer is the first of them."""
        pieces, live = self.pieces[layer.kind], self.live_weight(layer)
        known = self.parts.get(layer.kind)
        if layer is not pieces[0] or (known and known.layer.weight_shape == local(live).shape):
            return known if layer is pieces[0] else None
        if (known and known.kept.calls) or (part := part_of(layer, live)) is None:
            return None
        self.parts[layer.kind] = PartRecorder(self, pieces, part)
        return self.parts[layer.kind]

    def record_bags(
        self, layers: Sequence[Layer], lookups: Tensor, grad: Tensor, batch: Tensor | None = None
    ) -> None:
        if own := self.of_part(layers[0]):
            own.record_bags([own.layer], local(lookups), local(grad), batch)

    def record_call(
        self, layers: Sequence[Layer], inputs: Tensor, grad: Tensor, batch: Tensor | None = None
    ) -> None:
        inputs, grad = local(inputs), local(grad)
        if (own := self.of_part(layers[0])) and own.fits(inputs, grad):
            if own.layer.is_embedding and not is_sharded(self.live_weight(layers[0])):
                inputs = own.as_in_whole_table(inputs)
            own.record_call([own.layer], inputs, grad, batch)
            own.kept.mark(inputs, is_input=True)
