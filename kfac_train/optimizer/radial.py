"""The rate of the radial step, which learns each new matrix's overall size.

The size is one direction among all of a matrix's entries, so the rest of a step spends almost none
of its length on it. The loss's *slope* along it is ⟨gradient, weights⟩. The logarithm of the size
follows that slope by RMSProp, as a part of the automatic decay in `step.py`. Its total change is
the matrix's *growth*, and the matrix's other steps grow with it.
"""

from torch import Tensor

from kfac_train.optimizer.overfitting import MAX_DATA_SHARE, Data, scarcity
from kfac_train.optimizer.scales import PERSISTENT, Scales

# Each matrix's state keeps the norm of its recent slopes, and its growth in e-folds.
SLOPES, GROWTH = "radial_slopes", "radial_growth"
# That norm fades by this share in a step.
FADING = 0.025
# A slope that never changes is this share of the norm.
STEADY = (2 * FADING) ** 0.5
# The rate in a run of the usual length.
RADIAL_RATE = 0.08
# Steps follow a growth up to this factor. Beyond it, growth is linear in time and not exponential.
MAX_GROWTH = 4.0
# A squared slope is usually at least a random direction's. Far below that, a norm cancels the size.
MIN_RADIAL_SHARE = 0.05


def rates_of(scales: Scales, data: Data, shortness: float) -> Tensor:
    """For each matrix of a new model, at the schedule's peak. docs/method.md gives the reasons."""
    error = scales.error_left() * (scales.first_error > 0)
    # Wider logits always pay on examples that come again, and under a reward.
    trust = (1 - scarcity(data.repeats)).square()
    # Where batches of different examples agree, the model has yet to learn what they share.
    are_different = 1 - scales.data_share / MAX_DATA_SHARE
    trust = trust.maximum((scales.shortfall() / PERSISTENT).clamp_max(1) * are_different)
    # A larger discriminator always pays too, but leaves its generator no gradient to follow.
    trust = trust * scales.follows_targets() * ~scales.has_opponent()
    has_effect = (scales.radial_share / MIN_RADIAL_SHARE).clamp_max(1)
    room = (MAX_GROWTH / scales.growth.exp()).clamp_max(1)
    return RADIAL_RATE * min(shortness, 2) * error * trust * has_effect * room


def lifts_of(scales: Scales) -> Tensor:
    return scales.growth.exp().clamp(1 / MAX_GROWTH, MAX_GROWTH)


def within_period(rates: Tensor, update_freq: int | None) -> Tensor:
    """Only a refresh reads the growth, so a steady slope gets one e-fold until then."""
    return rates.clamp_max(1 / (STEADY * update_freq)) if update_freq else rates
