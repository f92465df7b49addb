"""One step, from top to bottom: screen, momentum, direction, update.

It is a function of tensors. No rate or count is baked into an operation, and nothing waits for the
device, so it can be replayed as a CUDA graph. A batch that must be skipped becomes a gradient of
zeros at rates of zero, which changes nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kfac_train.curvature import batching
from kfac_train.optimizer import radial, rules
from kfac_train.optimizer.guard import Screening, screen
from kfac_train.optimizer.matrices import FACTORS, NEURONS, SINGULAR_VECTORS
from kfac_train.optimizer.plan import Bucket, Plan, Round, Share
from kfac_train.optimizer.sizes import ADAM, AUTOMATIC_DECAY, GIVEN_DECAY, RATES, Mode
from kfac_train.optimizer.state import COUNT, MOMENTUM, OVERSHOOT, ROUNDING_ERROR, SQUARES
from kfac_train.optimizer.tensors import SMALLEST_NORM, Tensors, plain

GRADIENT, STEP = "gradient", "step of the weights"
# No direction's root mean square is above this, where it is usually 1.
MAX_DIRECTION = 2.0
# With an automatic rate, no entry of a vector moves by more than this many times its length.
MAX_VECTOR_DIRECTION = 4.0
# A round's momentum is scaled to this norm. The rules take its fourth power, which float32 then
# holds for matrices from the whole of it down to 1e-15 of it.
WORKING_NORM = 1e6
# A matrix whose neurons' squared norms are below this on average is idle.
IDLE = 1e-25
# A 16-bit weight w stands for w · (1 + rounding_error · UNIT), which is as fine as float32. Without
# that, a step below a 256th of a bfloat16 weight would round away.
UNIT = 2.0**-22
# On a GPU, `bmm` spreads a dot product over too few cores, so a longer one is taken as a sum.
MAX_BATCHED_DOT = 1 << 15


class Inputs(NamedTuple):
    """All that differs from one step to the next, apart from the state."""

    # For each of the plan's parameters.
    gradients: list[Tensor | None]
    # A row for each group, from `Sizes.controls`.
    controls: Tensor
    # These two come from a `GradScaler`.
    loss_scale: Tensor | None
    found_inf: Tensor | None


class Rates(NamedTuple):
    """A group's numbers that are zero in a skipped step."""

    rate: Tensor
    # The rate times the weight decay.
    decay: Tensor
    # It is 0 at a rate of 0, and otherwise 1.
    is_moving: Tensor
    # 1 − β₁ and 1 − β₂.
    fresh: Tensor
    fresh_squares: Tensor


class LiveLines(NamedTuple):
    """1 for each line of a rank's matrices that has a gradient, and 0 for the others."""

    neurons: Tensor
    # For each bucket, the lines that run across its neurons.
    across: list[Tensor | None]


class Watcher(Protocol):
    """What a refresh, or a request for diagnostics, adds to a step."""

    def before(self, round: Round, state: Tensors, own: Tensors) -> Sequence[str]:
        """It comes before the directions, and names what else of the state it has changed."""

    def saw(self, bucket: Bucket, x: Tensor, units: Tensor, own: Tensors) -> None:
        """`x` times the neurons' `units` is the bucket's direction, with entries of about 1."""

    def after(self, round: Round, flats: Tensors, own: Tensors) -> None:
        """It comes when every rank has its steps."""


def take_step(
    plan: Plan,
    states: Sequence[Tensors],
    modes: Sequence[Mode],
    inputs: Inputs,
    watchers: Sequence[Watcher] = (),
) -> Screening:
    """`states` has each round's buffers, and `modes` has each group's."""
    gradients, controls, loss_scale, found_inf = inputs
    slopes = None
    if plan.shards and any(mode.decay == AUTOMATIC_DECAY for mode in modes):
        slopes = _slopes_of_shards(plan, gradients)
    screening = screen(plan, gradients, states[plan.first_round], loss_scale, found_inf, slopes)
    paces = screening.paces.to(controls.device).view(2, 1, 1)
    all_rates, paced = (controls[:, RATES] * paces).unbind()
    for round, state in zip(plan.rounds, states):
        given, mode = gradients[round.span], modes[round.group]
        absent = [index for index, gradient in enumerate(given) if gradient is None]
        if len(absent) == len(given) and not plan.shards:  # Other ranks' experts may have one.
            continue
        weights = [weight.data for weight in round.weights]
        weights = weights if round.is_plain else list(map(plain, weights))
        # A weight without a gradient goes through the step with the others, and is then put back.
        spared = _tensors_of(round, state, weights, absent, bool(plan.shards)) if absent else []
        copies = list(map(torch.clone, spared))
        for index in absent:
            given[index] = torch.zeros_like(weights[index])
        rates = Rates(*all_rates[round.group].to(round.device, round.dtype).unbind())
        if round.shares:
            rate = paced[round.group, 0].to(round.device, round.dtype)
            rates = rates._replace(rate=rate, fresh=rates.fresh / round.horizon)
        adam = controls[round.group, ADAM]
        _step_round(round, state, weights, given, mode, rates, adam, screening, watchers)  # type: ignore[arg-type]
        if spared:
            torch._foreach_copy_(spared, copies)
    return screening


