"""Taking in a batch: what is due is computed first, and then the host waits, once."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from kfac_train.curvature.batching import norms_of, read_together, to_device
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.observer import Observer
from kfac_train.preconditioner.exchange import Exchange
from kfac_train.preconditioner.refresh import Refresh
from kfac_train.preconditioner.settings import Settings
from kfac_train.preconditioner.stack import FactorStack, History
from kfac_train.preconditioner.state import State


class Batch(NamedTuple):
    """What all ranks together have seen since the last step."""

    is_finite: bool
    has_gradients: bool
    with_gradient: set[Layer]
    # In a step that watched every layer: the parameters whose gradient here is other than zero.
    moving: set[Tensor]


class Intake:
    """One step's. Every rank makes the same collectives."""

    def __init__(
        self, observer: Observer, exchange: Exchange, settings: Settings, state: State
    ) -> None:
        self._observer, self._exchange, self._state = observer, exchange, state
        self._factors_due = settings.is_due("factor_update_freq", state.steps)
        self._solve_due = settings.is_due("update_freq", state.steps)
        self._decay = settings.at("factor_decay", state.steps)
        self._damping = settings.damping_at(state.steps)

    def take_in(self, num_terms: float | Tensor | None, optimized: Collection[Tensor]) -> Batch:
        """After a non-finite batch, the state is as it was."""
        state, layers = self._state, self._state.layers
        graded = [parameter for parameter in optimized if parameter.grad is not None]
        status, nonzero = self._status(num_terms, graded)
        refresh = Refresh(self._observer, self._exchange, self._damping)
        refresh.blend(state.stacks if self._factors_due else [], status[1], self._decay)
        failed = refresh.solve(state.stacks if self._solve_due else [])

        read = read_together([status, failed, nonzero], self._exchange.ranks.device)
        (spoilt, terms, in_bfloat16, *flags), failures, is_nonzero = read
        if terms < 0:
            raise ValueError(f"num_terms must not be negative, but is {terms}")
        with_gradient = {x for x, flag in zip(layers, flags) if flag and x.weight in optimized}
        with_rows = {layer for layer, flag in zip(layers, flags[len(layers) :]) if flag}
        moving = set()
        if not spoilt:
            refresh.keep(with_rows, failures)
            state.count_solves(refresh)
            self._refresh_late_layers(with_rows, status[1])
            if self._factors_due:
                moving = {parameter for parameter, flag in zip(graded, is_nonzero) if flag}
                state.in_bfloat16 = bool(in_bfloat16) if with_rows else state.in_bfloat16
        return Batch(not spoilt, bool(with_gradient or graded), with_gradient, moving)

    def _status(
        self, num_terms: float | Tensor | None, graded: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Summed over ranks: spoilt, terms, bfloat16, and each layer's gradient and rows.

        Also whether each of this rank's gradients is other than zero.
        """
        ranks, recorder, layers = self._exchange.ranks, self._observer.recorder, self._state.layers
        statistics = [recorder.statistics[layer] for layer in layers]
        checked = [p.grad for p in graded] + [own.packed for own in statistics]
        norms = norms_of([tensor for tensor in checked if tensor is not None]).to(ranks.device)
        terms = recorder.examples() if num_terms is None else num_terms
        known = [0, 0 if isinstance(terms, Tensor) else terms]
        known += [any(own.saw_bfloat16 for own in statistics)]
        known += [layer.weight.grad is not None for layer in layers]
        known += [own.packed is not None for own in statistics]
        status = to_device(known, ranks.device, self._observer.layers[0].dtype)
        status[0].copy_(~norms.isfinite().all())
        if isinstance(terms, Tensor):
            status[1].copy_(terms.view(()), non_blocking=not status.is_cpu)
        return ranks.sum_numbers(status), norms[: len(graded)] > 0

    def _stacks_with(self, holds: Callable[[Layer, History], bool]) -> list[FactorStack]:
        return [s for s in self._state.stacks if any(map(holds, s.layers, s.histories))]

    def _refresh_late_layers(self, with_rows: set[Layer], terms: Tensor) -> None:
        """A layer that runs for the first time need not wait for the next refresh."""

        def is_new(layer: Layer, history: History) -> bool:
            return layer in with_rows and not history.has_factors

        def is_unsolved(layer: Layer, history: History) -> bool:
            waits = history.has_factors and not history.solved_damping and not self._solve_due
            return waits or is_new(layer, history)

        if unsolved := self._stacks_with(is_unsolved):
            refresh = Refresh(self._observer, self._exchange, self._damping)
            refresh.blend(self._stacks_with(is_new), terms, self._decay)
            refresh.keep(with_rows, refresh.solve(unsolved).tolist(), only_first=True)
            self._state.count_solves(refresh)
