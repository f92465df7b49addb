"""Sums of the model's output and the gradient at it, in the steps that refresh the factors.

`curvature/capture/output_taps.py` says what the output is.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.capture.hooks import Capture
from kfac_train.curvature.capture.readings import Reading, with_sums
from kfac_train.curvature.capture.variances import evidence_of_variances
from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer.games import Opponents

# A call with less than this share of the strongest call's Σ g² is a head only in proportion.
LIGHT_SHARE = 0.01
# Two readings this close are of one gradient, which a sum has passed on to both of its terms.
SAME_GRADIENT = 0.01


class Output(NamedTuple):
    """Sums over a step's batches and ranks, with g the gradient at the model's output."""

    # Σ g², and the same with each batch's weighted by the output's variance.
    energy: Tensor
    weighted_variance: Tensor
    # Σ |g|
    magnitude: Tensor
    # Σ g², with each batch's weighted by the variance of its logits, which a regression lacks.
    weighted_certainty: Tensor
    # Σ |g| of the batches whose margin is known, and the same with each weighted by its margin.
    judged_magnitude: Tensor
    weighted_margin: Tensor
    # Σ |g|, with each batch's weighted by its logits' slope, and by the fields of its `Unevenness`.
    weighted_slope: Tensor
    weighted_concentration: Tensor
    weighted_offset: Tensor
    one_class_magnitude: Tensor
    weighted_class: Tensor
    weighted_squared_class: Tensor
    # Σ g
    total: Tensor
    # Σ |g|, times the last pass's evidence that the model predicts its variance.
    weighted_evidence: Tensor
    # Σ |g|, or 0 if neither a second output nor a loose parameter could hold a learned scale.
    scalable_magnitude: Tensor


class OutputMeter:
    """Keeps the readings of a step's backward passes."""

    def __init__(
        self,
        capture: Capture,
        have_gradients: Callable[[], bool],
        opponents: Opponents,
        has_loose_vectors: bool,
    ) -> None:
        self._has_loose_vectors = has_loose_vectors
        self._capture, self._have_gradients, self._opponents = capture, have_gradients, opponents
        self.restart()
        capture.on_output = self._add

    def restart(self) -> None:
        # Passes that compute only some gradients, such as `autograd.grad`, are kept apart.
        self._by_kind: dict[bool, list[Reading]] = defaultdict(list)
        self._backward_pass: int | None = None
        # The latest pass of either kind: its number, and its readings' list and place in it.
        self._latest: tuple[int | None, list[Reading], int] = None, [], 0

    def close(self) -> None:
        self._capture.on_output = None
        self._opponents.restart()

    def totals(self, device: torch.device) -> Tensor:
        """The fields of `Output`, as one vector."""
        if not self._readings():
            return torch.zeros(len(Output._fields), device=device)
        sums, readings = self._sums(device)[:, : len(Output._fields) - 2].sum(0), self._readings()
        latest = [own for own in readings if own.backward_pass == readings[-1].backward_pass]
        samples = [own.sample.to(device) for own in latest if own.sample is not None]
        magnitude = sums[Output._fields.index("magnitude"), None]
        # A sample of a single value for each example is a lone vector.
        is_one_value = len(latest) == 1 and [len(own) for own in samples] == [1]
        is_scalable = self._has_loose_vectors or not is_one_value
        evidence = magnitude * evidence_of_variances(samples)
        return torch.cat([sums, evidence, magnitude * is_scalable])

    def roles(self, device: torch.device) -> Tensor:
        """The fields of `games.Roles`, as one vector."""
        return self._opponents.roles(self._readings(), device)

    def heads(self, matrices: Sequence[Layer], device: torch.device) -> Tensor:
        """How far each is a head, from 0 to 1. Most are either, but a light second loss is neither.

        A module with several matrices does not say which of them gives its output.
        """
        if not (readings := self._readings()):
            return torch.zeros(len(matrices), device=device)
        sums, places = self._sums(device), dict[int, int]()
        index = [places.setdefault(reading.source, len(places)) for reading in readings]
        # The row after the last is of zeros, for the matrices that have no reading.
        by_source = sums.new_zeros(len(places) + 1, sums.shape[1])
        by_source.index_add_(0, to_device(index, device, torch.long), sums)
        energy, own_energy = by_source[:, 0], by_source[:, -1]
        shares = own_energy / energy.maximum(LIGHT_SHARE * energy.amax())
        # Without a gradient, the order of the calls is all that is known.
        last = {reading.source for reading in readings if reading.is_last}
        are_last = to_device([*(source in last for source in places), 0], device, sums.dtype)
        shares = shares.where(shares.isfinite().all(), are_last)
        counts = Counter(id(layer.kind.module) for layer in matrices)
        modules = [id(x.kind.module) if counts[id(x.kind.module)] == 1 else 0 for x in matrices]
        sources = [*modules, *(id(layer.weight) for layer in matrices)]
        rows = to_device([places.get(s, len(places)) for s in sources], device, torch.long)
        return shares.index_select(0, rows).view(2, -1).amax(0)

    def _readings(self) -> list[Reading]:
        return self._by_kind[True] or self._by_kind[False]

    def _sums(self, device: torch.device) -> Tensor:
        """A row for each reading. In `x + block(x)`, that of `x` is a repeat, and is zeroed."""
        readings = self._readings()
        readings[:] = with_sums(readings)
        rows: list[Any] = [reading.sums for reading in readings]
        sums = torch.stack([row.to(device, rows[0].dtype) for row in rows])
        if all(reading.is_last for reading in readings):
            return sums
        is_last = to_device([reading.is_last for reading in readings], device, torch.bool)
        sizes = sums[:, 0:3:2]
        are_close = ((sizes[:, None] - sizes).abs() < SAME_GRADIENT * sizes).all(2)
        return sums.where((is_last | ~(are_close & is_last).any(1))[:, None], 0)

    def _add(self, reading: Reading) -> None:
        if reading.is_whole_pass and self._backward_pass != reading.backward_pass:
            self._backward_pass = reading.backward_pass
            if not self._have_gradients():  # An earlier pass was thrown away.
                self._by_kind[True].clear()
                self._opponents.note_thrown_away()
        own, (number, earlier, start) = self._by_kind[reading.is_whole_pass], self._latest
        if number != reading.backward_pass or earlier is not own:  # Samples must not pile up.
            earlier[start:] = with_sums(earlier[start:])
            self._latest = reading.backward_pass, own, len(own)
        self._opponents.note(reading)
        own.append(reading)
