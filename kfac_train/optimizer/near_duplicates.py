"""How large an augmented data set is, judged by how often an example is like an earlier one.

A *reservoir* keeps the SimHashes of a run's first examples. Each refresh compares a few of its own,
the *probes*, with them. A near-duplicate is far closer than the distances of the other neighbours
would lead one to expect, so the test suits data of any density and dimension.

A probe is a row with its exact hash and its SimHashes. The reservoir's rows also have the number of
probes that they were compared with, how alike the first near-duplicate was, and whether their own
batch held one. Unused rows are zero.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.optimizer.simhashes import BITS, VIEWS, WORDS, signs_of

# The first parameter's state keeps the reservoir.
RESERVOIR, RESERVOIR_ROWS, PROBES = "first_examples", 256, 64
PROBE_COLUMNS = 1 + VIEWS * WORDS
RESERVOIR_COLUMNS = PROBE_COLUMNS + 3
# The distances of these two neighbours show how fast the number of neighbours grows with distance.
NEAR, FAR = 8, 32
# That growth predicts at most NEAR × (NEAR / FAR)^RARITY strangers as close as a near-duplicate.
RARITY = 4
# It is also within this share of the NEAR-th neighbour's distance.
MAX_DISTANCE = 0.6
# Bits that are added to each distance. In few dimensions, chance makes some distances near zero.
ADDED_BITS = 2
# Copies of one example seldom meet in a batch. Where this share of the examples has a
# near-duplicate in its own batch, they more likely are different examples in tight clusters.
CLUSTERED_SHARE = 0.12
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
    signs, have_views = signs_of(rows[:, 1:]), rows[:, 1:].view(-1, VIEWS, WORDS).any(2).T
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
    kept, compared, hits, had_mate = reservoir.split([PROBE_COLUMNS, 1, 1, 1], 1)
    likeness, is_judged = _likeness(torch.cat([kept, probes]))
    to_kept, to_mates = likeness.split([RESERVOIR_ROWS, PROBES], 1)
    # An exact repeat is counted by `repeats.py`.
    is_known = (probes[:, :1] == kept[:, 0]).any(1, keepdim=True)
    # Half of the rows are evidence enough. The rest may be too heavily augmented ever to be hit.
    is_counting = (hits == 0) & (kept[:, :1] > 0) & ((hits > 0).sum() < RESERVOIR_ROWS / 2)
    compared = compared + is_counting * is_judged.sum()
    hits = hits + is_counting * to_kept.masked_fill(is_known, 0).amax(0)[:, None]
    new = torch.cat([F.pad(probes, (0, 2)), to_mates.amax(1, keepdim=True).sign()], 1)
    rows = torch.cat([torch.cat([kept, compared, hits, had_mate], 1), new.masked_fill(is_known, 0)])
    return rows[(rows[:, 0] == 0).int().argsort(stable=True)[:RESERVOIR_ROWS]]


def share_of_data(reservoir: Tensor) -> Tensor:
    """One example's share of the data set, times the share of its copies that are found.

    Chance hits are barely within the limit, so the hits' likeness tells how many of them are real.
    """
    compared, hits, had_mate = reservoir[:, PROBE_COLUMNS:].unbind(1)
    excess = hits.sum() - CHANCE_HITS - CHANCE_SHARE * compared.amax()
    share = (hits > 0).sum() * excess / hits.sum() / compared.sum()
    of_clusters = had_mate.sum() / (CLUSTERED_SHARE * (reservoir[:, 0] > 0).sum())
    return (share * (1 - of_clusters.square()).clamp_min(0)).where(excess > 0, 0)
