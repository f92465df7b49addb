"""From the automatic step and the groups' settings to the numbers that a step multiplies by.

A weight moves by its group's rate times its own length. The rates change in every step, and reach
the device in one small tensor. The lengths change at refreshes, and stay on the device.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer import radial, schedule
from kfac_train.optimizer.attachment import Groups, OptimizerSettings
from kfac_train.optimizer.explanation import Automatic, explain
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.overfitting import LeftOut
from kfac_train.optimizer.pace import pacing_of
from kfac_train.optimizer.plan import Plan
from kfac_train.optimizer.replay import Replay, Result
from kfac_train.optimizer.scales import SCALE_COUNT, SCALES
from kfac_train.optimizer.state import States
from kfac_train.optimizer.step_size import MOMENTUM_STEPS, PeakStep

# AdamW's steps have about this length, in units of its rate.
ADAMW_LENGTH = 0.2
DEFAULT_BETAS, DEFAULT_WEIGHT_DECAY = (1 - 1 / MOMENTUM_STEPS, 0.99), 0.01
# A named rate's steps are lengthened toward the automatic ones by at most this factor. They are
# then as long as the rate itself, as AdamW's are while its gradients agree.
MAX_LENGTHENING = 5.0
# Without a named rate, `eps` is meant for a gradient of this root mean square, and scales with it.
USUAL_GRADIENT = 1e-3
NO_DECAY, GIVEN_DECAY, AUTOMATIC_DECAY = range(3)
# The columns of `Sizes.controls` that a skipped step zeroes, and those that only Adam reads.
RATES, ADAM = slice(5), slice(5, None)


class Mode(NamedTuple):
    """The settings of a group that decide which parts of the automatic rule it follows."""

    is_named: bool
    decay: int
    has_automatic_momentum: bool


def _weight_decay(group: dict[str, Any], is_named: bool) -> float | None:
    decay = group["weight_decay"]
    return (DEFAULT_WEIGHT_DECAY if is_named else None) if decay is None else float(decay)


def modes_of(groups: Groups) -> list[Mode]:
    modes = []
    for group in groups:
        decay = _weight_decay(group, is_named := schedule.is_named(group))
        kind = AUTOMATIC_DECAY if decay is None else GIVEN_DECAY if decay else NO_DECAY
        has_default_momentum = math.isclose(group["betas"][0], DEFAULT_BETAS[0], rel_tol=1e-6)
        modes.append(Mode(is_named, kind, has_default_momentum and not is_named))
    return modes


def table_of(layout: Layout, states: States) -> Tensor:
    """A row of scales for each matrix."""
    blank = torch.zeros(SCALE_COUNT, dtype=layout.dtype, device=layout.device)
    rows = [states.get(weight, {}).get(SCALES, blank).to(blank) for weight in layout.layers_of]
    return torch.stack(rows) if rows else blank.expand(0, -1)


class WholeModel:
    """The scales of all matrices of a model of which each rank's optimizer steps a part."""

    def __init__(self, ranks: Ranks, layout: Layout, own: Layout) -> None:
        self.ranks, self.layout = ranks, layout
        positions = [layout.position[weight] for weight in own.layers_of]
        self._own = to_device(positions, layout.device, torch.long)
        self.table = table_of(layout, {})

    def share(self, table: Tensor) -> None:
        """Every rank must call it."""
        blank = torch.zeros_like(self.table)
        self.table = self.ranks.sum_numbers(blank.index_copy_(0, self._own, table.to(blank)))

    def automatic(self, run_length: float) -> PeakStep:
        peak = self.layout.step_size.automatic(self.table, run_length)
        lengths, decays, rates = (own[self._own] for own in peak[:3])
        return PeakStep(lengths, decays, rates, peak.vector_lengths.median(), *peak[4:])


