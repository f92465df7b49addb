"""From curvature to the length of each layer's step.

K-FAC's factors say how far a step moves the model's output. Each layer steps by the same fraction
of its reference size, and that fraction is the one at which all layers together move the output by
a fixed amount. A length is the root mean square of a step's entries.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.factors import cosine_basis
from kfac_train.optimizer import schedule
from kfac_train.optimizer.rules.matrix import squares_along
from kfac_train.optimizer.tensors import working_dtype

SCALES = "scales"
# What each weight's `scales` holds. All are measured at refreshes, and used from the next step on.
(
    FIRST_RMS,  # The root mean square of the weight when it was first seen.
    SPECTRAL_SIZE,  # That of a random matrix with the same top singular value. Training raises it.
    SENSITIVITY,  # The squared movement of the output, for a step of length 1.
    OUTPUT_VARIANCE,  # That of the model's output.
    SIGNAL,
    RMS,
) = range(6)
SCALE_COUNT = 6

OUTPUT_MOVEMENT = 0.1
MAX_FRACTION = 0.06
# The fraction until the first refresh has measured anything.
FIRST_FRACTION = 0.001
VECTOR_RATE = 3.0
# The decay in a step, over the fraction, where no weight decay is given.
DECAY_PER_FRACTION = 0.02
# AdamW's steps have about this length, in units of its rate.
ADAMW_LENGTH = 0.2
DEFAULT_WEIGHT_DECAY = 0.01
# A named rate's steps are lengthened toward the automatic ones by at most this factor.
MAX_LENGTHENING = 4.0
POWER_ITERATIONS = 5
SIGNAL_DECAY = 0.6
SIGNAL_START = 20
GAIN = 3.0
SIGNAL_MIN = 0.3
TRAINED_POWER = 2.5
EVEN = 0.0
SPREAD_POWER = 0.33
USUAL_STEPS = 300
MOVEMENT_POWER = 0.25
CEILING_POWER = 0.5
SENSITIVITY_DECAY = 0.3


def measure_weights(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The mean square of each matrix, and its spectral size."""
    _, rows, columns = matrices.shape
    squares = squares_along(matrices, 1).to(working_dtype(matrices.dtype)).mean((1, 2)) / columns
    vectors = cosine_basis(columns, min(columns, 4), squares).to(matrices.dtype)
    vectors = vectors.repeat(len(matrices), 1, 1)
    for _ in range(POWER_ITERATIONS):
        vectors = matrices.mT.bmm(matrices.bmm(vectors))
        norms = torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_min(1e-30)
        vectors = vectors / norms
    return squares, norms.amax((1, 2)).to(squares.dtype).sqrt() / (
        math.sqrt(rows) + math.sqrt(columns)
    )


def updated_scales(old: Tensor, measures: Tensor, output: Tensor, skip: Tensor, step: int) -> Tensor:
    """`old` is (weights, SCALE_COUNT), and `measures` is (pieces, weights, 3)."""
    energy, weighted_variance = output
    squares, spectral, _, signal = measures.mean(0).unbind(1)
    sensitivity = torch.where(energy > 0, measures[..., 2].sum(0) / energy, 0)
    variance = torch.where(energy > 0, weighted_variance / energy, 0).expand_as(squares)
    is_first = old[:, SPECTRAL_SIZE] == 0
    first = torch.where(is_first[:, None], torch.stack([squares.sqrt(), spectral], 1), old[:, :2])
    sensitivity = sensitivity.lerp(
        old[:, SENSITIVITY], ~is_first * torch.full_like(squares, SENSITIVITY_DECAY)
    )
    signal = signal.nan_to_num(0, 0, 0).lerp(old[:, SIGNAL], SIGNAL_DECAY if step >= SIGNAL_START else 1.0)
    new = torch.cat([first, torch.stack([sensitivity, variance, signal, squares.sqrt()], 1)], 1)
    return torch.where(new.isfinite().all(1, keepdim=True) & (skip == 0), new, old)