def _step_round(
    round: Round,
    state: Tensors,
    weights: list[Tensor],
    gradients: list[Tensor],
    mode: Mode,
    rates: Rates,
    adam: Tensor,
    screening: Screening,
    watchers: Sequence[Watcher],
) -> None:
    """Each buffer is dropped as soon as it has served."""
    gradient = round.packing.flatten(gradients).to(state[MOMENTUM].dtype)
    if screening.factor is not None:
        gradient = gradient.mul(screening.factor.to(round.device)).nan_to_num_(0, 0, 0)
    momentum = state[MOMENTUM].lerp_(gradient, rates.fresh)

    exact = weights
    if ROUNDING_ERROR in state:  # The round is then stepped as one weight in float32.
        flat = round.packing.flatten(weights).to(round.dtype)
        exact = [flat.addcmul_(flat, state[ROUNDING_ERROR], value=UNIT)]
    if mode.decay == GIVEN_DECAY:
        torch._foreach_mul_(exact, torch.rsub(rates.decay * round.decays[0], 1))

    if round.shares:
        lines = _live_lines(round, _are_live(gradient)) if round.is_alone else None
        if mode.decay == AUTOMATIC_DECAY:
            _decay(round, state, exact, gradient, rates.decay, screening)
        flats = {} if round.is_alone and not watchers else {GRADIENT: gradient}
        reused = gradient if len(gradients) > 1 and not flats else None  # It is our own copy.
        flats[STEP] = torch.lerp(momentum, gradient, rates.fresh, out=reused)  # Nesterov's.
        del gradient, reused
        flats[STEP] = flats[STEP].to(round.product_dtype)
        _matrix_steps(round, state, flats, lines, rates, watchers)
        steps = flats.pop(STEP).to(round.dtype)
        if OVERSHOOT in state:
            _overshoot(steps, state[OVERSHOOT], round.overshoot_multiple, rates.is_moving)
    else:
        state[SQUARES].lerp_(gradient.square(), rates.fresh_squares)
        norm = None if mode.is_named else screening.norm.to(round.device)
        steps = _adam_steps(round, state, adam.to(round.device, round.dtype), norm, rates.rate)

    torch._foreach_sub_(exact, _parts(round, state, steps))
    state[COUNT].add_(screening.is_sound.to(round.device))
    if ROUNDING_ERROR in state:
        _round_to_16_bits(round, weights, exact[0], state[ROUNDING_ERROR], screening.is_sound)


def _overshoot(steps: Tensor, excess: Tensor, multiple: Tensor, is_moving: Tensor) -> None:
    """Go `multiple` steps too far, and take back the last step's `excess`."""
    # The product is several times as fast as `any`.
    if batching.is_on_host(multiple) and not (multiple or excess.dot(excess)):
        return
    surplus = excess.addcmul(steps, multiple, value=-1)
    excess.addcmul_(surplus, is_moving, value=-1)
    steps.addcmul_(surplus, is_moving, value=-1)


def _parts(round: Round, state: Tensors, flat: Tensor) -> list[Tensor]:
    """Views that match the weights as they are stepped, which 16-bit ones are in one piece."""
    return [flat] if ROUNDING_ERROR in state else round.packing.views(flat)


def shrink_moments(states: Sequence[Tensors], factor: Tensor) -> None:
    """Make them what they would be if all gradients so far had been multiplied by the factor."""
    for state in states:
        for kind in (MOMENTUM, SQUARES, SQUARES, radial.SLOPES):
            if kind in state:
                state[kind].mul_(factor.to(state[kind].device))


