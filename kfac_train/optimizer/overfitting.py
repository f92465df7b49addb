"""What the automatic step does about a data set that repeats.

A model that sees few examples many times learns their noise, and grows certain of wrong answers.
All of these measures are zero on fresh data. docs/method.md gives the reasons.
"""

from typing import NamedTuple

from torch import Tensor

from kfac_train.optimizer.scales import PERSISTENT, Scales

# Repeats count from this many epochs on, where a weight has fewer distinct targets than the second.
HARMLESS_EPOCHS, SCARCE_TARGETS = 2.0, 0.5
# The decay's multiple of a matrix's fraction is this times the root of the repeats, and at most 1.
# A head takes the second number times as much, since behind a norm only it limits the output.
REPEAT_DECAY, HEAD_DECAY = 0.4, 3.0
# The output's variance may be the first of these, plus the second times what it has earned.
FREE_VARIANCE, EARNED_MULTIPLE = 0.6, 2.4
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


def whitening_left_out(data: Data) -> Tensor:
    """Whitening lifts the weak directions, which in a small data set are mostly its noise."""
    return data.repeats / (HARMLESS_EPOCHS + data.repeats)


def slowing(scales: Scales, data: Data, how_trained: Tensor) -> Tensor:
    """What is left to learn is mostly noise. Decay would wear a trained model away, so it slows."""
    of_error = scales.error_left() ** (data.repeats / (1 + data.repeats) / 2)
    return of_error / (1 + data.repeats) ** how_trained


def unearned_certainty(scales: Scales) -> Tensor:
    """It is above 1 where the output is wider than the evidence from the data allows."""
    return scales.output_variance / (FREE_VARIANCE + EARNED_MULTIPLE * scales.earned_variance)


def decay_multiple(scales: Scales, data: Data, spread: Tensor) -> Tensor:
    """For a hidden matrix. It fades with the error, as a model that fits well has little noise.

    The first term restrains a model that is past what its gradients agree on, unless its weights
    must be large. The second holds the output near the variance that it has earned.
    """
    error = scales.error_left()
    disagreement = (1 - scales.agreement() / PERSISTENT).clamp(0, 1)
    of_noise = (error * (1 - error)).sqrt() * disagreement / spread.square()
    of_certainty = unearned_certainty(scales).square().clamp_max(MAX_EXCESS)
    strength = (REPEAT_DECAY * data.repeats.sqrt()).clamp_max(1)
    return strength * error.sqrt() * of_noise.fmax(of_certainty)
