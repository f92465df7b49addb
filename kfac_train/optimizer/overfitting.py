"""What the automatic step does about a data set that repeats.

A model that sees few examples many times learns their noise, and grows certain of wrong answers.
All of these measures are zero on fresh data. docs/method.md gives the reasons.
"""

from typing import NamedTuple

from torch import Tensor

from kfac_train.optimizer.scales import PERSISTENT, Scales, weakest

# Repeats count from this many epochs on, where a weight has fewer distinct targets than the second.
HARMLESS_EPOCHS, SCARCE_TARGETS = 2.0, 0.5
# The decay's multiple of a matrix's fraction is this times the root of the repeats, and at most 1.
# A head of logits takes the second number times as much, since behind a norm only it limits them.
REPEAT_DECAY, HEAD_DECAY = 0.4, 3.0
# The logits' variance may be the first of these, plus the second times what it has earned.
FREE_VARIANCE, EARNED_MULTIPLE = 0.6, 3.0
# A wider output raises the decay by at most this factor.
MAX_EXCESS = 4.0


class Data(NamedTuple):
    """What the run's length and its batches say."""

    targets_per_weight: Tensor
    epochs: Tensor
    # 0 on fresh or plentiful data. It grows with the epochs.
    repeats: Tensor


def repeats_of(epochs: Tensor, targets_per_weight: Tensor) -> Tensor:
    plenty = (targets_per_weight / epochs / SCARCE_TARGETS).square()
    return (epochs / HARMLESS_EPOCHS - 1).clamp_min(0) / (1 + plenty)


def scarcity(data: Data) -> Tensor:
    """From 0 to 1. That much of the whitening is left out, as weak directions are mostly noise."""
    return data.repeats / (HARMLESS_EPOCHS + data.repeats)


def slowing(scales: Scales, data: Data, how_trained: Tensor) -> Tensor:
    """What is left to learn is mostly noise. Decay would wear a trained model away, so it slows."""
    of_error = scales.error_left() ** (data.repeats / (1 + data.repeats) / 2)
    return of_error / (1 + data.repeats) ** how_trained


def unearned_certainty(scales: Scales, how_trained: Tensor) -> Tensor:
    """It is above 1 where the logits are wider than the evidence allows, pretraining's included."""
    free = FREE_VARIANCE * EARNED_MULTIPLE**how_trained
    return scales.certainty() / (free + EARNED_MULTIPLE * scales.earned_certainty)  # type: ignore[no-any-return]


def decay_multiple(scales: Scales, data: Data, spread: Tensor, how_trained: Tensor) -> Tensor:
    """For a hidden matrix. It fades with the error, and where gradients agree beyond chance.

    The first term restrains a model that has fitted a part of its error, unless its weights must be
    large. A regression loses little by fitting noise, so for it the data must also be scarce. The
    second term holds logits near the variance that they have earned.
    """
    error, agreement = scales.error_left(), scales.agreement(weakest(scales.persistence))
    of_noise = (error * (1 - error)).sqrt() / spread.square()
    of_noise = of_noise * scarcity(data) ** (1 - scales.are_logits())
    of_certainty = unearned_certainty(scales, how_trained).square().clamp_max(MAX_EXCESS)
    strength = (REPEAT_DECAY * data.repeats.sqrt()).clamp_max(1) * error.sqrt()
    return strength * (1 - agreement / PERSISTENT).clamp(0, 1) * of_noise.fmax(of_certainty)
