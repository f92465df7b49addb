"""K-FAC as a torch optimizer."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from kfac_train.curvature.caller import warn
from kfac_train.curvature.factors import MAX_FACTOR_DIM, MAX_ROWS
from kfac_train.curvature.stacks import compiled
from kfac_train.optimizer import arguments, modules, saving, schedule, state, step_size
from kfac_train.optimizer.attachment import OptimizerSettings, WatchedList, identity_of
from kfac_train.optimizer.binding import Binding
from kfac_train.optimizer.gradients import is_empty_step, screen_gradients
from kfac_train.optimizer.guard import SkipCounter
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.loading import take_states
from kfac_train.optimizer.report import OptimizerReport, build_report
from kfac_train.optimizer.rules.matrix import MatrixRule
from kfac_train.optimizer.scales import SCALES
from kfac_train.optimizer.step import Step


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
        update_freq: Steps between refreshes of the factors. By default it rises during the run.
        process_group: The ranks that train this model. By default DDP's, the mesh's, or all.
        curvature: With `False` nothing is whitened, which shows what curvature is worth.
        max_rows: Samples taken from each call of a layer for a refresh. `None` takes all.
        max_factor_dim: A wider factor is kept at a low rank.
        skip_layers: Regular expressions searched for in module names and class names. What they
            match takes AdamW's step.
        compile: Whether to compile the matrices' directions.
    """

    _diagnostics: dict[str, float]

    def __init__(
        self,
        model: nn.Module | ParamsT | None = None,
        lr: float | Tensor | None = None,
        betas: tuple[float, float] = (0.8, 0.99),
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
        model, parameters = arguments.split_model_and_parameters(model, params)
        arguments.check_counts(
            total_steps=total_steps,
            update_freq=update_freq,
            max_rows=max_rows,
            max_factor_dim=max_factor_dim,
        )
        settings = OptimizerSettings(
            total_steps=total_steps,
            update_freq=update_freq,
            full_rank=full_rank,
            curvature=curvature,
            max_rows=max_rows,
            max_factor_dim=max_factor_dim,
            skip_layers=[skip_layers] if isinstance(skip_layers, str) else list(skip_layers or ()),
            compile=compile,
        )
        lr = schedule.NOMINAL_LR if lr is None else lr
        if weight_decay is None and schedule.is_named(schedule.GROUP_DEFAULTS | {"lr": lr}):
            weight_decay = step_size.DEFAULT_WEIGHT_DECAY
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(parameters, defaults)
        self._start(model, settings, process_group)
        self._prepare_step()

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. With a process group, every rank must call it."""
        if self._is_closed:
            raise RuntimeError("this KFACOptimizer has been closed")
        with torch.enable_grad():
            loss = closure() if closure else None
        binding, groups, states = self._bind(), self.param_groups, self.state
        attachment, layout, number = binding.attachment, binding.layout, state.steps_taken(states)
        # `GradScaler.step` sets these two for the length of the call.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        device = "cpu" if layout.device.type == "meta" else layout.device.type
        with torch.no_grad(), torch.autocast(device, enabled=False):
            if not layout.group_of or (not number and is_empty_step(binding, groups)):
                binding.keeper.conform(states)
                return loss
            skip, gradient_rms = screen_gradients(binding, self._process_group, scale, found_inf)
            is_refresh = binding.choose_rungs(states, number)
            for group in groups:
                schedule.settle_meaning(group)
            sizes = self._sizes(layout, number)

            step = Step(attachment, layout, groups, states, sizes, skip, self._direction)
            step.step_matrices(is_refresh, binding.ranks)
            step.step_vectors(gradient_rms)
            attachment.buffers.repair(skip)

            state.count_step(layout, states, number + 1, skip)
            self._keep_diagnostics(binding, step)
            binding.arm_hooks(states, number + 1)
            self._skips.count(state.skip_counts(layout, states), skip, found_inf is not None)
        if number == self._settings.total_steps:
            warn(
                f"KFACOptimizer has gone past total_steps={number}, so its steps now stay at the "
                "tiny size that they ended with. Give it the true length of the run."
            )
        return loss

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, and forget the statistics that came with them."""
        if self._binding is None:
            self._prepare_step()
        elif self._binding.attachment.is_measuring:
            self._binding.attachment.forget_batch()
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            if param_group.get("lr", 0) is None:
                param_group["lr"] = schedule.NOMINAL_LR
            arguments.check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        if "_settings" in vars(self):  # torch's constructor calls this method before we are set up.
            self._prepare_step()

    def state_dict(self) -> dict[str, Any]:
        live = self.state
        binding = self._bind() if live and not self._is_closed else self._binding
        if binding is None:
            return super().state_dict()
        exported = {p: saving.exported(binding.layout, p, own) for p, own in live.items()}
        self.state = defaultdict(dict, exported)
        try:
            return super().state_dict()
        finally:
            self.state = live

    @torch.inference_mode(False)
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state. One that does not fit is refused by name, and changes nothing."""
        binding = self._bind()
        states: state.States = {}

        def set_aside(_: Any, final: dict[str, Any]) -> dict[str, Any]:
            taken, rest = take_states(binding, self.param_groups, final)
            states.update(taken)
            return rest

        # Our hooks run inside the user's, so theirs see a whole state dict and a whole state.
        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
        binding.attachment.buffers.remember()
        self._prepare_step()

    def rate_in_use(self) -> float:
        """The first group's coming step, as the rate at which AdamW's steps would be as long.

        It is the median over the matrices. It waits for the device, so call it only to log.
        """
        layout = self._bind().layout
        if layout.device.type == "meta":
            return math.nan
        size = self._sizes(layout, state.steps_taken(self.state))[0]
        if not layout.layers_of:
            return float(size.rate * (1 if size.vector_length is None else size.vector_length))
        return float(size.rate * size.matrix_lengths.median()) / step_size.ADAMW_LENGTH

    def report(self) -> OptimizerReport:
        """The rate in use, and each layer's rule and cost."""
        binding = self._bind()
        group, rate = self.param_groups[0], f"{self.rate_in_use():.3g}"
        if schedule.is_named(group):
            rate = f"the rate in use is {rate}, for lr={float(group['lr']):.3g}"
        elif state.steps_taken(self.state):
            rate = f"the rate in use is {rate}, chosen automatically"
        else:
            rate = "the rate will be chosen automatically"
        max_rows = self._settings.max_rows
        return build_report(binding.attachment, binding.layout, self.state, rate, max_rows)

    def request_diagnostics(self) -> None:
        """Measure the coming step. Call it before the backward pass. It changes no result."""
        self._bind().attachment.observer.timer.start()
        self._diagnostics = {}

    def diagnostics(self) -> dict[str, float]:
        """Angles, conditions, scales and times of the step last asked about."""
        return dict(self._diagnostics)

    def close(self) -> None:
        """Take the hooks off the model. The state can still be saved."""
        if self._binding:
            self._binding.attachment.close()
        self._is_closed = True

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """With this flag, `GradScaler.step` hands us `found_inf` and does not wait to read it.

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
            # If the model's copy is not ready, `zero_grad` or `step` attaches to it later.
            if modules.are_copied(attached[0], self._parameters()):
                self._prepare_step()

    def _start(self, model: nn.Module | None, settings: OptimizerSettings, group: Any) -> None:
        self._model, self._settings, self._process_group = model, settings, group
        self._direction = compiled(_direction) if settings.compile else _direction
        self._binding: Binding | None = None
        self._skips, self._is_closed = SkipCounter(), False
        self._diagnostics = {}

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _unbind(self) -> None:
        if self._binding:
            self._binding.attachment.close()
        self._binding = None

    def _bind(self) -> Binding:
        """Return the binding, brought up to date with the parameters and the state."""
        groups = self.param_groups
        for group in groups:  # Our own keys are not in `defaults`, which wrappers pass as keywords.
            if not group.keys() >= schedule.GROUP_DEFAULTS.keys():
                group.update(schedule.GROUP_DEFAULTS | group)
        if self._binding is None or self._binding.attachment.identity != identity_of(groups):
            self._unbind()
            self._binding = Binding(self._model, groups, self._settings)
            for group in groups:
                group["params"] = WatchedList(group["params"], self._unbind)
            state.drop_resized(self._parameters(), self.state)
            if self._is_closed:
                self._binding.attachment.close()
        self._binding.follow(groups, self.state)
        return self._binding

    @torch.no_grad()
    def _prepare_step(self) -> None:
        """Set the hooks for the coming batch. Lazy layers have no shape until they have run."""
        if self._is_closed or any(map(nn.parameter.is_lazy, self._parameters())):
            return
        binding = self._bind()
        if any(state.parameter_states(self.state)):
            binding.keeper.conform(self.state)
        binding.arm_hooks(self.state, state.steps_taken(self.state))

    def _sizes(self, layout: Layout, number: int) -> list[step_size.GroupSize]:
        states = [self.state.get(weight, {}) for weight in layout.layers_of]
        scales = [own.get(SCALES) for own in states]
        limit = step_size.MAX_LENGTHENING if self._settings.curvature else 1.0
        limit = min([limit, *(own.get("max_lengthening") or limit for own in states)])
        total_steps = self._settings.total_steps
        return layout.step_size.for_groups(self.param_groups, scales, number, total_steps, limit)

    def _keep_diagnostics(self, binding: Binding, step: Step) -> None:
        if (timer := binding.attachment.observer.timer).enabled:
            seconds = {f"seconds/{name}": value for name, value in timer.seconds.items()}
            self._diagnostics, timer.enabled = step.diagnostics | seconds, False


def _direction(rule: MatrixRule, *tensors: Any) -> Any:
    return rule.direction(*tensors)
