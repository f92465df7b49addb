"""How large an augmented data set is, judged by how often an example is like an earlier one.

A *reservoir* keeps the SimHashes of a run's first examples. Each refresh compares a few of its own,
the *probes*, with them. A near-duplicate is far closer than the distances of the other neighbours
would lead one to expect, so the test suits data of any density and dimension.

A probe is a row with its exact hash, its label and its SimHashes. The reservoir's rows also have
their `Findings`. Unused rows are zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.optimizer.labels import agreements
from kfac_train.optimizer.simhashes import BITS, VIEWS, WORDS, signs_of
from kfac_train.optimizer.tensors import ramp


class Findings(NamedTuple):
    """Each has a value for each row of the reservoir."""

    # The number of probes that it was compared with, and how alike its first near-duplicate was.
    compared: Tensor
    likeness: Tensor
    # How alike the closest labelled probe was. It is 1 if equal, and negative for a conflict.
    agreement: Tensor
    # 1 if its own batch held near-duplicates, or −1 if one was not known to share its label.
    mate: Tensor

    @classmethod
    def of(cls, reservoir: Tensor) -> "Findings":
        return cls(*reservoir[:, PROBE_COLUMNS:].unbind(1))


# The first parameter's state keeps the reservoir.
RESERVOIR, RESERVOIR_ROWS, PROBES = "first_examples", 256, 64
# The places in a probe.
HASH, LABEL, SIMHASHES = range(3)
PROBE_COLUMNS = SIMHASHES + VIEWS * WORDS
RESERVOIR_COLUMNS = PROBE_COLUMNS + len(Findings._fields)
# The distances of these two neighbours show how fast the number of neighbours grows with distance.
NEAR, FAR = 8, 32
# That growth predicts at most NEAR × (NEAR / FAR)^RARITY strangers as close as a near-duplicate.
RARITY = 4
# It is also within this share of the NEAR-th neighbour's distance.
MAX_DISTANCE = 0.6
# Bits that are added to each distance. In few dimensions, chance makes some distances near zero.
ADDED_BITS = 2
# Near-duplicates are different examples in tight clusters if the first share of their labels
# conflicts. Copies seldom meet in a batch, so without labels it shows in the second share that do.
CLUSTERED_CONFLICTS, CLUSTERED_SHARE = 0.4, 0.12
# Most copies are changed too much to be found, so a hit that its label confirms counts this much.
CONFIRMED_HIT = 2.5
# With up to the first number of examples for each class, they are the classes' own clusters, which
# a model is meant to learn. They count fully from the second.
EXAMPLES_PER_CLASS = 2.0, 4.0
# Near-duplicates that meet in a batch with one label are either copies that are drawn with
# replacement, or fresh data in clusters. Nothing tells which, and this belief ruins neither.
DOUBTFUL_BELIEF = 0.25
# On fresh data, this many probes and this share of all may seem to have a near-duplicate.
CHANCE_HITS, CHANCE_SHARE = 2, 0.01


def lowest(keys: Tensor) -> Tensor:
    """The places of the lowest hashes. They are a fair sample, whatever the split over ranks."""
    return keys.topk(min(PROBES, len(keys)), largest=False).indices


def merged(*parts: Tensor) -> Tensor:
    """PROBES distinct probes, of all those in the parts."""
    rows = torch.cat([*parts, parts[0].new_zeros(PROBES, PROBE_COLUMNS)])
    keys, order = rows[:, HASH].sort()
    is_unused = (keys == 0) | (keys == keys.roll(1))
    keys, chosen = keys.masked_fill(is_unused, 2).topk(PROBES, largest=False)
    return rows[order[chosen]].where(keys[:, None] < 2, 0)


def _likeness(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of the last PROBES rows to all, from 0 to 1, and which had enough neighbours to be judged."""
    words = rows[:, SIMHASHES:]
    signs, have_views = signs_of(words), words.view(-1, VIEWS, WORDS).any(2).T
    offsets = torch.where(have_views[:, None], BITS / 2 + ADDED_BITS, torch.inf).to(signs)
    distances = offsets.baddbmm(signs[:, -PROBES:], signs.mT, alpha=-0.5)
    distances[:, :, -PROBES:].diagonal(dim1=1, dim2=2).fill_(torch.inf)
    nearest = distances.topk(FAR, largest=False).values
    near, far = nearest[:, :, NEAR - 1], nearest[:, :, FAR - 1]
    is_judged = have_views[:, -PROBES:] & (far < torch.inf)
    limit = (near * (near / far).pow(RARITY).clamp_max(MAX_DISTANCE)).where(is_judged, 0)
    shares = distances.div_(limit[:, :, None]).amin(0).clamp_max_(1)
    return 1 - shares.square_(), is_judged.any(0)


