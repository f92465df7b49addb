"""A model's layers as the optimizer sees them, and the hooks that measure a batch."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from kfac_train.curvature.capture.recorder import Recorder
from kfac_train.curvature.capture.variances import has_loose_vectors
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.observer import Observer
from kfac_train.curvature.ranks import group_of
from kfac_train.curvature.shards import is_sharded
from kfac_train.optimizer.examples import hashes_and_probes
from kfac_train.optimizer.games import Opponents
from kfac_train.optimizer.guard import BufferGuard
from kfac_train.optimizer.modules import as_one_module, find_models
from kfac_train.optimizer.outputs import OutputMeter
from kfac_train.optimizer.ranks import refuse_other_parallelism

Groups = Sequence[dict[str, Any]]


class OptimizerSettings(NamedTuple):
    """The keywords of `KFACOptimizer` that hold for all parameter groups."""

    total_steps: int | None
    update_freq: int | None
    full_rank: bool
    curvature: bool
    max_rows: int | None
    max_factor_dim: int
    skip_layers: list[str]
    cuda_graph: bool | None


class WatchedList(list[Tensor]):
    """A group's parameters, with a callback for when one is replaced.

    accelerate replaces them just before it shards a model, so that the whole weights can be freed.
    """

    def __init__(self, parameters: list[Tensor], on_change: Callable[[], None]) -> None:
        super().__init__(parameters)
        self._on_change = weakref.WeakMethod(on_change)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        if on_change := self._on_change():
            on_change()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (), None, iter(self)


def _close(meter: "weakref.ref[OutputMeter]") -> None:
    if (alive := meter()) is not None:
        alive.close()


def _have_gradients(recorder: Recorder, layers: Collection[Layer]) -> bool:
    return any(
        layer.weight.grad is not None or recorder.live_weight(layer).grad is not None
        for layer in layers
    )


class Attachment:
    """It lasts until it is closed or dropped, and for as long as the parameters stay the same."""

    def __init__(
        self, model: nn.Module | None, groups: Groups, settings: OptimizerSettings
    ) -> None:
        names = {
            parameter: name or f"group {number}, parameter {index}"
            for number, group in enumerate(groups)
            for index, parameter in enumerate(group["params"])
            for name in (group["param_names"][index] if "param_names" in group else "",)
        }
        self.models = find_models(model, list(names))
        for found in self.models:
            refuse_other_parallelism(found)
        self.process_group = next(filter(None, map(group_of, self.models)), None)
        held = {parameter for found in self.models for parameter in found.parameters()}
        self.bare = {parameter: name for parameter, name in names.items() if parameter not in held}
        self.has_only_flat_parameters = bool(names) and all(
            p in self.bare and p.ndim == 1 for p in names
        )
        whole = as_one_module(self.models, self.bare)
        self.is_sharded = any(map(is_sharded, names))
        self.observer = Observer(
            whole,
            settings.skip_layers,
            settings.max_rows,
            split_fused=True,
            is_sharded=self.is_sharded,
        )
        self.model, self.statistics = self.observer.model, self.observer.recorder.statistics
        in_model = {p: name for name, p in self.model.named_parameters() if p in names}
        self.names = names | in_model | self.bare
        self.layers: dict[Tensor, list[Layer]] = defaultdict(list)
        for layer in self.observer.layers:
            self.layers[layer.weight].append(layer)
        self.own_layers = [layer for layer in self.observer.layers if layer.weight in names]
        # The hooks must not refer to `self`, or the model would keep a dropped optimizer attached.
        have_gradients = partial(_have_gradients, self.observer.recorder, self.own_layers)
        self._opponents = Opponents(self.model, names)
        is_loose = has_loose_vectors(self.model) or bool(self.bare)
        self.outputs = OutputMeter(self.observer.capture, have_gradients, self._opponents, is_loose)
        self._remove_hooks = weakref.finalize(self, _close, weakref.ref(self.outputs))
        self.observer.recorder.hash_inputs = hashes_and_probes
        self.buffers = BufferGuard(self.model)
        # Whether the hooks are measuring the batch of the coming step.
        self.is_measuring = False
        self.measured_layers: set[Layer] = set()
        self.seen_by_hooks: set[Layer] = set()
        self.has_measured = False
        # It is false for a pipeline's stages but the last, from the first step on.
        self.sees_output = True
        self._step = 0

    def measure(self, layers: Collection[Layer], step: int, with_hooks: bool) -> None:
        """Make the coming step a refresh of these layers. Without curvature, it needs no hooks."""
        self.is_measuring, self.measured_layers = bool(layers), set(layers)
        self.observer.capture.want(layers if with_hooks else (), are_all=True)
        self._step = step
        self._opponents.restart()
        self._restart()

    def forget_gradients(self) -> None:
        """A forward pass may have run already, so its examples are kept for the backward pass."""
        recorder = self.observer.recorder
        inputs = recorder.inputs
        self._opponents.note_thrown_away()
        self._restart()
        recorder.inputs, recorder.are_inputs_old = inputs, True

    def _restart(self) -> None:
        has_job = dist.is_available() and dist.is_initialized()
        self.observer.recorder.restart(self._step, dist.get_rank() if has_job else 0)
        self.outputs.restart()

    def close(self) -> None:
        self.observer.close()
        self._remove_hooks()
