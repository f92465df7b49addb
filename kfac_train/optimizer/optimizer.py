"""K-FAC as a torch optimizer."""

import dataclasses
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from kfac_train.curvature.factors import MAX_FACTOR_DIM, MAX_ROWS
from kfac_train.optimizer import (
    arguments,
    checkpoint,
    examples,
    migration,
    modules,
    schedule,
    state,
)
from kfac_train.optimizer.attachment import OptimizerSettings, WatchedList
from kfac_train.optimizer.binding import Binding, identity_of, steps_taken
from kfac_train.optimizer.guard import SkipAlarm
from kfac_train.optimizer.misuse import MisuseChecks, is_empty_step
from kfac_train.optimizer.report import OptimizerReport, build_report
from kfac_train.optimizer.sizes import DEFAULT_BETAS, DEFAULT_WEIGHT_DECAY


class KFACOptimizer(torch.optim.Optimizer):
    """A second-order optimizer that stands where AdamW stood, and can size its own steps.

        optimizer = KFACOptimizer(model, total_steps=2000)   # It chooses the rate and the schedule.
        optimizer = KFACOptimizer(model)                     # Any scheduler gives the shape.
        optimizer = KFACOptimizer(model.parameters(), 3e-4)  # AdamW's rate.

    A matrix's momentum is whitened by K-FAC's two factors, orthogonalised, and whitened again.
    Everything else takes AdamW's step. A batch with a non-finite gradient is skipped.

    Args:
        model: A model, which may be compiled, wrapped in DDP or sharded into DTensors. Or
            parameters or groups, as for any torch optimizer.
        lr: A rate, as for AdamW. By default, or with 1.0, the steps are sized from curvature, and
            whatever is later written to a group's `lr` gives only the schedule's shape.
        betas: The decay of momentum, and of second moments. With an automatic rate, the default
            momentum of matrices rises as far as 0.95 while their steps oscillate.
        eps: For AdamW's steps.
        weight_decay: As for AdamW. By default it is 0.01 with a rate, and is chosen without one.
        total_steps: The length of the run. With it, the warm-up and the decay need no scheduler.
        step_scale: It multiplies the step. A group may have its own.
        auto_lr: Whether to size the steps from curvature even though a rate is given.
        params: Parameters or groups, if `model` is a model and they are not simply all of its own.
        full_rank: Whether to put every matrix on the top rung, however small the batch.
        update_freq: Steps between refreshes of the factors. By default it rises during the run.
        process_group: The ranks that train this model. By default DDP's, the mesh's, or all.
        curvature: With `False` nothing is whitened, which shows what curvature is worth.
        max_rows: Samples taken from each call of a layer for a refresh. `None` takes all.
        max_factor_dim: A wider factor is kept at a low rank.
        skip_layers: Regular expressions searched for in module names and class names. What they
            match takes AdamW's step.
        cuda_graph: Whether to replay steps as CUDA graphs. By default they are, on one NVIDIA GPU,
            if that takes little of its memory.
        foreach, fused, capturable: AdamW's choices of kernel, which have no effect here.
        amsgrad, maximize, differentiable: AdamW's options, which must be `False`.
    """

    _settings: OptimizerSettings
    # What the coming step's loss was multiplied by. The hooks see it even after `unscale_`.
    _backward_scale: Tensor | None = None

    def __init__(
        self,
        model: nn.Module | ParamsT | None = None,
        lr: float | Tensor | None = None,
        betas: tuple[float, float] = DEFAULT_BETAS,
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        total_steps: int | None = None,
        step_scale: float = 1.0,
        auto_lr: bool = False,
        params: ParamsT | None = None,
        full_rank: bool = False,
        update_freq: int | None = None,
        process_group: Any = None,
        curvature: bool = True,
        max_rows: int | None = MAX_ROWS,
        max_factor_dim: int = MAX_FACTOR_DIM,
        skip_layers: Iterable[str] | None = None,
        cuda_graph: bool | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        amsgrad: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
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
            cuda_graph=cuda_graph,
        )
        defaults: dict[str, Any] = {
            "lr": schedule.NOMINAL_LR if lr is None else lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "step_scale": step_scale,
            "auto_lr": auto_lr,
        }
        refused = {"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable}
        arguments.check_group(defaults | refused)
        if weight_decay is None and not schedule.asks_for_automatic(defaults):
            defaults["weight_decay"] = DEFAULT_WEIGHT_DECAY
        super().__init__(parameters, defaults)
        schedule.decide_meanings(self.param_groups, self.defaults)
        self._start(model, settings, process_group)
        self._prepare_step()

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. With a process group, every rank must call it."""
        if self._is_closed:
            raise RuntimeError("this KFACOptimizer has been closed")
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        binding, groups, states = self._bind(), self.param_groups, self.state
        layout, number = binding.layout, steps_taken(states)
        self._misuse.refuse_unsupported(binding)
        with torch.no_grad(), torch._C._DisableAutocast():
            if is_empty_step(binding, groups, number):
                if not (layout.group_of or binding.knows_ranks):  # ZeRO may give a rank nothing.
                    binding.meet_ranks(self._process_group, states)
                binding.take_over(states)
                return loss
            if not binding.knows_ranks:
                binding.meet_ranks(self._process_group, states)
            self._misuse.warn_once(groups, number, self._settings.total_steps)
            schedule.note_rates(groups, number)
            # `GradScaler.step` sets these two for the length of the call.
            scaler = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            backward_scale, self._backward_scale = self._backward_scale, None
            skips = binding.step(groups, states, number, scaler, backward_scale)
            for parameter in layout.group_of:
                states[parameter]["steps_taken"] = number + 1
            if number + 1 == self._settings.total_steps:
                examples.forget(states.values())
            binding.arm_hooks(states, number + 1)
            self._alarm.check(skips, binding.attachment.names)
        return loss

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, and forget the statistics that came with them."""
        if self._binding is None:
            self._prepare_step()
        elif self._binding.attachment.is_measuring:
            self._binding.attachment.forget_gradients()
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            if param_group.get("lr", 0) is None:
                param_group["lr"] = schedule.NOMINAL_LR
            arguments.check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        if "_settings" in vars(self):  # torch's constructor calls this method before we are set up.
            schedule.decide_meanings(self.param_groups, self.defaults)
            self._prepare_step()

    def state_dict(self) -> dict[str, Any]:
        live = self.state
        binding = self._bind() if live and not self._is_closed else self._binding
        if binding is None:
            return super().state_dict()
        exported = {
            p: checkpoint.exported(binding.layout, p, own) if isinstance(own, dict) else own
            for p, own in live.items()
        }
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
            taken, rest = checkpoint.take_states(
                binding.attachment, binding.layout, self.param_groups, final
            )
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

    @property
    def total_steps(self) -> int | None:
        """The length of the run. It may be set later, as long as every rank sets it."""
        return self._settings.total_steps

    @total_steps.setter
    def total_steps(self, total_steps: int | None) -> None:
        arguments.check_counts(total_steps=total_steps)
        if total_steps != self._settings.total_steps:
            self._settings = self._settings._replace(total_steps=total_steps)
            if self._binding:
                self._binding.change_settings(self._settings)

    def rate_in_use(self) -> float:
        """The first group's coming step, as the rate at which AdamW's steps would be as long.

        It is the median over the matrices. It waits for the device, so call it only to log.
        """
        binding = self._bind()
        if binding.layout.device.type == "meta":
            return math.nan
        return binding.sizes.rate_in_use(self.param_groups, self.state, steps_taken(self.state))

    def report(self) -> OptimizerReport:
        """The rate in use, what set it, and each layer's rule and cost."""
        binding = self._bind()
        group, rate = self.param_groups[0], f"{self.rate_in_use():.3g}"
        if schedule.is_named(group):
            rate = f"the rate in use is {rate}, for lr={float(group['lr']):.3g}"
        elif steps_taken(self.state):
            rate = f"the rate in use is {rate}, chosen automatically"
        else:
            rate = "the rate will be chosen automatically"
        max_rows = self._settings.max_rows
        report = build_report(
            binding.attachment, binding.layout, self.state, rate, max_rows, binding.shared_plan
        )
        if all(map(schedule.is_named, self.param_groups)):
            return report
        number, names = steps_taken(self.state), binding.attachment.names
        reasons = binding.sizes.explanation(self.param_groups, self.state, number, names)
        return dataclasses.replace(report, notes=(*reasons, *report.notes))

    def request_diagnostics(self) -> None:
        """Measure the coming step. Call it before the backward pass. It changes no result."""
        binding = self._bind()
        binding.attachment.observer.timer.start()
        binding.diagnostics = {}

    def diagnostics(self) -> dict[str, float]:
        """Angles, conditions, scales and times of the step last asked about."""
        return dict(self._binding.diagnostics) if self._binding else {}

    def close(self) -> None:
        """Take the hooks off the model, and free any CUDA graphs. The state can still be saved."""
        if self._binding:
            self._binding.close()
        self._is_closed = True

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """With this flag, `GradScaler.step` hands us `found_inf` and does not wait to read it.

        Lightning takes the same flag to mean that gradients cannot be unscaled and clipped first.
        Ours can, so only the scaler is told. After `unscale_` it does not hand over its scale, so
        that is read here.
        """
        caller = sys._getframe(1)
        if is_scaler := caller.f_globals.get("__name__") == "torch.amp.grad_scaler":
            self._backward_scale = caller.f_locals["self"]._get_scale_async()
        return is_scaler

    def __getstate__(self) -> dict[str, Any]:
        """A copy of an optimizer that was given a model is attached to a copy of that model."""
        return super().__getstate__() | {"attached": (self._model, self._settings._asdict())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attached = state.pop("attached", None)
        super().__setstate__(state)
        if attached:
            self.defaults = {"step_scale": 1.0, "auto_lr": False} | self.defaults
            for group in self.param_groups:
                group.update(migration.upgraded_group(group, self.defaults))
            settings = {name: attached[1].get(name, False) for name in OptimizerSettings._fields}
            self._start(attached[0], OptimizerSettings(**settings), None)
            # If the model's copy is not ready, `zero_grad` or `step` attaches to it later.
            if modules.are_copied(attached[0], self._parameters()):
                self._prepare_step()

    def _start(self, model: nn.Module | None, settings: OptimizerSettings, group: Any) -> None:
        self._model, self._settings, self._process_group = model, settings, group
        self._binding: Binding | None = None
        self._alarm, self._misuse, self._is_closed = SkipAlarm(), MisuseChecks(), False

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
            if group.get("lr_is_named") is None:
                group.update(self.defaults | group)
                schedule.decide_meanings(groups, self.defaults)
        if self._binding is None or self._binding.identity != identity_of(groups):
            self._unbind()
            self._binding = Binding(self._model, groups, self._settings)
            for group in groups:
                group["params"] = WatchedList(group["params"], self._unbind)
            self._misuse.note_parameters(self._binding.attachment)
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
        if any(self.state.get(parameter) for parameter in binding.layout.group_of):
            binding.take_over(self.state)
        binding.arm_hooks(self.state, steps_taken(self.state))
