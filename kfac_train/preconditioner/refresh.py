"""Computes new factors and decompositions, and keeps them once the batch is known to be finite.

A decomposition that raises or gives a non-finite result is retried in float64. If that fails too,
the layer keeps its previous one.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from kfac_train.curvature.batching import read_together
from kfac_train.curvature.factors import Factors
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.observer import Observer
from kfac_train.curvature.stacks import stacked_sums
from kfac_train.preconditioner.exchange import WorkerExchange
from kfac_train.preconditioner.settings import Damping
from kfac_train.preconditioner.stack import Decomposition, FactorStack

MAX_FAILURES_IN_A_ROW = 5


class PendingRefresh:
    """Call `average`, `solve` and then `keep`, on every rank and with the same stacks."""

    def __init__(self, observer: Observer, exchange: WorkerExchange, damping: Damping) -> None:
        self._observer, self._exchange, self._damping = observer, exchange, damping
        self._factors: dict[FactorStack, Factors] = {}
        self._solving: list[FactorStack] = []
        self._decompositions: dict[FactorStack, Decomposition] = {}
        self.retries = self.failures = 0

    def average(self, stacks: Sequence[FactorStack], terms: Tensor, decay: float) -> None:
        statistics, ranks = self._observer.recorder.statistics, self._exchange.ranks
        with self._observer.timer.phase("factors"):
            sums = [stacked_sums([statistics[x] for x in stack.layers]) for stack in stacks]
            ranks.sum_statistics(sums)
            # The global loss is the mean over ranks, which divides each g by the world size.
            terms = terms / ranks.world_size**2
            for stack, own in zip(stacks, sums):
                self._factors[stack] = stack.average(own, terms, decay)

    def _factors_of(self, stack: FactorStack) -> Factors | None:
        return self._factors.get(stack) or stack.factors

    def _is_current(self, stack: FactorStack) -> bool:
        dampings = {status.solved_damping for status in stack.statuses if status.has_factors}
        return self._factors_of(stack) is stack.solved_factors and dampings <= {self._damping}

    def solve(self, stacks: Sequence[FactorStack]) -> Tensor:
        """Decompose the factors. Return failure flags, which the caller reads for `keep`."""
        ranks = self._exchange.ranks
        self._solving = [stack for stack in stacks if not self._is_current(stack)]
        flags = [torch.empty(0, device=ranks.device)]
        with self._observer.timer.phase("decomposition"):
            for stack in self._solving:
                count, factors = len(stack.layers), self._factors_of(stack)
                if stack.inverse_worker == ranks.rank and factors:
                    decomposition, failed = stack.decompose(factors, [self._damping] * count)
                    self._decompositions[stack] = decomposition
                    flags.append(failed.flatten().to(ranks.device))
                else:
                    flags.append(torch.zeros(2 * count, device=ranks.device))
            return ranks.sum_numbers(torch.cat(flags)) if self._solving else flags[0]

    def keep(
        self, with_samples: Collection[Layer], flags: Sequence[float], *, only_first: bool = False
    ) -> None:
        """Store the results. With `only_first`, existing decompositions are not replaced."""
        for stack, factors in self._factors.items():
            stack.factors = factors
            for layer, status in zip(stack.layers, stack.statuses):
                status.has_factors |= layer in with_samples
        with self._observer.timer.phase("decomposition"):
            failures = self._retry(flags)
            for stack in self._solving:
                self._keep_decomposition(stack, failures.get(stack), only_first)
            self._share()

    def _retry(self, flags: Sequence[float]) -> dict[FactorStack, list[float]]:
        if not any(flags):
            return {}
        ranks, remaining, still = self._exchange.ranks, list(flags), []
        for stack in self._solving:
            count = len(stack.layers)
            own, remaining = remaining[: 2 * count], remaining[2 * count :]
            self.retries += sum(map(any, zip(own[:count], own[count:])))
            failed = torch.zeros(count, device=ranks.device)
            if any(own) and stack in self._decompositions and stack.factors:
                dampings, decomposition = [self._damping] * count, self._decompositions[stack]
                failed += stack.retry(stack.factors, dampings, decomposition, own).to(failed)
            still.append(failed)
        summed = ranks.sum_numbers(torch.cat(still)).split([len(failed) for failed in still])
        return dict(zip(self._solving, read_together(summed, ranks.device)))

    def _keep_decomposition(
        self, stack: FactorStack, failed: Sequence[float] | None, only_first: bool
    ) -> None:
        taken = []
        for position, (layer, status) in enumerate(zip(stack.layers, stack.statuses)):
            wanted = status.has_factors and not (only_first and status.solved_damping)
            taken.append(wanted and not (failed and failed[position]))
            if taken[-1]:
                status.solved_damping, status.failures_in_a_row = self._damping, 0
            elif wanted:
                self.failures += 1
                status.failures_in_a_row += 1
                if status.failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
                    raise torch.linalg.LinAlgError(
                        f"K-FAC could not decompose the factors of layer {layer.name!r} "
                        f"{status.failures_in_a_row} times in a row. Raise the damping, or add "
                        "the layer to skip_layers."
                    )
        assert stack.factors is not None
        solved = Factors(*stack.merged(stack.factors, stack.solved_factors, taken))
        stack.solved_factors = stack.factors if all(taken) else solved
        if stack in self._decompositions:
            new = sum(self._decompositions.pop(stack), [])
            stack.decomposition = stack.merged(new, stack.decomposition, taken)

    def _share(self) -> None:
        parts = []
        for stack in self._solving:
            if self._exchange.holds(stack.inverse_worker):
                stack.decomposition = stack.decomposition or [
                    torch.empty(shape, dtype=stack.dtype, device=stack.device)
                    for shape in stack.decomposition_shapes
                ]
                parts += [(stack.inverse_worker, tensor) for tensor in stack.decomposition]
        if parts:
            self._exchange.share_decompositions(parts, self._solving[0].method == "inverse")