class Sizes:
    def __init__(self, layout: Layout, settings: OptimizerSettings) -> None:
        self._layout, self.settings = layout, settings
        self.whole_model: WholeModel | None = None
        # Whether the parameters are those of one stage of a pipeline.
        self.is_stage = False
        # What the plan's lengths were last written for.
        self.written_for: object = None
        self.uses_graphs, self.replay = False, Replay()

    def _evaluated(
        self, rule: Callable[[Tensor, float], Result], table: Tensor, length: float
    ) -> Result:
        """The rule is hundreds of tiny operations, which are the same while the run's length is."""
        if not (self.uses_graphs and self.settings.total_steps):
            return rule(table, length)
        return self.replay.run(
            rule.__name__, lambda own: rule(*own), [table, length], (), table.device
        )

    def controls(self, groups: Groups, modes: Sequence[Mode], number: int) -> Tensor:
        """A row for each group.

        It has the rate, rate × decay, whether the rate is above 0, 1 − β₁, 1 − β₂, eps, log β₁ and
        log β₂. With an automatic rate, eps is in units of the gradient's norm.
        """
        layout, rows, on_device = self._layout, [], []
        rates = schedule.rates_of(groups, number, self.settings.total_steps)
        for index, (group, mode, rate) in enumerate(zip(groups, modes, rates)):
            if isinstance(rate, Tensor):
                on_device.append((index, rate))
                rate = 1.0
            first, second = map(float, group["betas"])
            decay, eps = _weight_decay(group, mode.is_named), float(group["eps"])
            rows += [rate, rate * (1 if decay is None else decay), rate > 0, 1 - first, 1 - second]
            rows += [eps / (1 if mode.is_named else USUAL_GRADIENT * layout.weight_count**0.5)]
            rows += [math.log(first or 1e-30), math.log(second or 1e-30)]
        controls = to_device(rows, layout.device, layout.dtype).view(len(groups), -1)
        for index, rate in on_device:
            controls[index, :2].mul_(rate.to(layout.device))
            torch.gt(controls[index, 0], 0, out=controls[index, 2])
        return controls

    def _last_refresh_before(self, number: int) -> int:
        return schedule.last_refresh(max(0, number - 1), self.settings.update_freq)

    def _lengths(self, groups: Groups, states: States, number: int) -> tuple[Tensor, ...]:
        """Each parameter's length, decay and radial rate, and the single numbers of `PeakStep`.

        The first three are for a rate of 1, and in the order of `Layout.position`.
        """
        layout, settings = self._layout, self.settings
        will_end, number = self._will_end(number), self._last_refresh_before(number)
        run_length = schedule.run_length(number, settings.total_steps)
        if self.whole_model:
            peak = self.whole_model.automatic(run_length)
        else:
            peak = self._evaluated(layout.step_size.automatic, table_of(layout, states), run_length)
        matrices, modes = len(layout.layers_of), modes_of(groups)
        if self.is_stage and not all(mode.is_named for mode in modes):
            raise ValueError(
                "KFACOptimizer cannot choose the rate of a pipeline stage, because it sizes steps "
                "by their effect on the whole model's output. Name a rate, as for AdamW."
            )
        vectors = peak.vector_lengths.to(peak.lengths).expand(len(layout.vectors))
        lengths, decays, radial_rates = (torch.cat([own, vectors]) for own in peak[:3])

        def of_groups(is_chosen: Sequence[bool]) -> Tensor:
            values = [is_chosen[layout.group_of[parameter]] for parameter in layout.position]
            return to_device(values, lengths.device, torch.bool)

        if any(mode.decay == GIVEN_DECAY for mode in modes):  # It is AdamW's, at the rate in use.
            in_use = peak.lengths.median() / ADAMW_LENGTH if matrices else vectors.median()
            decays = in_use.where(of_groups([mode.decay == GIVEN_DECAY for mode in modes]), decays)
        if any(mode.is_named for mode in modes):
            named = torch.ones_like(lengths)
            named[:matrices] = self._named_length(groups, peak.lengths, number)
            is_named = of_groups([mode.is_named for mode in modes])
            lengths, decays = named.where(is_named, lengths), decays.masked_fill(is_named, 1)
        radial_rates = radial.within_period(radial_rates, settings.update_freq)
        return lengths, decays, radial_rates, peak.overshoot * will_end, peak.horizon, peak.rarity

    def _will_end(self, number: int) -> bool:
        """Only a schedule that falls to zero takes the last overshoot out of the weights."""
        return number < (self.settings.total_steps or 0)

    def _named_length(self, groups: Groups, automatic: Tensor, number: int) -> Tensor:
        """AdamW's length is too short for these directions, so it is lengthened, within limits.

        The factor is one for all groups, so that the ratios between their rates hold. It takes no
        group's median matrix past its automatic step. A pipeline's stages do not know that step.
        """
        layout, settings = self._layout, self.settings
        if self.is_stage:
            return automatic.new_full((), ADAMW_LENGTH)
        length = automatic.new_full((), ADAMW_LENGTH * MAX_LENGTHENING**settings.curvature)
        named = [group for group in groups if schedule.is_named(group)]
        settling = schedule.settling(named, number, settings.total_steps)
        for index, group in enumerate(groups):
            own = [layout.position[w] for w in layout.layers_of if layout.group_of[w] == index]
            if own and schedule.is_named(group) and (peak := schedule.peak_of(group)):
                median = automatic[to_device(own, automatic.device, torch.long)].median()
                length = length.minimum(median * (settling / peak))
        return length.clamp_min(ADAMW_LENGTH)

    def write(
        self, plan: Plan, groups: Groups, modes: Sequence[Mode], states: States, number: int
    ) -> None:
        """Bring the plan's lengths up to date. Set `written_for` to `None` when scales change."""
        peaks = [schedule.peak_of(g) for g, mode in zip(groups, modes) if mode.is_named]
        key = plan, modes, peaks, self._last_refresh_before(number), self._will_end(number)
        if key == self.written_for:
            return
        self.written_for = key
        sizes = self._lengths(groups, states, number)
        lengths, decays, radial_rates, overshoot, horizon, rarity = sizes
        plan.pacing.copy_(pacing_of(rarity))
        for round in plan.rounds:
            round.lengths.copy_(lengths[round.positions])
            round.decays.copy_(decays[round.positions])
            round.radial_rates.copy_(radial_rates[round.positions])
            if round.shares:
                mode = modes[round.group]
                round.overshoot_multiple.copy_(overshoot * (mode.decay == AUTOMATIC_DECAY))
                round.horizon.copy_(horizon**mode.has_automatic_momentum)
                share = round.own
                own = lengths[share.positions].to(share.device) * share.root_widths
                share.neuron_lengths.copy_(own[share.matrix_of_neuron])

    def left_out(self, table: Tensor, number: int) -> LeftOut:
        layout, run_length = self._layout, schedule.run_length(number, self.settings.total_steps)
        if self.whole_model:
            layout, table = self.whole_model.layout, self.whole_model.table
        return self._evaluated(layout.step_size.left_out, table, run_length)

    def explanation(
        self, groups: Groups, states: States, number: int, names: Mapping[Tensor, str]
    ) -> list[str]:
        layout, table = self._layout, table_of(self._layout, states)
        if self.whole_model:
            layout, table = self.whole_model.layout, self.whole_model.table
        run_length = schedule.run_length(
            self._last_refresh_before(number), self.settings.total_steps
        )
        own = [names.get(weight, "another rank's weight") for weight in layout.layers_of]
        modes = modes_of([groups[self._layout.group_of[w]] for w in self._layout.layers_of])
        automatic = Automatic(
            decay=any(mode.decay == AUTOMATIC_DECAY for mode in modes),
            momentum=any(mode.has_automatic_momentum for mode in modes),
            schedule=self._will_end(number),
        )
        return explain(layout.step_size, table, run_length, own, automatic)

    def rate_in_use(self, groups: Groups, states: States, number: int) -> float:
        layout, groups = self._layout, [schedule.noted(group, number) for group in groups]
        rate = float(schedule.rates_of(groups, number, self.settings.total_steps)[0])
        lengths, matrices = self._lengths(groups, states, number)[0], len(layout.layers_of)
        # The first group may hold only vectors, so all parameters with its kind of rate count.
        kinds = list(map(schedule.is_named, groups))
        alike = [i for p, i in layout.position.items() if kinds[layout.group_of[p]] == kinds[0]]
        of_matrices = [index for index in alike if index < matrices]
        if of_matrices:
            return rate * lengths[of_matrices].median().item() / ADAMW_LENGTH
        return rate * (lengths[alike].median().item() if alike else 1)
