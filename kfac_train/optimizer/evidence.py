"""What a refresh is given: all that the hooks have gathered, summed over the ranks."""

from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.capture.statistics import Statistics
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer import examples, scales
from kfac_train.optimizer.attachment import Attachment
from kfac_train.optimizer.games import Roles
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.outputs import Output
from kfac_train.optimizer.overfitting import LeftOut
from kfac_train.optimizer.shard_samples import JobSamples


class LayerSums(NamedTuple):
    """The parts of a layer's `Statistics` that a refresh reads."""

    packed: Tensor | None
    probes: list[Tensor | None]
    has_samples: bool

    @classmethod
    def taken_from(cls, statistics: Statistics) -> "LayerSums":
        packed, statistics.packed = statistics.packed, None
        return cls(packed, statistics.probes, statistics.samples_offered > 0)

    def as_statistics(self, layer: Layer) -> Statistics:
        statistics = Statistics(layer)
        statistics.packed, statistics.probes, statistics.samples_offered = self
        return statistics


class Evidence(NamedTuple):
    """All that differs from one refresh to the next, apart from the state and the step's inputs.

    Refreshes whose evidence differs only in the values of its tensors can share a CUDA graph.
    """

    batch: scales.Batch
    # For each of the layout's layers.
    sums: list[LayerSums]
    old_scales: Tensor
    left_out: LeftOut
    # Which matrices have no gradient.
    is_absent: Tensor
    # What the loss was multiplied by in the backward pass.
    loss_scale: Tensor | None
    # Each group's β₁.
    betas: list[float]
    # The step's number, up to `scales.USUAL_STEP`.
    number: int
    # The steps so far, with this one.
    steps: Tensor
    needs_sizes: bool
    # The step's gradient may be of several batches, of which this optimizer saw only one.
    batches: int


def summed_batch(
    layout: Layout,
    attachment: Attachment,
    ranks: Ranks | None,
    shards: JobSamples | None,
    old_scales: Tensor,
    batches: int,
) -> scales.Batch:
    """It also sums the layers' statistics over `ranks`, in place, unless the model is sharded."""
    statistics = [attachment.statistics[layer] for layer in layout.layers]
    attachment.seen_by_hooks.update(own.layer for own in statistics if own.samples_offered)
    attachment.has_measured = True
    output = attachment.outputs.totals(layout.device).to(layout.dtype)
    firsts = [own[0] for own in layout.layers_of.values()]
    heads = attachment.outputs.heads(firsts, layout.device).to(layout.dtype)
    if attachment.observer.recorder.saw_derivatives or not attachment.sees_output:
        # The loss is of the output's derivatives, or of a later pipeline stage's output.
        output, heads = torch.zeros_like(output), torch.zeros_like(heads)
    samples = median([own.samples_offered for own in statistics if own.samples_offered] or [0])
    count = to_device([samples], layout.device, layout.dtype)
    if ranks and shards:
        output = shards.counted_once(output)
        count.copy_(shards.usual_count() / ranks.world_size)
    rank, world_size = (ranks.rank, ranks.world_size) if ranks else (0, 1)
    hashes = [part for own in statistics for part in own.hashes]
    if not any(own.samples_offered for own in statistics):  # No layer has taken the inputs.
        hashes = attachment.observer.recorder.hashes(output.new_empty(0))
    seen = examples.for_sum(hashes, rank, world_size, output)
    roles = attachment.outputs.roles(layout.device).to(layout.dtype)
    parts = [heads, torch.cat([output, count]), roles, seen]
    sums = torch.cat(parts)
    if ranks:
        with attachment.observer.timer.phase("factors"):
            ranks.sum_packed([] if shards else statistics)
            sums = ranks.sum_numbers(sums).to(layout.device)
    heads, totals, roles, seen = sums.split(list(map(len, parts)))
    *output, samples = totals * batches
    # A table that has once been a head is tied, so it must never take a lookup's longer step.
    are_tables = to_device([layer.is_embedding for layer in firsts], layout.device, layout.dtype)
    is_tied = scales.Scales(*old_scales.unbind(1)).is_head * are_tables
    is_head = (heads > world_size / 2).to(layout.dtype).maximum(is_tied)
    losses = shards.batches() if shards else world_size * batches
    found = examples.gathered(seen)
    found = found._replace(number=found.number * batches)
    return scales.Batch(Output(*output), samples, is_head, found, losses, Roles(*roles))
