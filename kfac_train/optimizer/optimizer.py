"""K-FAC as a torch optimizer."""

import math
import sys
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from kfac_train.curvature.batching import norms_of, to_device
from kfac_train.curvature.caller import warn
from kfac_train.curvature.factors import MAX_FACTOR_DIM, MAX_ROWS
from kfac_train.curvature.ranks import Ranks
from kfac_train.curvature.stacks import compiled
from kfac_train.optimizer import saving, schedule, state, step_size
from kfac_train.optimizer.attachment import Attachment, OptimizerSettings, WatchedList, identity_of
from kfac_train.optimizer.distributor import compare_ranks, ranks_of, refuse_other_parallelism
from kfac_train.optimizer.guard import SKIPS, SkipCounter
from kfac_train.optimizer.ladder import is_refresh_due
from kfac_train.optimizer.layout import Layout, placement_of
from kfac_train.optimizer.matrices import FACTORS
from kfac_train.optimizer.refresh import hand_out_probes
from kfac_train.optimizer.report import OptimizerReport, build_report
from kfac_train.optimizer.rules.matrix import MatrixRule
from kfac_train.optimizer.step import Step
from kfac_train.optimizer.tensors import local


class KFACOptimizer(torch.optim.Optimizer):
    """A second-order optimizer that stands where AdamW stood, and can size its own steps.

        optimizer = KFACOptimizer(model, total_steps=2000)   # It chooses the rate and the schedule.
        optimizer = KFACOptimizer(model)                     # Any scheduler gives the shape.
        optimizer = KFACOptimizer(model.parameters(), 3e-4)  # AdamW's rate.

    A matrix's momentum is whitened by K-FAC's two factors, orthogonalised, and whitened again.
    Everything else takes AdamW's step. A batch with a non-finite gradient is skipped.

    Args:
        model: A model, which may be compiled, wrapped in DDP or sharded with `fully_shard`. Or
            parameters or groups, as for any torch optimizer.
        lr: A rate, as for AdamW. By default the steps are sized from curvature.
        betas: The decay of momentum, and of second moments.
        eps: For AdamW's steps.
        weight_decay: As for AdamW. By default it is 0.01 with a rate, and is chosen without one.
        total_steps: The length of the run. With it, the warm-up and the decay need no scheduler.
        params: Parameters or groups, if `model` is a model and they are not simply all of its own.
        full_rank: Whether to put every matrix on the top rung, however small the batch.
        update_freq: Steps between refreshes of the factors. By default it rises from 10 to 40.
        process_group: The ranks that train this model. By default DDP's, the mesh's, or all.
        curvature: With `False` nothing is whitened, which shows what curvature is worth.
        max_rows: Samples taken from each call of a layer for a refresh. `None` takes all.
        max_factor_dim: A wider factor is kept at a low rank.
        skip_layers: Regular expressions searched for in module names and class names. What they
            match takes AdamW's step.
        compile: Whether to compile the matrices' directions.
    """

    def __init__(
        self,
        model: nn.Module | ParamsT | None = None,
        lr: float | Tensor | None = None,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        total_steps: int | None = None,
        params: ParamsT | None = None,
        full_rank: bool = False,
        update_freq: int | None = None,
        process_group: Any = None,
        curvature: bool = True,
        max_rows: int | None = MAX_ROWS,
        max_factor_dim: int = MAX_FACTOR_DIM,
        skip_layers: Iterable[str] | None = None,
        compile: bool = False,
    ) -> None:
        if isinstance(model, nn.Module):
            params = model.parameters() if params is None else params
        elif (model is None) == (params is None):
            raise TypeError("KFACOptimizer takes a model, or parameters, or a model and params=")
        else:
            model, params = None, params if model is None else model
        _check_counts(total_steps=total_steps, update_freq=update_freq, max_rows=max_rows)
        _check_counts(max_factor_dim=max_factor_dim)
        skipped = [skip_layers] if isinstance(skip_layers, str) else list(skip_layers or ())
        settings = OptimizerSettings(
            total_steps,
            update_freq,
            full_rank,
            curvature,
            max_rows,
            max_factor_dim,
            skipped,
            compile,
        )
        if weight_decay is None and lr is not None:
            weight_decay = step_size.DEFAULT_WEIGHT_DECAY
        defaults = {"lr": schedule.NOMINAL_LR if lr is None else lr, "weight_decay": weight_decay}
        defaults |= {"betas": tuple(betas), "eps": eps, **schedule.GROUP_DEFAULTS}  # type: ignore[dict-item]
        super().__init__(params, defaults)  # type: ignore[arg-type]
        self._start(model, settings, process_group)
        self._prepare_step()

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. With a process group, every rank must call it."""
        if self._is_closed:
            raise RuntimeError("this KFACOptimizer has been closed")
        with torch.enable_grad():
            loss = closure() if closure else None
        attachment, layout = self._follow_model()
        device = "cpu" if layout.device.type == "meta" else layout.device.type
        with torch.no_grad(), torch.autocast(device, enabled=False):
            number = state.steps_taken(layout, self.state)
            if not number and self._is_empty_step(attachment, layout):
                self._keeper.conform(self.state)
                return loss
            skip, gradient_rms = self._screen_gradients(attachment, layout)
            is_refresh = self._choose_rungs(attachment, layout)
            for group in self.param_groups:
                schedule.settle_meaning(group)
            sizes = self._sizes(layout, number)

            step = Step(
                attachment, layout, self.param_groups, self.state, sizes, skip, self._direction
            )
            step.step_matrices(is_refresh, self._ranks)
            step.step_vectors(gradient_rms)
            attachment.buffers.repair(skip)

            self._finish_step(attachment, layout, step, number + 1)
            counts = self.state[next(iter(layout.group_of))][SKIPS]
            self._skips.count(counts, skip.to(counts), getattr(self, "found_inf", None) is not None)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """It also forgets the statistics that came with the gradients."""
        if self._attachment is None or self._layout is None:
            self._prepare_step()
        elif self._attachment.is_measuring:
            self._attachment.forget_batch(state.steps_taken(self._layout, self.state))
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            if param_group.get("lr", 0) is None:
                param_group["lr"] = schedule.NOMINAL_LR
            _check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        if "_settings" in vars(self):
            self._prepare_step()

    def state_dict(self) -> dict[str, Any]:
        live = self.state
        if live and not self._is_closed:
            layout = self._follow_model()[1]
        elif (layout := self._layout) is None:  # type: ignore[assignment]
            return super().state_dict()
        self.state = {p: saving.exported(layout, p, own) for p, own in live.items()}  # type: ignore[assignment]
        try:
            return super().state_dict()
        finally:
            self.state = live

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As any optimizer's. A state that does not fit is refused by name, and changes nothing."""
        (attachment, layout), states = self._follow_model(), {}

        def set_aside(optimizer: Any, final: dict[str, Any]) -> dict[str, Any]:
            """torch would cast every tensor to its parameter's type."""
            saved, groups = dict(final["state"]), final["param_groups"]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return final  # torch refuses it.
            keys = (key for group in groups for key in group["params"])
            for key, parameter in zip(keys, (p for g in self.param_groups for p in g["params"])):
                try:
                    if own := saved.pop(key, None):
                        states[parameter] = saving.imported(layout, parameter, own)
                except state.StateMisfit as why:
                    name = attachment.names[parameter]
                    raise ValueError(
                        f"the saved state of {name!r} is not this KFACOptimizer's: {why}"
                    ) from None
            if missing := {name for name in ("betas", "eps") for g in groups if name not in g}:
                raise ValueError(
                    f"the saved state is not a KFACOptimizer's: its groups have no {min(missing)!r}"
                )
            return final | {
                "state": saved,
                "param_groups": [schedule.GROUP_DEFAULTS | g for g in groups],
            }

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
        self._prepare_step()

    def rate_in_use(self) -> float:
        """The first group's coming step, as the rate at which AdamW's steps would be as long.

        It is the median over the matrices. It waits for the device, so call it only to log.
        """
        layout = self._follow_model()[1]
        if layout.device.type == "meta":
            return math.nan
        size = self._sizes(layout, state.steps_taken(layout, self.state))[0]
        return float(size.rate * size.matrix_lengths.median()) / step_size.ADAMW_LENGTH

    def report(self) -> OptimizerReport:
        """The rate in use, and each layer's rule and cost."""
        attachment, layout = self._follow_model()
        group, rate = self.param_groups[0], f"{self.rate_in_use():.3g}"
        if schedule.is_named(group):
            rate = f"the rate in use is {rate}, for lr={float(group['lr']):.3g}"
        elif state.steps_taken(layout, self.state):
            rate = f"the rate in use is {rate}, chosen automatically"
        else:
            rate = "the rate will be chosen automatically"
        return build_report(attachment, layout, self.state, rate, self._settings.max_rows)

    def request_diagnostics(self) -> None:
        """Measure the coming step. Call it before the backward pass. It changes no result."""
        self._follow_model()[0].observer.timer.start()
        self._diagnostics = {}

    def diagnostics(self) -> dict[str, float]:
        """Angles, conditions, scales and times of the step last asked about."""
        return dict(self._diagnostics)

    def close(self) -> None:
        """Take the hooks off the model. The state can still be saved."""
        if self._attachment:
            self._attachment.close()
        self._is_closed = True

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """It lets `GradScaler.step` hand over `found_inf`, where it would wait to read it.

        Lightning takes the same flag to mean that gradients cannot be unscaled and clipped first.
        Ours can, so only the scaler is told.
        """
        return sys._getframe(1).f_globals.get("__name__") == "torch.amp.grad_scaler"

    def __getstate__(self) -> dict[str, Any]:
        """A copy of an optimizer that was given a model is attached to a copy of that model."""
        return super().__getstate__() | {"attached": (self._model, self._settings._asdict())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attached = state.pop("attached", None)
        super().__setstate__(state)
        if attached:
            self._start(attached[0], OptimizerSettings(**attached[1]), None)
            # A model that holds its optimizer is itself still being copied.
            if attached[0] is not None and _is_built(attached[0]):
                self._prepare_step()

    def _start(self, model: nn.Module | None, settings: OptimizerSettings, group: Any) -> None:
        self._model, self._settings, self._process_group = model, settings, group
        self._direction = compiled(_direction) if settings.compile else _direction
        self._attachment: Attachment | None = None
        self._layout: Layout | None = None
        self._skips, self._is_closed = SkipCounter(), False
        self._diagnostics: dict[str, float] = {}

    def _let_go(self) -> None:
        if self._attachment:
            self._attachment.close()
        self._attachment = self._layout = None
        vars(self).pop("_keeper", None)

    def _follow_model(self) -> tuple[Attachment, Layout]:
        """For the parameters, and the rungs in the state, as they now are."""
        groups = self.param_groups
        if self._attachment is None or self._attachment.identity != identity_of(groups):
            self._let_go()
            self._attachment = Attachment(self._model, groups, self._settings)
            for group in groups:
                group["params"] = WatchedList(group["params"], self._let_go)
            state.drop_resized(self._attachment.names, self.state)
        if self._layout is None or self._layout.placement != placement_of(groups):
            self._layout = Layout(self._attachment, groups, self._settings)
            self._keeper = state.StateKeeper(self._layout, self._attachment.names)
            self._ranks: Ranks | None = None
            self._knows_ranks = False
        self._layout.set_rungs(state.rungs_in(self._layout, self.state))
        return self._attachment, self._layout

    def _is_empty_step(self, attachment: Attachment, layout: Layout) -> bool:
        """`torch.distributed.checkpoint` builds a state by a step with no batch, at a rate of 0."""
        if all(parameter.grad is None for parameter in layout.group_of):
            _warn_if_model_trains_others(attachment, layout)
            return True
        has_batch = any(own.samples_offered for own in attachment.statistics.values())
        return not has_batch and not any(group["lr"] for group in self.param_groups)

    def _screen_gradients(self, attachment: Attachment, layout: Layout) -> tuple[Tensor, Tensor]:
        """Whether to skip this step, as 0 or 1, and the root mean square of the whole gradient."""
        grads = [local(p.grad) for p in layout.group_of if p.grad is not None]
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for dtype, device in {(grad.dtype, grad.device) for grad in grads}:
                alike = [grad for grad in grads if (grad.dtype, grad.device) == (dtype, device)]
                torch._foreach_div_(alike, scale.to(device).view(()))
        squares = norms_of(grads).to(layout.device, layout.dtype).square().sum()
        if not self._knows_ranks:
            self._meet_ranks(attachment, layout, squares)
        if layout.is_sharded and self._ranks:  # Each rank has seen only its own shards.
            mesh = next(p.device_mesh for p in layout.group_of if hasattr(p, "device_mesh"))
            squares = self._ranks.sum_numbers(squares) * (mesh.size(-1) / self._ranks.world_size)
        is_bad = ~squares.isfinite()
        if (found := getattr(self, "found_inf", None)) is not None:
            is_bad |= found.to(layout.device).view(()) > 0
        return is_bad.float(), (squares / layout.weight_count).sqrt()

    def _meet_ranks(self, attachment: Attachment, layout: Layout, squares: Tensor) -> None:
        """At the first step, since a framework may wrap the model after the optimizer is made."""
        refuse_other_parallelism(attachment.model)
        group = self._process_group or attachment.process_group
        ranks, self._knows_ranks = ranks_of(list(layout.group_of), group), True
        if ranks.world_size > 1:
            description = str([(attachment.names[p], tuple(p.shape)) for p in layout.group_of])
            same_parameters, same_gradient = compare_ranks(ranks, description, squares)
            self._ranks = ranks if same_parameters or layout.is_sharded else None
            layout.share_among(ranks if same_gradient and not layout.is_sharded else None)

    def _choose_rungs(self, attachment: Attachment, layout: Layout) -> bool:
        """New weights get their rung from this batch. Returns whether it can refresh the factors."""
        new = [w for w in layout.layers_of if not state.saved_rung(self.state.get(w, {}))]
        is_refresh = attachment.is_measuring and attachment.measured_layers >= set(layout.layers)
        if new and is_refresh and len(layout.ladder.choices) > 1:
            counts = [attachment.statistics[layer].samples_offered for layer in layout.layers]
            if self._ranks:
                summed = self._ranks.sum_numbers(to_device(counts, layout.device, torch.float32))
                counts = summed.tolist()
            chosen = layout.rungs_of(layout.ladder.choose(dict(zip(layout.layers, counts))))
            rungs = state.rungs_in(layout, self.state) | {weight: chosen[weight] for weight in new}
            is_planned, is_refresh = True, not layout.set_rungs(rungs)
        else:
            is_planned = len(layout.ladder.choices) == 1
        self._keeper.conform(self.state)
        for weight in new:
            self.state[weight]["is_planned"] = is_planned
        return is_refresh

    def _sizes(self, layout: Layout, number: int) -> list[step_size.GroupSize]:
        states = [self.state.get(weight, {}) for weight in layout.layers_of]
        scales = [own.get(step_size.SCALES) for own in states]
        limit = step_size.MAX_LENGTHENING if self._settings.curvature else 1.0
        limit = min([limit, *(own.get("max_lengthening", limit) for own in states)])
        total_steps = self._settings.total_steps
        return layout.step_size.for_groups(self.param_groups, scales, number, total_steps, limit)

    def _finish_step(self, attachment: Attachment, layout: Layout, step: Step, count: int) -> None:
        for parameter in layout.group_of:
            self.state[parameter]["steps_taken"] = count
        if (timer := attachment.observer.timer).enabled:
            seconds = {f"seconds/{name}": value for name, value in timer.seconds.items()}
            self._diagnostics, timer.enabled = step.diagnostics | seconds, False
        if count - 1 == self._settings.total_steps:
            warn(
                f"KFACOptimizer has gone past total_steps={count - 1}, so its steps now stay at the "
                "tiny size that they ended with. Give it the true length of the run."
            )
        self._arm_hooks(attachment, layout, count)

    @torch.no_grad()
    def _prepare_step(self) -> None:
        if not self._is_closed:
            attachment, layout = self._follow_model()
            if any(self.state.values()):
                self._keeper.conform(self.state)
            self._arm_hooks(attachment, layout, state.steps_taken(layout, self.state))

    def _arm_hooks(self, attachment: Attachment, layout: Layout, number: int) -> None:
        """They measure the coming batch if it is to refresh the factors or to choose a rung."""
        is_due = is_refresh_due(number, self._settings.update_freq) or not all(
            self.state.get(weight, {}).get("is_planned") for weight in layout.layers_of
        )
        was_measuring = attachment.is_measuring
        attachment.measure(layout.layers if is_due else (), number, self._settings.curvature)
        for layer in layout.layers if was_measuring else ():
            attachment.statistics[layer].probes = [None, None]
        for distributor, stacks in layout.stacks() if is_due and self._settings.curvature else ():
            for stack in stacks:
                if stack.has_probes and all(
                    FACTORS in self.state.get(w, ()) for w in stack.weights
                ):
                    factors = distributor.whole_factors(stack, stack.packed(self.state, FACTORS))
                    hand_out_probes(stack, factors, attachment.statistics)


def _direction(rule: MatrixRule, *arguments: Any) -> Any:
    return rule.direction(*arguments)


def _is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module) and all(map(_is_built, module.children()))


def _warn_if_model_trains_others(attachment: Attachment, layout: Layout) -> None:
    if any(p.grad is not None and p not in layout.group_of for p in attachment.model.parameters()):
        warn(
            "none of KFACOptimizer's parameters is one that the model trains: make the "
            "optimizer after adding adapters or assigning new weights. Wrappers that flatten "
            "parameters, such as DeepSpeed's, are not supported."
        )


def _check_counts(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and value >= 1):
            raise ValueError(f"{name} must be an integer from 1 up, not {value!r}")


def _check_group(group: dict[str, Any]) -> None:
    for option in ("maximize", "amsgrad"):
        if group.get(option):
            raise ValueError(f"KFACOptimizer has no {option} option")
    for name in ("lr", "weight_decay", "eps"):
        value = group[name]
        if not (value is None or isinstance(value, Tensor) or 0 <= value < math.inf):
            raise ValueError(f"{name} must be a number from 0 up, not {value!r}")
    if len(betas := group["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, each at least 0 and below 1, not {betas!r}")
