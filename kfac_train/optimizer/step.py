"""One step, from top to bottom: screen, momentum, direction, update.

It is a function of tensors. No rate or count is baked into an operation, and nothing waits for the
device, so it can be replayed as a CUDA graph. A batch that must be skipped becomes a gradient of
zeros at rates of zero, which changes nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kfac_train.optimizer import rules
from kfac_train.optimizer.guard import Screening, screen
from kfac_train.optimizer.matrices import FACTORS, NEURONS, SINGULAR_VECTORS
from kfac_train.optimizer.plan import Bucket, Plan, Round, Share
from kfac_train.optimizer.sizes import AUTOMATIC_DECAY, GIVEN_DECAY, Mode
from kfac_train.optimizer.state import COUNT, MOMENTUM, ROUNDING_ERROR, SQUARES
from kfac_train.optimizer.tensors import SMALLEST_NORM, Tensors, plain

GRADIENT, STEP = "gradient", "step of the weights"
# No direction's root mean square is above this, where it is usually 1.
MAX_DIRECTION = 2.0
# With an automatic rate, no entry of a vector moves by more than this many times its length.
MAX_VECTOR_DIRECTION = 4.0
# A neuron this far below the matrix's usual size is not raised any further.
NEURON_FLOOR = 1e-3
# A round's momentum is scaled to this norm. The rules take its fourth power, which float32 then
# holds for matrices from the whole of it down to 1e-15 of it.
WORKING_NORM = 1e6
# A 16-bit weight w stands for w · (1 + rounding_error · UNIT), which is as fine as float32. Without
# that, a step below a 256th of a bfloat16 weight would round away.
UNIT = 2.0**-22


class Inputs(NamedTuple):
    """All that differs from one step to the next, apart from the state."""

    # For each of the plan's parameters.
    gradients: list[Tensor | None]
    # A row for each group, from `Sizes.controls`.
    controls: Tensor
    # These two come from a `GradScaler`.
    loss_scale: Tensor | None
    found_inf: Tensor | None


class Watcher(Protocol):
    """What a refresh, or a request for diagnostics, adds to a step."""

    def before(self, round: Round, state: Tensors, own: Tensors) -> Sequence[str]:
        """It comes before the directions, and names what else of the state it has changed."""

    def saw(self, bucket: Bucket, direction: Tensor, own: Tensors) -> None:
        """It gets each direction, with entries of about 1."""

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
    screening = screen(plan, inputs.gradients, states[plan.first_round], *inputs[2:])
    rates = inputs.controls[:, :4] * screening.is_sound
    for round, state in zip(plan.rounds, states):
        gradients, mode = inputs.gradients[round.span], modes[round.group]
        absent = [index for index, gradient in enumerate(gradients) if gradient is None]
        if len(absent) == len(gradients) and not plan.shards:  # Other ranks' experts may have one.
            continue
        weights = [weight.data for weight in round.weights]
        weights = weights if round.is_plain else list(map(plain, weights))
        # A weight without a gradient goes through the step with the others, and is then put back.
        spared = _tensors_of(round, state, weights, absent) if absent else []
        copies = list(map(torch.clone, spared))
        for index in absent:
            gradients[index] = torch.zeros_like(weights[index])

        rate, decay, fresh, fresh_squares = (
            rates[round.group].to(round.device, round.dtype).unbind()
        )
        gradient = round.packing.flatten(gradients).to(state[MOMENTUM].dtype)  # type: ignore[arg-type]
        if screening.factor is not None:
            gradient = gradient.mul(screening.factor.to(round.device)).nan_to_num_(0, 0, 0)
        momentum = state[MOMENTUM].lerp_(gradient, fresh)
        count = state[COUNT].add_(screening.is_sound.to(round.device))

        is_live = None
        if round.shares:
            nesterov = momentum.lerp(gradient, fresh).to(round.product_dtype)
            flats = {STEP: nesterov, GRADIENT: gradient}
            is_live = _matrix_steps(round, state, flats, rate, fresh_squares, watchers)
            steps = flats[STEP].to(round.dtype)
        else:
            squares = state[SQUARES].lerp_(gradient.square(), fresh_squares)
            controls = inputs.controls[round.group].to(round.device, round.dtype)
            scale = None if mode.is_named else screening.norm.to(round.device)
            steps = _adam_steps(round, momentum, squares, count, controls[4:], scale, rate)

        if is_live is None and round.shares and mode.decay == AUTOMATIC_DECAY:
            is_live = _are_live(gradient)
        _update(round, state, weights, steps, mode, decay, is_live, screening.is_sound)
        if spared:
            torch._foreach_copy_(spared, copies)
    return screening


def shrink_moments(states: Sequence[Tensors], factor: Tensor) -> None:
    """Make them what they would be if all gradients so far had been multiplied by the factor."""
    for state in states:
        for kind in (MOMENTUM, SQUARES, SQUARES):
            if kind in state:
                state[kind].mul_(factor.to(state[kind].device))


def _tensors_of(
    round: Round, state: Tensors, weights: list[Tensor], indices: list[int]
) -> list[Tensor]:
    """All that a gradient of zeros would still change of these weights."""
    kinds = [kind for kind in (MOMENTUM, SQUARES, ROUNDING_ERROR) if kind in state]
    lists = [weights, state[COUNT], *(state[kind].split(round.packing.sizes) for kind in kinds)]
    return [tensors[index] for tensors in lists for index in indices]


def _are_live(gradient: Tensor) -> Tensor:
    return torch.ne(gradient, 0, out=torch.empty_like(gradient))


def _adam_steps(
    round: Round,
    momentum: Tensor,
    squares: Tensor,
    count: Tensor,
    controls: Tensor,
    gradient_norm: Tensor | None,
    rate: Tensor,
) -> Tensor:
    """With an automatic rate, `eps` is in units of the gradient's norm, so no scale matters."""
    eps, eps_for_norm, log_betas = controls[0], controls[1], controls[2:, None]
    corrections = log_betas.mul(count).expm1_().neg_().clamp_min_(1e-10)
    table = torch.cat([corrections, round.lengths.mul(rate)[None]])
    first, second, lengths = table.index_select(1, round.segments.index()).unbind()
    eps = eps if gradient_norm is None else eps.addcmul(eps_for_norm, gradient_norm)
    roots = squares.div(second).sqrt_().add_(eps)
    directions = torch.div(momentum, roots.mul_(first), out=roots)
    if gradient_norm is not None:
        directions = directions.clamp_(-MAX_VECTOR_DIRECTION, MAX_VECTOR_DIRECTION)
    return directions.mul_(lengths)


