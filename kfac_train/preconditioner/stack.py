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

# One list of tensors for each side.
Decomposition = list[list[Tensor]]


@dataclass
class History:
    """What the host knows of one layer."""

    has_factors: bool = False
    solved_damping: Damping | None = None
    failures_in_a_row: int = 0


class FactorStack:
    """Its tensors' first axis runs over the layers' groups.

    They are replaced and never changed in place. So a saved state is a snapshot that costs no
    copy, and a refresh can be computed before the host knows whether the batch was finite.
    """

    def __init__(self, layers: list[Layer], method: Method) -> None:
        self.layers = layers
        self.method = method
        first = layers[0]
        self.sides, self.groups = first.sides, first.groups
        self.dtype, self.device = first.dtype, first.weight.device
        self.histories = [History() for _ in layers]
        self.solver_rank = 0
        self.factors: Factors | None = None
        # Known on every rank, so that any of them can save what the decomposition was made from.
        self.solved_factors: Factors | None = None
        # Held only by the ranks that precondition these layers.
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

    def blend(self, sums: Sequence[Tensor], terms: Tensor, decay: float) -> Factors:
        """The running average with one more batch. It starts from the first, and rests when idle.

        A is the mean of a aᵀ, and G is `terms` times the sum of g gᵀ. The sums are used up.
        """
        inputs, outputs, rows = sums
        decays = self._each_group([decay * history.has_factors for history in self.histories])
        old_share = torch.where(rows > 0, decays, 1.0).view(-1, 1, 1, 1)
        new_share = 1 - old_share
        inputs.mul_(new_share / torch.where(rows > 0, rows, 1.0).view(-1, 1, 1, 1))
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
        """With whether each (side, layer) failed. The host does not wait."""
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
        """Mend the failures of `decompose` in float64. Returns whether each layer still fails."""
        shifts, count = self.shifts(factors, dampings, self.method), len(self.layers)
        for side, position in (divmod(i, count) for i, flag in enumerate(failed) if flag):
            operands = self.part(factors[side], position), self.part(shifts[side], position)
            parts = solver.decompose_carefully(*operands, self.method)
            for whole, part in zip(decomposition[side], parts):
                self.part(whole, position).copy_(part)
        return ~solver.are_solved(sum(decomposition, []), count)

    def merged(
        self, new: Sequence[Tensor], old: Sequence[Tensor] | None, taken: Sequence[bool]
    ) -> list[Tensor]:
        """`new` for the layers that are taken, and `old`, or zeros, for the rest."""
        if all(taken):
            return list(new)
        mask = self._each_group(taken).bool()
        return [
            torch.where(mask.view(-1, *[1] * (tensor.ndim - 1)), tensor, old[i] if old else 0.0)
            for i, tensor in enumerate(new)
        ]

    def layer_state(self, position: int) -> dict[str, Any]:
        history = self.histories[position]
        damping = history.solved_damping

        def parts(factors: Factors | None, present: object) -> list[Tensor] | None:
            return [self.part(f, position) for f in factors] if factors and present else None

        return {
            "factors": parts(self.factors, history.has_factors),
            "solved_factors": parts(self.solved_factors, damping),
            "solved_damping": damping and [damping.value, damping.relative],
            "failures_in_a_row": history.failures_in_a_row,
        }

    def restore(self, states: Sequence[dict[str, Any]]) -> None:
        """From each layer's saved state. The decomposition is left to `restore_decomposition`."""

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
        self.histories = [
            History(
                bool(state["factors"]),
                state["solved_damping"] and Damping(*state["solved_damping"]),
                state["failures_in_a_row"],
            )
            for state in states
        ]

    def solved_dampings(self, current: Damping) -> list[Damping]:
        """Each layer's, unless the run now damps in the other manner."""
        saved = (history.solved_damping for history in self.histories)
        return [d if d and d.relative == current.relative else current for d in saved]

    def restore_decomposition(self, current: Damping) -> None:
        """By the same operations on the same shapes as the first time, and so to the same bits."""
        if self.solved_factors is None:
            return
        dampings = self.solved_dampings(current)
        decomposition, failed = self.decompose(self.solved_factors, dampings)
        failed = self.retry(self.solved_factors, dampings, decomposition, failed.flatten().tolist())
        for layer, failure in zip(self.layers, failed.tolist()):
            if failure:
                raise ValueError(f"the saved factors of layer {layer.name!r} cannot be decomposed")
        self.decomposition = sum(decomposition, [])


EMPTY_STATE: dict[str, Any] = {
    "factors": None,
    "solved_factors": None,
    "solved_damping": None,
    "failures_in_a_row": 0,
}
