"""What the automatic step does about a data set that repeats.

A model that sees few examples many times learns their noise, and grows certain of wrong answers.
All of these measures are zero on fresh data. docs/method.md gives the reasons.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.optimizer.scales import PERSISTENT, Scales
from kfac_train.optimizer.tensors import ramp

# This many epochs after the first make one repeat, where a weight has fewer distinct targets than
# the second number.
EPOCHS_PER_REPEAT, SCARCE_TARGETS = 2.0, 0.5
# The decay's multiple of a matrix's fraction is this times the root of the repeats, and at most 1.
REPEAT_DECAY = 0.4
# Where inputs fill few directions, layers stand in for each other, which K-FAC's sum over them
# ignores. So a matrix's capacity counts in full only from this rank of the model's broadest inputs.
BROAD_RANK = 100.0
# Nothing stands in for the rows of a table with more of them than its width. It takes this share.
TABLE_SHARE = 2.0
# Where a batch seems to hold more of the data than this, the task more likely has few inputs.
MAX_DATA_SHARE = 0.5
# Beyond this rank of the inputs, the capacity already tells how much can be learned by heart.
MAX_INPUT_RANK = 16.0
# Between these ranks the capacity counts in proportion, as close neighbours correct each other.
LOW_RANKS = 2.0, 5.0
# On standardised inputs, steps as long as the weights move the output by up to about this much.
USUAL_MOVEMENT = 4.0
# Once a model separates its examples, its margin grows without any gain on new ones. If more than
# this counted, the decay would fade just as the logits ran away.
MAX_MARGIN = 1.6
# The loss grows only as the square of an error in the margin, while decay costs progress at once.
# So a margin counts as at least this many units of a logit.
TOLERATED_MARGIN = 0.4
# Overconfidence changes the decay by at most the square of this factor, in either direction.
MAX_OVERCONFIDENCE = 3.0
# An adapter loses this many e-folds in each epoch at the peak.
ADAPTER_DECAY = 0.5
# Where examples are scarce, matrices overshoot by this many steps times the overconfidence.
OVERSHOOT_STEPS = 1.5
# A trained model's step falls by this power of its passes over scarce data.
SLOWING_POWER = 2.0
# A trained model's margin stays near zero until it learns examples by heart. It is held back fully
# from this margin, or once only this share of its error is left.
MEMORISED_MARGIN, MEMORISED_ERROR = 0.25, 0.5
# A regression's restraint follows the share of its error that is left, up to the first number.
# Until it has fitted any of that error, it takes only the second share of its restraint.
MAX_RESTRAINT, FIRST_SHARE = 0.6, 1 / 3
# It is this many times as strong where the model predicts its own variance.
VARIANCE_RESTRAINT = 5.0


class Data(NamedTuple):
    """What the run's length and its batches say."""

    targets_per_weight: Tensor
    epochs: Tensor
    # 0 on fresh or plentiful data. It grows with the epochs.
    repeats: Tensor


class LeftOut(NamedTuple):
    """How much of each part of the direction's rule is left out, from 0 to 1."""

    whitening: Tensor
    levelling: Tensor


def repeats_of(epochs: Tensor, targets_per_weight: Tensor) -> Tensor:
    plenty = (targets_per_weight / epochs / SCARCE_TARGETS).square()
    return (epochs - 1) / EPOCHS_PER_REPEAT / (1 + plenty)


def _lowest_rank(scales: Scales) -> Tensor:
    return scales.input_rank.where(scales.input_rank > 0, torch.inf).amin()


def breadth(scales: Scales) -> Tensor:
    """It is 1 unless one direction dominates the inputs of every layer, as a raw table's may."""
    highest = scales.input_rank.amax()
    return (highest.clamp(1, LOW_RANKS[1]) / LOW_RANKS[1]).where(highest > 0, 1)


def sparsity(scales: Scales) -> Tensor:
    """How thinly the examples cover the space of inputs. It is about 1 for a small table.

    Where inputs have few dimensions, an example has close neighbours, and what is learned from it
    carries over to them. A wide net's size hides that, but its narrowest layer's inputs show it.
    """
    rank = _lowest_rank(scales).clamp_max(MAX_INPUT_RANK)
    return (rank * scales.data_share.clamp_max(MAX_DATA_SHARE)).sqrt()


def _true_share(scales: Scales) -> Tensor:
    """Of the capacity, which counts a large direction many times over, though it holds one value.

    No more is taken off than the size of the output's movement can explain.
    """
    movement = torch.linalg.vector_norm(scales.first_rms * scales.sensitivity.sqrt())
    return (breadth(scales) ** 3).fmax(USUAL_MOVEMENT / movement).clamp_max(1)