def _tensors_of(
    round: Round, state: Tensors, weights: list[Tensor], indices: list[int], is_sharded: bool
) -> list[Tensor]:
    """All that a gradient of zeros would still change of these weights.

    Other ranks' shards may have a gradient, and all ranks must keep the same radial state.
    """
    numbers = [COUNT] if is_sharded else [COUNT, radial.SLOPES, radial.GROWTH]
    kinds = [kind for kind in (MOMENTUM, SQUARES, OVERSHOOT, ROUNDING_ERROR) if kind in state]
    lists: list[Any] = [
        weights,
        *(state[kind] for kind in numbers if kind in state),
        *(state[kind].split(round.packing.sizes) for kind in kinds),
    ]
    return [tensors[index] for tensors in lists for index in indices]


def _are_live(values: Tensor) -> Tensor:
    return torch.ne(values, 0, out=torch.empty_like(values))


def _decay(
    round: Round,
    state: Tensors,
    weights: list[Tensor],
    gradient: Tensor,
    rate: Tensor,
    screening: Screening,
) -> None:
    """The automatic decay, with the radial step.

    What has never had a gradient, such as an unseen token's row, could not make up for decay. A
    rare token's row does decay between its occurrences, or it would keep what it has memorised.
    """
    live = _are_live(state[MOMENTUM]).to(round.dtype)
    parts = _parts(round, state, live)
    torch._foreach_mul_(parts, weights)
    if screening.slopes is None:
        slopes = _slopes(round, gradient, live)
    else:
        slopes = screening.slopes[round.span].to(live)
    slopes.nan_to_num_(0, 0, 0)  # One entry that is not finite must not spread to the others.
    decays, radial_rates = round.decay_table.mul(rate).unbind()
    norms, is_sound = state[radial.SLOPES], screening.is_sound.to(round.device)
    norms.addcmul_(norms, is_sound, value=-radial.FADING).hypot_(slopes)
    ratios = slopes.atan2(norms)  # It is about their ratio, and is 0 where both are.
    state[radial.GROWTH].addcmul_(ratios, radial_rates, value=-1)
    decays.addcmul_(ratios, radial_rates)
    for run, own in zip(round.runs(live), decays[:, None].split_with_sizes(round.run_lengths)):
        run.mul_(own)
    torch._foreach_sub_(weights, parts)


def _slopes(round: Round, gradient: Tensor, weights: Tensor) -> Tensor:
    """⟨gradient, weights⟩ for each weight, from flat buffers."""
    slopes = weights.new_empty(len(round.weights))
    outs = slopes.view(-1, 1, 1).split_with_sizes(round.run_lengths)
    is_on_host = batching.is_on_host(weights)
    for left, right, out in zip(round.runs(gradient.to(weights.dtype)), round.runs(weights), outs):
        if is_on_host or left.shape[1] <= MAX_BATCHED_DOT:
            torch.bmm(left[:, None], right[:, None].mT, out=out)
        else:
            torch.sum(left * right, 1, out=out.view(-1))
    return slopes


def _slopes_of_shards(plan: Plan, gradients: Sequence[Tensor | None]) -> Tensor:
    """This rank's terms of each parameter's slope. They are zero for vectors."""
    slopes = torch.zeros(len(gradients), dtype=plan.layout.dtype, device=plan.layout.device)
    for round in plan.rounds:
        if round.shares:
            weights = [plain(weight.data) for weight in round.weights]
            pairs = zip(gradients[round.span], weights)
            given = [torch.zeros_like(weight) if own is None else own for own, weight in pairs]
            flat = round.packing.flatten(weights).to(round.dtype)
            slopes[round.span] = _slopes(round, round.packing.flatten(given), flat)
    return slopes


def _live_lines(round: Round, is_live: Tensor) -> LiveLines:
    """Lines without a gradient take no step, or whitening would mix their neighbours' into them.

    An embedding's tokens are live together, as a token keeps moving between its occurrences.
    """
    lines = LiveLines(is_live.new_empty(round.own.sizes[NEURONS]), [])
    for bucket in round.own.buckets:
        rule, entries = bucket.rule, bucket.read(is_live)
        neurons = lines.neurons[bucket.spans[NEURONS]].view(bucket.count, -1)
        if rule.kind == rules.EMBEDDING:
            neurons.copy_(entries.amax((1, 2))[:, None])
            lines.across.append(None)
        else:
            torch.amax(entries, 3 - rule.neuron_axis, out=neurons)
            lines.across.append(entries.amax(rule.neuron_axis, True).to(round.product_dtype))
    return lines


