"""Keeping the plan, the state and the hooks in line with the parameters as they now are."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from kfac_train.curvature.batching import bypass_autograd, to_device
from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer import replay, scales, state
from kfac_train.optimizer.attachment import Attachment, Groups, OptimizerSettings
from kfac_train.optimizer.buffers import Buffers
from kfac_train.optimizer.diagnostics import Diagnosis
from kfac_train.optimizer.evidence import Evidence, LayerSums, summed_batch
from kfac_train.optimizer.guard import SKIPS, Screening, shrink_first_outliers
from kfac_train.optimizer.job import Job
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import FACTORS
from kfac_train.optimizer.modules import pipeline_stages
from kfac_train.optimizer.plan import Plan
from kfac_train.optimizer.ranks import (
    Relation,
    job_of,
    ranks_of,
    refuse_other_parallelism,
    relation_of,
)
from kfac_train.optimizer.refresh import Refresh, hand_out_probes, make_roots
from kfac_train.optimizer.schedule import EARLY_REFRESHES, is_refresh_due
from kfac_train.optimizer.shard_samples import JobSamples
from kfac_train.optimizer.sizes import Mode, Sizes, WholeModel, modes_of, table_of
from kfac_train.optimizer.state import States
from kfac_train.optimizer.step import Inputs, Watcher, shrink_moments, take_step
from kfac_train.optimizer.tensors import Tensors, plain

_form_of = operator.attrgetter("dtype", "device")


def identity_of(groups: Groups) -> list[Any]:
    """It changes when a parameter is added, replaced or resized."""
    return [(id(p), p.shape) for group in groups for p in group["params"]]


def placement_of(groups: Groups) -> list[Any]:
    """It changes when a parameter is moved, cast, laid out anew, frozen, thawed or regrouped."""
    return [
        (number, _form_of(p), p.stride(), p.requires_grad or p.grad is not None)
        for number, group in enumerate(groups)
        for p in group["params"]
    ]


def steps_taken(states: States) -> int:
    """Every parameter has the count, since frameworks save state only by parameter.

    Wrappers may keep counters of their own in `optimizer.state`, beside the parameters' dicts.
    """
    counts = [own.get("steps_taken", 0) for own in states.values() if isinstance(own, dict)]
    return int(max(counts, default=0))


class Binding:
    """What the optimizer knows about one set of parameters. It can be rebuilt at any time."""

    def __init__(
        self, model: nn.Module | None, groups: Groups, settings: OptimizerSettings
    ) -> None:
        self._settings, self.identity = settings, identity_of(groups)
        self.attachment = Attachment(model, groups, settings)
        self._last_met: tuple[list[Any], Ranks | None, Sizes] | None = None
        self.diagnostics: dict[str, float] = {}
        self._lay_out(groups)

    def _lay_out(self, groups: Groups) -> None:
        self._placement = placement_of(groups)
        self.layout = Layout(self.attachment, groups, self._settings)
        self.sizes = Sizes(self.layout, self._settings)
        # The ranks that train one model together, if there are several.
        self.ranks: Ranks | None = None
        self.knows_ranks = False
        self._plan: Plan | None = None
        self._buffers: Buffers | None = None
        self._unplanned: list[Tensor] = list(self.layout.layers_of)
        self._has_roots, self._replay = False, replay.Replay()

    def close(self) -> None:
        self.attachment.close()
        self._replay, self.sizes.replay = replay.Replay(), replay.Replay()

    def change_settings(self, settings: OptimizerSettings) -> None:
        """For those that leave the plan as it is."""
        self._settings = self.sizes.settings = settings
        self.sizes.written_for = None

    @property
    def shared_plan(self) -> Plan | None:
        """The plan, once several ranks share it."""
        return self._plan if self.ranks else None

    def follow(self, groups: Groups, states: States) -> None:
        """Catch up with moves, casts, freezing, and changes to the state. It sends nothing."""
        if self._placement != placement_of(groups):
            if self.knows_ranks:
                self._last_met = self._placement, self.ranks, self.sizes
            self._lay_out(groups)
            # One rank may move or freeze the model just to save it, and then undo that. The other
            # ranks would not join it in comparing gradients again, so the old answer is kept.
            if self._last_met and self._last_met[0] == self._placement:
                _, self.ranks, sizes = self._last_met
                self.sizes.whole_model, self.sizes.is_stage = sizes.whole_model, sizes.is_stage
                self.knows_ranks = True
        if self._buffers is None or not self._buffers.are_in_place(states):
            self._buffers, self._replay = None, replay.Replay()
            if self.layout.set_rungs(state.rungs_in(self.layout, states)):
                self._plan = None
            weights = self.layout.layers_of
            self._unplanned = [w for w in weights if not state.chosen_rung(states.get(w, {}))]

    def take_over(self, states: States) -> tuple[Plan, Buffers]:
        """Return the plan, with all of the state in its buffers."""
        if self._plan is None or self._buffers is None:
            with torch.inference_mode(False), torch.no_grad():
                self._plan, self._buffers = self._plan or Plan(self.layout, self.ranks), None
                self._buffers = Buffers(self._plan, self.attachment, states)
            self._has_roots, self.sizes.written_for = False, None
        return self._plan, self._buffers

    def meet_ranks(self, process_group: object, states: States) -> None:
        """It waits until the first step, since a framework may wrap the model after we are made."""
        attachment, layout = self.attachment, self.layout
        refuse_other_parallelism(attachment.model)
        stages = pipeline_stages(layout.group_of)
        self.sizes.is_stage = bool(stages)
        attachment.sees_output = all(stage.is_last for stage in stages)
        group = process_group or attachment.process_group
        if layout.is_sharded:
            self.ranks = job_of(attachment.names, layout.layers_of, group)
            self._plan, self.knows_ranks = None, True
            return
        ranks = ranks_of(list(layout.group_of), group)
        relation: Relation | None = Relation.STRANGERS
        together = None
        of_model: dict[Tensor, str] = {
            p: name for name, p in attachment.model.named_parameters() if p.requires_grad
        }
        if ranks.world_size > 1:
            own = {p: attachment.names[p] for p in layout.group_of}
            relation, together = relation_of(ranks, own, of_model)
        if together and relation is Relation.PARTS:
            ranks, together = together, None
            is_own = to_device(
                [p in layout.group_of for p in of_model], ranks.device, torch.float32
            )
            stepped = [
                p for p, owners in zip(of_model, ranks.sum_numbers(is_own).tolist()) if owners
            ]
            whole = Layout(attachment, [{"params": stepped}], self._settings)
            self.sizes.whole_model = WholeModel(ranks, whole, layout)
            self.take_over(states)
            self._share_scales(states)
        if together or self.ranks:
            self._plan = None
        self.ranks, self.knows_ranks = together, relation is not None

    def _share_scales(self, states: States) -> None:
        if self.sizes.whole_model:
            self.sizes.whole_model.share(table_of(self.layout, states))
            self.sizes.written_for = None

    def _choose_rungs(self, states: States, number: int) -> bool:
        """Give new weights their rung. Returns whether the batch can refresh the factors."""
        attachment, layout, new = self.attachment, self.layout, self._unplanned
        is_refresh = attachment.is_measuring and attachment.measured_layers >= set(layout.layers)
        # The hooks were armed for another step if a state has been assigned since.
        is_refresh = is_refresh and (
            bool(new) or is_refresh_due(number, self._settings.update_freq)
        )
        is_planned = len(layout.ladder.choices) == 1
        if new and is_refresh and not is_planned:
            counts = [attachment.statistics[layer].samples_offered for layer in layout.layers]
            is_new = layout.is_new_on_a_card()
            if isinstance(self.ranks, Job):
                counts = JobSamples(
                    self.ranks, layout, attachment.observer.recorder
                ).counts.tolist()
            elif self.ranks:
                own = to_device([*counts, is_new], layout.device, torch.float32)
                *counts, agreeing = self.ranks.sum_numbers(own).tolist()
                is_new = agreeing == self.ranks.world_size  # Their GPUs may differ.
            # An optimizer that was made after the first forward pass has not seen that batch.
            if any(counts) or number:
                samples = dict(zip(layout.layers, counts))
                chosen = layout.rungs_of(layout.ladder.choose(samples, is_new))
                is_planned = True
                if layout.set_rungs({weight: chosen[weight] for weight in new}):
                    self._plan, is_refresh = None, False
        if new and is_planned:
            self.take_over(states)
            for weight in new:
                states[weight]["is_planned"] = True
            self._unplanned = []
        return is_refresh

    def step(
        self,
        groups: Groups,
        states: States,
        number: int,
        scaler: tuple[Tensor | None, Tensor | None],
        backward_scale: Tensor | None,
    ) -> Tensor:
        """Take step `number`, and return the counts of skipped steps.

        `scaler` has the scale that is still in the gradients, and a `GradScaler`'s `found_inf`.
        `backward_scale` is the one that they had in the backward pass.
        """
        is_refresh = self._choose_rungs(states, number)
        plan, buffers = self.take_over(states)
        gradients = [parameter.grad for parameter in plan.parameters]
        stepped = [p for p, gradient in zip(plan.parameters, gradients) if gradient is not None]
        if plan.shards:
            gradients = plan.shards.gradients_of(plan.parameters)
        elif not plan.is_plain or any([g.is_sparse for g in gradients if g is not None]):  # noqa: C419
            gradients = [None if gradient is None else plain(gradient) for gradient in gradients]
        with bypass_autograd():
            flats, modes = buffers.flats(states), modes_of(groups)
            if not stepped:
                return flats[plan.first_round][SKIPS]
            if not self._has_roots:
                self._has_roots, self.sizes.uses_graphs = True, self._may_use_graphs(plan)
                for round, own in zip(plan.rounds, flats):
                    if FACTORS in own:
                        make_roots(round, round.whole_factors(own[FACTORS]))
            self.sizes.write(plan, groups, modes, states, number)
            inputs = Inputs(gradients, self.sizes.controls(groups, modes, number), *scaler)
            evidence = samples = None
            if is_refresh:
                scale = inputs.loss_scale if backward_scale is None else backward_scale
                evidence, samples = self._gather(plan, buffers, groups, states, number, scale)
                self.sizes.written_for = None
            is_sound, _, norm, *_ = self._run(plan, flats, modes, inputs, evidence, samples)
            if is_refresh and number <= EARLY_REFRESHES[-1]:
                shrink_moments(flats, shrink_first_outliers(flats[plan.first_round], norm))
            if self.sizes.whole_model and is_refresh_due(number, self._settings.update_freq):
                self._share_scales(states)
            if is_refresh:
                self.sizes.write(plan, groups, modes, states, number + 1)
            self.attachment.buffers.repair(is_sound)
        # The step wrote through aliases, which autograd does not know of.
        torch.autograd.graph.increment_version(stepped)
        return flats[plan.first_round][SKIPS]

    def _gather(
        self,
        plan: Plan,
        buffers: Buffers,
        groups: Groups,
        states: States,
        number: int,
        loss_scale: Tensor | None,
    ) -> tuple[Evidence, JobSamples | None]:
        """What this step's refresh is given. Only a sharded model has samples."""
        attachment, layout, whole = self.attachment, self.layout, self.sizes.whole_model
        table, batches = table_of(layout, states), whole.ranks.world_size if whole else 1
        recorder = attachment.observer.recorder
        samples = JobSamples(plan.shards, layout, recorder) if plan.shards else None
        buffers.have_sizes.send(scales.have_sizes(table))
        absent = [weight.grad is None for weight in layout.layers_of]
        evidence = Evidence(
            batch=summed_batch(layout, attachment, self.ranks, samples, table, batches),
            sums=[LayerSums.taken_from(attachment.statistics[layer]) for layer in layout.layers],
            old_scales=table,
            left_out=self.sizes.left_out(table, number),
            is_absent=to_device(absent, layout.device, torch.bool),
            loss_scale=loss_scale,
            betas=[float(group["betas"][0]) for group in groups],
            number=min(number, scales.USUAL_STEP),
            steps=to_device([number + 1], layout.device, layout.dtype)[0],
            needs_sizes=not buffers.have_sizes.numbers[0],
            batches=batches,
        )
        return evidence, samples

    def _run(
        self,
        plan: Plan,
        flats: list[Tensors],
        modes: list[Mode],
        inputs: Inputs,
        evidence: Evidence | None,
        samples: JobSamples | None,
    ) -> Screening:
        """Take the step with diagnostics, as a replayed graph, or simply."""
        timer = self.attachment.observer.timer

        def step(inputs: Inputs, evidence: Evidence | None, *others: Watcher) -> Screening:
            if evidence is None:
                return take_step(plan, flats, modes, inputs, others)
            refresh = Refresh(plan, evidence, samples, timer)
            screening = take_step(plan, flats, modes, inputs, [refresh, *others])
            refresh.store_scales(flats, screening.is_sound)
            return screening

        if timer.enabled:
            diagnosis = Diagnosis()
            with timer.phase("preconditioning"):
                screening = step(inputs, evidence, *[diagnosis] * timer.with_layers)
            seconds, timer.enabled = timer.seconds, False
            seconds["preconditioning"] -= seconds.get("decomposition", 0.0) + diagnosis.seconds
            self.diagnostics = diagnosis.found | {f"seconds/{k}": v for k, v in seconds.items()}
            return screening
        if not self.sizes.uses_graphs:
            return step(inputs, evidence)
        leaves, form = tree_flatten(evidence)
        count = len(inputs.gradients)

        def step_of_leaves(own: replay.Arguments) -> Screening:
            inputs = Inputs(list(own[:count]), *own[count : count + 3])
            return step(inputs, tree_unflatten(own[count + 3 :], form))

        key = self._buffers, tuple(modes), tuple(map(Tensor.data_ptr, plan.parameters))
        arguments = [*inputs.gradients, *inputs[1:], *leaves]
        kind = "refresh" if evidence else "plain"
        return self._replay.run(kind, step_of_leaves, arguments, key, self.layout.device)

    def _may_use_graphs(self, plan: Plan) -> bool:
        device, wanted = self.layout.device, self._settings.cuda_graph
        is_shared = self.ranks or self.sizes.whole_model or self.sizes.is_stage
        if wanted is False or is_shared or not replay.can_capture(device):
            return False
        if self.layout.is_sharded or any(round.device != device for round in plan.rounds):
            return False
        return wanted or replay.suits_graphs(device, plan.replay_bytes())

    def arm_hooks(self, states: States, number: int) -> None:
        """Measure the batch of this step if it is to refresh the factors or to choose a rung."""
        attachment, layout, settings = self.attachment, self.layout, self._settings
        is_due = bool(self._unplanned) or is_refresh_due(number, settings.update_freq)
        if attachment.is_measuring:
            for layer in layout.layers:
                attachment.statistics[layer].probes = [None, None]
        elif not is_due:
            return
        # Frozen layers are included, since they may be thawed before the batch.
        attachment.measure(attachment.own_layers if is_due else (), number, settings.curvature)
        if is_due and settings.curvature and self._plan and self._buffers and not layout.is_sharded:
            hand_out_probes(self._plan, self._buffers.flats(states), attachment)
