"""Replaces each `.grad` by the preconditioned gradient, one stack of layers at a time."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.batching import sent_to
from kfac_train.curvature.diagnostics import PhaseTimer, measure_layer
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.stacks import gather, scatter
from kfac_train.preconditioner import step_control
from kfac_train.preconditioner.exchange import WorkerExchange
from kfac_train.preconditioner.settings import Settings
from kfac_train.preconditioner.solver import precondition
from kfac_train.preconditioner.stack import FactorStack

# With less damping, inverses are so ill-conditioned that bfloat16 would lose the direction.
MIN_DAMPING_FOR_BFLOAT16 = 0.25


class StackedGradients:
    """Reads a stack's `.grad`s as (layers, groups, outputs, inputs), and writes them back."""

    def __init__(self, stack: FactorStack, ready: Sequence[bool]) -> None:
        self.stack, self.ready = stack, ready
        self.columns: Tensor | None = None  # The token ids of a sparse embedding gradient.
        self._weights = [self._view(x) if flag else None for x, flag in zip(stack.layers, ready)]
        self._biases = [
            layer.kind.bias_view(layer.bias.grad).unflatten(0, (layer.groups, -1))
            if flag and layer.bias is not None and layer.bias.grad is not None
            else None
            for layer, flag in zip(stack.layers, ready)
        ]
        self.has_bias = stack.layers[0].bias is not None

    def _view(self, layer: Layer) -> Tensor:
        grad = layer.weight.grad
        assert grad is not None
        if grad.is_sparse and layer.is_embedding:
            grad = layer.weight.grad = grad.coalesce()
            self.columns, grad = grad.indices()[0], grad.values()
        elif grad.is_sparse:
            grad = layer.weight.grad = grad.to_dense()
        return layer.view(grad)

    def read(self) -> Tensor:
        """Stack the gradients, with the bias as a last column. The result may alias `.grad`."""
        matrices = gather(self._weights, self.stack.dtype).flatten(3)
        if not self.has_bias:
            return matrices
        if any(bias is not None for bias in self._biases):
            column = gather(self._biases, self.stack.dtype)
        else:
            column = matrices.new_zeros(matrices.shape[:3])
        # Concatenating along the outermost axis in memory avoids a transposing copy.
        if matrices.stride(3) > matrices.stride(2):
            return torch.cat([matrices.mT, column[:, :, None]], dim=2).mT
        return torch.cat([matrices, column[..., None]], dim=3)

    def write(self, directions: Tensor, scales: Tensor) -> None:
        if self.has_bias:
            scatter(self._biases, directions[..., -1], scales)
            directions = directions[..., :-1]
        scatter(self._weights, directions, scales)


@dataclass
class _Preconditioned:
    source: StackedGradients
    gradients: Tensor
    directions: Tensor


