"""Deciding which backward passes count, and keeping each layer's statistics."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kfac_train.curvature.capture.inputs import examples_first
from kfac_train.curvature.capture.statistics import Place, Sampler, Statistics
from kfac_train.curvature.diagnostics import PhaseTimer
from kfac_train.curvature.layers.bags import unpacked
from kfac_train.curvature.layers.kinds import Convolution, LayerKind, TransposedLinear
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.shards import local

# Sources of samples, best first. A tied embedding's lookups count only if its head is never called.
MODULE_CALL, USE, UNUSUAL_USE = range(3)
# This is added to the source under `autograd.grad`. Beside `backward` that is only a probe, but
# some loops train by it alone.
PROBE = 3
# Samples are gathered this many numbers at a time, so that memory does not follow the batch.
CHUNK_ELEMENTS = 1 << 23


def _pass_penalty(weight: Tensor) -> int | None:
    """Return what this pass adds to a source, or `None` if it is for input gradients alone."""
    try:
        node = torch.autograd.graph.get_gradient_edge(weight).node
        return 0 if torch._C._will_engine_execute_node(node) else None
    except RuntimeError:  # autograd.grad was asked for this very weight.
        return PROBE if weight.requires_grad else None
    except AttributeError:  # A compiled graph hides the answer.
        return 0


class Recorder:
    """The statistics of a model's layers since the last step."""

    keeps_samples = False

    def __init__(
        self,
        layers: Sequence[Layer],
        max_rows: int | None,
        timer: PhaseTimer,
        grad_scaler: torch.amp.GradScaler | None,
    ) -> None:
        self.statistics = {layer: Statistics(layer) for layer in layers}
        # There are two, so that a module's samples do not depend on what else is watched.
        self.sampler, self.use_sampler = Sampler(max_rows), Sampler(max_rows)
        self.timer = timer
        self.batch: Tensor | None = None  # The mark of the latest forward pass.
        # If it is set, a forward pass's data waits in `inputs` until a backward pass counts.
        self.hash_inputs: Callable[[list[Tensor], Tensor, int], Sequence[Tensor]] | None = None
        self.step = 0
        self.inputs: list[Tensor] = []
        # They came before `zero_grad`, so any further forward pass replaces them.
        self.are_inputs_old = False
        # The model's inputs have been seen to have their examples on the second axis.
        self.is_sequence_first = False
        # A pass for input gradients kept its graph, so the loss may be of those gradients.
        self.saw_derivatives = False
        self._grad_scaler = grad_scaler
        self._holders = {
            layer: (module._parameters, name)
            for layer in layers
            for module in layer.kind.module.modules()
            for name, parameter in module._parameters.items()
            if parameter is layer.weight
        }

    def restart(self, step: int, rank: int) -> None:
        self.batch, self.inputs, self.step = None, [], step
        self.sampler.reseed(step, rank)
        self.use_sampler.reseed(step, rank)
        for statistics in self.statistics.values():
            if statistics.packed is not None or statistics.samples_offered:
                statistics.clear()

    def note_inputs_of_part(self, data: list[Tensor]) -> None:
        """The first part's data counts, and so do the ids that later parts are given.

        An example of a recommender is a user and an item. Either alone would repeat on any data.
        """
        if self.are_inputs_old or not self.inputs:
            self.inputs, self.are_inputs_old = data, False
        else:
            known, examples = set(map(id, self.inputs)), len(self.inputs[0])
            ids = [own for own in data if not own.is_floating_point() and len(own) == examples]
            self.inputs += [own for own in ids if id(own) not in known]

    def hashes(self, grad: Tensor) -> list[Sequence[Tensor]]:
        """Those of the waiting inputs, if any. `grad` is at the last layer's output."""
        if not (self.hash_inputs and self.inputs):
            return []
        inputs = examples_first(self.inputs, grad, self.is_sequence_first)
        return [self.hash_inputs(inputs, grad, self.step)]

    def live_weight(self, layer: Layer) -> Tensor:
        """The parameter that the module holds now. Under sharding it is the gathered one."""
        parameters, name = self._holders.get(layer, ({}, ""))
        found = parameters.get(name)
        return found if isinstance(found, torch.nn.Parameter) else layer.weight

    def examples(self) -> int:
        """Count the examples since the last step, at a layer if the model was never called."""
        held = [s for s in self.statistics.values() if s.packed is not None]
        held = [s for s in held if s.source < PROBE] or held
        batches = {key: mark for statistics in held for key, mark in statistics.batches.items()}
        return sum(map(len, batches.values())) or next((s.examples for s in held), 0)

    def unscaled(self, gradients: Tensor) -> Tensor:
        if not self._grad_scaler:
            return gradients
        # Unlike get_scale(), this leaves the scale on the device.
        scale = self._grad_scaler.scale(torch.ones((), device=gradients.device))
        return gradients.to(torch.promote_types(gradients.dtype, torch.float32)) / scale

    def begin(
        self,
        layer: Layer,
        weight: Tensor,
        source: int,
        batch: Tensor | None,
        grad: Tensor,
        samples: float,
        examples: int,
    ) -> Statistics | None:
        """Return the statistics that one call's samples go to, if they count."""
        penalty = _pass_penalty(weight)
        self.saw_derivatives |= penalty is None and grad.requires_grad
        if penalty is None or not samples or local(weight).shape != layer.weight_shape:
            return None
        statistics, backward_pass = self.statistics[layer], torch._C._current_graph_task_id()
        # The gradient of an earlier pass was thrown away, as when a scaler skips a step.
        discarded = weight.grad is None and layer.weight.grad is None
        if discarded and statistics.backward_pass != backward_pass and statistics.source < PROBE:
            statistics.clear()
        if not statistics.accepts(source + penalty):
            return None
        statistics.hashes += self.hashes(grad)
        self.inputs = []
        statistics.backward_pass = backward_pass
        statistics.samples_offered += samples
        statistics.examples += examples
        statistics.saw_bfloat16 |= grad.dtype == torch.bfloat16
        if batch is not None:
            statistics.batches[batch.data_ptr()] = batch
        return statistics

    def record_bags(
        self, layers: Sequence[Layer], lookups: Tensor, grad: Tensor, batch: Tensor | None = None
    ) -> None:
        """Record one call of an `EmbeddingBag`, from what `bag_lookups` gave."""
        layer, total = layers[0], lookups.shape[1]
        weight = self.live_weight(layer)
        if statistics := self.begin(layer, weight, MODULE_CALL, batch, grad, total, len(grad)):
            with self.timer.phase("statistics"):
                tokens, *bags = unpacked(lookups)
                index = self.sampler.pick(total, grad.device)
                statistics.add_lookup(tokens, self.unscaled(grad), index, None, False, bags)

    def record_call(
        self, layers: Sequence[Layer], inputs: Tensor, grad: Tensor, batch: Tensor | None = None
    ) -> None:
        """Record one call of a module for each piece of its weight, from some of its samples."""
        first = layers[0]
        total, weight = first.kind.count_rows(grad), self.live_weight(first)
        examples = len(inputs) if inputs.ndim > (0 if first.is_embedding else 1) else 1
        begun = [self.begin(x, weight, MODULE_CALL, batch, grad, total, examples) for x in layers]
        if not (targets := [statistics for statistics in begun if statistics]):
            return
        with self.timer.phase("statistics"):
            inputs = inputs.to(grad.device)
            if first.is_embedding:
                index = self.sampler.pick(total, grad.device)
                gradients = self.unscaled(grad.reshape(total, -1))
                padding_idx = first.kind.module.padding_idx
                targets[0].add_lookup(inputs.flatten(), gradients, index, padding_idx, False)
                return
            in_sequence = grad.ndim > 2 and not isinstance(first.kind, Convolution)
            for picked, gradients, share in self._samples(layers, inputs, grad, total):
                for statistics in targets:
                    piece = statistics.layer.piece
                    own = self.unscaled(gradients if piece is None else gradients[:, :, piece])
                    statistics.add_samples(picked, own, share, in_sequence, Place())

    def _samples(
        self, layers: Sequence[Layer], inputs: Tensor, grad: Tensor, total: int
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Inputs and gradients as (groups, samples, features), and how many each stands for."""
        first = layers[0]
        kind, widest = first.kind, first.groups * max(first.inputs, first.outputs * len(layers))
        at_once = max(1, CHUNK_ELEMENTS // widest)
        is_linear = type(kind) in (LayerKind, TransposedLinear) and inputs.layout == torch.strided
        if is_linear and total <= at_once and self.sampler.takes_all(total):
            yield inputs.reshape(1, total, -1), grad.reshape(1, total, -1), 1.0
            return
        index = self.sampler.pick(total, grad.device)
        for chunk in index.split(at_once) if len(index) > at_once else [index]:
            shape = len(chunk), first.groups, -1
            picked = kind.input_rows(inputs, grad, chunk).reshape(shape).transpose(0, 1)
            gradients = kind.output_rows(inputs, grad, chunk).reshape(shape).transpose(0, 1)
            yield picked, gradients, total / len(index)
