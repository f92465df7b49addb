"""`KFAC`'s state for layers of one shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.factors import Factors
from kfac_train.curvature.layers.layer import Layer
from kfac_train.preconditioner import solver
from kfac_train.preconditioner.settings import Damping, Method

# A decomposition has one list of tensors for A, and one for G.
Decomposition = list[list[Tensor]]


@dataclass
class LayerStatus:
    """The status of one layer, kept on the host so that reading it needs no wait."""

    has_factors: bool = False
    solved_damping: Damping | None = None
    failures_in_a_row: int = 0


class FactorStack:
    """The factors and decompositions of some layers, stacked along (layers * groups).

    The tensors are replaced, never changed in place. A state dict is therefore a snapshot that
    needs no copy, and a refresh can be computed before the host knows that the batch was finite.
    """

    def __init__(self, layers: list[Layer], method: Method) -> None:
        self.layers = layers
        self.method = method
        first = layers[0]
        self.sides, self.groups = first.sides, first.groups
        self.dtype, self.device = first.dtype, first.weight.device
        self.statuses = [LayerStatus() for _ in layers]
        self.inverse_worker = 0
        self.factors: Factors | None = None
        # Every rank keeps the factors that were last decomposed, so that any rank can save.
        self.solved_factors: Factors | None = None
        # Only the ranks that precondition these layers hold the decomposition.
        self.decomposition: list[Tensor] | None = None

    @property
    def solve_cost(self) -> int:
        return len(self.layers) * sum(side.numel * side.block_size for side in self.sides)

    @property
    def decomposition_shapes(self) -> list[tuple[int, ...]]:
        shapes = solver.decomposition_shapes(self.sides, self.method)
        return [(len(self.layers) * groups, *rest) for groups, *rest in shapes]

    def vector(self, values: Sequence[float]) -> Tensor:
        return to_device(values, self.device, self.dtype)

    def _each_group(self, values: Sequence[float]) -> Tensor:
        return self.vector([value for value in values for _ in range(self.groups)])

    def part(self, tensor: Tensor, position: int) -> Tensor:
        return tensor[position * self.groups : (position + 1) * self.groups]

    def average(self, sums: Sequence[Tensor], terms: Tensor, decay: float) -> Factors:
        """Return the running averages of the factors after one more batch.

        A is the mean of a aᵀ, and G is `terms` times the sum of g gᵀ. An average starts from its
        first batch, and a layer without samples keeps its factors. `sums` is overwritten.
        """
        inputs, outputs, counts = sums
        decays = self._each_group([decay * status.has_factors for status in self.statuses])
        old_share = torch.where(counts > 0, decays, 1.0).view(-1, 1, 1, 1)
        new_share = 1 - old_share
        inputs.mul_(new_share / torch.where(counts > 0, counts, 1.0).view(-1, 1, 1, 1))
        outputs.mul_(new_share * terms.to(self.device))
        for fresh, old in zip((inputs, outputs), self.factors or ()):
            fresh.addcmul_(old, old_share)
        return Factors(inputs, outputs)

    def shifts(self, factors: Factors, dampings: Sequence[Damping], method: Method) -> list[Tensor]:
        values = self.vector([damping.value for damping in dampings])
        return solver.diagonal_shifts(self.sides, factors, values, dampings[0].relative, method)

    def decompose(
        self, factors: Factors, dampings: Sequence[Damping]
    ) -> tuple[Decomposition, Tensor]:
        """Return the decomposition, and on the device whether each (side, layer) failed."""
        shifts = self.shifts(factors, dampings, self.method)
        sides = [solver.decompose(*pair, self.method) for pair in zip(factors, shifts)]
        return sides, ~torch.stack([solver.are_solved(side, len(self.layers)) for side in sides])

    def retry(
        self,
        factors: Factors,
        dampings: Sequence[Damping],
        decomposition: Decomposition,
        failed: Sequence[float],
    ) -> Tensor:
        """Redo the failed decompositions in float64. Return whether each layer still fails."""
        shifts, count = self.shifts(factors, dampings, self.method), len(self.layers)
        for side, position in (divmod(i, count) for i, flag in enumerate(failed) if flag):
            operands = self.part(factors[side], position), self.part(shifts[side], position)
            parts = solver.decompose_in_float64(*operands, self.method)
            for whole, part in zip(decomposition[side], parts):
                self.part(whole, position).copy_(part)
        return ~solver.are_solved(sum(decomposition, []), count)

    def merged(
        self, new: Sequence[Tensor], old: Sequence[Tensor] | None, taken: Sequence[bool]
    ) -> list[Tensor]:
        """Select `new` for the layers where `taken` is true, and `old` or zeros for the rest."""
        if all(taken):
            return list(new)
        mask = self._each_group(taken).bool()
        return [
            torch.where(mask.view(-1, *[1] * (tensor.ndim - 1)), tensor, old[i] if old else 0.0)
            for i, tensor in enumerate(new)
        ]

    def layer_state(self, position: int) -> dict[str, Any]:
        status = self.statuses[position]
        damping = status.solved_damping

        def parts(factors: Factors | None, present: object) -> list[Tensor] | None:
            return [self.part(f, position) for f in factors] if factors and present else None

        return {
            "factors": parts(self.factors, status.has_factors),
            "solved_factors": parts(self.solved_factors, damping),
            "solved_damping": damping and [damping.value, damping.relative],
            "failures_in_a_row": status.failures_in_a_row,
        }

    def restore(self, states: Sequence[dict[str, Any]]) -> None:
        """Load each layer's saved factors. `restore_decomposition` then decomposes them."""

        def stacked(key: str) -> Factors | None:
            if not any(state[key] for state in states):
                return None
            shapes = [(len(states) * self.groups, *side.shape[1:]) for side in self.sides]
            stacks = [torch.zeros(s, dtype=self.dtype, device=self.device) for s in shapes]
            for position, state in enumerate(states):
                for stack, factor in zip(stacks, state[key] or ()):
                    self.part(stack, position).copy_(factor)
            return Factors(*stacks)

        self.factors, self.solved_factors = stacked("factors"), stacked("solved_factors")
        self.statuses = [
            LayerStatus(
                bool(state["factors"]),
                state["solved_damping"] and Damping(*state["solved_damping"]),
                state["failures_in_a_row"],
            )
            for state in states
        ]

    def solved_dampings(self, current: Damping) -> list[Damping]:
        """The damping with which each layer was last decomposed.

        `current` replaces it if the run has switched between absolute and relative damping.
        """
        saved = (status.solved_damping for status in self.statuses)
        return [d if d and d.relative == current.relative else current for d in saved]

    def restore_decomposition(self, current: Damping) -> None:
        """Decompose the saved factors as they were first decomposed, so a resume is exact."""
        if self.solved_factors is None:
            return
        dampings = self.solved_dampings(current)
        decomposition, failed = self.decompose(self.solved_factors, dampings)
        failed = self.retry(self.solved_factors, dampings, decomposition, failed.flatten().tolist())
        for layer, failure in zip(self.layers, failed.tolist()):
            if failure:
                raise ValueError(f"The saved factors of layer {layer.name!r} cannot be decomposed.")
        self.decomposition = sum(decomposition, [])


EMPTY_STATE: dict[str, Any] = {
    "factors": None,
    "solved_factors": None,
    "solved_damping": None,
    "failures_in_a_row": 0,
}
