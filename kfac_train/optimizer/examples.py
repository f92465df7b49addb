"""What a refresh learns of a batch's examples, and how ranks gather it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.optimizer import near_duplicates, repeats
from kfac_train.optimizer.hashes import hashes_of
from kfac_train.optimizer.near_duplicates import PROBE_COLUMNS, PROBES, RESERVOIR
from kfac_train.optimizer.repeats import SKETCH, SKETCH_SIZE
from kfac_train.optimizer.simhashes import simhashes_of
from kfac_train.optimizer.tensors import Tensors

# The parts of a rank's row in a sum over ranks.
PARTS = 1, SKETCH_SIZE, PROBES * PROBE_COLUMNS


class Examples(NamedTuple):
    """Of all of a step's batches and ranks."""

    number: Tensor
    sketch: Tensor
    probes: Tensor


def hashes_and_probes(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """From the tensors that a model was given. Only the largest is compared for likeness."""
    # Its own hash marks an exact copy of it, such as one image with a second question.
    hashes, largest, keys = hashes_of(inputs)
    chosen = near_duplicates.lowest(keys)
    return hashes, torch.cat([keys[chosen, None], simhashes_of(largest[chosen])], 1)


def for_sum(batches: Sequence[Sequence[Tensor]], rank: int, ranks: int, like: Tensor) -> Tensor:
    """This rank's examples in its own place, so that a sum over ranks gathers all."""
    rows = like.new_zeros(ranks, sum(PARTS))
    if batches:
        hashes, probes = ([own.to(like) for own in parts] for parts in zip(*batches))
        number, sketch, chosen = rows[rank].split(PARTS)
        number.fill_(sum(map(len, hashes)))
        sketch.copy_(repeats.merged(*hashes))
        chosen.copy_(near_duplicates.merged(*probes).flatten())
    return rows.flatten()


def gathered(sums: Tensor) -> Examples:
    """From the sum of `for_sum`.

    Ranks that were given the same batch, as under tensor parallelism, count once. Nor has an
    example come again if it is twice in one step, as two views of it may be.
    """
    numbers, sketches, probes = sums.view(-1, sum(PARTS)).float().split(PARTS, 1)
    probes = probes.reshape(-1, PROBE_COLUMNS)
    if len(sketches) > 1:
        keys, probes = sketches.sum(1), near_duplicates.merged(probes)
        numbers = numbers.masked_fill((keys[:, None] == keys).tril(-1).any(1, keepdim=True), 0)
    return Examples(numbers.sum(), repeats.merged(sketches).abs(), probes)


def share_of_step(
    examples: Examples, state: Tensors, is_sound: Tensor, are_logits: Tensor, earlier: Tensor
) -> Tensor:
    """The share of the data set that these examples are. A sound step's go into the state.

    Near-duplicates count only for logits. They may be neighbours on a densely sampled surface, and
    a regression loses far more by leaving out that detail than by fitting noise.

    The `earlier` share holds until enough new examples refute it, so it outlasts `forget`.
    """
    device = examples.sketch.device
    sketch = repeats.merged(state[SKETCH].to(device), examples.sketch)
    reservoir = state[RESERVOIR].to(device).view(near_duplicates.RESERVOIR_ROWS, -1)
    reservoir = near_duplicates.updated(reservoir, examples.probes)
    for kept, new in ((state[SKETCH], sketch), (state[RESERVOIR], reservoir.flatten())):
        kept.copy_(new.to(kept.device).where(is_sound.to(kept.device) > 0, kept))
    of_copies = near_duplicates.share_of_data(reservoir) * are_logits.to(device)
    share = examples.number * (repeats.share_of_data(sketch) + of_copies)
    return share.maximum(earlier.to(share).fmin(examples.number * repeats.highest_share(sketch)))


def forget(states: Iterable[Tensors]) -> None:
    """Erase the hashes, with which anyone could test whether an example was trained on."""
    for state in states:
        for key in state.keys() & {SKETCH, RESERVOIR}:
            state[key].zero_()
