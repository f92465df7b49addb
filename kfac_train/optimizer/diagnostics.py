"""The angles, conditions and lengths of a step, for `KFACOptimizer.diagnostics()`."""

from collections.abc import Sequence

from torch import Tensor

from kfac_train.curvature.diagnostics import PhaseTimer, measure_layer
from kfac_train.optimizer.matrices import FACTORS
from kfac_train.optimizer.plan import Bucket, Round
from kfac_train.optimizer.step import GRADIENT, STEP
from kfac_train.optimizer.tensors import Tensors


class Diagnosis:
    """It watches one step and sends nothing, so one rank may ask for it alone."""

    def __init__(self) -> None:
        self.found: dict[str, float] = {}
        self._factors: Tensor | None = None
        # The time that the measuring itself has taken.
        self.seconds = 0.0

    def before(self, round: Round, state: Tensors, own: Tensors) -> Sequence[str]:
        self._factors = state.get(FACTORS)
        return ()

    def saw(self, bucket: Bucket, x: Tensor, units: Tensor, own: Tensors) -> None:
        pass

    def after(self, round: Round, flats: Tensors, own: Tensors) -> None:
        shares = [(round.own, own)]
        started = PhaseTimer.now()
        if not round.distributor.makes_copies:  # Otherwise only its owner sees a weight whole.
            flats = flats if self._factors is None else flats | {FACTORS: self._factors}
            parts = [round.distributor.to_all(round, *pair) for pair in flats.items()]
            shares = [(share, dict(zip(flats, own))) for share, *own in zip(round.shares, *parts)]
        for share, tensors in shares:
            for bucket in share.buckets:
                self._measure(bucket, tensors)
        self.seconds += PhaseTimer.now() - started

    def _measure(self, bucket: Bucket, tensors: Tensors) -> None:
        """A low-rank factor's condition is that within its basis. Shards give one at refreshes."""
        columns = [bucket.read(tensors[name]) for name in (GRADIENT, STEP)]
        dampings = []
        for axis in bucket.piece.axes if bucket.rule.factors and FACTORS in tensors else ():
            factor = bucket.slot.views(bucket.slots(tensors[FACTORS]), axis)["factor"]
            factor, damping = bucket.rule.factor_on(axis).damped(factor)
            dampings.append(damping)
            is_diagonal = factor.shape[1] != factor.shape[2]
            columns.append(factor.mT[..., None] if is_diagonal else factor[:, None])
        by_layer = zip(*(column.chunk(len(bucket.layers)) for column in columns))
        for layer, (gradient, step, *factors) in zip(bucket.layers, by_layer):
            shifts = [own.new_full((len(own),), shift) for own, shift in zip(factors, dampings)]
            if gradient.any():
                length = step.float().square().mean().sqrt()
                self.found |= measure_layer(layer.name, gradient, step, length, factors, shifts)