def _adam_steps(
    round: Round, state: Tensors, controls: Tensor, gradient_norm: Tensor | None, rate: Tensor
) -> Tensor:
    """With an automatic rate, `eps` is in units of the gradient's norm, so no scale matters."""
    eps, log_betas = controls[0], controls[1:, None]
    table = round.lengths.new_empty(3, len(round.weights))
    # The two bias corrections of this step, negated, and a length.
    torch.addcmul(log_betas, log_betas, state[COUNT], out=table[:2]).expm1_()
    torch.mul(round.lengths, rate, out=table[2])
    momentum, squares = state[MOMENTUM], state[SQUARES]
    if round.segments:
        first, second, lengths = table.index_select(1, round.segments.index()).unbind()
    else:  # They are all of one size.
        first, second, lengths = table[:, :, None].unbind()
        shape = len(round.weights), round.packing.sizes[0]
        momentum, squares = momentum.view(shape), squares.view(shape)
    roots = round.least_square.addcdiv(squares, second, value=-1).sqrt_()
    roots = roots.add_(eps) if gradient_norm is None else roots.addcmul_(eps, gradient_norm)
    directions = torch.addcdiv(round.zero, momentum, roots.mul_(first), value=-1, out=roots)
    if gradient_norm is not None:
        directions = directions.clamp_(-MAX_VECTOR_DIRECTION, MAX_VECTOR_DIRECTION)
    return directions.mul_(lengths).view(-1)


def _matrix_steps(
    round: Round,
    state: Tensors,
    flats: Tensors,
    lines: LiveLines | None,
    rates: Rates,
    watchers: Sequence[Watcher],
) -> None:
    """Turn `flats[STEP]` from momentum into steps. Each rank does so for its own share.

    `flats` has this rank's part of the whole round, and `wholes` has the whole of its own share.
    """
    share, distributor = round.own, round.distributor
    changed = [STEP, NEURONS, *(state.keys() & {SINGULAR_VECTORS})]
    flats |= {name: state[name] for name in changed[1:]}
    if distributor.makes_copies:
        flats[GRADIENT] = flats[GRADIENT].to(round.product_dtype)
    wholes = dict(flats) if round.is_alone else distributor.to_owner(round, flats)
    if FACTORS in state and not distributor.makes_copies:
        wholes[FACTORS] = state[FACTORS] if round.is_alone else round.whole_factors(state[FACTORS])
    for watcher in watchers:
        changed += watcher.before(round, state, wholes)

    if share.buckets:
        live_neurons, live_across = lines or _live_lines(round, _are_live(wholes[GRADIENT]))
        norm = torch.linalg.vector_norm(wholes[STEP])
        wholes[STEP].div_(torch.rsub(norm, SMALLEST_NORM / WORKING_NORM, alpha=-1 / WORKING_NORM))
        vectors = None
        if share.sizes[SINGULAR_VECTORS]:
            # Faint cosines are added, which give a state of zeros something to iterate from.
            vectors = torch.cat(share.first_vectors).add_(wholes[SINGULAR_VECTORS])
            vectors = vectors.to(round.product_dtype)
        norms = wholes[STEP].new_empty(share.sizes[NEURONS])
        pairs = zip(share.buckets, live_across)
        directions = [_direction(*own, wholes, vectors, norms) for own in pairs]
        if vectors is not None:
            kept = wholes[SINGULAR_VECTORS]
            torch.where(rates.fresh_squares > 0, vectors, kept, out=kept)
        scales = _neuron_scales(share, wholes[NEURONS], norms, live_neurons, rates.fresh_squares)
        for watcher in watchers:
            units = (scales * share.root_widths[share.matrix_of_neuron]).to(round.product_dtype)
            for bucket, x in zip(share.buckets, directions):
                watcher.saw(bucket, x, _for_neurons(bucket, units), wholes)
        scales = scales.mul_(share.neuron_lengths).mul_(rates.rate).to(round.product_dtype)
        for bucket, x in zip(share.buckets, directions):
            target = bucket.view(wholes[STEP])
            if bucket.has_gaps:
                target.copy_(x.mul_(_for_neurons(bucket, scales)).view(target.shape))
            else:
                torch.mul(x, _for_neurons(bucket, scales), out=target)

    if not round.is_alone:
        distributor.from_owner(round, wholes, {name: (state | flats)[name] for name in changed})
    for watcher in watchers:
        watcher.after(round, flats, wholes)