def updated(reservoir: Tensor, probes: Tensor) -> Tensor:
    """A row stops counting at its first near-duplicate, so a few common examples weigh little."""
    kept, old = reservoir[:, :PROBE_COLUMNS], Findings.of(reservoir)
    likeness, is_judged = _likeness(both := torch.cat([kept, probes]))
    to_kept, to_mates = likeness.split([RESERVOIR_ROWS, PROBES], 1)
    labels = agreements(probes[:, LABEL], both[:, LABEL])
    with_kept, with_mates = labels.split([RESERVOIR_ROWS, PROBES], 1)
    # An exact repeat is counted by `repeats.py`.
    is_known = (are_equal := probes[:, HASH, None] == kept[:, HASH]).any(1, keepdim=True)
    closeness, closest = torch.where(is_known, are_equal, to_kept).max(0)
    agreement = with_kept.gather(0, closest[None])[0] * closeness
    # Half of the rows are evidence enough. The rest may be too heavily augmented ever to be hit.
    are_hit = old.likeness > 0
    is_counting = ~are_hit & (kept[:, HASH] > 0) & (are_hit.sum() < RESERVOIR_ROWS / 2)
    found = old._replace(
        compared=old.compared + is_counting * is_judged.sum(),
        likeness=old.likeness + is_counting * to_kept.masked_fill(is_known, 0).amax(0),
        agreement=agreement.where(agreement.abs() > old.agreement.abs(), old.agreement),
    )
    has_stranger = to_mates.masked_fill(with_mates > 0, 0).any(1, keepdim=True)
    mates = to_mates.amax(1, keepdim=True).sign_().masked_fill_(has_stranger, -1)
    new = torch.cat([F.pad(probes, (0, len(found) - 1)), mates], 1).masked_fill(is_known, 0)
    rows = torch.cat([torch.cat([kept, torch.stack(found, 1)], 1), new])
    return rows[(rows[:, HASH] == 0).int().argsort(stable=True)[:RESERVOIR_ROWS]]


def _conflicts(agreement: Tensor) -> Tensor:
    return -agreement.clamp_max(0).sum() / (agreement.abs().sum() + CHANCE_HITS)


def conflicts_of_equals(reservoir: Tensor) -> Tensor:
    """Of the examples whose very input came again, the share for which it had another label."""
    return _conflicts(Findings.of(reservoir).agreement.trunc())


def _belief_in_copies(reservoir: Tensor, share: Tensor) -> Tensor:
    """From 0 to 1. Near-duplicates may also be different examples that lie in tight clusters."""
    found, examples = Findings.of(reservoir), reservoir[:, HASH].count_nonzero()
    of_strangers = (found.mate < 0).sum() / (CLUSTERED_SHARE * examples)
    of_clusters = of_strangers.maximum(_conflicts(found.agreement) / CLUSTERED_CONFLICTS)
    classes = reservoir[:, LABEL].amax().clamp_min(1)
    has_many = ramp(1 / (share * classes), *EXAMPLES_PER_CLASS)
    # Only a photograph has a second SimHash, and those are augmented far more often than clustered.
    are_photographs = reservoir[:, SIMHASHES + WORDS : PROBE_COLUMNS].any()
    doubt = ramp((found.mate > 0).sum(), CHANCE_HITS, 2 * CHANCE_HITS) * ~are_photographs
    return (1 - of_clusters.square()).clamp_min(0) * has_many * DOUBTFUL_BELIEF**doubt


def share_of_data(reservoir: Tensor) -> Tensor:
    """One example's share of the data set.

    Chance hits are barely within the limit, so the hits' likeness tells how many of them are real.
    """
    compared, hits, agreement, _ = Findings.of(reservoir)
    excess = hits.sum() - CHANCE_HITS - CHANCE_SHARE * compared.amax()
    copies = (hits.sign() * CONFIRMED_HIT ** (agreement > 0)).sum()
    share = copies * excess / hits.sum() / compared.sum()
    return (share * _belief_in_copies(reservoir, share)).where(excess > 0, 0)
