"""The K-FAC preconditioner: accumulate, refresh, apply."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.preconditioner import settings as defaults
from kfac_train.preconditioner.capture.hooks import Capture
from kfac_train.preconditioner.capture.statistics import RowSampler
from kfac_train.preconditioner.curvature.batching import are_finite
from kfac_train.preconditioner.curvature.solver import Problem, precondition, solve
from kfac_train.preconditioner.curvature.step_control import step_scales
from kfac_train.preconditioner.diagnostics import PhaseTimer, measure_layer
from kfac_train.preconditioner.layers.discovery import discover
from kfac_train.preconditioner.layers.layer import Layer
from kfac_train.preconditioner.parallel.exchange import Exchange
from kfac_train.preconditioner.report import NEVER_CALLED, Report, describe_layers, memory_bytes
from kfac_train.preconditioner.settings import (
    Frequency,
    Method,
    Schedule,
    Settings,
    StepControl,
    Strategy,
)
from kfac_train.preconditioner.wrappers import unwrap

MAX_FAILURES_IN_A_ROW = 5


class KFAC:
    """Rewrites a model's gradients with Kronecker-factored curvature, for any optimizer.

        preconditioner = KFAC(model, optimizer)
        loss.backward()
        preconditioner.step()
        optimizer.step()

    For each layer, A is the mean of a aᵀ over its input rows, and G is N times the sum of g gᵀ
    over the gradients at its output, for a loss that is a mean of N terms. The gradient becomes
    (G ⊗ A + damping)⁻¹ g, at a length set by `step_control`.

    Args:
        model: Plain, compiled or wrapped in DistributedDataParallel.
        optimizer: Read for its parameters and live learning rates.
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
        max_rows: Rows sampled from each call of a layer for a factor update; `None` uses all.
        max_factor_dim: A wider side is block-diagonal, or diagonal past eight blocks.
        skip_layers: Regular expressions searched for in module names and class names.
        grad_scaler: The scaler of the loss. Unscale the gradients before `step`.
        strategy: "comm-opt" (the default), "mem-opt" or "hybrid-opt".
        grad_worker_fraction: The share of ranks that hold each decomposition; selects "hybrid-opt".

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
        self._coverage = discover(model, skip_layers or (), max_factor_dim)
        self._model = unwrap(model)
        self._optimizer = optimizer
        self._layers = self._coverage.layers
        rates = self._rates()
        if not any(parameter in rates for parameter in self._model.parameters()):
            raise ValueError("the optimizer holds none of this model's parameters")
        self._exchange = Exchange(model, self._layers, self._settings)
        self._timer = PhaseTimer()
        self._sampler = RowSampler(max_rows)
        self._capture = Capture(
            self._model, self._coverage, self._sampler, self._timer, grad_scaler
        )
        self._detach = weakref.finalize(self, self._capture.close)
        self._steps = 0
        self._solver_retries = 0
        self._solver_failures = 0
        self._unseen: set[Layer] = set()
        self._diagnostics: dict[str, float] = {}
        self._prepare_step()

    @property
    def steps(self) -> int:
        """Steps taken, not counting skipped ones."""
        return self._steps

    @torch.no_grad()
    def step(self, num_terms: float | None = None) -> bool:
        """Rewrite `.grad`. With a process group, every rank must call it.

        Args:
            num_terms: How many terms this rank's loss is the mean of. By default, the examples
                back-propagated since the last step.

        Returns:
            `False` after a non-finite batch. The gradients are then `None`, and nothing else
            has changed.
        """
        if not self._detach.alive:
            raise RuntimeError("this KFAC has been closed")
        if num_terms is not None and not num_terms >= 0:
            raise ValueError(f"num_terms must not be negative, but is {num_terms}")
        rates = self._rates()
        with torch.autocast(self._layers[0].weight.device.type, enabled=False):
            finite, terms, rows = self._agree(num_terms, rates)
            if finite:
                with self._timer.phase("factors"):
                    self._update_factors(terms, rows)
                with self._timer.phase("decomposition"):
                    self._refresh()
                self._apply(list(rows), rates)
                self._steps += 1
            else:
                for parameter in (*rates, *self._model.parameters()):
                    parameter.grad = None
        self._prepare_step()
        return finite

    def _rates(self) -> dict[Tensor, float]:
        groups = self._optimizer.param_groups
        return {p: group.get("lr", 1.0) for group in groups for p in group["params"]}

    def _prepare_step(self) -> None:
        due = self._settings.is_due("factor_update_freq", self._steps)
        self._capture.restart(layer for layer in self._layers if due or layer.factors is None)
        self._sampler.reseed(self._steps, self._exchange.rank)
        self._timer.enabled = False

    def _agree(
        self, num_terms: float | None, rates: dict[Tensor, float]
    ) -> tuple[bool, float, dict[Layer, float]]:
        """Learn, in one collective and one host synchronisation, what every rank has seen.

        Returns whether all is finite, the number of terms, and the new rows of each layer that
        has a gradient.
        """
        statistics = self._capture.statistics.values()
        checked = [p.grad for p in rates if p.grad is not None]
        checked += [factor for s in statistics for factor in s.sums or ()]
        terms, *by_layer, total = self._exchange.sum_numbers(
            [
                self._capture.examples() if num_terms is None else float(num_terms),
                *(s.rows for s in statistics),
                *(layer.weight.grad is not None for layer in self._layers),
            ],
            on_device=are_finite(checked).logical_not().sum(),
        )
        rows = {}
        for layer, count, has_gradient in zip(self._layers, by_layer, by_layer[len(statistics) :]):
            if has_gradient and layer.weight in rates:
                rows[layer] = count
                if layer.weight.grad is None:  # Only another rank ran it, and there is no DDP.
                    layer.weight.grad = torch.zeros_like(layer.weight)
        return total == 0, terms, rows

    def _update_factors(self, terms: float, rows: dict[Layer, float]) -> None:
        fresh = {
            layer: self._capture.statistics[layer].sums_or_zeros() for layer in rows if rows[layer]
        }
        self._exchange.sum_factors([factor for pair in fresh.values() for factor in pair])
        for layer, sums in fresh.items():
            sums.inputs.div_(rows[layer])
            # The whole job's loss is the mean of the ranks' losses, so each g is that much less.
            sums.outputs.mul_(terms / self._exchange.world_size**2)
            layer.blend_factors(sums, self._settings.at("factor_decay", self._steps))

    def _refresh(self) -> None:
        """Decompose the factors that have changed, if it is time or a layer has none yet."""
        due = self._settings.is_due("update_freq", self._steps)
        damping = self._settings.damping_at(self._steps)
        problems = [
            Problem(layer, layer.factors, damping)
            for layer in self._layers
            if layer.factors is not None
            and (due or layer.solved_factors is None)
            and (layer.factors is not layer.solved_factors or damping != layer.solved_damping)
        ]
        if not problems:
            return
        exchange = self._exchange
        mine = [p for p in problems if exchange.placement.solver_rank[p.layer] == exchange.rank]
        retried, failed = dict.fromkeys(self._layers, False), dict.fromkeys(self._layers, False)
        for problem, solution in zip(mine, solve(mine, self._settings.method)):
            retried[problem.layer] = solution.retried
            failed[problem.layer] = solution.decomposition is None
            problem.layer.decomposition = solution.decomposition or problem.layer.decomposition
        retries, *failures = exchange.sum_numbers(
            [sum(retried.values()), *(failed[problem.layer] for problem in problems)]
        )
        self._solver_retries += int(retries)
        self._solver_failures += int(sum(failures))
        solved = []
        for (layer, factors, _), failure in zip(problems, failures):
            layer.failures_in_a_row = layer.failures_in_a_row + 1 if failure else 0
            if not failure:
                layer.solved_factors, layer.solved_damping = factors, damping
                solved.append(layer)
            elif layer.failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
                raise torch.linalg.LinAlgError(
                    f"K-FAC could not decompose the factors of layer {layer.name!r} "
                    f"{layer.failures_in_a_row} times in a row: raise the damping, or skip it"
                )
        exchange.share_decompositions(solved, self._settings.method)

    def _apply(self, layers: list[Layer], rates: dict[Tensor, float]) -> None:
        self._warn_of_unseen(layers)
        gradients = {layer: layer.read_gradient() for layer in layers if layer.solved_factors}
        damping = self._settings.damping_at(self._steps)
        with self._timer.phase("preconditioning"):
            held = {layer: g for layer, g in gradients.items() if self._holds(layer)}
            solved = precondition(held, self._settings.method, damping)
            directions = {
                layer: solved[layer] if layer in solved else layer.empty(gradient.shape)
                for layer, gradient in gradients.items()
            }
            self._exchange.share_directions(directions)
            scales = step_scales(self._settings, self._steps, gradients, directions, rates)
        if self._timer.enabled:
            self._measure(gradients, directions, scales)
        for layer, direction in directions.items():
            layer.write_gradient(direction, scales[layer])

    def _holds(self, layer: Layer) -> bool:
        return self._exchange.placement.holds(self._exchange.rank, layer)

    def _warn_of_unseen(self, layers: list[Layer]) -> None:
        self._unseen = {layer for layer in self._unseen if layer.factors is None}
        new = [layer for layer in layers if layer.factors is None and layer not in self._unseen]
        # An idle layer can have a gradient of zeros, which is no cause for a warning.
        new = [layer for layer in new if layer.read_gradient().any()]
        if new:
            self._unseen.update(new)
            names = ", ".join(repr(layer.name) for layer in new)
            warnings.warn(f"K-FAC leaves {names} to the optimizer: {NEVER_CALLED}", stacklevel=5)

    def _measure(
        self,
        gradients: dict[Layer, Tensor],
        directions: dict[Layer, Tensor],
        scales: dict[Layer, Tensor],
    ) -> None:
        self._diagnostics = {f"seconds/{name}": s for name, s in self._timer.seconds.items()}
        self._diagnostics["solver/retries"] = self._solver_retries
        self._diagnostics["solver/failures"] = self._solver_failures
        for layer, scale in scales.items():
            self._diagnostics |= measure_layer(layer, gradients[layer], directions[layer], scale)
            if self._settings.step_control == "kl":
                self._diagnostics["clip_scale"] = scale.item()

    def request_diagnostics(self) -> None:
        """Measure the coming step. Call it before the backward pass; it changes no result."""
        self._timer.enabled = True
        self._timer.seconds.clear()
        self._diagnostics = {}

    def diagnostics(self) -> dict[str, float]:
        """Angles, conditions, scales, solver counts and times of the step last asked about."""
        return dict(self._diagnostics)

    def report(self) -> Report:
        """Each layer's treatment, or the reason it is left to the optimizer, and memory."""
        rates = self._rates()
        rows = describe_layers(self._model, self._coverage, rates, self._unseen)
        memory = {
            layer: memory_bytes(layer, self._settings.method)
            for layer in self._layers
            if layer.weight.requires_grad and layer.weight in rates
        }
        # Between decompositions, the factors last decomposed are kept beside the running ones.
        copies = 1 if self._settings.factor_update_freq == self._settings.update_freq else 2
        return Report(
            layers=rows,
            covered_weights=sum(row.weights for row in rows if row.preconditioned),
            trainable_weights=sum(p.numel() for p in self._model.parameters() if p.requires_grad),
            factor_bytes=copies * sum(factors for factors, _ in memory.values()),
            decomposition_bytes=sum(m[1] for layer, m in memory.items() if self._holds(layer)),
            solver_retries=self._solver_retries,
            solver_failures=self._solver_failures,
        )

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, the same on every rank. It never communicates."""
        return {
            "steps": self._steps,
            "solver_retries": self._solver_retries,
            "solver_failures": self._solver_failures,
            "layers": {layer.name: layer.state_dict() for layer in self._layers},
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the factors and recompute the decompositions. It never communicates."""
        if differing := set(state["layers"]) ^ {layer.name for layer in self._layers}:
            raise ValueError(
                f"the saved K-FAC state and this model differ in layers {sorted(differing)}: "
                "the model or skip_layers differs"
            )
        for layer in self._layers:
            layer.check_state(state["layers"][layer.name])
        problems = []
        for layer in self._layers:
            layer.load_state_dict(state["layers"][layer.name])
            if layer.solved_factors and layer.solved_damping and self._holds(layer):
                damping = self._settings.damping_at(state["steps"])
                if damping.relative == layer.solved_damping.relative:
                    damping = layer.solved_damping
                problems.append(Problem(layer, layer.solved_factors, damping))
        for (layer, _, _), solution in zip(problems, solve(problems, self._settings.method)):
            if solution.decomposition is None:
                raise ValueError(f"the saved factors of layer {layer.name!r} cannot be decomposed")
            layer.decomposition = solution.decomposition
        self._steps = state["steps"]
        self._solver_retries = state["solver_retries"]
        self._solver_failures = state["solver_failures"]
        self._prepare_step()

    def close(self) -> None:
        """Detach from the model."""
        self._detach()
