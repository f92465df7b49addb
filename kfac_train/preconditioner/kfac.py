"""`KFAC`, which updates its factors and rewrites the gradients in each `step()`."""

import math
import warnings
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.curvature.layers.discovery import RECURRENT
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.observer import Observer
from kfac_train.curvature.ranks import Ranks, group_of
from kfac_train.curvature.report import Report, Treatment, describe_layers
from kfac_train.curvature.stacks import compiled
from kfac_train.curvature.wrappers import is_sharded
from kfac_train.preconditioner import settings as defaults
from kfac_train.preconditioner.exchange import WorkerExchange
from kfac_train.preconditioner.misuse import (
    DERIVATIVES,
    CallOrderCheck,
    warn_of_coverage,
    warn_of_memory,
)
from kfac_train.preconditioner.rewrite import GradientRewriter
from kfac_train.preconditioner.settings import (
    Frequency,
    Method,
    Schedule,
    Settings,
    StepControl,
    Strategy,
)
from kfac_train.preconditioner.solver import precondition
from kfac_train.preconditioner.state import KFACState
from kfac_train.preconditioner.update import BatchStatus, CurvatureUpdate

NEVER_CALLED = "has a gradient, but its forward was never seen"
NO_MPS = (
    "KFAC does not support Apple's MPS, which has no float64 for its solver to fall back on. "
    "Train on the CPU."
)


