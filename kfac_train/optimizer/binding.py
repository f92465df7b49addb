"""Keeping the layout, the state and the hooks in line with the parameters as they now are."""

from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer import state
from kfac_train.optimizer.attachment import Attachment, Groups, OptimizerSettings
from kfac_train.optimizer.distributor import compare_ranks, ranks_of, refuse_other_parallelism
from kfac_train.optimizer.ladder import is_refresh_due
from kfac_train.optimizer.layout import Layout, placement_of
from kfac_train.optimizer.matrices import FACTORS
from kfac_train.optimizer.refresh import hand_out_probes
from kfac_train.optimizer.state import StateKeeper, States


class Binding:
    """What the optimizer knows about one set of parameters. It can be rebuilt at any time."""

    def __init__(
        self, model: nn.Module | None, groups: Groups, settings: OptimizerSettings
    ) -> None:
        self._settings = settings
        self.attachment = Attachment(model, groups, settings)
        self._last_met: tuple[list[Any], Ranks | None, Ranks | None] | None = None
        self._lay_out(groups)

    def _lay_out(self, groups: Groups) -> None:
        self.layout = Layout(self.attachment, groups, self._settings)
        self.keeper = StateKeeper(self.layout, self.attachment)
        # The ranks that train one model together, if there are several.
        self.ranks: Ranks | None = None
        self.knows_ranks = False

    def follow(self, groups: Groups, states: States) -> None:
        """Catch up with moves, casts, freezing, and the rungs that the state names."""
        if self.layout.placement != placement_of(groups):
            if self.knows_ranks:
                self._last_met = self.layout.placement, self.ranks, self.layout.replicas
            self._lay_out(groups)
            # One rank may move or freeze the model just to save it. It must not then meet alone.
            if self._last_met and self._last_met[0] == self.layout.placement:
                self.ranks, self.knows_ranks = self._last_met[1], True
                self.layout.share_among(self._last_met[2])
        self.layout.set_rungs(state.rungs_in(self.layout, states))

    def meet_ranks(self, process_group: object, gradient_squares: Tensor) -> None:
        """It waits until the first step, since a framework may wrap the model after we are made."""
        attachment, layout = self.attachment, self.layout
        refuse_other_parallelism(attachment.model)
        ranks = ranks_of(list(layout.group_of), process_group or attachment.process_group)
        are_one_job: bool | None = ranks.world_size > 1
        if are_one_job and not layout.is_sharded:
            description = str([(attachment.names[p], tuple(p.shape)) for p in layout.group_of])
            are_one_job = compare_ranks(ranks, description, gradient_squares)
            layout.share_among(ranks if are_one_job else None)
        self.ranks = None if are_one_job is False else ranks
        self.knows_ranks = are_one_job is not None

    def choose_rungs(self, states: States, number: int) -> bool:
        """Give new weights their rung, and all parameters their state.

        Returns whether the batch's statistics can refresh the factors.
        """
        attachment, layout = self.attachment, self.layout
        new = [weight for weight in layout.layers_of if not state.is_planned(states, weight)]
        is_refresh = attachment.is_measuring and attachment.measured_layers >= set(layout.layers)
        # The hooks were armed for another step if a state has been assigned since.
        is_refresh &= bool(new) or is_refresh_due(number, self._settings.update_freq)
        is_planned = len(layout.ladder.choices) == 1
        if new and is_refresh and not is_planned:
            counts = [attachment.statistics[layer].samples_offered for layer in layout.layers]
            if self.ranks:
                summed = self.ranks.sum_numbers(to_device(counts, layout.device, torch.float32))
                counts = summed.tolist()
            # An optimizer that was made after the first forward pass has not seen that batch.
            if any(counts) or number:
                chosen = layout.rungs_of(layout.ladder.choose(dict(zip(layout.layers, counts))))
                rungs = state.rungs_in(layout, states) | {weight: chosen[weight] for weight in new}
                is_planned, is_refresh = True, not layout.set_rungs(rungs)
        self.keeper.conform(states)
        for weight in new:
            states[weight]["is_planned"] = is_planned
        return is_refresh

    def arm_hooks(self, states: States, number: int) -> None:
        """Measure the batch of this step if it is to refresh the factors or to choose a rung."""
        attachment, layout, settings = self.attachment, self.layout, self._settings
        is_due = is_refresh_due(number, settings.update_freq) or not all(
            state.is_planned(states, weight) for weight in layout.layers_of
        )
        if attachment.is_measuring:
            for layer in layout.layers:
                attachment.statistics[layer].probes = [None, None]
        elif not is_due:
            return
        attachment.measure(layout.layers if is_due else (), number, settings.curvature)
        if not (is_due and settings.curvature):
            return
        for distributor, stacks in layout.stacks():
            for stack in stacks:
                if stack.has_probes and all(FACTORS in states.get(w, ()) for w in stack.weights):
                    factors = distributor.whole_factors(stack, stack.packed(states, FACTORS))
                    hand_out_probes(stack, factors, attachment.statistics)
