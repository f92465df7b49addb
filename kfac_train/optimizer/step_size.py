"""From curvature to the length of each layer's step, which is the root mean square of its entries.

K-FAC's factors say how far a step moves the model's output. Every layer steps by one fraction of
its own reference size. That fraction is the largest at which the layers together move the output by
no more than a fixed amount, between a floor and a ceiling. docs/method.md gives the formulas, the
reasons, and the invariants that every change must keep.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.optimizer import overfitting, radial
from kfac_train.optimizer.overfitting import Data, LeftOut
from kfac_train.optimizer.scales import PERSISTENT, Scales
from kfac_train.optimizer.tensors import ramp

# The benchmarks key their stored runs by it. Raise it when results change by more than rounding.
RULE_VERSION = 17
# No matrix's length is above this share of its reference, whatever has been measured.
MAX_FRACTION = 0.5
# The movement of the output and the ceiling of the fraction, in a run of the usual length.
OUTPUT_MOVEMENT, CEILING, USUAL_STEPS = 0.1, 0.06, 300
# No single measurement shortens all the steps by more than the first factor, or lengthens them or
# the momentum's average by more than the second.
MAX_CUT, MAX_GAIN = 16.0, 4.0
# A layer that would move the output this many times as far as the median layer is cut on its own.
OUTLIER = 6.0
# Logits spread about this far. An output that needs to be wider may move further.
USUAL_SPREAD = 3.0
# A random matrix has a peak of 1. One with the first of these is trained, and none counts as higher
# than the second.
TRAINED_PEAK, MAX_PEAK = 1.3, 4.0
# A trained layer's reference falls by this power of the model's peak.
CAUTION = 2.5
# A trained output may move less far by this factor.
OUTPUT_CAUTION = 4.0
# At steps as long as their references, the adapters that start at zero move the output this far.
ADAPTER_MOVEMENT = 4.0
# A linear model's move its logits at least this far, as torch's weights do on standardised inputs.
LINEAR_MOVEMENT = 0.5
# Steps follow the fourth root of a run's targets for each weight, divided by this number.
USUAL_TARGETS = 1.5
# Few targets shorten them down to the first factor, and targets that repeat down to the second.
MIN_FRESH_GAIN, MIN_GAIN = 0.6, 0.4
# A step with this many targets has little noise, so a new model's is not shortened however wide it
# is. With fewer, the least factor falls as their root.
QUIET_TARGETS = 12_000
# Vectors step at this many times the median matrix's length, and embeddings at this many ceilings.
VECTOR_RATE, EMBEDDING_RATE = 3.0, 2.0
# An entry of either reaches one activation, however wide the model is. So in a new model their
# references do not fall below this.
ENTRY_REFERENCE = 0.1
# A new matrix whose scale a norm cancels steps this many times as far. Growth undoes an excess.
SCALE_FREE_RATE = 3.0
# A new matrix shrinks in each step by this multiple of the fraction. It is less where the matrix is
# narrower than the second number and the run has more than the usual targets.
DECAY, WIDE = 0.04, 768
# Over a whole run at the peak, decay may take the first of these many e-folds from a weight. To
# hold a model's certainty it may take one for each epoch, up to the second. No step takes over a
# sixteenth.
FORGETTING = 10.0, 40.0
# The default momentum averages over this many steps.
MOMENTUM_STEPS = 5
# A generator takes this share of the step, so that its discriminator can keep up.
GENERATOR_STEP = 0.25
# A new discriminator shrinks by this multiple of the fraction, which keeps it smooth.
DISCRIMINATOR_DECAY = 0.1
# An overshoot needs a copy of the last step, so only a model with few trained weights takes it.
MAX_OVERSHOT_WEIGHTS = 1 << 20


class Shapes(NamedTuple):
    """What the rule knows of a model before any batch."""

    # One for each matrix. An embedding's width stands for its fan-in.
    fan_ins: Sequence[int]
    are_embeddings: Sequence[bool]
    # Which have more inputs than outputs, as a table with more rows than its width does.
    are_narrowing: Sequence[bool]
    # The trained weights apart from tables, of which a batch reaches few rows, and with them.
    shared_count: int
    weight_count: int
    is_mostly_frozen: bool
    # That of the model's largest parameter, which is 1 for a vector.
    usual_fan_in: int


class PeakStep(NamedTuple):
    """The automatic step at the schedule's peak."""

    # For each matrix, the root mean square of its step, and the share by which it shrinks in one.
    lengths: Tensor
    decays: Tensor
    radial_rates: Tensor
    # AdamW's rate for the vectors: one for all, or one for each in the order of `Layout.vectors`.
    vector_lengths: Tensor
    # By how many of its steps every matrix goes too far, until the next step.
    overshoot: Tensor
    # The matrices' momentum averages over this many times as many steps as the default β does.
    horizon: Tensor
    # From 0 to 1, as far as the gradient hangs on rare examples.
    rarity: Tensor


