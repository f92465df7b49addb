"""A refresh, in which a batch's statistics go into the factors, the roots and the scales."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kfac_train.curvature import batching
from kfac_train.curvature.batching import true_float32
from kfac_train.curvature.capture.statistics import Statistics
from kfac_train.curvature.diagnostics import PhaseTimer
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.stacks import stacked_sums
from kfac_train.optimizer import examples, measures, radial, scales
from kfac_train.optimizer.attachment import Attachment
from kfac_train.optimizer.evidence import Evidence
from kfac_train.optimizer.factors import DiagonalFactor, Omission
from kfac_train.optimizer.matrices import FACTORS, NEURONS, SLOT_HEADER
from kfac_train.optimizer.plan import Bucket, Plan, Round, Share
from kfac_train.optimizer.roots import roots_of
from kfac_train.optimizer.rules import EMBEDDING, Root
from kfac_train.optimizer.scales import SCALES
from kfac_train.optimizer.shard_samples import JobSamples
from kfac_train.optimizer.step import GRADIENT, STEP
from kfac_train.optimizer.tensors import Tensors, plain, to_unit_norm

FACTOR_DECAY = 0.5
WEIGHTS = "weights"
# Sums with a smaller trace than this have lost entries to underflow.
SMALLEST_TRACE = 1e-30


def _left_out(bucket: Bucket, axis: int, factors: Tensor) -> Omission | None:
    """A diagonal factor only evens out the counts of tokens, and is always kept.

    So are the inputs' units, since a column is no noisier for being given in small numbers.
    """
    if isinstance(bucket.rule.factor_on(axis), DiagonalFactor) or bucket.rule.kind == EMBEDDING:
        return None
    is_of_inputs = axis != bucket.piece.axes[1]
    return Omission(bucket.slots(factors)[:, int(is_of_inputs), None, None], is_of_inputs)


def make_roots(round: Round, factors: Tensor) -> dict[tuple[Bucket, int], Tensor]:
    """From the factors of this rank's share. Roots keep their memory, as a CUDA graph needs.

    It returns the damped inverse fourth root of each core that it has solved, by bucket and axis.
    """
    sides, of_cores = [], {}
    for bucket in round.own.buckets:
        bucket.roots = []
        if bucket.rule.factors:
            header = bucket.slots(factors)[:, 1:SLOT_HEADER, None, None]
            bucket.softening.copy_(bucket.rule.softening(*header.unbind(1)))
        if bucket.rule.kind == EMBEDDING:
            evening = round.own.evening[bucket.spans[NEURONS]]
            evening.view(bucket.count, 1, -1).copy_(bucket.softening)
        for axis in bucket.rule.whitened_axes:
            left_out = _left_out(bucket, axis, factors)
            # A CPU can see that a root would be the identity, and leaves it out.
            if not (left_out and batching.is_on_host(factors) and left_out.gives_identity()):
                state = bucket.slot.views(bucket.slots(factors), axis)
                sides.append((bucket, axis, bucket.rule.factor_on(axis), state, left_out))
    cores = [(own, state) for *_, own, state, _ in sides if not isinstance(own, DiagonalFactor)]
    damped = [own.damped(state["factor"]) for own, state in cores]
    with true_float32():
        solved = iter(roots_of(damped, [own.size for own, _ in cores], round.product_dtype))
    for bucket, axis, factor, state, left_out in sides:
        of_core = factors if isinstance(factor, DiagonalFactor) else next(solved)
        of_cores[bucket, axis] = of_core
        parts = bucket.root_memory[axis].chunk(len(powers := bucket.rule.kept_powers(axis)), 1)
        for power, part in zip(powers, parts):
            part.copy_(factor.root(state, of_core, axis, left_out, twice=power == 2))
        if bucket.rule.is_squared(axis) and 2 not in powers:
            parts *= 3  # Twice for M, and once for U.
        bucket.roots.append([Root(factor, axis, part) for part in parts])
    round.keep_bases(factors)
    return of_cores


def hand_out_probes(plan: Plan, flats: Sequence[Tensors], attachment: Attachment) -> None:
    """Give the hooks what they need to sketch the low-rank factors of the coming batch."""
    for round, state in zip(plan.rounds, flats):
        if not any(bucket.bases for share in round.shares for bucket in share.buckets):
            continue
        wholes = round.distributor.to_all(round, FACTORS, state[FACTORS])
        for share, factors in zip(round.shares, wholes):
            _set_probes(share, factors, attachment.statistics)


def _set_probes(share: Share, factors: Tensor, statistics: Mapping[Layer, Statistics]) -> None:
    for bucket in share.buckets:
        for side, axis in enumerate(bucket.piece.axes) if bucket.bases else ():
            own = bucket.slot.views(bucket.slots(factors), axis)
            if (probe := bucket.rule.factor_on(axis).probe(own)) is not None:
                for layer, part in zip(bucket.layers, probe.chunk(len(bucket.layers))):
                    statistics[layer].probes[side] = part


class Refresh:
    """It watches one step."""

    def __init__(
        self, plan: Plan, evidence: Evidence, samples: JobSamples | None, timer: PhaseTimer
    ) -> None:
        """A sharded model has `samples` in place of the evidence's sums."""
        self._plan, self._evidence, self._samples, self._timer = plan, evidence, samples, timer
        self._batch, self._number, self._batches = evidence.batch, evidence.number, evidence.batches
        pairs = zip(plan.layout.layers, evidence.sums)
        self._statistics = {layer: sums.as_statistics(layer) for layer, sums in pairs}
        evidence.sums.clear()  # Each layer's are then freed once they have been used.
        # For each bucket of the present round, with a value for each matrix.
        self._found: dict[Bucket, scales.Measured] = {}
        old = evidence.old_scales
        self._measured = old.new_zeros(len(old), len(scales.Measured._fields))
        self._rounds: list[Round] = []

    def before(self, round: Round, state: Tensors, own: Tensors) -> Sequence[str]:
        share = round.own
        self._rounds.append(round)
        if self._samples and FACTORS in state:
            own[FACTORS] = round.whole_factors(state[FACTORS])
            self._statistics = {x: Statistics(x) for bucket in share.buckets for x in bucket.layers}
            _set_probes(share, own[FACTORS], self._statistics)
            with self._timer.phase("factors"):
                self._samples.sums_for(round, self._statistics)
        flat = round.packing.flatten([plain(weight.data) for weight in round.weights])
        weights = round.distributor.to_owner(round, {WEIGHTS: flat.to(round.product_dtype)})
        are_heads = self._batch.is_head[share.positions].to(share.device, round.dtype)
        counts = [bucket.count for bucket in share.buckets]
        beta = 1 - (1 - self._evidence.betas[round.group]) / round.horizon
        for bucket, is_head in zip(share.buckets, are_heads.split(counts)):
            gradient = bucket.read(own[GRADIENT]).to(round.product_dtype)
            traces = blank = torch.zeros_like(is_head)
            if bucket.rule.factors:
                with self._timer.phase("decomposition"), true_float32():
                    traces = self._update_factors(bucket, own[FACTORS], gradient, is_head)
            momentum = bucket.read(own[STEP])
            persistence = measures.persistence_of(momentum, gradient, beta, self._number)
            matrices = bucket.read(weights[WEIGHTS])
            squares, is_scale_free, sizes = measures.mean_squares(matrices), blank, blank - 1
            if self._number <= scales.SCALE_TEST_STEP:
                is_scale_free = measures.are_scale_free(matrices, gradient, bucket.rule.neuron_axis)
            if self._evidence.needs_sizes:
                sizes = measures.spectral_sizes(matrices, squares)
            of_hooks = traces.sqrt() * self._batches**0.5
            gradients_rms = measures.mean_squares(gradient).sqrt()
            self._found[bucket] = scales.Measured(
                movement=traces,
                root_trace=of_hooks,
                gradients_root_trace=gradients_rms * gradient[0].numel() ** 0.5,
                persistence=persistence,
                is_scale_free=is_scale_free.to(blank),
                mean_square=squares,
                radial_share=measures.radial_shares(
                    matrices, gradient, gradients_rms * squares**0.5
                ),
                input_rank=torch.zeros_like(is_head),
                spectral_size=sizes,
            )
        if FACTORS not in state:
            return ()
        with self._timer.phase("decomposition"):
            self._note_root_traces(share, own[FACTORS], make_roots(round, own[FACTORS]))
        return (FACTORS,)

    def _note_root_traces(
        self, share: Share, factors: Tensor, of_cores: Mapping[tuple[Bucket, int], Tensor]
    ) -> None:
        for bucket in share.buckets:
            found = self._found[bucket]
            for axis, factor in enumerate(bucket.rule.factors, 1):
                state = bucket.slot.views(bucket.slots(factors), axis)
                trace = factor.root_trace(state, of_cores.get((bucket, axis)))
                torch._foreach_mul_([found.root_trace, found.gradients_root_trace], [trace, trace])
                if axis != bucket.rule.neuron_axis:
                    found.input_rank.addcmul_(trace, trace, value=1 / factor.size)

    def _update_factors(
        self, bucket: Bucket, factors: Tensor, gradient: Tensor, is_head: Tensor
    ) -> Tensor:
        """Returns tr(A) · tr(G) for each matrix, or 0 without samples.

        A matrix that no hook has seen takes its factors from its own gradient, as in Shampoo (Gupta
        et al., 2018). An idle one, such as an expert that no token chose, keeps its factors.
        """
        statistics = [self._statistics[layer] for layer in bucket.layers]
        layer, slots = bucket.layers[0], bucket.slots(factors)
        is_seen = all(own.packed is not None and own.samples_offered for own in statistics)
        *sums, samples = (part.to(factors.device) for part in stacked_sums(statistics))
        traces = torch.stack([side.traces(own) for side, own in zip(layer.sides, sums)])
        has_samples = ((traces > SMALLEST_TRACE) & (traces < torch.inf)).all(0)
        new = slots.clone()
        # A head's G is the covariance of the model's errors. Whitening by it would turn the step
        # away from the largest errors.
        whitening, levelling = (own.to(new) for own in self._evidence.left_out)
        new[:, 0], new[:, 1], new[:, 2] = is_head.maximum(whitening), whitening, levelling
        for index, axis in enumerate(bucket.piece.axes):
            batch, probe = sums[index], None
            if statistics[0].probes[index] is not None:
                probe = torch.cat([own.probes[index] for own in statistics]).to(factors.device)  # type: ignore[misc]
            if not is_seen:
                vectors = to_unit_norm(gradient.to(factors.dtype, copy=True))
                of_gradient = torch.zeros_like(batch)
                layer.sides[index].add_outer_products(
                    of_gradient, vectors if axis == 2 else vectors.mT, probe=probe
                )
                batch = batch.where(has_samples.view(-1, 1, 1, 1), of_gradient)
            state = bucket.slot.views(new, axis)
            refreshed = bucket.rule.factor_on(axis).refreshed(state, batch, probe, FACTOR_DECAY)
            for name, value in refreshed.items():
                state[name].copy_(value)
        is_sound = new.sum(1).abs() < torch.inf
        is_sound &= has_samples if is_seen else True
        is_active = torch.linalg.vector_norm(gradient, dim=(1, 2)) > 0
        torch.where((is_active & is_sound)[:, None], new, slots, out=slots)
        return (traces[0] / samples.clamp_min(1e-30) * traces[1]).where(has_samples, 0)

    def saw(self, bucket: Bucket, x: Tensor, units: Tensor, own: Tensors) -> None:
        """The movement is tr(A) · tr(G), times tr(Uᵀ G U A) over that of a random direction."""
        if not (rule := bucket.rule).factors:
            return
        slots = bucket.slots(own[FACTORS])

        def times_factor(matrices: Tensor, axis: int) -> Tensor:
            return rule.factor_on(axis).multiply(bucket.slot.views(slots, axis), matrices, axis)

        # The neurons' scales commute with the other axis's factor, which saves a temporary.
        products = times_factor(x * units, rule.neuron_axis).mul_(units)
        products = products.mul_(times_factor(x, 3 - rule.neuron_axis))
        alignment = products.sum(2).to(slots.dtype).sum(1).clamp_min(0)
        self._found[bucket].movement.mul_(alignment * (self._batches / x[0].numel()))

    def after(self, round: Round, flats: Tensors, own: Tensors) -> None:
        share = round.own
        if share.buckets:
            found = torch.cat([torch.stack(self._found.pop(own), 1) for own in share.buckets])
            means = share.by_weight.means(found[share.in_order_of_weights])
            means[:, : scales.SUMMED] *= share.by_weight.sizes[:, None]
            if self._samples:
                means[:, scales.SUMMED :] *= share.parts_of_weights[:, None]
            self._measured[share.weight_positions] = means.to(self._measured)

    def store_scales(self, flats: Sequence[Tensors], is_sound: Tensor) -> None:
        """Each weight's measurements come from its owner, and the other ranks add zeros."""
        plan, measured = self._plan, self._measured
        for distributor in dict.fromkeys(round.distributor for round in self._rounds):
            own = [round.positions for round in self._rounds if round.distributor is distributor]
            if distributor.size > 1:
                measured[torch.cat(own)] = distributor.summed(measured[torch.cat(own)])
        is_absent, loss_scale = self._evidence.is_absent, self._evidence.loss_scale
        if plan.shards:  # A rank whose experts were all idle may have no gradient for them.
            is_absent = plan.shards.gathered(is_absent.float()).all(0).to(measured.device)
        old, batch = self._evidence.old_scales, self._batch
        known, state = scales.Scales.of_model(old), flats[plan.first_round]
        share = examples.share_of_step(
            batch.examples,
            state,
            is_sound,
            known.are_logits(),
            known.error_left(),
            known.data_share,
            self._evidence.steps,
        )
        columns = scales.Measured(*measured.unbind(1))
        columns.input_rank.masked_fill_(plan.layout.are_recurrent, 0)
        scale = 1.0 if loss_scale is None else loss_scale.to(old).view(())
        growth = old.new_zeros(len(old))
        for round, state in zip(plan.rounds, flats):
            if round.shares:
                growth[round.positions] = state[radial.GROWTH].to(old)
        table = scales.updated(old, columns, growth, batch, is_absent, share, scale, self._number)
        table = table.where(is_sound.to(old.device) > 0, old)
        for round, state in zip(plan.rounds, flats):
            if round.shares:
                state[SCALES].copy_(table[round.positions].flatten())
