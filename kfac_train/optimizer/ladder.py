"""The ladder of ranks: which rule a matrix gets. It never depends on a clock."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from kfac_train.curvature.factors import MAX_ROWS
from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer.factors import DenseFactor, DiagonalFactor, Factor, LowRankFactor
from kfac_train.optimizer.rules import EMBEDDING, FULL, LOW, MUON, Rule
from kfac_train.optimizer.schedule import PERIODS

FULL_RANK = 0
RANKS = (256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8)
# Our arithmetic may be this share of the forward and backward passes', plus a fixed amount.
SHARE_OF_PASSES = 0.125
FLOPS_ALWAYS_ALLOWED = 3e9
# A GPU does this many more for each weight in less time than any rung's passes over memory take.
# Only a new model spends them, since a trained one learns better from small batches at a low rank.
FLOPS_PER_WEIGHT_ON_A_CARD = 30_000
# A rank of k costs this many times k operations for each weight.
FLOPS_PER_RANK = 24
# Beside momentum, the state may hold this many numbers for each weight, or else a fixed amount.
NUMBERS_PER_WEIGHT = 1.9
NUMBERS_ALWAYS_ALLOWED = 1 << 20
# On the top rung, a side is dense if it is small, or at most this many times the other side.
SMALL_SIDE, DENSE_ASPECT = 64, 2
# A longer side has a quarter of the other side as its rank, or this if that is more.
LONG_RANK = 32
# A side wider than this is taken for a vocabulary, and is diagonal.
VOCABULARY = 20_000
# Embeddings and heads over a vocabulary are large, and gain little from a higher rank.
MAX_EMBEDDING_RANK = 8


class Rung(NamedTuple):
    """With a matrix's shape, it fixes the rule and the form of the state."""

    rank: int  # FULL_RANK on the top rung.
    max_dense: int  # The widest dense factor. It is 0 without curvature.


def is_stored_transposed(layer: Layer) -> bool:
    """Whether its inputs are the outer axis in memory, as in an embedding or GPT-2's Conv1D."""
    view = layer.view(torch.empty(layer.weight_shape, device="meta"))
    return view.ndim == 3 and min(view.shape[1:]) > 1 and view.stride(1) < view.stride(2)


def is_table(layer: Layer) -> bool:
    """Whether it has a vector for each token, as an embedding or a head over a vocabulary does."""
    return layer.is_embedding or layer.outputs > VOCABULARY


