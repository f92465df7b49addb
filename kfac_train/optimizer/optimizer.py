"""K-FAC as a torch optimizer, for loops that belong to a framework."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.observer import Observer
from kfac_train.curvature.ranks import Ranks, group_of
from kfac_train.curvature.report import Report, Treatment, describe_layers
from kfac_train.curvature.stacks import compiled
from kfac_train.optimizer import effort, first_batch
from kfac_train.optimizer.layout import FEW_ROWS, Layout
from kfac_train.optimizer.progress import Options, Progress
from kfac_train.optimizer.shards import (
    ranks_of,
    refuse_other_parallelism,
)
from kfac_train.optimizer.step import Step
from kfac_train.optimizer.whitening import whitened_step
from kfac_train.preconditioner.settings import MAX_FACTOR_DIM, MAX_ROWS, Settings

# A first batch can be missed, as when a framework shards the model after the optimizer is made.
STEPS_TO_WAIT_FOR_ROWS = 2


class KFACOptimizer(torch.optim.Optimizer):
    """Stands where AdamW stood, with its rate, schedule and decay.

        optimizer = KFACOptimizer(model, lr=3e-4, weight_decay=0.1)

    A matrix's momentum is whitened by K-FAC's two factors, orthogonalised, and whitened again.
    Everything else takes AdamW's step. A batch with a non-finite gradient is skipped.

    Args:
        model: Plain, compiled, wrapped in DDP, or already sharded with `fully_shard`.
        lr: As in AdamW: a matrix's step has a root mean square of about 0.2 × `lr`.
        params: Parameters or groups, as for any torch optimizer. By default, the model's.
        weight_decay: As in AdamW.
        update_freq: Steps between refreshes of the factors. By default it is chosen from the
            layers' shapes and the rows of the first batch.
        adam_for_few_rows: Whether that choice may leave a large model's matrices to AdamW, where
            the batch is too small to be worth their step.
        process_group: The ranks that train this model. By default DDP's, the mesh's, or all.
        betas: The decay of momentum, and of second moments.
        eps: For AdamW's steps.
        curvature: With `False` nothing is whitened, which shows what curvature is worth.
        max_rows: Rows sampled from each call of a layer for a refresh; `None` uses all.
        max_factor_dim: A wider side is block-diagonal, or diagonal past eight blocks.
        skip_layers: Regular expressions searched for in module names and class names. What they
            match takes AdamW's step.
        compile: Whether to compile the matrices' step.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        *,
        params: ParamsT | None = None,
        weight_decay: float = 0.01,
        update_freq: int | None = None,
        adam_for_few_rows: bool = True,
        process_group: Any = None,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        curvature: bool = True,
        max_rows: int | None = MAX_ROWS,
        max_factor_dim: int = MAX_FACTOR_DIM,
        skip_layers: Iterable[str] | None = None,
        compile: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"KFACOptimizer takes the model itself, not {type(model).__name__}: write "
                "KFACOptimizer(model, lr), and give any groups of parameters as params="
            )
        _check_hyperparameters(lr=lr, weight_decay=weight_decay, eps=eps, betas=betas)
        period = 1 if update_freq is None else update_freq
        Settings(update_freq=period, max_rows=max_rows, max_factor_dim=max_factor_dim)
        refuse_other_parallelism(model)
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": tuple(betas), "eps": eps}
        super().__init__(model.parameters() if params is None else params, defaults)
        skipped = [skip_layers] if isinstance(skip_layers, str) else list(skip_layers or ())
        self._process_group = group_of(model) if process_group is None else process_group
        may_leave = adam_for_few_rows and curvature and update_freq is None
        self._attach(
            model,
            Options(update_freq, curvature, max_rows, max_factor_dim, skipped, compile, may_leave),
        )

    def _attach(self, model: nn.Module, options: Options) -> None:
        self._options = options
        self._observer = Observer(model, options.skip_layers, options.max_rows, split_fused=True)
        self._rule = compiled(whitened_step) if options.compile else whitened_step
        self._progress = Progress.saved_in(self.state)
        self._form: Hashable = None
        self._layout = Layout([], [], {}, options.curvature, options.max_factor_dim)
        self._skipped: Tensor | int = 0
        self._diagnostics: dict[str, float] = {}
        self._follow_model()
        self._prepare_step()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to a copy of the model."""
        return super().__getstate__() | {"attached": (self._observer.model, self._options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attached = state.pop("attached", None)
        super().__setstate__(state)
        if attached:
            self._process_group = None
            if _is_built(attached[0]):
                self._attach(*attached)
            else:  # The model holds this optimizer, and is itself still being copied.
                self._postponed = attached

    def __getattr__(self, name: str) -> Any:
        if name in ("_observer", "_layout") and "_postponed" in vars(self):
            self._attach(*vars(self).pop("_postponed"))
        return object.__getattribute__(self, name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for option in ("maximize", "amsgrad"):
            if isinstance(param_group, dict) and param_group.get(option):
                raise ValueError(f"KFACOptimizer has no {option} option")
        super().add_param_group(param_group)
        if "_observer" in vars(self):
            self._follow_model()
            self._prepare_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also forgets the rows that came with the gradients."""
        self._restart_rows()
        super().zero_grad(set_to_none)

    def _follow_model(self) -> Layout:
        """The layout for the model and the groups as they now are."""
        parameters = [p for group in self.param_groups for p in group["params"]]
        is_new = self._observer.follow_model(parameters)
        form = [(id(p), p.shape, p.dtype, p.device, p.requires_grad) for p in parameters]
        if is_new or (len(self.param_groups), *form) != self._form:
            if self._layout.is_bound(self.state):
                self.state.update(self._layout.portable(self.state))
            self._skipped = 0
            self._form = (len(self.param_groups), *form)
            self._lay_out()
        return self._layout

    def _lay_out(self) -> None:
        options, layers = self._options, self._observer.layers
        self._layout = Layout(
            layers, self.param_groups, self.state, options.curvature, options.max_factor_dim
        )
        self._observer.recorder.forget_misfits()

    def _bind(self) -> None:
        """To the state as it now is, which says which matrices have few rows."""
        self._lay_out()
        self._layout.bind(self.state)
        self._progress.save(self.state, self._layout.pieces)

    def _period(self) -> int:
        """Zero until the first batch has set it."""
        return self._options.update_freq or self._progress.period

    def _is_due(self) -> bool:
        return self._options.curvature and effort.is_due(self._progress.step, self._period() or 1)

    def _prepare_step(self) -> None:
        observer = self._observer
        # The first batch also shows its rows and its precision.
        wanted = (self._is_due() or not self._progress.period) and self._layout.layers
        own = {p for g in self.param_groups for p in g["params"]} if wanted else set()
        own -= self._layout.few_rows
        observer.capture.want(
            [layer for layer in observer.layers if layer.weight in own], are_all=True
        )
        self._restart_rows()
        observer.timer.enabled = False

    def _restart_rows(self) -> None:
        self._observer.recorder.restart(self._progress.step, dist.get_rank() if _has_job() else 0)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. With a process group, every rank must call it."""
        if not self._observer.is_attached:
            raise RuntimeError("this KFACOptimizer has been closed")
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            layout = self._follow_model()
            if not (is_bound := layout.is_bound(self.state)):
                self._progress = Progress.saved_in(self.state)
            # Looked up now, since a framework may make its process group after the optimizer.
            ranks = ranks_of(list(layout.group_of), self._process_group)
            is_first = not self._progress.period
            is_real = not is_first or self._choose_effort(layout, ranks)
            if not is_bound or (is_first and not layout.is_bound(self.state)):
                self._bind()
            if is_real:
                self._step(self._layout, ranks)
        self._prepare_step()
        return loss

    def _choose_effort(self, layout: Layout, ranks: Ranks) -> bool:
        """From the first batch. False for the empty step by which a framework builds a state."""
        first_batch.check_parameters(self._observer.model, layout.group_of)
        statistics = self._observer.recorder.statistics
        batch = first_batch.measure([statistics[layer] for layer in layout.layers], ranks)
        if layout.layers and not any(batch.rows.values()):
            if not any(group["lr"] for group in self.param_groups):
                return False
            if self._progress.step < STEPS_TO_WAIT_FOR_ROWS:
                return True
        may_leave = self._options.adam_for_few_rows
        left = first_batch.leave_to_adam(batch, layout.group_of) if may_leave else set()
        self.state.update({weight: {FEW_ROWS: True} for weight in left})
        kept = [layer for layer in layout.layers if layer.weight not in left]
        self._progress.period = effort.choose_period(kept, batch.rows)
        self._progress.in_bfloat16 = batch.in_bfloat16
        return True

    def _step(self, layout: Layout, ranks: Ranks) -> None:
        progress = self._progress
        step = Step(self._observer, layout, self.param_groups, self.state, ranks)
        decay = effort.factor_decay(self._period()) if self._is_due() else None
        step.take(self._rule, factor_decay=decay, in_bfloat16=progress.in_bfloat16)
        self._skipped = self._skipped + (~step.is_finite).long()
        self._diagnostics |= step.measures
        progress.step += bool(layout.layers)  # Only matrices' states hold the count.
        progress.save(self.state, layout.pieces)

    def state_dict(self) -> dict[str, Any]:
        """As any optimizer's. Under `fully_shard`, every rank must call it."""
        live = self.state
        if self._layout.is_bound(live):
            self.state = {**live, **self._layout.portable(live)}  # type: ignore[assignment]
        try:
            return super().state_dict()
        finally:
            self.state = live

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As any optimizer's, but factors keep their precision. A misfit changes nothing."""
        layout, saved = self._follow_model(), {}

        def set_aside(optimizer: Any, final: dict[str, Any]) -> dict[str, Any]:
            """torch would cast the tensors to their parameter's type."""
            keys = [key for group in final["param_groups"] for key in group["params"]]
            parameters = [p for group in self.param_groups for p in group["params"]]
            for key, parameter in zip(keys, parameters) if len(keys) == len(parameters) else ():
                if state := final["state"].get(key):
                    if parameter.requires_grad and (why := layout.misfit(parameter, state)):
                        raise ValueError(
                            f"the saved state of parameter {key} is not this KFACOptimizer's: {why}"
                            ". The model, skip_layers or the optimizer's class differs"
                        )
                    saved[parameter] = dict(state)
            return final | {"state": {}}

        def put_back(optimizer: Any) -> None:
            self.state.update(saved)
            self._progress = Progress.saved_in(self.state)
            marked = [weight for weight, state in saved.items() if state.get(FEW_ROWS)]
            if marked and not self._options.adam_for_few_rows:
                # They are whitened from now on, and need the first steps' dense refreshes.
                self.state.update({weight: {} for weight in marked})
                self._progress = Progress()
            if saved:
                self._bind()
            else:
                self._lay_out()

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._prepare_step()

    def request_diagnostics(self) -> None:
        """Measure the coming step. Call it before the backward pass; it changes no result."""
        self._observer.timer.start()
        self._diagnostics = {}

    def diagnostics(self) -> dict[str, float]:
        """Angles, conditions, scales and times of the step last asked about."""
        return dict(self._diagnostics)

    def _treatment(self, layer: Layer) -> Treatment:
        if layer.weight in self._layout.few_rows:
            return Treatment(False, "too few rows in a batch")
        if not self._options.curvature:
            return Treatment(True, "orthogonalised, with no factors")
        has_rows = layer not in self._observer.coverage.found_by_use
        if self._progress.step:
            has_rows = self.state.get(layer.weight, {}).get("has_rows", has_rows)
        source = "its rows" if has_rows else "its own gradient"
        return Treatment(True, f"factors from {source}; {layer.describe_factors()}", has_rows)

    def report(self) -> Report:
        """Each weight's treatment, the effort, and this rank's memory for all of the state."""
        layout, model = self._follow_model(), self._observer.model
        rows = describe_layers(model, self._observer.coverage, layout.group_of, self._treatment)
        memory, period = layout.memory_bytes(), self._period()
        refreshing = f"every {period} steps" if period else "at a period that the first batch sets"
        has_factors = layout.curvature and layout.layers
        return Report(
            layers=rows,
            covered_weights=sum(row.weights for row in rows if row.preconditioned),
            trainable_weights=sum(p.numel() for p in model.parameters() if p.requires_grad),
            factor_bytes=memory["factor"],
            decomposition_bytes=memory["root"],
            moment_bytes=memory["moment"],
            solver_retries=0,
            solver_failures=0,
            left_to="AdamW",
            skipped_steps=0 if getattr(self._skipped, "is_meta", False) else int(self._skipped),
            effort=f"Factors are refreshed {refreshing}" if has_factors else "No curvature",
        )

    def close(self) -> None:
        """Detach from the model."""
        self._observer.close()


def _is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module) and all(map(_is_built, module.children()))


def _has_job() -> bool:
    return dist.is_available() and dist.is_initialized()


def _check_hyperparameters(betas: tuple[float, float], **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor) and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a number from 0 up, not {value!r}")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, each at least 0 and below 1, not {betas!r}")
