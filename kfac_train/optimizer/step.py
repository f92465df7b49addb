"""The update of one step, once it is sized: gather, refresh, direction, apply.

Nothing here waits for the device. A step that is to be skipped runs all the same, and every write
is masked.
"""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer import scales, schedule
from kfac_train.optimizer.apply import apply_steps
from kfac_train.optimizer.attachment import Attachment
from kfac_train.optimizer.diagnostics import diagnose
from kfac_train.optimizer.distributor import ReplicaDistributor
from kfac_train.optimizer.factors import Tensors
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import FACTORS, MOMENTS
from kfac_train.optimizer.outputs import Output
from kfac_train.optimizer.refresh import alignment, refresh_factors
from kfac_train.optimizer.rules import adamw
from kfac_train.optimizer.scales import SCALES
from kfac_train.optimizer.stacks import WeightStack
from kfac_train.optimizer.state import States
from kfac_train.optimizer.step_size import GroupSize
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
        self._is_refresh = False
        self._new_scales: dict[WeightStack, Tensor] = {}
        self.diagnostics: dict[str, float] = {}

    def step_matrices(self, is_refresh: bool, ranks: Ranks | None) -> None:
        """A refresh first sums the batch's statistics over `ranks`."""
        if is_refresh:
            self._is_refresh, self._batch = True, self._sum_statistics(ranks)
        changed = [FACTORS, MOMENTS] if is_refresh else [MOMENTS]
        for distributor, all_stacks in self._layout.stacks():
            stacks = [stack for own in all_stacks if (stack := own.with_gradients())]
            # An owner gathers only its own stacks, but every replica keeps all of the momentum.
            is_shared = isinstance(distributor, ReplicaDistributor)
            for stack in stacks if is_shared else ():
                self._advance_momentum(stack)
            gather = self._gather if is_shared else self._advance_and_gather
            for stack, result in distributor.run(
                stacks, gather, self._compute, ["momentum", *changed]
            ):
                for name in changed:
                    stack.store(self._states, name, result[name])
                self._apply(stack, directions=result["momentum"])
            if is_refresh and stacks:
                self._store_scales(stacks, distributor.summed)

    def _advance_momentum(self, stack: WeightStack) -> None:
        stack.advance_momentum(self._states, self._beta(stack, 0), self._skip.to(stack.device))

    def _gather(self, stack: WeightStack) -> Tensors:
        with_weights = self._is_refresh and scales.may_lack_sizes(self._scales(stack))
        return stack.gather(self._states, self._beta(stack, 0), with_weights)

    def _advance_and_gather(self, stack: WeightStack) -> Tensors:
        """One after the other, so that a CPU still has the stack in its cache."""
        self._advance_momentum(stack)
        return self._gather(stack)

    def _compute(self, stack: WeightStack, tensors: Tensors) -> Tensors:
        """On whole weights, at the stack's owner. The direction takes the place of "momentum".

        The matrices of a piece are (B, rows, columns), with B = weights × groups.
        """
        skip, factors, measured = self._skip.to(stack.device), tensors[FACTORS], []
        beta2 = torch.full((), self._beta(stack, 1), dtype=stack.state_dtype, device=stack.device)
        step = self._states[stack.weights[0]]["steps_taken"]
        for number, piece in enumerate(stack.pieces):
            gradient, momentum = piece.read(tensors["gradient"]), piece.read(tensors["momentum"])
            live = piece.rule.live(gradient)
            # An idle matrix, such as an expert that no token chose, keeps its factors and moments.
            is_active = live.neurons.amax((1, 2), keepdim=True) > skip

            if self._is_refresh:
                statistics = [self._attachment.statistics[m.layers[number]] for m in stack.members]
                is_head = self._of_stack(self._batch.is_head, stack)
                with self._timer.phase("decomposition"):
                    traces = refresh_factors(
                        piece, statistics, factors, gradient, is_active, is_head
                    )
                persistence = scales.persistence_of(momentum, gradient, self._beta(stack, 0), step)

            roots = {axis: packing.read(factors) for axis, packing in piece.factors.items()}
            moments = piece.moments.read(tensors[MOMENTS])
            with self._timer.phase("preconditioning"):
                direction, moments = self._direction(
                    piece.rule, momentum, live, roots, moments, beta2
                )
            piece.moments.write(tensors[MOMENTS], moments, is_active)

            if self._is_refresh:
                movement = traces * alignment(piece, roots, direction) if roots else traces
                measured.append((movement, persistence))
            if piece.is_whole_weight:
                tensors["momentum"] = direction.view(tensors["momentum"].shape)
            else:
                piece.write(tensors["momentum"], direction)

        if self._timer.measures_layers and self._layout.is_sharded:
            self._diagnose(stack, tensors, tensors["momentum"])  # No other rank sees them whole.
        if self._is_refresh:
            self._new_scales[stack] = self._updated_scales(stack, tensors.get("weight"), measured)
        return tensors

    def _updated_scales(
        self, stack: WeightStack, weights: Tensor | None, measured: list[tuple[Tensor, Tensor]]
    ) -> Tensor:
        def by_weight(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
            return torch.cat([torch.stack(x, 1).view(len(stack.members), -1, 2) for x in pairs], 1)

        old, skip = self._scales(stack), self._skip.to(stack.device)
        sizes = None
        if weights is not None:
            sizes = by_weight([scales.sizes_of(piece.read(weights)) for piece in stack.pieces])
        is_head = self._of_stack(self._batch.is_head, stack)
        return scales.updated(old, sizes, by_weight(measured), self._batch, is_head, skip)

    def _scales(self, stack: WeightStack) -> Tensor:
        return torch.stack([self._states[weight][SCALES] for weight in stack.weights])

    def _apply(self, stack: WeightStack, directions: Tensor) -> None:
        size, lengths = self._sizes[stack.group_index], self._lengths(stack)
        if self._timer.measures_layers and not self._layout.is_sharded:
            self._diagnose(stack, self._gather(stack), directions)
        steps = directions.to(stack.state_dtype).mul_(
            lengths.view(-1, *[1] * (directions.ndim - 1))
        )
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

    def _diagnose(self, stack: WeightStack, tensors: Tensors, directions: Tensor) -> None:
        lengths = self._lengths(stack) * self._sizes[stack.group_index].rate.to(stack.device)
        self.diagnostics |= diagnose(stack, tensors, directions, lengths)

    def _beta(self, stack: WeightStack, which: int) -> float:
        return float(self._groups[stack.group_index]["betas"][which])

    def _lengths(self, stack: WeightStack) -> Tensor:
        return self._of_stack(self._sizes[stack.group_index].matrix_lengths, stack)

    def _of_stack(self, values: Tensor, stack: WeightStack) -> Tensor:
        """From a value for each of the optimizer's matrices, those of a stack's."""
        if stack.positions is None:
            positions = [self._layout.position[weight] for weight in stack.weights]
            stack.positions = to_device(positions, self._layout.device, torch.long)
        return values.index_select(0, stack.positions).to(stack.device, stack.state_dtype)

    def _sum_statistics(self, ranks: Ranks | None) -> scales.Batch:
        attachment, layout = self._attachment, self._layout
        statistics = [attachment.statistics[layer] for layer in layout.layers]
        attachment.seen_by_hooks.update(own.layer for own in statistics if own.samples_offered)
        attachment.has_measured = True
        output = attachment.outputs.totals(layout.device).to(layout.dtype)
        heads = attachment.outputs.are_heads([own[0] for own in layout.layers_of.values()])
        if attachment.observer.recorder.saw_derivatives:
            # The loss is of the output's derivatives, so the gradient at the output says nothing.
            output, heads = torch.zeros_like(output), [False] * len(heads)
        samples = median([own.samples_offered for own in statistics if own.samples_offered] or [0])
        sums = torch.cat([output, to_device([samples, *heads], layout.device, layout.dtype)])
        if ranks:
            with self._timer.phase("factors"):
                ranks.sum_packed(statistics)
                sums = ranks.sum_numbers(sums).to(layout.device)
        output, summed_samples, is_head = sums.split([len(output), 1, len(heads)])
        return scales.Batch(Output(*output), summed_samples[0], is_head.sign())

    def _store_scales(self, stacks: list[WeightStack], summed: Callable[[Tensor], Tensor]) -> None:
        """Each stack's come from its owner, and the other ranks add zeros."""
        targets = [self._states[weight][SCALES] for stack in stacks for weight in stack.weights]
        parts = [
            self._new_scales[stack].to(targets[0])
            if stack in self._new_scales
            else targets[0].new_zeros(len(stack.members), scales.SCALE_COUNT)
            for stack in stacks
        ]
        torch._foreach_copy_(targets, list(summed(torch.cat(parts)).unbind()))