class Start(NamedTuple):
    """What the first weights say."""

    references: Tensor
    # From 0 for new to 1 for trained: the model, each matrix in it, and what gives the output.
    model: Tensor
    layers: Tensor
    output: Tensor
    # The factor by which the output may move less far than a new model's.
    caution: Tensor
    vector_reference: Tensor
    # Which matrices are embeddings and no more.
    is_lookup: Tensor
    # Which of those have more rows than their width.
    is_long_table: Tensor
    # Which began at zero inside a mostly frozen model.
    is_adapter: Tensor


class Fraction(NamedTuple):
    """What the output's movement says."""

    shared: Tensor
    floor: Tensor
    ceiling: Tensor
    # For each matrix, a factor of at most 1.
    cuts: Tensor


def _usual_size(fan_in: int) -> float:
    """About the root mean square at which torch starts a matrix."""
    return float(0.5 * fan_in**-0.5)


def _shortness(run_length: float) -> float:
    """Noise adds up as the root of a run's length. A short run cannot make use of all of that."""
    return min(float((USUAL_STEPS / run_length) ** power) for power in (1 / 2, 1 / 3))


def _how_trained(peak: Tensor) -> Tensor:
    return ramp(peak, 1, TRAINED_PEAK)


def _linear_lift(scales: Scales, references: Tensor) -> Tensor:
    """Where only heads are trained, no other layer can scale up inputs such as unit vectors.

    Only logits have a known scale. A regression's targets may be as faint as its inputs.
    """
    movement = torch.linalg.vector_norm(references * scales.sensitivity.sqrt())
    movement = movement * scales.sharpness()
    lift = (LINEAR_MOVEMENT / movement).clamp(1, MAX_CUT * MAX_GAIN) ** scales.is_likelihood()
    return lift.where((movement > 0) & (scales.is_head == 1).all(), 1)


def _spread(scales: Scales) -> Tensor:
    return (scales.needed_variance.sqrt() / USUAL_SPREAD).clamp_min(1)


def fraction_of(scales: Scales, start: Start, run_length: float) -> Fraction:
    shortness, spread = _shortness(run_length), _spread(scales)
    allowed = OUTPUT_MOVEMENT * shortness * spread / start.caution
    ceiling = CEILING * shortness * spread ** (1 / 3)
    movements = start.references * scales.sensitivity.sqrt()
    cuts = ((OUTLIER * movements.median()).maximum(allowed / ceiling) / movements).clamp_max(1)
    movements = (movements * cuts).masked_fill(start.is_lookup, 0)
    # The movement along one dominant direction averages out, and must not stall all the others.
    floor = CEILING * shortness / MAX_CUT / start.caution / overfitting.breadth(scales)
    shared = (allowed / torch.linalg.vector_norm(movements)).clamp(floor, ceiling)
    return Fraction(shared, floor, ceiling, cuts)


def _plenty(scales: Scales, start: Start, data: Data, weight_of_repeats: Tensor | float) -> Tensor:
    """Many targets make the gradient less noisy, but a target that comes again is no evidence."""
    of_batch = (scales.targets / QUIET_TARGETS).clamp_max(1).sqrt()
    lift = (of_batch / MIN_FRESH_GAIN).clamp_min(1) ** (1 - start.model)
    least = USUAL_TARGETS * MIN_FRESH_GAIN**4 * lift**4
    targets = data.targets_per_weight.clamp_min(least) / (1 + data.repeats * weight_of_repeats)
    return (targets / USUAL_TARGETS).pow(0.25).clamp(MIN_GAIN, MAX_GAIN)


def _lifts(scales: Scales, start: Start, fraction: Fraction) -> Tensor:
    """How many times the shared fraction each matrix takes. A trained one takes no more."""
    # The output's movement grows with the width, but that of an embedding's step does not.
    of_lookups = EMBEDDING_RATE * fraction.ceiling / fraction.shared
    of_others = SCALE_FREE_RATE**scales.is_scale_free
    return of_lookups.where(start.is_lookup, of_others) ** (1 - start.layers)


def _lengthening(excess: Tensor) -> Tensor:
    """From 1 to MAX_GAIN, as a cosine goes beyond PERSISTENT by as much again."""
    return MAX_GAIN ** ramp(excess, 0, PERSISTENT)


def _gain(scales: Scales, start: Start, data: Data) -> Tensor:
    """It multiplies every step."""
    boost = _lengthening(scales.shortfall())
    slowing = overfitting.slowing(scales, data, start.model)
    slowing = slowing * GENERATOR_STEP**scales.is_generator / MAX_GAIN ** scales.chasing()
    slowing = slowing.clamp_min(1 / MAX_CUT)
    return _plenty(scales, start, data, scales.are_logits()) * boost * slowing


