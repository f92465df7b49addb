"""Updates `KFAC`'s factors and decompositions from one batch, with one wait for the device.

All work that is due is queued first. One read then tells the host whether the batch was finite
and which decompositions failed, and only then are the results kept.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from kfac_train.curvature.batching import norms_of, read_together, sent_to, to_device
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.observer import Observer
from kfac_train.preconditioner.exchange import WorkerExchange
from kfac_train.preconditioner.refresh import PendingRefresh
from kfac_train.preconditioner.settings import Settings
from kfac_train.preconditioner.stack import FactorStack, LayerStatus
from kfac_train.preconditioner.state import KFACState


class BatchStatus(NamedTuple):
    """What the backward passes since the last step produced, over all ranks."""

    is_finite: bool
    has_gradients: bool
    with_gradient: set[Layer]
    # The parameters with a nonzero gradient on this rank. It is filled only at factor updates.
    nonzero: set[Tensor]


class CurvatureUpdate:
    """The update of one step. Every rank makes the same collective calls."""

    def __init__(
        self, observer: Observer, exchange: WorkerExchange, settings: Settings, state: KFACState
    ) -> None:
        self._observer, self._exchange, self._state = observer, exchange, state
        self._factors_due = settings.is_due("factor_update_freq", state.steps)
        self._solve_due = settings.is_due("update_freq", state.steps)
        self._decay = settings.at("factor_decay", state.steps)
        self._damping = settings.damping_at(state.steps)

    def run(self, num_terms: float | Tensor | None, optimized: Collection[Tensor]) -> BatchStatus:
        """Do the work that is due. A non-finite batch leaves the state unchanged."""
        state, layers = self._state, self._state.layers
        with_grad = [parameter for parameter in optimized if parameter.grad is not None]
        status, nonzero_flags = self._status_vector(num_terms, with_grad)
        refresh = PendingRefresh(self._observer, self._exchange, self._damping)
        refresh.average(state.stacks if self._factors_due else [], status[1], self._decay)
        failed = refresh.solve(state.stacks if self._solve_due else [])

        read = read_together([status, failed, nonzero_flags], self._exchange.ranks.device)
        (non_finite, terms, in_bfloat16, *flags), failures, is_nonzero = read
        if terms < 0:
            raise ValueError(f"num_terms must not be negative, but is {terms}")
        with_gradient = {x for x, flag in zip(layers, flags) if flag and x.weight in optimized}
        with_samples = {layer for layer, flag in zip(layers, flags[len(layers) :]) if flag}
        nonzero = set()
        if not non_finite:
            refresh.keep(with_samples, failures)
            state.count_solves(refresh)
            self._refresh_late_layers(with_samples, status[1])
            if self._factors_due:
                nonzero = {parameter for parameter, flag in zip(with_grad, is_nonzero) if flag}
                state.in_bfloat16 = bool(in_bfloat16) if with_samples else state.in_bfloat16
        return BatchStatus(not non_finite, bool(with_gradient or with_grad), with_gradient, nonzero)

    def _status_vector(
        self, num_terms: float | Tensor | None, with_grad: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the status vector, and whether each gradient on this rank is nonzero.

        The status is summed over ranks. It holds a non-finite flag, the number of loss terms, a
        bfloat16 flag, whether each layer has a gradient, and whether each layer has samples.
        """
        ranks, recorder, layers = self._exchange.ranks, self._observer.recorder, self._state.layers
        statistics = [recorder.statistics[layer] for layer in layers]
        checked = [p.grad for p in with_grad] + [own.packed for own in statistics]
        norms = norms_of([tensor for tensor in checked if tensor is not None]).to(ranks.device)
        terms = recorder.examples() if num_terms is None else num_terms
        known = [0, 0 if isinstance(terms, Tensor) else terms]
        known += [any(own.saw_bfloat16 for own in statistics)]
        known += [layer.weight.grad is not None for layer in layers]
        known += [own.packed is not None for own in statistics]
        status = to_device(known, ranks.device, self._observer.layers[0].dtype)
        status[0].copy_(~norms.isfinite().all())
        if isinstance(terms, Tensor):
            status[1].copy_(sent_to(terms.view(()), status.device))
        return ranks.sum_numbers(status), norms[: len(with_grad)] > 0

    def _stacks_with(self, holds: Callable[[Layer, LayerStatus], bool]) -> list[FactorStack]:
        return [s for s in self._state.stacks if any(map(holds, s.layers, s.statuses))]

    def _refresh_late_layers(self, with_samples: set[Layer], terms: Tensor) -> None:
        """Give factors and a decomposition at once to layers that ran for the first time."""

        def is_new(layer: Layer, status: LayerStatus) -> bool:
            return layer in with_samples and not status.has_factors

        def is_unsolved(layer: Layer, status: LayerStatus) -> bool:
            waits = status.has_factors and not status.solved_damping and not self._solve_due
            return waits or is_new(layer, status)

        if unsolved := self._stacks_with(is_unsolved):
            refresh = PendingRefresh(self._observer, self._exchange, self._damping)
            refresh.average(self._stacks_with(is_new), terms, self._decay)
            refresh.keep(with_samples, refresh.solve(unsolved).tolist(), only_first=True)
            self._state.count_solves(refresh)