def _direction(
    bucket: Bucket, live_across: Tensor | None, wholes: Tensors, vectors: Any, norms: Tensor
) -> Tensor:
    """The bucket's directions. Each neuron's norm in them is written to its place in `norms`.

    `vectors` has the low-rank rule's singular vectors, which are brought up to date.
    """
    rule, x, roots = bucket.rule, bucket.read(wholes[STEP]), []
    for powers in bucket.roots:
        factor, axis, *_ = powers[0]
        if axis in bucket.bases:  # Keeping these products would multiply the factor's memory.
            basis = bucket.basis(wholes.get(FACTORS), axis).to(x.dtype)
            parts = basis.bmm(bucket.root_memory[axis].mT).chunk(len(powers), 2)
            powers = [rules.Root(factor, axis, part, basis) for part in parts]
        x = rules.whiten(x, powers[:-1] or powers)
        roots.append(powers[-1])
    if rule.kind == rules.LOW:
        start = vectors[bucket.spans[SINGULAR_VECTORS]].view(bucket.count, -1, rule.rank)
        x, basis = rules.clip(x, start, bucket.softening)
        start.copy_(basis)
        x = rules.whiten(x, roots)
    elif rule.kind != rules.EMBEDDING:
        x = rules.polar(x, rules.POLAR_ROUNDS[rule.kind], bucket.softening, roots)
    x = x if live_across is None else x.mul_(live_across)
    norms = norms[bucket.spans[NEURONS]].view(bucket.count, -1)
    if rule.neuron_axis == 1:
        torch.linalg.vector_norm(x, dim=2, out=norms)
    else:  # A norm over an outer axis is slow on a CPU.
        torch.sqrt(x.square().sum(1), out=norms)
    return x


def _neuron_scales(
    share: Share,
    moments: Tensor,
    norms: Tensor,
    live_neurons: Tensor,
    fresh_squares: Tensor,
) -> Tensor:
    """Divide each neuron by its running norm, as NorMuon does (arXiv 2510.05491).

    An idle matrix, such as an expert that no token chose, keeps its moments.
    """
    means, index = share.neurons.means, share.matrix_of_neuron
    is_live = live_neurons.to(moments.dtype)
    squares = norms.to(moments.dtype).square_().mul_(is_live)
    mean = means(squares, start=IDLE)
    of_matrix = mean.index_select(0, index)
    weights = torch.gt(of_matrix, IDLE, out=torch.empty_like(squares)).mul_(fresh_squares)
    # Each step adds moments with a mean of 1, so their mean is Adam's bias correction.
    correction = means(moments.lerp_(squares / of_matrix, weights), start=SMALLEST_NORM**2)
    usual = moments.div(correction.index_select(0, index)).lerp_(share.one, share.evening)
    bounded = means(share.zero.addcdiv(squares, usual, value=MAX_DIRECTION**-2)).clamp_min_(mean)
    return usual.mul_(bounded.index_select(0, index)).rsqrt_().mul_(is_live)


def _for_neurons(bucket: Bucket, values: Tensor) -> Tensor:
    shape = (-1, 1) if bucket.rule.neuron_axis == 1 else (1, -1)
    return values[bucket.spans[NEURONS]].view(bucket.count, *shape)


def _round_to_16_bits(
    round: Round, weights: list[Tensor], exact: Tensor, errors: Tensor, is_sound: Tensor
) -> None:
    """A skipped step keeps weights and errors, or a value halfway could round the other way."""
    is_sound = is_sound.to(round.device) > 0
    rounded = exact.to(weights[0].dtype).where(is_sound, round.packing.flatten(weights))
    torch._foreach_copy_(weights, round.packing.views(rounded))
    new = exact.sub_(rounded).div_(rounded).mul_(1 / UNIT).nan_to_num_(0, 0, 0)
    new = new.clamp_(-32767, 32767).round_().to(torch.int16)
    torch.where(is_sound, new, errors, out=errors)