def horizon_of(scales: Scales) -> Tensor:
    """It rises as gradients oppose the momentum, and leaves none to a GAN's nets.

    Such gradients come from an oscillation of the weights, which a longer average cancels. But two
    nets that chase each other circle ever more widely if they lag (Gidel et al., arXiv 1807.04740).
    """
    horizon = _lengthening(-scales.persistence.mean() - PERSISTENT)
    return horizon.masked_fill(scales.has_opponent(), 1 / MOMENTUM_STEPS)


def _head_lifts(scales: Scales, start: Start, data: Data) -> tuple[Tensor, Tensor]:
    """What a new head on a trained body gets back of the cuts for repeats.

    Decay holds it back, so it need not slow down with the body. That factor scales its decay too.
    It has few weights, so even scarce targets are enough, and that factor scales only its step.
    """
    degree = start.model * scales.is_head * (1 - start.layers)
    of_plenty = _plenty(scales, start, data, 0) / _plenty(scales, start, data, scales.are_logits())
    of_slowing = overfitting.trained_slowing(scales, data).clamp_max(MAX_CUT)
    return of_slowing**degree, of_plenty**degree


def overconfidence_of(scales: Scales, start: Start) -> Tensor:
    """The size of a trained matrix says nothing about what it has learned from this data."""
    return overfitting.overconfidence(scales, start.is_long_table) ** (1 - start.model).square()


def repeat_decays(scales: Scales, start: Start, data: Data) -> Tensor:
    """Decay would wear away a trained matrix, and the layers that feed a trained head."""
    overconfidence = overconfidence_of(scales, start)
    multiple = overfitting.decay_multiple(scales, data, _spread(scales), overconfidence)
    return multiple * (1 - start.output) * (1 - start.layers)


def overshoot_of(scales: Scales, start: Start, data: Data, lengths: Tensor) -> Tensor:
    """Going too far and coming back add up to no more than the longest step that is allowed."""
    wanted = overfitting.overshoot(scales, data, overconfidence_of(scales, start))
    most = MAX_FRACTION / 2 / (lengths / start.references).amax()
    return wanted.fmin(most) * (1 - start.model)


