"""The few numbers about each matrix from which its step is sized.

They are measured at refreshes, and are used from the next step on. So no direction has to be kept
while the others are computed. None depends on the scale of the loss, and a reading that is not
finite is left out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.capture.logits import CANCELLED
from kfac_train.optimizer.examples import Examples
from kfac_train.optimizer.games import Roles
from kfac_train.optimizer.measures import FIRST_STEPS
from kfac_train.optimizer.outputs import Output
from kfac_train.optimizer.tensors import ramp

SCALES = "scales"
# The weight of the past in each running average.
MEMORY = 0.5
# The steps are too short while gradients agree by more than this cosine, unless less than this
# share of the first error is left. Gradients also agree where a model only grows more certain.
PERSISTENT, FITTED = 0.3, 0.15
# The first error is the least up to this step, so that a few bad batches cannot set it.
FIRST_ERROR_STEP = 4
# The default momentum keeps this share of the variance of a batch's noise.
MOMENTUM_NOISE = 1 / 9
# Agreement counts where it is as if batches shared this many times as many examples as they do.
CHANCE_MARGIN = 1.5
# Matrices are tested for a free scale up to this step, as the first gradients may be zero or
# skipped.
SCALE_TEST_STEP = 20
# From this step on, a refresh does not depend on the step's number.
USUAL_STEP = max(FIRST_STEPS, FIRST_ERROR_STEP, SCALE_TEST_STEP) + 1
# A factor that is made from the gradient has a steeper spectrum than one from samples. The product
# of two such roots' traces is too low by a factor of 1.4 in MLPs, and of 2.3 in LSTMs.
UNSEEN_CAPACITY = 2.0
# However large the batch, the margin wavers by this much from step to step.
MIN_MARGIN = 0.02
# A running share that was near 1 falls below this after two readings of 0, but not after one.
MOSTLY = 0.6
# A running share of readings counts from the first of these, and fully from the second.
DECISIVE_SHARES = 0.5, 0.75
# So does the evidence of a predicted variance, between these.
VARIANCE_EVIDENCE = 0.2, 0.4
# So does the gradient's concentration. That of Gaussian errors is π / 2.
CONCENTRATIONS = 2.0, 4.0
# A batch's error has risen as far as it exceeds the first by more than this many standard errors.
RISE_ERRORS = 1.0
# With the first number of targets in a step, the momentum holds enough rare examples to average
# them. Their concentration counts fully up to the second.
FEW_TARGETS = 128.0, 64.0
# Between these numbers of targets, a step becomes too small to show that its examples count alike.
TOO_FEW_TARGETS = 16.0, 8.0


class Scales(NamedTuple):
    """Each has a value for each weight. Zeros mean that nothing has been measured."""

    # The root mean square of the weight when it was first seen.
    first_rms: Tensor
    # The root mean square of a random matrix with the top singular value that it had then.
    spectral_size: Tensor
    # The squared movement of the model's output under a step of length 1.
    sensitivity: Tensor
    # The cosine between the gradient and the momentum of the earlier steps.
    persistence: Tensor
    # 1 if the layer gives the model's output, and otherwise 0.
    is_head: Tensor
    # 1 if the loss does not depend on the norm of any neuron's weights, as before a BatchNorm.
    is_scale_free: Tensor
    # The weight's norm times tr(F^½), with F the Fisher matrix over Σ g² at the output.
    # It measures how much of the data the weight could learn by heart.
    capacity: Tensor
    # The square of the gradient's part along the weight, over that along a random direction.
    radial_share: Tensor
    # The most directions that its inputs have filled, counted as tr(A^½)² / tr(A). Ids have no
    # directions, so an embedding counts those of the gradients at its vectors. A recurrent layer
    # reads one step at a time, which says nothing of a sequence's directions, so it has 0.
    input_rank: Tensor
    # The e-folds that radial steps had added at the last refresh.
    growth: Tensor
    # The rest are the same for all weights, and `of_model` makes each a single number.
    output_variance: Tensor
    # How many of the output's values the loss reaches in a step.
    targets: Tensor
    # The part of the output's variance that it began with, or gained while much error was left.
    needed_variance: Tensor
    # The error is Σ |g|, with g the gradient at the output.
    first_error: Tensor
    error: Tensor
    # The share of the data set that a step sees, or 0 if the data does not seem to repeat.
    data_share: Tensor
    # The running share of the output's variance that has behaved as that of logits does.
    logit_share: Tensor
    # The running factor by which the loss multiplies the logits, such as an inverse temperature.
    logit_slope: Tensor
    # The running share of the gradient that has lowered no targets, and the margin there.
    likelihood_share: Tensor
    margin: Tensor
    # The running evidence that the model predicts its own variance.
    variance_evidence: Tensor
    # The running k, where one example in k holds the gradient. It is 0 if those are still many.
    concentration: Tensor
    # The class of the last batch that had only one, or 0.
    sole_class: Tensor
    # It becomes 1 when that class changes, and fades with each batch of several classes.
    is_sorted: Tensor
    # 1 once the model has been found to be that part of a GAN.
    is_generator: Tensor
    is_discriminator: Tensor

    @classmethod
    def of_model(cls, table: Tensor) -> "Scales":
        """From a row for each weight. A weight that has just joined has a row of zeros."""
        return cls(*table[:, :OWN_COUNT].unbind(1), *table[:, OWN_COUNT:].amax(0).unbind())

    def is_measured(self) -> Tensor:
        return self.spectral_size.amax() > 0

    def error_left(self) -> Tensor:
        return (self.error / self.first_error).where(self.first_error > 0, 1)

    def are_logits(self) -> Tensor:
        """From 0 to 1. A regression on few inputs may pass for logits in a batch or two."""
        return ramp(self.logit_share, *DECISIVE_SHARES)

    def sharpness(self) -> Tensor:
        """The inverse temperature, or 1 if that is more. A plain softmax's slope is up to 2."""
        return (self.logit_slope / 2).clamp_min(1)

    def follows_targets(self) -> Tensor:
        """From 0 to 1. A preference or a reward lowers some targets, but not in every batch."""
        return ramp(self.likelihood_share, *DECISIVE_SHARES)

    def is_likelihood(self) -> Tensor:
        return self.are_logits() * self.follows_targets()

    def predicts_variance(self) -> Tensor:
        """From 0 to 1."""
        return ramp(self.variance_evidence, *VARIANCE_EVIDENCE)

    def has_rare_examples(self) -> Tensor:
        """From 0 to 1, as far as that has been seen."""
        return ramp(self.concentration, *CONCENTRATIONS)

    def chasing(self) -> Tensor:
        """From 0 to 1, as far as the classes come in turns that outlast the momentum.

        The model then only chases the present class, and forgets the others.
        """
        is_slow = ramp(self.persistence.mean(), 0, PERSISTENT)
        return self.is_sorted * is_slow * self.are_logits()

    def rarity(self) -> Tensor:
        """From 0 to 1, as far as the gradient may hang on a few examples, such as a rare class's.

        A discriminator's calls each have one label, which says nothing about how rare it is.
        """
        of_size = ramp(self.targets, *TOO_FEW_TARGETS) * (self.targets > 0)
        seen = self.has_rare_examples().maximum(self.chasing())
        return seen.maximum(of_size) * ~self.has_opponent()

    def has_opponent(self) -> Tensor:
        return self.is_generator + self.is_discriminator > 0

    def fitted_error(self) -> Tensor:
        """An offset of the targets may be most of a regression's first error, so it needs more."""
        return FITTED ** (2 - self.are_logits())  # type: ignore[no-any-return]

    def chance(self) -> Tensor:
        """The persistence that pure noise would give, because batches share examples."""
        shared = CHANCE_MARGIN * self.data_share.clamp_max(1)
        return shared / ((1 + shared) * (shared + MOMENTUM_NOISE)).sqrt()

    def agreement(self) -> Tensor:
        """The mean persistence, on a scale from 0 at chance to 1.

        Chance counts only for logits. A regression loses little by fitting noise, and far more if
        its output cannot grow.
        """
        chance = self.chance() * self.are_logits()
        return (self.persistence.mean() - chance) / (1 - chance)

    def shortfall(self) -> Tensor:
        """It is above 0 while the steps are too short. Batches of one class agree anyway."""
        excess = (self.agreement() - PERSISTENT).clamp_min(0) * (1 - self.is_sorted)
        return excess.where(self.error_left() > self.fitted_error(), 0)