class GroupSize(NamedTuple):
    """A weight changes by −rate · (length · direction + decay · weight)."""

    rate: Tensor
    # One for each of the optimizer's matrices. Only those of this group's own apply.
    matrix_lengths: Tensor
    matrix_decay: float
    vector_length: Tensor | None
    vector_decay: float


class StepSize:
    def __init__(self, fan_ins: Sequence[int], device: torch.device, dtype: torch.dtype) -> None:
        """For the optimizer's matrices, in order. An embedding's width stands for its fan-in."""
        self._device, self._dtype = device, dtype
        self._floors = to_device([0.5 / math.sqrt(n) for n in fan_ins], device, dtype)

    def automatic(self, scales: Tensor, horizon: float) -> tuple[Tensor, Tensor]:
        """Each matrix's reference size, and the fraction of it that a step at the peak takes."""
        first_rms, spectral, sensitivity, variance, signal, rms = scales.unbind(1)
        is_measured = spectral.amax() > 0
        sizes = first_rms.maximum(self._floors)
        peak = (spectral / sizes).clamp_min(1)
        usual = peak.clamp_max(4).mean()
        own = (spectral / first_rms.maximum(0.2 * self._floors)).clamp_min(1)
        references = sizes / (peak * own.pow(8).minimum(usual**TRAINED_POWER))
        references = references * (references.median() / references) ** EVEN
        spread = (variance.amax().sqrt() / 3).clamp_min(1)
        length = USUAL_STEPS / horizon
        allowed = OUTPUT_MOVEMENT * length**MOVEMENT_POWER * spread / usual**3
        movement = references.square().dot(sensitivity).sqrt()
        fraction = (allowed / movement).minimum(MAX_FRACTION * length**CEILING_POWER * spread**SPREAD_POWER)
        fraction = fraction * (GAIN * (signal.mean() - SIGNAL_MIN).clamp_min(0)).exp()
        return references, torch.where(is_measured, fraction, FIRST_FRACTION)

    def for_groups(
        self,
        groups: Sequence[dict[str, Any]],
        scales: Sequence[Tensor | None],
        step: int,
        total_steps: int | None,
        max_lengthening: float,
    ) -> list[GroupSize]:
        if scales:
            blank = self._floors.new_zeros(SCALE_COUNT)
            stacked = torch.stack([blank if own is None else own.to(blank) for own in scales])
            references, fraction = self.automatic(stacked, total_steps or max(2 * step, 100))
        else:  # Only vectors are trained, at AdamW's default rate.
            references = torch.ones(1, device=self._device, dtype=self._dtype)
            fraction = references[0] * (schedule.NOMINAL_LR / VECTOR_RATE)
        median = references.median()
        sizes = []
        for group in groups:
            decay = group["weight_decay"]
            if schedule.is_named(group):
                rate = self._number(schedule.named_rate(group, step, total_steps))
                peak = self._number(schedule.peak_rate(group)).clamp_min(1e-30)
                longest = references * (
                    fraction * schedule.settling(group, step, total_steps) / peak
                )
                lengths = longest.clamp(ADAMW_LENGTH, ADAMW_LENGTH * max_lengthening)
                decay = DEFAULT_WEIGHT_DECAY if decay is None else float(decay)
                sizes.append(GroupSize(rate, lengths, decay, None, decay))
                continue
            rate = fraction * schedule.automatic_shape(group, step, total_steps)
            if decay is None:
                sizes.append(
                    GroupSize(rate, references, DECAY_PER_FRACTION, VECTOR_RATE * median, 0)
                )
            else:  # The decay is AdamW's at the rate in use.
                unit = median / ADAMW_LENGTH
                vector_length = VECTOR_RATE * median / unit
                sizes.append(GroupSize(rate * unit, references / unit, decay, vector_length, decay))
        return sizes

    def _number(self, value: float | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self._device, self._dtype, non_blocking=True).view(())
        return torch.full((), value, device=self._device, dtype=self._dtype)