class StepSize:
    def __init__(self, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> None:
        self._shapes = shapes
        self.may_overshoot = shapes.weight_count <= MAX_OVERSHOT_WEIGHTS
        self._usual_sizes = to_device(list(map(_usual_size, shapes.fan_ins)), device, dtype)
        self._are_embeddings = to_device(shapes.are_embeddings, device, torch.bool)
        self._are_narrowing = to_device(shapes.are_narrowing, device, torch.bool)
        self._widths = to_device([min(1, n / WIDE) for n in shapes.fan_ins], device, dtype)

    def automatic(self, table: Tensor, run_length: float) -> PeakStep:
        """`table` has a row of `Scales` for each matrix."""
        if not len(table):  # Vectors alone step as they would beside the model's usual matrix.
            ceiling = min(CEILING * _shortness(run_length), MAX_FRACTION)
            length = VECTOR_RATE * ceiling * _usual_size(self._shapes.usual_fan_in)
            none, zero = self._widths, table.new_zeros(())
            return PeakStep(none, none, none, zero + length, zero, zero + 1, zero)
        scales = Scales.of_model(table)
        start, data = self.start_of(scales), self.data_of(scales, run_length)
        fraction = fraction_of(scales, start, run_length)
        gain = _gain(scales, start, data).where(scales.is_measured(), 1 / MAX_CUT / MAX_GAIN)
        shared = fraction.shared * gain
        unslowed, of_plenty = _head_lifts(scales, start, data)
        fractions = shared * _lifts(scales, start, fraction) * unslowed
        lengths = fractions * fraction.cuts * radial.lifts_of(scales) * of_plenty
        lengths = lengths.clamp_max(MAX_FRACTION) * start.references
        fractions = fractions.clamp_max(MAX_FRACTION)
        can_be_certain = scales.are_logits().maximum(scales.predicts_variance())
        most = (data.epochs * can_be_certain).clamp(*FORGETTING) / run_length
        most = most.clamp_max(1 / MAX_CUT)
        of_repeats = fractions * repeat_decays(scales, start, data)
        # Step over decay sets the weights' size, so the step gives way where decay is at its limit.
        lengths = lengths / (of_repeats / most).clamp(1, MAX_GAIN)
        decays = of_repeats.maximum(fractions * self._usual_decays(scales, start, data))
        decays = decays + self.cooling(scales, start, data) / run_length
        decays = decays + start.is_adapter * overfitting.adapter_decay(scales)
        # A discriminator's task keeps changing, so there is no limit on what it may forget.
        smoothing = DISCRIMINATOR_DECAY * scales.is_discriminator * (1 - start.model)
        decays = decays.minimum(most).maximum(fractions * smoothing)
        vectors = VECTOR_RATE * shared.clamp_max(MAX_FRACTION) * start.vector_reference
        rates = radial.rates_of(scales, data, _shortness(run_length)) * (1 - start.model)
        overshoot = overshoot_of(scales, start, data, lengths) * self.may_overshoot
        horizon = horizon_of(scales)
        return PeakStep(lengths, decays, rates, vectors, overshoot, horizon, scales.rarity())

    def cooling(self, scales: Scales, start: Start, data: Data) -> Tensor:
        """Of a trained head, unless it is tied and so would shrink the model's inputs too."""
        is_trained_head = scales.is_head * start.output * ~self._are_embeddings
        return is_trained_head * overfitting.cooling(scales, data)

    def _are_lookups(self, scales: Scales) -> Tensor:
        return self._are_embeddings & (scales.is_head == 0)

    def left_out(self, table: Tensor, run_length: float) -> LeftOut:
        scales = Scales.of_model(table)
        is_long = self._are_lookups(scales) & self._are_narrowing
        # A trained model's capacity is overstated, but a ratio above 1 changes nothing here.
        data = self.data_of(scales, run_length)
        own = overfitting.left_out(scales, data, overfitting.overconfidence(scales, is_long))
        # A rare example's gradient is one large singular value, which levelling would cut down.
        return own._replace(levelling=own.levelling.maximum(scales.rarity()))

    def start_of(self, scales: Scales) -> Start:
        is_head, usual = scales.is_head > 0, self._usual_sizes
        is_lookup, is_zero = self._are_lookups(scales), scales.first_rms < usual / 100
        peaks = (scales.spectral_size / scales.first_rms).clamp(1, MAX_PEAK).masked_fill(is_zero, 1)
        # Embeddings do not vote, as a new model may well be given trained ones.
        peak = peaks.masked_fill(is_lookup, torch.nan).nanmean().nan_to_num(1)
        # Adapters are new matrices, but the frozen model around them is trained.
        model = _how_trained(peak).clamp_min(float(self._shapes.is_mostly_frozen))
        own = _how_trained(peaks)
        output = own.where(is_head, 1).amin() * model
        references = scales.first_rms.maximum(usual) / (peaks * peak ** (CAUTION * own))
        # Halfway between equal steps for all matrices, and steps in proportion to their sizes.
        references = references.sqrt() * references.median().sqrt()
        least = ENTRY_REFERENCE * (1 - model) * scales.is_measured()
        references = references.maximum(least * is_lookup * (1 - own))
        is_adapter = is_zero & ~is_head & self._shapes.is_mostly_frozen
        if self._shapes.is_mostly_frozen:
            # Zeros do not show the scale that an adapter's output is multiplied by.
            movements = (references * scales.sensitivity.sqrt()).where(is_adapter, 0)
            lift = ADAPTER_MOVEMENT / torch.linalg.vector_norm(movements)
            # A new head hides how far the layers before it move, so it allows no lift.
            lift = lift.clamp_min(1 / MAX_CUT).minimum(MAX_GAIN**output)
            references = references * lift.where(movements > 0, 1)
        of_vectors, caution = least.fmax(references.median()), OUTPUT_CAUTION**output
        references = references * _linear_lift(scales, references) ** (1 - own * model)
        kinds = is_lookup, is_lookup & self._are_narrowing, is_adapter
        return Start(references, model, own * model, output, caution, of_vectors, *kinds)

    def data_of(self, scales: Scales, run_length: float) -> Data:
        shapes = self._shapes
        per_weight = scales.targets * (run_length / shapes.shared_count)
        per_weight = per_weight.where(per_weight > 0, USUAL_TARGETS)
        # The share comes from how often examples come again, which they do not in the first epoch.
        epochs = 1 + scales.data_share * run_length
        # A table's rows can learn examples by heart, so here they count.
        shared = shapes.shared_count / shapes.weight_count
        # A mean and its variance are two outputs for one target.
        distinct = per_weight * shared / (1 + scales.predicts_variance())
        return Data(per_weight, epochs, overfitting.repeats_of(epochs, distinct))

    def _usual_decays(self, scales: Scales, start: Start, data: Data) -> Tensor:
        """Multiples of the fraction. With many targets a narrow matrix must be free to grow."""
        of_noise = (USUAL_TARGETS / data.targets_per_weight).clamp_max(1)
        of_noise = of_noise * (1 - scales.is_head)  # A head would shrink the output with it.
        return DECAY * of_noise.maximum(self._widths) * (1 - start.model)