SCALE_COUNT, OWN_COUNT = len(Scales._fields), Scales._fields.index("output_variance")
# The columns that a state of version 3 stored, whatever order `Scales` has today.
VERSION_3 = [
    "first_rms",
    "spectral_size",
    "sensitivity",
    "persistence",
    "is_head",
    "output_variance",
    "targets",
]


class Batch(NamedTuple):
    """What a refresh has measured of the whole model."""

    output: Output
    # The samples that the median layer saw. They stand for the targets if the output is unknown.
    samples: Tensor
    # One for each of the optimizer's matrices.
    is_head: Tensor
    examples: Examples
    # Each rank's loss is a mean of its own, so their summed error is this many times too large.
    ranks: Tensor | int
    roles: Roles


class Measured(NamedTuple):
    """What a refresh has measured of each weight. The first SUMMED are sums over its matrices."""

    # tr(Uᵀ G U A), for its direction U.
    movement: Tensor
    # tr(A^½) · tr(G^½), scaled by the hooks' sums, if any, and then by the weight's own gradient.
    root_trace: Tensor
    gradients_root_trace: Tensor
    persistence: Tensor
    is_scale_free: Tensor
    mean_square: Tensor
    radial_share: Tensor
    input_rank: Tensor
    # It is negative once all weights are known to have one.
    spectral_size: Tensor


