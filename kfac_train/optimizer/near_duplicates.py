"""How large an augmented data set is, judged by how often an example is like an earlier one.

A *reservoir* keeps the SimHashes of a run's first examples. Each refresh compares a few of its own,
the *probes*, with them. A near-duplicate is far closer than the distances of the other neighbours
would lead one to expect, so the test suits data of any density and dimension.

A probe is a row with its exact hash, its label and its SimHashes. The reservoir's rows also have
the number of probes that they were compared with, how alike the first near-duplicate was, how alike
the closest labelled probe was (1 if equal, and negated if its label conflicts), and whether their
own batch held a near-duplicate that was not known to share their label. Unused rows are zero.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.optimizer.labels import agreements
from kfac_train.optimizer.simhashes import BITS, VIEWS, WORDS, signs_of

# The first parameter's state keeps the reservoir.
RESERVOIR, RESERVOIR_ROWS, PROBES = "first_examples", 256, 64
PROBE_COLUMNS = 2 + VIEWS * WORDS
RESERVOIR_COLUMNS = PROBE_COLUMNS + 4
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
# With up to this many examples for each class, they are the classes' own clusters, which a model is
# meant to learn. They count fully from twice as many.
EXAMPLES_PER_CLASS = 2.0
# On fresh data, this many probes and this share of all may seem to have a near-duplicate.
CHANCE_HITS, CHANCE_SHARE = 2, 0.01


def lowest(keys: Tensor) -> Tensor:
    """The places of the lowest hashes. They are a fair sample, whatever the split over ranks."""
    return keys.topk(min(PROBES, len(keys)), largest=False).indices


def merged(*parts: Tensor) -> Tensor:
    """PROBES distinct probes, of all those in the parts."""
    rows = torch.cat([*parts, parts[0].new_zeros(PROBES, PROBE_COLUMNS)])
    keys, order = rows[:, 0].sort()
    is_unused = (keys == 0) | (keys == keys.roll(1))
    keys, chosen = keys.masked_fill(is_unused, 2).topk(PROBES, largest=False)
    return rows[order[chosen]].where(keys[:, None] < 2, 0)


def _likeness(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of the last PROBES rows to all, from 0 to 1, and which had enough neighbours to be judged."""
    signs, have_views = signs_of(rows[:, 2:]), rows[:, 2:].view(-1, VIEWS, WORDS).any(2).T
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
    kept, compared, hits, agreed, had_mate = reservoir.split([PROBE_COLUMNS, 1, 1, 1, 1], 1)
    likeness, is_judged = _likeness(both := torch.cat([kept, probes]))
    to_kept, to_mates = likeness.split([RESERVOIR_ROWS, PROBES], 1)
    with_kept, with_mates = agreements(probes[:, 1], both[:, 1]).split([RESERVOIR_ROWS, PROBES], 1)
    # An exact repeat is counted by `repeats.py`.
    is_known = (are_equal := probes[:, :1] == kept[:, 0]).any(1, keepdim=True)
    closeness, closest = torch.where(is_known, are_equal, to_kept).max(0, keepdim=True)
    agreement = (with_kept.gather(0, closest) * closeness).T
    agreed = agreement.where(agreement.abs() > agreed.abs(), agreed)
    # Half of the rows are evidence enough. The rest may be too heavily augmented ever to be hit.
    is_counting = (hits == 0) & (kept[:, :1] > 0) & ((hits > 0).sum() < RESERVOIR_ROWS / 2)
    compared = compared + is_counting * is_judged.sum()
    hits = hits + is_counting * to_kept.masked_fill(is_known, 0).amax(0)[:, None]
    has_mate = to_mates.masked_fill(with_mates > 0, 0).amax(1, keepdim=True).sign()
    new = torch.cat([F.pad(probes, (0, 3)), has_mate], 1).masked_fill(is_known, 0)
    rows = torch.cat([torch.cat([kept, compared, hits, agreed, had_mate], 1), new])
    return rows[(rows[:, 0] == 0).int().argsort(stable=True)[:RESERVOIR_ROWS]]


def _conflicts(agreed: Tensor) -> Tensor:
    return -agreed.clamp_max(0).sum() / (agreed.abs().sum() + CHANCE_HITS)


def conflicts_of_equals(reservoir: Tensor) -> Tensor:
    """Of the examples whose very input came again, the share for which it had another label."""
    return _conflicts(reservoir[:, -2].trunc())


def share_of_data(reservoir: Tensor) -> Tensor:
    """One example's share of the data set.

    Chance hits are barely within the limit, so the hits' likeness tells how many of them are real.
    """
    compared, hits, agreed, had_mate = reservoir[:, PROBE_COLUMNS:].unbind(1)
    excess = hits.sum() - CHANCE_HITS - CHANCE_SHARE * compared.amax()
    copies = (hits.sign() * CONFIRMED_HIT ** (agreed > 0)).sum()
    share = copies * excess / hits.sum() / compared.sum()
    of_clusters = had_mate.sum() / (CLUSTERED_SHARE * (reservoir[:, 0] > 0).sum())
    of_clusters = of_clusters.maximum(_conflicts(agreed) / CLUSTERED_CONFLICTS)
    classes = reservoir[:, 1].amax().clamp_min(1)
    has_many = (1 / (share * classes * EXAMPLES_PER_CLASS) - 1).clamp(0, 1)
    return (share * has_many * (1 - of_clusters.square()).clamp_min(0)).where(excess > 0, 0)