def _matrix_steps(
    round: Round,
    state: Tensors,
    flats: Tensors,
    rate: Tensor,
    fresh_squares: Tensor,
    watchers: Sequence[Watcher],
) -> Tensor | None:
    """Turn `flats[STEP]` from momentum into steps. Each rank does so for its own share.

    If this rank has seen the whole round, it returns 1 for each entry that has a gradient.
    """
    share, distributor, is_live = round.own, round.distributor, None
    changed = [STEP, NEURONS, *(state.keys() & {SINGULAR_VECTORS})]
    flats |= {name: state[name] for name in changed[1:]}
    if distributor.makes_copies:
        flats[GRADIENT] = flats[GRADIENT].to(round.product_dtype)
    own = dict(flats) if round.is_alone else distributor.to_owner(round, flats)
    if FACTORS in state:
        own[FACTORS] = state[FACTORS] if round.is_alone else round.whole_factors(state[FACTORS])
    for watcher in watchers:
        changed += watcher.before(round, state, own)

    if share.buckets:
        is_live = _are_live(own[GRADIENT])
        norm = torch.linalg.vector_norm(own[STEP]).add_(SMALLEST_NORM)
        own[STEP].div_(norm.div_(WORKING_NORM))
        starts = None
        if share.sizes[SINGULAR_VECTORS]:  # The first vectors count only where the state has zeros.
            starts = torch.cat(share.first_vectors).add_(own[SINGULAR_VECTORS])
            starts = starts.to(round.product_dtype)
        found = [_direction(bucket, own, is_live, starts) for bucket in share.buckets]
        directions, norms, live_neurons = zip(*found)
        if starts is not None:
            torch.where(fresh_squares > 0, starts, own[SINGULAR_VECTORS], out=own[SINGULAR_VECTORS])
        scales = _neuron_scales(share, own[NEURONS], norms, live_neurons, fresh_squares)
        for watcher in watchers:
            units = scales * share.root_widths[share.matrix_of_neuron]
            for bucket, x in zip(share.buckets, directions):
                watcher.saw(bucket, x * _for_neurons(bucket, units.to(x.dtype)), own)
        lengths = (share.neuron_lengths * rate).index_select(0, share.matrix_of_neuron)
        scales = scales.mul_(lengths).to(round.product_dtype)
        for bucket, x in zip(share.buckets, directions):
            target = bucket.view(own[STEP])
            if bucket.has_gaps:
                target.copy_(x.mul_(_for_neurons(bucket, scales)).view(target.shape))
            else:
                torch.mul(x, _for_neurons(bucket, scales), out=target)

    if not round.is_alone:
        distributor.from_owner(round, own, {name: (state | flats)[name] for name in changed})
    for watcher in watchers:
        watcher.after(round, flats, own)
    return is_live if round.is_alone else None