class KFAC:
    """Rewrites a model's gradients with Kronecker-factored curvature, for any optimizer.

        preconditioner = KFAC(model, optimizer)
        loss.backward()
        preconditioner.step()
        optimizer.step()

    For each layer, A is the mean of a aᵀ over its input vectors a. G is N times the sum of g gᵀ
    over the gradients g at its output, for a loss that is a mean of N terms. The layer's gradient
    is multiplied by (G ⊗ A + damping)⁻¹, and then scaled as `step_control` says.

    Args:
        model: The model, which may be compiled or wrapped in DistributedDataParallel.
        optimizer: The optimizer. Only its parameters and current learning rates are read.
        update_freq: Steps between decompositions. By default it rises from 1 to 10 over the first
            225 steps.
        factor_update_freq: Steps between factor updates; by default `update_freq`.
        damping: The absolute λ. It excludes `relative_damping`.
        relative_damping: The multiple of each factor's mean eigenvalue that is added to it.
        factor_decay: The weight of the past in the factors' running average.
        step_control: "fixed" (the default) gives each layer's result the norm `step_size` times
            the root of its matrix's shorter side (or of an embedding's distinct tokens in the
            batch, if more), and "graft" `step_size` times its raw gradient's norm. "kl" scales
            all by min(1, sqrt(kl_clip / Σ lr² v·g)). "none" leaves the result as solved.
        step_size: See `step_control`.
        kl_clip: Selects "kl".
        method: "inverse" (Cholesky) or "eigen".
        max_rows: Samples drawn from each call of a layer for a factor update. `None` uses all.
        max_factor_dim: A larger factor is block-diagonal, or diagonal if it needs over 8 blocks.
        skip_layers: Regular expressions searched for in module names and class names.
        grad_scaler: The scaler of the loss. Unscale the gradients before `step`.
        strategy: "comm-opt" (the default), "mem-opt" or "hybrid-opt".
        grad_worker_fraction: The share of ranks that hold each decomposition; selects "hybrid-opt".
        process_group: The ranks that hold replicas of this model. By default DDP's, or all.
        compile: Whether to compile the products of each step.

    Frequencies, damping, decay, step size and clip may also be functions of the step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        update_freq: Frequency = defaults.rising_period,
        factor_update_freq: Frequency | None = None,
        damping: Schedule | None = None,
        relative_damping: Schedule | None = None,
        factor_decay: Schedule = defaults.FACTOR_DECAY,
        step_control: StepControl | None = None,
        step_size: Schedule | None = None,
        kl_clip: Schedule | None = None,
        method: Method = "inverse",
        max_rows: int | None = defaults.MAX_ROWS,
        max_factor_dim: int = defaults.MAX_FACTOR_DIM,
        skip_layers: Iterable[str] | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
        strategy: Strategy | None = None,
        grad_worker_fraction: float | None = None,
        process_group: Any = None,
        compile: bool = False,
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        self._settings = Settings(
            update_freq=update_freq,
            factor_update_freq=factor_update_freq,
            damping=damping,
            relative_damping=relative_damping,
            factor_decay=factor_decay,
            step_control=step_control,
            step_size=step_size,
            kl_clip=kl_clip,
            method=method,
            max_rows=max_rows,
            max_factor_dim=max_factor_dim,
            strategy=strategy,
            grad_worker_fraction=grad_worker_fraction,
        )
        if isinstance(model, nn.Module) and is_sharded(model):
            raise ValueError(
                "KFAC does not support FSDP-sharded or tensor-parallel models. Use "
                "DistributedDataParallel, or KFACOptimizer with fully_shard."
            )
        self._observer = Observer(
            model, skip_layers, max_rows, join_bias=True, grad_scaler=grad_scaler
        )
        self._optimizer = optimizer
        try:
            self._check_model()
        except ValueError:
            self._observer.close()
            raise
        group = group_of(model) if process_group is None else process_group
        self._ranks = Ranks(group, self._observer.layers[0].weight.device)
        self._exchange = WorkerExchange(self._ranks, self._settings)
        self._state = KFACState(self._observer, self._exchange, self._settings)
        self._multiply = compiled(precondition) if compile else precondition
        self._order_check = CallOrderCheck(optimizer, [])
        weakref.finalize(self, self._order_check.close)
        self._layout: Hashable = None
        self._unseen: set[Layer] = set()
        self._diagnostics: dict[str, float] = {}
        self._follow_model(self._rates())
        self._prepare_step()
        warn_of_memory(self.report())

    def _check_model(self) -> None:
        coverage, rates = self._observer.coverage, self._rates()
        if all(coverage.reasons.get(layer.kind.module) == RECURRENT for layer in coverage.layers):
            reasons = sorted({why for m, why in coverage.reasons.items() if m._parameters})
            raise ValueError(
                "The model has no supported layer for K-FAC to precondition (linear, convolution, "
                f"embedding or attention). Found: {'; '.join(reasons) or 'no parameters'}"
            )
        if not any(parameter in rates for parameter in self._observer.model.parameters()):
            raise ValueError("The optimizer holds none of this model's parameters.")

    @property
    def steps(self) -> int:
        """Steps taken, not counting skipped ones."""
        return self._state.steps

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, num_terms: float | Tensor | None = None) -> bool:
        """Rewrite `.grad`. With a process group, every rank must call it.

        Args:
            num_terms: How many terms this rank's loss is the mean of. By default, the examples
                back-propagated since the last step. A tensor stays on its device.

        Returns:
            `False` after a non-finite batch. The gradients are then `None`, and nothing else
            has changed.
        """
        if not self._observer.is_attached:
            raise RuntimeError("This KFAC has been closed. Create a new one to go on training.")
        if not (num_terms is None or isinstance(num_terms, Tensor) or 0 <= num_terms < math.inf):
            raise ValueError(f"num_terms must not be negative, but is {num_terms}")
        self._observer.refuse_join()
        rates = self._rates()
        self._follow_model(rates)
        with torch.autocast(self._ranks.device.type, enabled=False):
            update = CurvatureUpdate(self._observer, self._exchange, self._settings, self._state)
            batch = update.run(num_terms, rates)
            self._order_check.before_step(batch.has_gradients)
            if batch.is_finite:
                self._warn_of_unseen(batch.nonzero)
                self._rewrite(batch, rates)
            else:
                for parameter in (*rates, *self._observer.model.parameters()):
                    parameter.grad = None
        self._order_check.after_step()
        self._prepare_step()
        return batch.is_finite

    def _rates(self) -> dict[Tensor, Any]:
        groups = self._optimizer.param_groups
        return {p: group.get("lr", 1.0) for group in groups for p in group["params"]}

    def _follow_model(self, rates: dict[Tensor, Any]) -> None:
        is_new = self._observer.follow_model(rates)
        layout = self._observer.placement(), len(rates)
        if is_new or layout != self._layout:
            if any(layer.weight.is_mps for layer in self._observer.layers):
                raise ValueError(NO_MPS)
            self._layout = layout
            self._ranks.device = self._observer.layers[0].weight.device
            self._state.restack(rates)
            self._order_check.weights = [layer.weight for layer in self._state.layers]

    def _prepare_step(self) -> None:
        state, observer = self._state, self._observer
        due = self._settings.is_due("factor_update_freq", state.steps)
        # A frozen layer is wanted too, in case it is thawed before the next backward pass.
        wanted = [layer for layer in observer.layers if due or not state.has_factors(layer)]
        observer.capture.want(wanted, are_all=due)
        observer.recorder.restart(state.steps, self._ranks.rank)
        observer.timer.enabled = False

    def _rewrite(self, batch: BatchStatus, rates: dict[Tensor, Any]) -> None:
        state, timer = self._state, self._observer.timer
        for layer in batch.with_gradient:
            if layer.weight.grad is None:  # Without DDP, a layer may have run only on other ranks.
                layer.weight.grad = torch.zeros_like(layer.weight)
        rewriter = GradientRewriter(
            self._settings,
            state.steps,
            rates,
            self._exchange,
            timer,
            state.in_bfloat16,
            self._multiply,
        )
        measures: dict[str, float] = {}
        with timer.phase("preconditioning"):
            rewriter.rewrite(
                state.stacks, batch.with_gradient, measures if timer.measures_layers else None
            )
        if timer.enabled:
            self._diagnostics = measures | {f"seconds/{n}": s for n, s in timer.seconds.items()}
            self._diagnostics["solver/retries"] = state.solver_retries
            self._diagnostics["solver/failures"] = state.solver_failures
        if state.steps == 0:
            warn_of_coverage(self.report())
            if self._observer.recorder.saw_derivatives:
                warnings.warn(DERIVATIVES, stacklevel=2)
        state.steps += 1

    def _warn_of_unseen(self, nonzero: set[Tensor]) -> None:
        """Warn of layers that have a nonzero gradient but have never given samples."""
        state, by_use = self._state, self._observer.coverage.found_by_use
        unseen = [x for x in state.layers if x.weight in nonzero and not state.has_factors(x)]
        if new := [layer for layer in unseen if layer not in self._unseen and layer not in by_use]:
            self._unseen.update(new)
            names = ", ".join(repr(layer.name) for layer in new)
            warnings.warn(
                f"K-FAC leaves {names} to the optimizer, because the weight {NEVER_CALLED}. "
                "Call the module itself, add it to skip_layers, or use KFACOptimizer.",
                stacklevel=2,
            )

    def request_diagnostics(self) -> None:
        """Measure the next step. Call this before the backward pass. It changes no result."""
        self._observer.timer.start()
        self._diagnostics = {}

    def diagnostics(self) -> dict[str, float]:
        """Return the measurements of the step after the last `request_diagnostics()`."""
        return dict(self._diagnostics)

    def _treatment(self, layer: Layer) -> Treatment:
        coverage = self._observer.coverage
        if not self._state.has_factors(layer):
            if layer in coverage.found_by_use:
                reason = coverage.reasons.get(layer.kind.module, "not its module's weight")
                return Treatment(False, f"{reason}, and no use of it has given samples")
            if layer in self._unseen:
                return Treatment(False, NEVER_CALLED)
        return Treatment(True, layer.describe_factors(), has_rows=True)

    def report(self) -> Report:
        """Report how each layer is preconditioned, or why it is not, and the memory needed."""
        rates, model, state = self._rates(), self._observer.model, self._state
        entries = describe_layers(model, self._observer.coverage, rates, self._treatment)
        covered = {layer for layer in state.layers if self._treatment(layer).preconditioned}
        factor_bytes, decomposition_bytes = state.memory_bytes(covered)
        return Report(
            layers=entries,
            covered_weights=sum(entry.weights for entry in entries if entry.preconditioned),
            trainable_weights=sum(p.numel() for p in model.parameters() if p.requires_grad),
            factor_bytes=factor_bytes,
            decomposition_bytes=decomposition_bytes,
            solver_retries=state.solver_retries,
            solver_failures=state.solver_failures,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values, equal on every rank. It never communicates."""
        return self._state.save()

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the factors and recompute the decompositions. It never communicates."""
        rates = self._rates()
        self._follow_model(rates)
        self._state.load(state, rates)
        self._prepare_step()

    def close(self) -> None:
        """Detach from the model and the optimizer."""
        self._observer.close()
        self._order_check.close()