SUMMED = Measured._fields.index("persistence")


def have_sizes(scales: Tensor) -> Tensor:
    return (scales[:, Scales._fields.index("spectral_size")] > 0).all()


def _latest(past: Tensor, fresh: Tensor) -> Tensor:
    return fresh.where((fresh > 0) & (fresh < math.inf), past)


def _averaged(past: Tensor, fresh: Tensor) -> Tensor:
    fresh = _latest(past, fresh)
    return fresh.lerp(past, MEMORY).where(past > 0, fresh)


def _followed(past: Tensor, fresh: Tensor) -> Tensor:
    """A slower average, of a share that may be zero."""
    return fresh.lerp(past, MEMORY**0.5).where(fresh.isfinite(), past)


def _capacities(measured: Measured, energy: Tensor) -> Tensor:
    """A weight that no hook sees has only its gradient, which may have been clipped or unscaled."""
    is_seen = measured.root_trace > 0
    unit = measured.root_trace.nansum() / measured.gradients_root_trace.where(is_seen, 0).nansum()
    of_gradients = UNSEEN_CAPACITY * unit * measured.gradients_root_trace
    root_traces = measured.root_trace.where(is_seen, of_gradients)
    return root_traces * measured.mean_square.sqrt() / energy.sqrt()


def _with_weights(before: Scales, measured: Measured, batch: Batch) -> Scales:
    """A weight keeps the first sizes that were measured."""
    is_new = (before.spectral_size == 0) & (measured.mean_square < math.inf)
    is_new &= ~(measured.spectral_size < 0)
    # A cosine that underflow has spoilt may be anything.
    persistence = measured.persistence.nan_to_num(0).clamp(-1, 1)
    # In a GAN, gradients agree because the opponent moves, however long the steps are.
    persistence = persistence.masked_fill(before.has_opponent(), 0)
    return before._replace(
        first_rms=measured.mean_square.sqrt().where(is_new, before.first_rms),
        # Even a matrix of zeros must count as measured.
        spectral_size=measured.spectral_size.clamp_min(1e-30).where(is_new, before.spectral_size),
        # G is divided by the squared gradient at the output, so the scale of the loss cancels.
        sensitivity=_averaged(before.sensitivity, measured.movement / batch.output.energy),
        persistence=persistence.lerp(before.persistence, MEMORY),
        is_head=batch.is_head,
        is_scale_free=measured.is_scale_free.maximum(before.is_scale_free),
        capacity=_averaged(before.capacity, _capacities(measured, batch.output.energy)),
        radial_share=_averaged(before.radial_share, measured.radial_share),
        input_rank=measured.input_rank.fmax(before.input_rank),
    )


def _concentration(output: Output, targets: Tensor) -> Tensor:
    """As it will be once the model has learned what all examples share."""
    offset = output.weighted_offset / output.magnitude
    concentration = offset * output.weighted_concentration / output.magnitude
    return concentration * ramp(targets / offset, *FEW_TARGETS)


def _variance_evidence(output: Output, error_ratio: Tensor, targets: Tensor) -> Tensor:
    """Under any likelihood with a learned scale, the gradient grows as that scale shrinks."""
    rise = error_ratio.log() - RISE_ERRORS * targets.rsqrt()
    weighted = (rise.clamp_max(0.5) * output.scalable_magnitude).maximum(output.weighted_evidence)
    return weighted / output.magnitude