def _direction(
    bucket: Bucket, own: Tensors, is_live: Tensor, starts: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The bucket's directions, each neuron's norm in them, and 1 for each that has a gradient.

    `starts` has the low-rank rule's singular vectors, which are brought up to date.

    A row or column whose gradient is zero takes no step. Otherwise whitening would go on mixing
    its neighbours' steps into it.
    """
    rule, x, is_live = bucket.rule, bucket.read(own[STEP]), bucket.read(is_live)
    across = 3 - rule.neuron_axis
    roots = list(bucket.roots)
    for index, (factor, axis, change, _) in enumerate(roots):
        if axis in bucket.bases:  # Keeping this product would nearly double the factor's memory.
            basis = bucket.basis(own[FACTORS], axis).to(x.dtype)
            roots[index] = rules.Root(factor, axis, basis.bmm(change), basis)
    x = rules.whiten(x, roots)
    if rule.kind == rules.EMBEDDING:  # A token keeps moving between its occurrences.
        live_neurons = is_live.amax((1, 2))[:, None].expand(-1, rule.neurons)
    else:
        live_neurons = is_live.amax(across)
        if rule.kind == rules.LOW:
            start = starts[bucket.spans[SINGULAR_VECTORS]].view(bucket.count, -1, rule.rank)
            x, basis = rules.clip(x, start)
            start.copy_(basis)
            x = rules.whiten(x, roots)
        else:
            x = rules.polar(x, rules.POLAR_ROUNDS[rule.kind], roots)
        x = x.mul_(is_live.amax(rule.neuron_axis, True).to(x.dtype))
    # A norm over an outer axis is far slower on a CPU.
    norms = torch.linalg.vector_norm(x, dim=2) if across == 2 else x.square().sum(1).sqrt_()
    return x, norms.view(-1), live_neurons.reshape(-1)


def _neuron_scales(
    share: Share,
    moments: Tensor,
    norms: Sequence[Tensor],
    live_neurons: Sequence[Tensor],
    fresh_squares: Tensor,
) -> Tensor:
    """Divide each neuron by its running norm, as NorMuon does (arXiv 2510.05491).

    An idle matrix, such as an expert that no token chose, keeps its moments.
    """
    means, index = share.neurons.means, share.matrix_of_neuron
    is_live = torch.cat(live_neurons).to(moments.dtype)
    squares = torch.cat(norms).to(moments.dtype).square_().mul_(is_live)
    mean = means(squares)
    weights = mean.sign().mul_(fresh_squares).index_select(0, index)
    squares = squares.div_(mean.add_(SMALLEST_NORM**2).index_select(0, index))
    # Each step adds moments with a mean of 1, so their mean is Adam's bias correction.
    correction = means(moments.lerp_(squares, weights)).add_(SMALLEST_NORM**2)
    usual = moments.div(correction.index_select(0, index)).add_(NEURON_FLOOR**2)
    excess = means(squares.div_(usual)).div_(MAX_DIRECTION**2).clamp_min_(1)
    return usual.mul_(mean.mul_(excess).index_select(0, index)).rsqrt_().mul_(is_live)


def _for_neurons(bucket: Bucket, values: Tensor) -> Tensor:
    shape = (-1, 1) if bucket.rule.neuron_axis == 1 else (1, -1)
    return values[bucket.spans[NEURONS]].view(bucket.count, *shape)


def _update(
    round: Round,
    state: Tensors,
    weights: list[Tensor],
    steps: Tensor,
    mode: Mode,
    decay: Tensor,
    is_live: Tensor | None,
    is_sound: Tensor,
) -> None:
    """The only code that writes weights. It overwrites `steps` and `is_live`."""
    views: Any = round.packing.views
    exact = weights
    if ROUNDING_ERROR in state:  # The round is then stepped as one weight in float32.
        rounded = round.packing.flatten(weights).to(round.dtype)
        exact = [rounded.addcmul(rounded, state[ROUNDING_ERROR], value=UNIT)]
        views = lambda flat: [flat]  # noqa: E731
    parts = views(steps)
    if mode.decay == GIVEN_DECAY:
        torch._foreach_mul_(exact, torch.rsub(decay * round.decays[0], 1))
    elif mode.decay == AUTOMATIC_DECAY and is_live is not None:
        # What has no gradient, such as the row of an unseen token, could not make up for decay.
        decays = is_live.to(round.dtype)
        by_run = round.decays.mul(decay)[:, None].split_with_sizes(round.run_lengths)
        runs = decays.split_with_sizes(round.run_sizes)
        for run, own, count, size in zip(runs, by_run, round.run_lengths, round.run_sizes):
            run.view(count, size // count).mul_(own)
        torch._foreach_addcmul_(parts, exact, views(decays))
    torch._foreach_sub_(exact, parts)
    if ROUNDING_ERROR in state:
        # A skipped step keeps both as they are, or a value halfway could round the other way.
        is_sound = is_sound.to(round.device) > 0
        [new] = exact
        rounded = new.where(is_sound, rounded).to(weights[0].dtype)
        torch._foreach_copy_(weights, round.packing.views(rounded))
        errors = new.sub_(rounded).div_(rounded).mul_(1 / UNIT).nan_to_num_(0, 0, 0)
        errors = errors.clamp_(-32767, 32767).round_().to(torch.int16)
        torch.where(is_sound, errors, state[ROUNDING_ERROR], out=state[ROUNDING_ERROR])
