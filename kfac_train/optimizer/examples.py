"""What a refresh learns of a batch's examples, and how ranks gather it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.optimizer import graphs, hybrids, near_duplicates, repeats
from kfac_train.optimizer.hashes import hashes_of
from kfac_train.optimizer.hybrids import HYBRIDS
from kfac_train.optimizer.labels import labels_of
from kfac_train.optimizer.near_duplicates import PROBE_COLUMNS, PROBES, RESERVOIR
from kfac_train.optimizer.repeats import FIRST_EPOCH, SKETCH, SKETCH_SIZE
from kfac_train.optimizer.simhashes import simhashes_of
from kfac_train.optimizer.tensors import Tensors, ramp

# The parts of a rank's row in a sum over ranks.
PARTS = 1, SKETCH_SIZE, SKETCH_SIZE, PROBES * PROBE_COLUMNS
# The entries of the first parameter's state that describe examples, and their shapes.
HASHES = {
    SKETCH: (SKETCH_SIZE,),
    HYBRIDS: (SKETCH_SIZE,),
    RESERVOIR: (near_duplicates.RESERVOIR_ROWS, near_duplicates.RESERVOIR_COLUMNS),
    FIRST_EPOCH: (1,),
}
# A set is meant to be learned by heart if its examples times an epoch's steps are at most the first
# number, as with a truth table, or a batch that tests a loop. Repeats count fully from the second.
TINY_SETS = 32, 64
# Equal inputs are one example while up to the first share of their labels conflicts, which is the
# most that noise in a lone output's sign gives. From the second they are different examples.
CONFLICTS = 0.5, 0.7


class Examples(NamedTuple):
    """Of all of a step's batches and ranks."""

    number: Tensor
    sketch: Tensor
    hybrids: Tensor
    probes: Tensor


def hashes_and_probes(inputs: Sequence[Tensor], grad: Tensor, step: int) -> tuple[Tensor, ...]:
    """From the tensors that a model was given, and the gradient at its last layer's output.

    Only the largest input is compared for likeness.
    """
    inputs = graphs.as_examples(inputs)
    # Its own hash marks an exact copy of it, such as one image with a second question.
    hashes, largest, keys = hashes_of(inputs)
    chosen = near_duplicates.lowest(keys)
    # With a second input, one example may rightly have several labels.
    labels = labels_of(grad, len(keys), chosen) * (hashes == keys)[chosen]
    probes = torch.cat([keys[chosen, None], labels[:, None], simhashes_of(largest[chosen])], 1)
    return hashes, hybrids.hashes_of_hybrids(inputs, hashes, step), probes


def for_sum(batches: Sequence[Sequence[Tensor]], rank: int, ranks: int, like: Tensor) -> Tensor:
    """This rank's examples in its own place, so that a sum over ranks gathers all."""
    rows = like.new_zeros(ranks, sum(PARTS))
    if batches:
        hashes, of_hybrids, probes = ([own.to(like) for own in parts] for parts in zip(*batches))
        row = Examples(*rows[rank].split(PARTS))
        row.number.fill_(sum(map(len, hashes)))
        row.sketch.copy_(repeats.merged(*hashes))
        row.hybrids.copy_(repeats.merged(*of_hybrids))
        row.probes.copy_(near_duplicates.merged(*probes).flatten())
    return rows.flatten()


def gathered(sums: Tensor) -> Examples:
    """From the sum of `for_sum`.

    Ranks that were given the same batch, as under tensor parallelism, count once. Nor has an
    example come again if it is twice in one step, as two views of it may be.
    """
    numbers, sketches, of_hybrids, probes = sums.view(-1, sum(PARTS)).float().split(PARTS, 1)
    probes = probes.reshape(-1, PROBE_COLUMNS)
    if len(sketches) > 1:
        keys, probes = sketches.sum(1), near_duplicates.merged(probes)
        numbers = numbers.masked_fill((keys[:, None] == keys).tril(-1).any(1, keepdim=True), 0)
        sketches, of_hybrids = repeats.merged(sketches), repeats.merged(of_hybrids)
    return Examples(numbers.sum(), sketches.flatten().abs(), of_hybrids.flatten().abs(), probes)


def _remembered(examples: Examples, state: Tensors, is_sound: Tensor) -> list[Tensor]:
    """The entries of `HASHES` with these examples. A sound step's go into the state."""
    device = examples.sketch.device
    old = {key: state[key].to(device).view(shape) for key, shape in HASHES.items()}
    entries = [
        sketch := repeats.merged(old[SKETCH], examples.sketch),
        repeats.merged(old[HYBRIDS], examples.hybrids),
        near_duplicates.updated(old[RESERVOIR], examples.probes),
        repeats.first_epoch_of(sketch, old[FIRST_EPOCH]),
    ]
    for key, new in zip(HASHES, entries):
        kept = state[key]
        kept.copy_(new.flatten().to(kept.device).where(is_sound.to(kept.device) > 0, kept))
    return entries


def share_of_step(
    examples: Examples,
    state: Tensors,
    is_sound: Tensor,
    are_logits: Tensor,
    error_left: Tensor,
    earlier: Tensor,
    steps: Tensor,
) -> Tensor:
    """The share of the data set that these examples are, or 0 where its repeats do no harm.

    Near-duplicates count only for logits. They may be neighbours on a densely sampled surface, and
    a regression loses far more by leaving out that detail than by fitting noise.

    The `earlier` share holds until enough new examples refute it, so it outlasts `forget`.
    """
    sketch, of_hybrids, reservoir, first_epoch = _remembered(examples, state, is_sound)
    exact, highest = repeats.shares_of_data(sketch, first_epoch[0])
    of_one = exact.maximum(near_duplicates.share_of_data(reservoir) * are_logits.to(exact.device))
    held = earlier.to(exact.device).fmin(examples.number * highest)
    # Nobody augments a set that is to be learned by heart, so only exact repeats count here.
    is_large = ramp(1 / (exact * (examples.number * exact).clamp_max(1)), *TINY_SETS)
    is_scarce = hybrids.beyond_chance(exact, repeats.shares_of_data(of_hybrids)[0])
    # True conflicts cannot be fitted. A model that reorders its rows shows false ones.
    conflicts = near_duplicates.conflicts_of_equals(reservoir).fmin(error_left.to(exact))
    are_copies = 1 - ramp(conflicts, *CONFLICTS)
    share = held.maximum(examples.number * of_one)
    is_late = repeats.beyond_first_epoch(share, steps.to(share))
    return share * is_late * is_large * is_scarce * are_copies


def forget(states: Iterable[Any]) -> None:
    """Erase the hashes, with which anyone could test whether an example was trained on."""
    for state in states:
        for key in state.keys() & HASHES if isinstance(state, dict) else ():
            state[key].zero_()
