"""Everything that `KFAC` keeps between steps. It is held in stacks, and saved layer by layer."""

import math
from collections.abc import Collection, Hashable
from typing import Any

from torch import Tensor

from kfac_train.curvature.layers.kinds import EmbeddingBag
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.observer import Observer
from kfac_train.curvature.stacks import group_alike
from kfac_train.preconditioner.exchange import WorkerExchange
from kfac_train.preconditioner.placement import share_out
from kfac_train.preconditioner.refresh import PendingRefresh
from kfac_train.preconditioner.settings import Settings
from kfac_train.preconditioner.solver import decomposition_shapes
from kfac_train.preconditioner.stack import EMPTY_STATE, FactorStack, LayerStatus

LayerStates = dict[str, dict[str, Any]]


def _fits(state: dict[str, Any], layer: Layer) -> bool:
    return all(f.shape == side.shape for f, side in zip(state["factors"] or (), layer.sides))


class KFACState:
    def __init__(self, observer: Observer, exchange: WorkerExchange, settings: Settings) -> None:
        self._observer, self._exchange, self._settings = observer, exchange, settings
        self.steps = self.solver_retries = self.solver_failures = 0
        self.in_bfloat16 = False
        self.stacks: list[FactorStack] = []
        self._statuses: dict[Layer, LayerStatus] = {}

    @property
    def layers(self) -> list[Layer]:
        """The layers that are being trained, or that have factors from earlier training."""
        return list(self._statuses)

    def has_factors(self, layer: Layer) -> bool:
        return layer in self._statuses and self._statuses[layer].has_factors

    def count_solves(self, refresh: PendingRefresh) -> None:
        self.solver_retries += refresh.retries
        self.solver_failures += refresh.failures

    def _layer_states(self) -> LayerStates:
        return {
            layer.name: stack.layer_state(position)
            for stack in self.stacks
            for position, layer in enumerate(stack.layers)
        }

    def _fit_sides(self) -> None:
        for layer in self._observer.layers:
            layer.fit_sides(self._settings.max_factor_dim, self._settings.max_factor_dim)

    def restack(self, optimized: Collection[Tensor]) -> None:
        """Rebuild the stacks after the model has changed. A resized layer loses its factors."""
        self._fit_sides()
        self._stack(self._layer_states(), optimized, self.steps)

    def _stack_key(self, layer: Layer) -> Hashable:
        """What layers of one shape must also have in common to share a stack.

        A `_foreach_` copy is one kernel only if its tensors agree in strides and type. Weights
        found by their use may never get samples, and would then be dead weight in a stack.
        """
        view = layer.view(layer.weight.detach())
        strides = tuple(stride for stride, size in zip(view.stride(), view.shape) if size > 1)
        bias_dtype = None if layer.bias is None else layer.bias.dtype
        return strides, bias_dtype, layer in self._observer.coverage.found_by_use

    def _stack(self, saved: LayerStates, optimized: Collection[Tensor], steps: int) -> None:
        states = {}
        for layer in self._observer.layers:
            state = saved.get(layer.name, EMPTY_STATE)
            state = state if _fits(state, layer) else EMPTY_STATE
            if state["factors"] or (layer.weight.requires_grad and layer.weight in optimized):
                states[layer] = state
        exchange = self._exchange
        groups = group_alike(states, self._stack_key, exchange.placement.worker_group_count)
        stacks = [FactorStack(layers, self._settings.method) for layers in groups]
        owners = share_out([stack.solve_cost for stack in stacks], exchange.ranks.world_size)
        for stack, owner in zip(stacks, owners):
            stack.inverse_worker = owner
            stack.restore([states[layer] for layer in stack.layers])
            if exchange.holds(owner):
                stack.restore_decomposition(self._settings.damping_at(steps))
        statuses = {x: h for stack in stacks for x, h in zip(stack.layers, stack.statuses)}
        self.stacks, self._statuses = stacks, {layer: statuses[layer] for layer in states}

    def memory_bytes(self, layers: Collection[Layer]) -> tuple[int, int]:
        """The bytes of these layers' factors, and of the decompositions that this rank holds."""
        settings, factors, decompositions = self._settings, 0, 0
        for stack in self.stacks:
            itemsize = stack.dtype.itemsize * sum(layer in layers for layer in stack.layers)
            factors += itemsize * sum(side.numel for side in stack.sides)
            if self._exchange.holds(stack.inverse_worker):
                shapes = decomposition_shapes(stack.sides, settings.method)
                decompositions += itemsize * sum(map(math.prod, shapes))
        # Between decompositions, the factors last decomposed are kept beside the running ones.
        copies = 1 if settings.factor_update_freq == settings.update_freq else 2
        return copies * factors, decompositions

    def save(self) -> dict[str, Any]:
        held, by_use = self._layer_states(), self._observer.coverage.found_by_use
        return {
            "steps": self.steps,
            "solver_retries": self.solver_retries,
            "solver_failures": self.solver_failures,
            "in_bfloat16": self.in_bfloat16,
            "layers": {
                layer.name: held.get(layer.name, dict(EMPTY_STATE))
                for layer in self._observer.layers
                if layer not in by_use or self.has_factors(layer)
            },
        }

    def load(self, state: dict[str, Any], optimized: Collection[Tensor]) -> None:
        """Load a saved state. If it does not fit the model, raise and change nothing."""
        saved, by_use = state["layers"], self._observer.coverage.found_by_use
        # Version 0.2 took an `EmbeddingBag` for a bare matrix, and saw none of its lookups.
        bags = [x for x in self._observer.layers if isinstance(x.kind, EmbeddingBag)]
        fresh = [x.name for x in bags if not _fits(saved.get(x.name, EMPTY_STATE), x)]
        fresh += [x.name for x in bags if x.name not in saved]
        saved = saved | dict.fromkeys(fresh, EMPTY_STATE)
        layers = [x for x in self._observer.layers if x not in by_use or x.name in saved]
        if differing := set(saved) ^ {layer.name for layer in layers}:
            raise ValueError(
                f"The saved K-FAC state and this model differ in layers {sorted(differing)}. "
                "Load it with the same model and skip_layers that it was saved with."
            )
        for layer in layers:
            if not _fits(saved[layer.name], layer):
                found = [tuple(factor.shape) for factor in saved[layer.name]["factors"]]
                raise ValueError(
                    f"The saved factors of layer {layer.name!r} differ in shape: they are {found}, "
                    f"but the layer needs {[side.shape for side in layer.sides]}. Load them with "
                    "the same model and max_factor_dim that they were saved with."
                )
        self._stack(saved, optimized, state["steps"])
        self.steps = state["steps"]
        self.solver_retries = state["solver_retries"]
        self.solver_failures = state["solver_failures"]
        self.in_bfloat16 = state.get("in_bfloat16", False)  # Format 1 lacks this key.