class GradientRewriter:
    """Preconditions and scales the gradients of one step."""

    def __init__(
        self,
        settings: Settings,
        step: int,
        rates: Mapping[Tensor, Any],
        exchange: WorkerExchange,
        timer: PhaseTimer,
        in_bfloat16: bool,
        multiply: Callable[..., Tensor] = precondition,
    ) -> None:
        self._settings, self._step, self._rates, self._exchange = settings, step, rates, exchange
        self._damping = damping = settings.damping_at(step)
        is_well_damped = damping.relative and damping.value >= MIN_DAMPING_FOR_BFLOAT16
        self._in_bfloat16 = in_bfloat16 and is_well_damped
        self._timer, self._multiply = timer, multiply

    def rewrite(
        self,
        stacks: Sequence[FactorStack],
        with_gradient: Collection[Layer],
        measures: dict[str, float] | None,
    ) -> None:
        """Rewrite `.grad` in source. If `measures` is given, add diagnostics to it."""
        sources = []
        for stack in stacks:
            pairs = zip(stack.layers, stack.statuses)
            ready = [x in with_gradient and bool(status.solved_damping) for x, status in pairs]
            sources += [StackedGradients(stack, ready)] if any(ready) else []
        # `map` is lazy, so only one stack's temporaries are alive unless all are needed at once.
        results: Iterable[_Preconditioned] = map(self._solve, sources)
        if self._exchange.placement.worker_group_count > 1:
            results = list(results)
            self._exchange.share_directions(
                [(result.source.stack.inverse_worker, result.directions) for result in results]
            )
        clip = None
        if self._settings.step_control == "kl" and sources:
            results = list(results)
            clip = self._kl_scale(results)
            if measures is not None:
                measures["clip_scale"] = clip.item()
        for result in results:
            scales = self._scales(result, clip)
            if measures is not None:
                with self._timer.pause("preconditioning"):
                    measures |= self._measure(result, scales)
            result.source.write(result.directions, scales)

    def _solve(self, source: StackedGradients) -> _Preconditioned:
        stack, gradients = source.stack, source.read()
        if not self._exchange.holds(stack.inverse_worker):
            return _Preconditioned(source, gradients, gradients.new_empty(gradients.shape))
        decomposition = list(stack.decomposition or ())
        multiply = self._multiply
        if source.columns is not None:
            half, multiply = len(decomposition) // 2, precondition
            decomposition[:half] = [part[:, source.columns] for part in decomposition[:half]]
        is_absolute = stack.method == "eigen" and not self._damping.relative
        damping = stack.vector([self._damping.value]) if is_absolute else None
        dtype = torch.bfloat16 if self._in_bfloat16 else stack.dtype
        directions = multiply(gradients.flatten(0, 1), decomposition, damping, dtype)
        if self._exchange.placement.worker_group_count > 1:
            # Receivers get a contiguous copy, and every rank must sum its norm in the same order.
            directions = directions.contiguous()
        return _Preconditioned(source, gradients, directions.unflatten(0, gradients.shape[:2]))

    def _scales(self, result: _Preconditioned, clip: Tensor | None) -> Tensor:
        control, first = self._settings.step_control, result.source.stack.layers[0]
        gradients, directions = result.gradients, result.directions
        if clip is not None:
            return clip.to(directions).expand(len(directions))
        if control == "none":
            return directions.new_ones(len(directions))
        if control == "graft":
            scales = step_control.graft_scales(gradients, directions)
        elif first.is_embedding:
            scales = step_control.embedding_scales(gradients, directions, first.shorter_side)
        else:
            scales = step_control.fixed_scales(directions, first.shorter_side)
        return scales * self._settings.at("step_size", self._step)

    def _kl_scale(self, results: Sequence[_Preconditioned]) -> Tensor:
        changes = []
        for result in results:
            stack = result.source.stack
            weights = self._rate_vector(stack, [layer.weight for layer in stack.layers])
            biases = None
            if result.source.has_bias:
                biases = self._rate_vector(stack, [layer.bias for layer in stack.layers])
            change = step_control.kl_change(result.gradients, result.directions, weights, biases)
            changes.append(change.to(results[0].directions.device))
        total = torch.stack(changes).sum().abs()
        return (self._settings.at("kl_clip", self._step) / total).sqrt().clamp_max(1)

    def _rate_vector(self, stack: FactorStack, parameters: Sequence[Any]) -> Tensor:
        rates = [self._rates.get(parameter, 0.0) for parameter in parameters]
        if not any(isinstance(rate, Tensor) for rate in rates):
            return stack.vector(rates)
        on_device = {
            id(rate): sent_to(torch.as_tensor(rate, dtype=stack.dtype), stack.device)
            for rate in {id(rate): rate for rate in rates}.values()
        }
        return torch.stack([on_device[id(rate)].view(()) for rate in rates])

    def _measure(self, result: _Preconditioned, scales: Tensor) -> dict[str, float]:
        stack = result.source.stack
        measures: dict[str, float] = {}
        assert stack.solved_factors is not None
        shifts = stack.shifts(stack.solved_factors, stack.solved_dampings(self._damping), "inverse")
        for i, layer in enumerate(stack.layers):
            if result.source.ready[i]:
                own = ([stack.part(t, i) for t in pair] for pair in (stack.solved_factors, shifts))
                measures |= measure_layer(
                    layer.name, result.gradients[i], result.directions[i], scales[i], *own
                )
        return measures
