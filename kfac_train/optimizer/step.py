"""One step of `KFACOptimizer`: size, gather, refresh, direction, apply. It never waits for the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.diagnostics import measure_layer
from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer import refresh, schedule, step_size
from kfac_train.optimizer.apply import apply_steps
from kfac_train.optimizer.attachment import Attachment
from kfac_train.optimizer.distributor import ReplicaDistributor
from kfac_train.optimizer.factors import Tensors
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, Piece
from kfac_train.optimizer.rules import adamw
from kfac_train.optimizer.stacks import WeightStack
from kfac_train.optimizer.state import States
from kfac_train.optimizer.step_size import SCALES, GroupSize
from kfac_train.optimizer.tensors import local

# Without a named rate, `eps` is meant for a gradient of this root mean square, and scales with it.
USUAL_GRADIENT = 1e-3


class Step:
    def __init__(
        self,
        attachment: Attachment,
        layout: Layout,
        groups: Sequence[dict[str, Any]],
        states: States,
        sizes: Sequence[GroupSize],
        skip: Tensor,
        direction: Callable[..., tuple[Tensor, Tensors]],
    ) -> None:
        """Nothing changes if `skip` is 1. `direction` calls a rule, and may be compiled."""
        self._attachment, self._layout, self._groups = attachment, layout, groups
        self._states, self._sizes, self._skip, self._direction = states, sizes, skip, direction
        self._timer = attachment.observer.timer
        self._output: Tensor | None = None
        self._new_scales: dict[WeightStack, Tensor] = {}
        self.diagnostics: dict[str, float] = {}

    def step_matrices(self, is_refresh: bool, ranks: Ranks | None) -> None:
        """A refresh first sums the batch's statistics over `ranks`."""
        if is_refresh:
            self._output = self._sum_statistics(ranks)
        changed = [FACTORS, MOMENTS] if is_refresh else [MOMENTS]
        for distributor, all_stacks in self._layout.stacks():
            stacks = [stack for own in all_stacks if (stack := own.with_gradients())]
            for stack in stacks:
                stack.advance_momentum(
                    self._states, self._beta(stack, 0), self._skip.to(stack.device)
                )
            results = distributor.run(stacks, self._gather, self._compute, ["momentum", *changed])
            for stack, result in results:
                for name in changed:
                    stack.store(self._states, name, result[name])
                if self._timer.measures_layers and isinstance(distributor, ReplicaDistributor):
                    own = self._gather(stack)  # Another rank may have computed this stack.
                    for number, piece in enumerate(stack.pieces):
                        roots = {axis: f.read(own[FACTORS]) for axis, f in piece.factors.items()}
                        gradient, direction = map(piece.read, (own["gradient"], result["momentum"]))
                        self._diagnose(stack, number, piece, gradient, direction, roots)
                self._apply(stack, result["momentum"])
            if is_refresh and stacks:
                self._store_scales(stacks, distributor.summed)

    def _gather(self, stack: WeightStack) -> Tensors:
        return stack.gather(
            self._states, self._beta(stack, 0), with_weights=self._output is not None
        )

    def _compute(self, stack: WeightStack, tensors: Tensors) -> Tensors:
        """On whole weights, at the stack's owner. The direction takes the place of "momentum"."""
        beta2 = torch.full((), self._beta(stack, 1), dtype=stack.state_dtype, device=stack.device)
        measures = []
        for number, piece in enumerate(stack.pieces):
            gradient, momentum = piece.read(tensors["gradient"]), piece.read(tensors["momentum"])
            live = piece.rule.live(gradient)
            # An idle matrix, such as an expert that no token chose, keeps its factors and moments.
            is_active = live.neurons.amax((1, 2), keepdim=True) > self._skip.to(stack.device)
            if self._output is not None and piece.factors:
                with self._timer.phase("decomposition"):
                    statistics = [
                        self._attachment.statistics[m.layers[number]] for m in stack.members
                    ]
                    traces = refresh.refresh_factors(
                        piece,
                        statistics,
                        tensors[FACTORS],
                        gradient,
                        is_active,
                        stack.product_dtype,
                    )
            signal = None
            if self._output is not None:
                previous = momentum - (1 - self._beta(stack, 0) ** 2) * gradient
                signal = torch.cosine_similarity(
                    previous.flatten(1).float(), gradient.flatten(1).float(), eps=1e-30
                )
            roots = {axis: own.read(tensors[FACTORS]) for axis, own in piece.factors.items()}
            with self._timer.phase("preconditioning"):
                direction, moments = self._direction(
                    piece.rule,
                    momentum,
                    live,
                    roots,
                    piece.moments.read(tensors[MOMENTS]),
                    beta2,
                )
            piece.moments.write(tensors[MOMENTS], moments, is_active)
            if self._output is not None:
                weights = piece.read(tensors["weight"])
                sensitivity = traces * refresh.alignment(piece, roots, direction) if roots else None
                measures.append(
                    refresh.measure_piece(weights, sensitivity, signal, len(stack.members))
                )
            if self._timer.measures_layers:
                self._diagnose(stack, number, piece, gradient, direction, roots)
            if piece.is_whole_weight:
                tensors["momentum"] = direction.view(tensors["momentum"].shape)
            else:
                piece.write(tensors["momentum"], direction)
        if self._output is not None:
            old = torch.stack([self._states[weight][SCALES] for weight in stack.weights])
            self._new_scales[stack] = step_size.updated_scales(
                old,
                torch.stack(measures).to(old),
                self._output.to(old),
                self._skip.to(old),
                self._states[stack.weights[0]]["steps_taken"],
            )
        return tensors

    def _apply(self, stack: WeightStack, directions: Tensor) -> None:
        size, steps = self._sizes[stack.group_index], directions.to(stack.state_dtype)
        steps.mul_(self._lengths(stack).view(-1, *[1] * (steps.ndim - 1)))
        weights = [local(weight) for weight in stack.weights]
        states, skip = [self._states[w] for w in stack.weights], self._skip.to(stack.device)
        apply_steps(weights, states, stack.unstacked(steps), size.rate, size.matrix_decay, skip)

    def step_vectors(self, gradient_rms: Tensor) -> None:
        for (index, _, device), members in self._layout.vectors.items():
            if not (weights := [weight for weight in members if weight.grad is not None]):
                continue
            group, size, skip = self._groups[index], self._sizes[index], self._skip.to(device)
            states, eps = [self._states[weight] for weight in weights], group["eps"]
            if not schedule.is_named(group):
                eps = gradient_rms * (eps / USUAL_GRADIENT)
            steps = adamw.directions(weights, states, group["betas"], eps, skip)
            if size.vector_length is not None:
                torch._foreach_mul_(steps, size.vector_length.to(steps[0]))
            targets = [adamw.as_real(weight) for weight in weights]
            apply_steps(targets, states, steps, size.rate, size.vector_decay, skip)

    def _beta(self, stack: WeightStack, which: int) -> float:
        return float(self._groups[stack.group_index]["betas"][which])

    def _lengths(self, stack: WeightStack) -> Tensor:
        if stack.positions is None:
            positions = [self._layout.position[weight] for weight in stack.weights]
            stack.positions = to_device(positions, self._layout.device, torch.long)
        lengths = self._sizes[stack.group_index].matrix_lengths
        return lengths.index_select(0, stack.positions).to(stack.device)

    def _sum_statistics(self, ranks: Ranks | None) -> Tensor:
        """Returns the output's squared gradient and its variance, as `OutputMeter` sums them."""
        attachment = self._attachment
        statistics = [attachment.statistics[layer] for layer in self._layout.layers]
        attachment.seen_by_hooks.update(own.layer for own in statistics if own.samples_offered)
        attachment.has_measured = True
        output = attachment.outputs.totals(self._layout.device).to(self._layout.dtype)
        if attachment.observer.recorder.saw_derivatives:
            # The loss is of the output's derivatives, so the gradient at the output says nothing.
            output = torch.zeros_like(output)
        if ranks:
            with self._timer.phase("factors"):
                ranks.sum_packed(statistics)
                output = ranks.sum_numbers(output)
        return output

    def _store_scales(self, stacks: list[WeightStack], summed: Callable[[Tensor], Tensor]) -> None:
        """Each stack's come from its owner, and the other ranks add zeros."""
        targets = [self._states[weight][SCALES] for stack in stacks for weight in stack.weights]
        parts = [
            self._new_scales[stack].to(targets[0])
            if stack in self._new_scales
            else targets[0].new_zeros(len(stack.members), step_size.SCALE_COUNT)
            for stack in stacks
        ]
        torch._foreach_copy_(targets, list(summed(torch.cat(parts)).unbind()))

    def _diagnose(
        self,
        stack: WeightStack,
        number: int,
        piece: Piece,
        gradient: Tensor,
        direction: Tensor,
        roots: dict[int, Tensors],
    ) -> None:
        count, axes = len(stack.members), (piece.input_axis, 3 - piece.input_axis)
        lengths = self._lengths(stack) * self._sizes[stack.group_index].rate
        for index, member in enumerate(stack.members):
            own, step = gradient.chunk(count)[index], direction.chunk(count)[index]
            factors, shifts = [], []
            for axis in axes if roots else ():
                factor = roots[axis]["factor"].chunk(count)[index]
                is_square = factor.shape[1] == factor.shape[2]
                factors.append(factor[:, None] if is_square else factor.mT[..., None])
                shifts.append(factor.new_full((len(factor),), piece.rule.factor_on(axis).damping))
            if own.isfinite().all():
                name = member.layers[number].name
                self.diagnostics |= measure_layer(name, own, step, lengths[index], factors, shifts)
