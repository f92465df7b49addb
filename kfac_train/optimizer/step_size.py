"""From curvature to the length of each layer's step, which is the root mean square of its entries.

K-FAC's factors say how far a step moves the model's output. Every layer steps by one fraction of
its own reference size. That fraction is the largest at which the layers together move the output by
no more than a fixed amount, up to a ceiling. docs/method.md gives the formulas.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.optimizer.scales import Scales

# The benchmarks key their stored runs by it. Raise it when results change by more than rounding.
RULE_VERSION = 1
# The movement of the output and the ceiling of the fraction, in a run of the usual length. A longer
# run takes shorter steps, by these powers of its length.
USUAL_STEPS = 300
OUTPUT_MOVEMENT, MOVEMENT_POWER = 0.1, 0.25
MAX_FRACTION, CEILING_POWER = 0.06, 0.4
# Logits spread about this far. A wider output may move further, and needs its weights to grow.
USUAL_SPREAD = 3.0
# Targets are the values of the output that the loss reaches. A run with more of them for each
# weight than this takes longer steps, by a power of the ratio and within these bounds.
USUAL_TARGETS_PER_WEIGHT, TARGETS_POWER, TARGETS_GAIN = 1.5, 0.25, (0.6, 4.0)
# A trained model's output may move less far than a new one's, by these factors.
NEW_HEAD_CAUTION, MAX_CAUTION = 1.25, 2.5
# While successive gradients agree by more than this cosine, the steps are too short, and grow.
PERSISTENCE_THRESHOLD, PERSISTENCE_GAIN = 0.3, 4.0
# The fraction until a refresh has measured anything.
FIRST_FRACTION = 0.001
# Vectors take AdamW's step at this many times the median matrix's length.
VECTOR_RATE = 3.0
# Where no weight decay is given, a new matrix shrinks in each step by a multiple of the fraction.
# The multiple is the first of these over the targets for each weight, and at most the second.
DECAY, MAX_DECAY = 0.06, 0.07
# The length of the vectors' steps where no matrix is trained. It is AdamW's default rate.
LONE_VECTOR_LENGTH = 1e-3


class PeakStep(NamedTuple):
    """The automatic step at the schedule's peak."""

    # For each matrix, the root mean square of its step, and the share by which it shrinks in one.
    lengths: Tensor
    decays: Tensor
    # AdamW's rate for the vectors: one for all, or one for each in the order of `Layout.vectors`.
    vector_lengths: Tensor


class StepSize:
    def __init__(
        self,
        fan_ins: Sequence[int],
        weight_count: int,
        is_mostly_frozen: bool,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`fan_ins` are of the optimizer's matrices. An embedding's width stands for its fan-in."""
        self._weight_count, self._is_mostly_frozen = weight_count, is_mostly_frozen
        # A matrix that starts at or near zero is sized like one that starts as usual.
        self._floors = to_device([0.5 * fan_in**-0.5 for fan_in in fan_ins], device, dtype)

    def automatic(self, table: Tensor, run_length: float) -> PeakStep:
        """`table` has a row of `Scales` for each matrix."""
        if not len(table):
            return PeakStep(self._floors, self._floors, table.new_full((), LONE_VECTOR_LENGTH))
        scales = Scales(*table.unbind(1))
        sizes = scales.first_rms.maximum(self._floors)
        # A random matrix has a peak of 1. Training raises it, and a trained model needs far shorter
        # steps. A new head on such a model is told apart by its own peak, and keeps its long step.
        peaks = (scales.spectral_size / sizes).clamp_min(1)
        model_peak = peaks.clamp_max(4).mean()
        own_peaks = (scales.spectral_size / scales.first_rms.maximum(self._floors / 5)).clamp_min(1)
        references = sizes / (peaks * own_peaks.pow(8).minimum(model_peak**2.5))
        # Halfway between equal steps for all matrices, and steps in proportion to their sizes.
        references = (references * references.median()).sqrt()

        shortness = USUAL_STEPS / run_length
        spread = (scales.output_variance.amax().sqrt() / USUAL_SPREAD).clamp_min(1)
        caution = self._caution(model_peak, own_peaks, scales.is_head)
        allowed = OUTPUT_MOVEMENT * shortness**MOVEMENT_POWER * spread / caution
        ceiling = MAX_FRACTION * shortness**CEILING_POWER * spread ** (1 / 3)
        # A new head hides how far the layers before it move, but a trained one shows it.
        ceiling *= (caution / NEW_HEAD_CAUTION).clamp_min(1).where(scales.is_head.amax() > 0, 1)
        movement = references.square().dot(scales.sensitivity).sqrt()
        excess = (scales.persistence.mean() - PERSISTENCE_THRESHOLD).clamp_min(0)
        fraction = (allowed / movement).minimum(ceiling) * (PERSISTENCE_GAIN * excess).exp()

        # With few targets for each weight, a model learns their noise. So it takes shorter steps
        # and more decay. A trained model takes almost none, as decay would only wear it away.
        per_weight = scales.targets.amax() * (run_length / self._weight_count)
        per_weight = per_weight.where(per_weight > 0, USUAL_TARGETS_PER_WEIGHT)
        fraction *= (per_weight / USUAL_TARGETS_PER_WEIGHT).pow(TARGETS_POWER).clamp(*TARGETS_GAIN)
        decay = (DECAY / per_weight).clamp_max(MAX_DECAY) / model_peak**6
        is_measured = scales.spectral_size.amax() > 0
        fraction = fraction.where(is_measured, FIRST_FRACTION)
        lengths = fraction * references
        decays = (fraction * decay).expand(len(lengths))
        return PeakStep(lengths, decays, VECTOR_RATE * lengths.median())

    def _caution(self, model_peak: Tensor, own_peaks: Tensor, is_head: Tensor) -> Tensor:
        """A trained output must be moved gently, but a new head's output has yet to be made."""
        if_head = own_peaks.pow(8).clamp(NEW_HEAD_CAUTION, MAX_CAUTION)
        of_heads = if_head.where(is_head > 0, MAX_CAUTION).amin()
        # Adapters are new matrices, but the frozen model around them is trained.
        return of_heads if self._is_mostly_frozen else of_heads.minimum(model_peak**3)