def _with_classes(before: Scales, output: Output) -> Scales:
    """A rare class leaves most batches with one class too, but that is always the same one."""
    weight = output.one_class_magnitude
    sole = (output.weighted_class / weight).round()
    # All calls and ranks must have the same class, but for the rounding of these sums.
    scatter = (output.weighted_squared_class - 2 * sole * output.weighted_class) / weight + sole**2
    has_one = (weight > output.magnitude / 2) & (scatter < 1e-6 * sole**2)
    has_one &= before.are_logits() > 0
    has_changed = (sole != before.sole_class) & (before.sole_class > 0)
    is_sorted = before.is_sorted.maximum(has_changed).where(has_one, before.is_sorted * MEMORY**0.5)
    return before._replace(sole_class=sole.where(has_one, before.sole_class), is_sorted=is_sorted)


def _with_output(before: Scales, batch: Batch, loss_scale: Tensor | float, step: int) -> Scales:
    output = batch.output
    energy, weighted_variance, magnitude = output.energy, output.weighted_variance, output.magnitude
    judged = output.judged_magnitude
    # A loss that ignores an offset of all outputs only compares them, so it rewards wider gaps.
    is_comparison = (output.total.abs() < CANCELLED * energy.sqrt()) & (judged > magnitude / 2)
    # An absolute error's gradients cancel too, but only now and then.
    is_comparison &= (before.logit_share > MOSTLY) | (step <= FIRST_ERROR_STEP)
    of_logits = (output.weighted_certainty / weighted_variance).masked_fill(is_comparison, 1)
    margin = (output.weighted_margin / judged).lerp(before.margin, MEMORY).clamp_min(MIN_MARGIN)
    fresh, first = magnitude / (loss_scale * batch.ranks), before.first_error
    first = _latest(first, fresh.minimum(first).where(first > 0, fresh)).where(
        (first == 0) | (step <= FIRST_ERROR_STEP), first
    )
    # If the gradient were ±c at n values and zero at the rest, this would be n.
    targets = (magnitude / energy.sqrt()).square().where(first > 0, batch.samples)
    evidence = _variance_evidence(output, fresh / first, targets)
    new = before._replace(
        output_variance=_latest(before.output_variance, weighted_variance / energy),
        logit_share=_followed(before.logit_share, of_logits),
        logit_slope=_averaged(before.logit_slope, output.weighted_slope / magnitude),
        likelihood_share=_followed(before.likelihood_share, judged / magnitude),
        margin=_latest(before.margin, margin),
        variance_evidence=_followed(before.variance_evidence, evidence),
        concentration=_followed(before.concentration, _concentration(output, targets)),
        is_generator=before.is_generator.maximum(batch.roles.generator.sign()),
        is_discriminator=before.is_discriminator.maximum(batch.roles.discriminator.sign()),
        targets=_averaged(before.targets, targets),
        first_error=first,
        error=fresh.fmin(first).lerp(before.error, MEMORY).where(before.first_error > 0, first),
    )
    new = new._replace(error=new.error.minimum(first))
    is_short = (new.persistence.mean() > 0) & (fresh.fmin(new.error) > new.fitted_error() * first)
    may_grow = is_short | (before.needed_variance == 0)
    variance = new.output_variance.clamp_min(1).where(new.output_variance > 0, 0)
    needed = variance.where(may_grow, variance.minimum(before.needed_variance))
    return new._replace(needed_variance=needed)


def updated(
    old: Tensor,
    measured: Measured,
    growth: Tensor,
    batch: Batch,
    is_absent: Tensor,
    data_share: Tensor,
    loss_scale: Tensor | float,
    step: int,
) -> Tensor:
    """The scales of all weights after a refresh, shaped (weights, SCALE_COUNT) as `old` is.

    `is_absent` is true for each weight that had no gradient. `loss_scale` is a `GradScaler`'s.
    """
    before = Scales.of_model(old)._replace(growth=growth)
    own = torch.stack(_with_weights(before, measured, batch)[:OWN_COUNT], 1)
    own = own.where(own.isfinite().all(1, keepdim=True) & ~is_absent[:, None], old[:, :OWN_COUNT])
    new = _with_output(Scales(*own.unbind(1), *before[OWN_COUNT:]), batch, loss_scale, step)
    new = _with_classes(new, batch.output)._replace(data_share=data_share.to(old))
    return torch.cat([own, torch.stack(new[OWN_COUNT:]).expand(len(old), -1)], 1)


def from_version_3(saved: Tensor) -> Tensor:
    """The output's variance then counts as needed."""
    scales = Scales(*saved.new_zeros(SCALE_COUNT))._replace(**dict(zip(VERSION_3, saved)))  # type: ignore[arg-type]
    return torch.stack(list(scales._replace(needed_variance=scales.output_variance.clamp_min(1))))