def _factor(size: int, short: int, rung: Rung) -> Factor:
    if size > VOCABULARY:
        return DiagonalFactor(size)
    if rung.rank == FULL_RANK:
        is_dense = size <= max(SMALL_SIDE, DENSE_ASPECT * short)
        rank = min(max(short, 8), max(LONG_RANK, short // 4))
    else:
        is_dense, rank = size <= 2 * rung.rank, rung.rank
    if size == 1 or (is_dense and size <= rung.max_dense):
        return DenseFactor(size)
    return LowRankFactor(size, min(rank, size // 2))


def rule_for(layer: Layer, rung: Rung) -> Rule:
    short = min(layer.outputs, layer.inputs)
    outputs = _factor(layer.outputs, short, rung)
    inputs = _factor(layer.inputs, short, rung)
    if layer.is_embedding:
        inputs = DiagonalFactor(layer.inputs)
    is_transposed = is_stored_transposed(layer)
    rows, columns = (inputs, outputs) if is_transposed else (outputs, inputs)
    shape, factors = (rows.size, columns.size), (rows, columns) if rung.max_dense else ()
    neuron_axis = 1 if is_transposed == layer.is_embedding else 2
    if layer.is_embedding:
        return Rule(EMBEDDING, shape, neuron_axis, factors)
    if not factors:
        return Rule(MUON, shape, neuron_axis)
    if rung.rank == FULL_RANK:
        return Rule(FULL, shape, neuron_axis, factors)
    return Rule(LOW, shape, neuron_axis, factors, min(rung.rank, max(1, short // 2)))


def flops_of(layer: Layer, rule: Rule, samples: float) -> float:
    """Of one step, with its share of a refresh."""
    refresh = sum(factor.refresh_flops(samples) for factor in rule.factors)
    refresh += rule.whitening_flops()  # For the sensitivity.
    return layer.groups * (rule.step_flops() + refresh / PERIODS[0][1])


def numbers_of(layer: Layer, rule: Rule) -> int:
    """In the rule's state and roots, beside momentum."""
    numbers = rule.neurons + min(rule.shape) * rule.rank
    for factor in rule.factors:
        numbers += sum(map(math.prod, [factor.root_shape(1), *factor.shapes().values()]))
    return layer.groups * numbers


class Ladder:
    """The choices for a set of weights, from the dearest to the cheapest.

    Each choice gives all weights one rank, apart from those whose top rung is no dearer than that.
    """

    def __init__(
        self,
        weights: Sequence[Sequence[Layer]],
        max_dense: int,
        max_rows: int | None,
        full_rank: bool,
    ) -> None:
        """Each weight comes as the layers that it is cut into."""
        self._weights, self._max_rows = weights, max_rows or MAX_ROWS
        self._max_dense, self._full_rank = max_dense, full_rank
        self._weight_count = sum(layers[0].weight_shape.numel() for layers in weights)
        self._known: dict[object, tuple[float, int]] = {}
        top = self._fit_memory([Rung(FULL_RANK, max_dense)] * len(weights))
        self.choices = [top]
        if max_dense and not full_rank and self._total(top) > FLOPS_ALWAYS_ALLOWED:
            self.choices += [self._fit_memory(self._at_rank(top, rank)) for rank in RANKS]

    def refuses(self, rung: Rung) -> bool:
        """Whether the optimizer's settings rule out a rung that a saved state has."""
        if self._full_rank and rung.rank != FULL_RANK:
            return True
        return rung.max_dense > self._max_dense or (self._max_dense > 0 and not rung.max_dense)

    def _cost(
        self, layers: Sequence[Layer], rung: Rung, samples: int | None = None
    ) -> tuple[float, int]:
        """Operations in a step, and numbers in the state."""
        samples = self._max_rows if samples is None else samples
        key = rung, samples, *((layer.view_shape, layer.is_embedding) for layer in layers)
        if key not in self._known:
            rules = [(layer, rule_for(layer, rung)) for layer in layers]
            flops = sum(flops_of(*pair, samples) for pair in rules)
            self._known[key] = flops, sum(numbers_of(*pair) for pair in rules)
        return self._known[key]

    def _total(self, rungs: Sequence[Rung], part: int = 0, samples: int | None = None) -> float:
        return sum(self._cost(*pair, samples)[part] for pair in zip(self._weights, rungs))

    def _at_rank(self, top: Sequence[Rung], rank: int) -> list[Rung]:
        rungs = []
        for layers, best in zip(self._weights, top):
            short = min(min(layer.outputs, layer.inputs) for layer in layers)
            table = is_table(layers[0])
            own = best._replace(rank=min(rank, MAX_EMBEDDING_RANK if table else short // 4) or 1)
            allowed = (
                FLOPS_PER_RANK * (own.rank if table else rank) * layers[0].weight_shape.numel()
            )
            is_cheap = short <= 2 * RANKS[-1] or self._cost(layers, best)[0] <= allowed
            rungs.append(best if is_cheap else own)
        return rungs

    def _fit_memory(self, rungs: list[Rung]) -> list[Rung]:
        """Make the widest dense factors low-rank until the state is at most 1.5 times AdamW's."""
        limit = max(NUMBERS_ALWAYS_ALLOWED, NUMBERS_PER_WEIGHT * self._weight_count)
        while self._total(rungs, 1) > limit and (widest := max(r.max_dense for r in rungs)) > 1:
            rungs = [rung._replace(max_dense=min(rung.max_dense, widest // 2)) for rung in rungs]
        return rungs

    def choose(self, samples: Mapping[Layer, float], is_new_on_a_card: bool = False) -> list[Rung]:
        """The dearest choice that a batch with this many samples in each layer pays for."""
        usual = statistics.median([count for count in samples.values() if count] or [0])
        layers = [x for layers in self._weights for x in layers if not x.is_embedding]
        passes = sum(6 * (samples.get(x) or usual) * x.view_shape.numel() for x in layers)
        budget = FLOPS_ALWAYS_ALLOWED + SHARE_OF_PASSES * passes
        budget += FLOPS_PER_WEIGHT_ON_A_CARD * self._weight_count * is_new_on_a_card
        sampled = min(self._max_rows, round(usual))
        affordable = (c for c in self.choices if self._total(c, samples=sampled) <= budget)
        return next(affordable, self.choices[-1])