def overconfidence(scales: Scales, is_long_table: Tensor) -> Tensor:
    """The margin that a new model could have learned by heart, over the one that it has.

    Above 1, its logits are too wide for new data. This is the ratio that MacKay's evidence (1992)
    brings to 1: the weights that the data determines, over those that the decay pays for. It is 1
    where nothing is known.
    """
    share = (scales.input_rank.amax().clamp(LOW_RANKS[1], BROAD_RANK) / BROAD_RANK).sqrt()
    # A recurrent layer's rank is unknown, so it counts in full.
    shares = share.where(scales.input_rank > 0, 1).masked_fill(is_long_table, TABLE_SHARE)
    capacity = (scales.capacity * shares).sum() * _true_share(scales)
    capacity = capacity * _lowest_rank(scales).clamp(*LOW_RANKS) / LOW_RANKS[1]
    of_data = scales.data_share.clamp_max(MAX_DATA_SHARE)
    margin = scales.margin.clamp_max(MAX_MARGIN).hypot(TOLERATED_MARGIN / scales.sharpness())
    ratio = capacity * of_data / (scales.targets * margin**1.5)
    return ratio.where((ratio > 0) & ratio.isfinite(), 1) ** scales.is_likelihood()


def scarcity(repeats: Tensor) -> Tensor:
    """From 0 to 1."""
    return repeats / (EPOCHS_PER_REPEAT + repeats)


def _memorised(scales: Scales) -> Tensor:
    """From 0 to 1, for a trained model. Only a likelihood can show that it is below 1.

    A loss of cosines has no margin, so the fall of the error counts too.
    """
    is_calibrated = ramp(scales.margin, MEMORISED_MARGIN, 0)
    is_unfitted = ramp(scales.error_left(), MEMORISED_ERROR, 1)
    return 1 - is_calibrated.minimum(is_unfitted) * scales.is_likelihood()


def trained_slowing(scales: Scales, data: Data) -> Tensor:
    """A power of the epochs where targets are scarce, and 1 where they are plentiful.

    The first epoch is at full speed, since no repeat has been seen yet, so the power is above 1.
    """
    return (1 + EPOCHS_PER_REPEAT * data.repeats) ** (SLOWING_POWER * _memorised(scales))


def left_out(scales: Scales, data: Data, overconfidence: Tensor) -> LeftOut:
    """Both parts lift weak directions, which in scarce data are mostly noise.

    Without them, decay leaves a matrix of low rank. They come back for a model that is too unsure.
    Only a likelihood tells when that is, so any other loss keeps its levelling. That also goes
    later than the whitening, as a model with a few thousand examples still gains by it.
    """
    whitening = scarcity(data.repeats) * overconfidence.clamp_max(1)
    return LeftOut(whitening, whitening.square() * scales.is_likelihood())


def overshoot(scales: Scales, data: Data, overconfidence: Tensor) -> Tensor:
    """How many steps too far the matrices go, until the next step takes that back.

    Gradients are then taken beside the weights, along the last batches' noise, which favours flat
    minima. A regression's precise fit suffers by it.
    """
    multiple = OVERSHOOT_STEPS * overconfidence.clamp_max(MAX_OVERCONFIDENCE)
    return multiple * scarcity(data.repeats) * scales.is_likelihood()


def cooling(scales: Scales, data: Data) -> Tensor:
    """The e-folds that a trained head loses in a run at the peak, as it fits what repeats."""
    fitted = (1 - scales.error_left()).sqrt()
    return scarcity(data.repeats) * (2 * fitted).clamp_max(1) * scales.is_likelihood()


def adapter_decay(scales: Scales) -> Tensor:
    """In a step. An adapter starts at zero, so decay leads back to the trained model."""
    return ADAPTER_DECAY * scales.data_share * scales.are_logits() * _memorised(scales).square()


def slowing(scales: Scales, data: Data, how_trained: Tensor) -> Tensor:
    """A regression's close fit needs short steps, and decay would wear a trained model away."""
    error, is_likelihood = scales.error_left(), scales.is_likelihood()
    of_fit = error ** ((1 - is_likelihood) * data.repeats / (1 + data.repeats))
    return of_fit / trained_slowing(scales, data) ** how_trained


def decay_multiple(scales: Scales, data: Data, spread: Tensor, overconfidence: Tensor) -> Tensor:
    """For a hidden matrix.

    A classifier's grows with the share of its error that it has fitted, and with overconfidence. A
    regression loses little by fitting noise, so its data must be scarce. Its decay fades where the
    weights must be large, and where gradients agree. It fades with the error too, since no more
    noise than that error is left to fit. But a predicted variance shrinks with the noise that has
    been fitted, and such a model grows as overconfident as a classifier.
    """
    error = scales.error_left()
    bounded = overconfidence.clamp(1 / MAX_OVERCONFIDENCE, MAX_OVERCONFIDENCE)
    of_logits = (1 - error) * bounded.square()
    of_values = error.clamp_max(MAX_RESTRAINT) * scarcity(data.repeats) * sparsity(scales)
    # Weights must be free to grow at first. An absolute error's gradient never shows any fit.
    of_values = of_values * (1 - (1 - FIRST_SHARE) * error**8)
    # Later layers take what earlier ones have memorised for a signal, so the lower quartile counts.
    agreement = scales.persistence.sort().values[(len(scales.persistence) - 1) // 4]
    # Counting all of chance would stall a task with a few exact targets, which must be memorised.
    agreement = agreement - scales.chance() / 2
    of_values = of_values * ramp(agreement, PERSISTENT, 0) / spread.square()
    of_values = of_values * VARIANCE_RESTRAINT ** scales.predicts_variance()
    strength = (REPEAT_DECAY * data.repeats.sqrt()).clamp_max(1)
    return strength * of_values.lerp(of_logits, scales.is_likelihood())
