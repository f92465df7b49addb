"""The plan of a step, which is made once: which weights go together, and where each one lies.

A *round* is a set of weights that share flat buffers, so that one operation serves them all. Rounds
bound the memory of a step. A *share* is the part of a round's matrices that one rank computes, and
a *bucket* is those of a share's matrices that have one shape and rule.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.batching import cpu_has_bfloat16, to_device
from kfac_train.curvature.factors import cosine_basis
from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer import pace
from kfac_train.optimizer.distributor import Distributor, ReplicaDistributor
from kfac_train.optimizer.guard import MAX_GROWTH, MAX_OUTLIER, NORM_LIMITS
from kfac_train.optimizer.job import Job
from kfac_train.optimizer.ladder import flops_of
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import (
    FACTORS,
    NEURONS,
    PIECE_ENTRIES,
    FactorSlot,
    MatrixWeight,
    Piece,
)
from kfac_train.optimizer.rules import NEURON_FLOOR, Root
from kfac_train.optimizer.shard_distributor import ShardDistributor
from kfac_train.optimizer.tensors import (
    Packing,
    Segments,
    dense_like,
    is_bfloat16_card,
    plain,
    working_dtype,
)

# The weights that a rank computes in one round. A refresh's temporaries are a few times as many.
MAX_ELEMENTS, TEMPORARY_COPIES = 1 << 25, 8
# A CPU is fastest while a round fits in its cache.
ELEMENTS_IN_CACHE = 1 << 21
# Under DDP every rank holds a whole round, so a round does not grow past this many shares' size.
MAX_WHOLE_SHARES = 4
MAX_UNEVEN_VECTOR = 1 << 14
# A vector's squared gradient may underflow, and its root must not be zero.
LEAST_SQUARE = 1e-36
# On a CPU, bfloat16 products of smaller matrices than this are no faster than float32's.
MIN_BFLOAT16_FLOPS = 10_000_000


def _product_dtype(matrix: MatrixWeight) -> torch.dtype:
    """A direction needs no more than bfloat16, so products use it wherever that is faster."""
    device, dtype = matrix.weight.device, working_dtype(matrix.weight.dtype)
    if device.type == "cpu":
        is_faster = cpu_has_bfloat16() and matrix.pieces[0].rule.step_flops() >= MIN_BFLOAT16_FLOPS
    else:
        is_faster = is_bfloat16_card(device)
    return torch.bfloat16 if is_faster and dtype == torch.float32 else dtype


def flops_of_weight(matrix: MatrixWeight, samples: float = 0) -> float:
    return sum(flops_of(x, piece.rule, samples) for piece in matrix.pieces for x in piece.layers)


def root_bytes(matrix: MatrixWeight) -> int:
    """Of the roots that the weight's owner keeps."""
    rules = [piece.rule for piece in matrix.pieces for _ in range(piece.count)]
    numbers = sum(math.prod(r.root_memory_shape(a)) for r in rules for a in r.whitened_axes)
    return numbers * _product_dtype(matrix).itemsize


class Bucket:
    """Matrices of one shape and rule, which `read` gives as (B, rows, columns)."""

    def __init__(
        self, members: Sequence[tuple[MatrixWeight, Piece]], start: int, starts: dict[str, int]
    ) -> None:
        """It starts at `start` in the share's weights, and at `starts` in the share's state."""
        self.members = members
        matrix, self.piece = members[0]
        self.rule, self.count = self.piece.rule, sum(piece.count for _, piece in members)
        self.layers = [layer for _, piece in members for layer in piece.layers]
        self.shape = self.count, *self.rule.shape
        self.window: tuple[Any, Any] = self.shape, (math.prod(self.rule.shape), self.shape[2], 1)
        self._start, self.has_gaps = start, False
        if self.piece.window:
            size, strides, offset = self.piece.window
            window = (len(members), *size), (matrix.dense.numel(), *strides)
            self.has_gaps = not torch.empty_strided(*window, device="meta").is_contiguous()
            self.window = window if self.has_gaps else self.window
            self._start += offset
        self.spans = {
            name: slice(
                start, start + sum(math.prod(p.shapes().get(name, [0])) for _, p in members)
            )
            for name, start in starts.items()
        }
        self.slot = FactorSlot.of(self.rule)
        # For each axis that has a low-rank factor, its basis's shape and start in a slot.
        self.bases = {
            axis: (shape, start)
            for axis, places in enumerate(self.slot.places, 1)
            for name, shape, start in places
            if name == "basis"
        }
        # Of sharded factors, a plain step needs only these, so their owner keeps a copy.
        self.kept_bases: dict[int, Tensor] = {}
        # A refresh leaves them for each axis. The last gives U. The others whiten M in turn, or the
        # last does if it is alone. A low-rank root holds only its change within the state's basis.
        self.roots: list[list[Root]] = []
        self.root_memory: dict[int, Tensor] = {}
        # `Rule.softening` for each matrix, which a refresh leaves too.
        self.softening: Tensor

    def view(self, flat: Tensor) -> Tensor:
        """Of anything that lies as the share's weights do."""
        return flat.as_strided(*self.window, flat.storage_offset() + self._start)

    def read(self, flat: Tensor) -> Tensor:
        """It is a copy where the matrices do not lie one after the other."""
        return self.view(flat).contiguous().view(self.shape) if self.has_gaps else self.view(flat)

    def basis(self, factors: Any, axis: int) -> Tensor:
        if axis in self.kept_bases:
            return self.kept_bases[axis]
        (shape, start), size = self.bases[axis], self.slot.rows * self.slot.columns
        start += int(factors.storage_offset()) + self.spans[FACTORS].start
        return factors.as_strided((self.count, *shape), (size, shape[1], 1), start)

    def slots(self, factors: Tensor) -> Tensor:
        return factors[self.spans[FACTORS]].view(self.count, -1)


class Share:
    """Whole weights in a flat buffer, with each form together."""

    def __init__(self, matrices: Sequence[MatrixWeight], device: torch.device) -> None:
        self.matrices = matrices
        self.packing = Packing([matrix.dense for matrix in matrices])
        self.buckets: list[Bucket] = []
        self.sizes, start = dict.fromkeys(PIECE_ENTRIES, 0), 0
        for _, run in itertools.groupby(matrices, lambda matrix: matrix.form):
            alike = list(run)
            for number in range(len(alike[0].pieces)):
                members = [(matrix, matrix.pieces[number]) for matrix in alike]
                self.buckets.append(bucket := Bucket(members, start, self.sizes))
                self.sizes = {name: span.stop for name, span in bucket.spans.items()}
            start += sum(matrix.dense.numel() for matrix in alike)
        self.pieces = [member for bucket in self.buckets for member in bucket.members]
        self.device = device

    def prepare(self, layout: Layout, dtype: torch.dtype, product_dtype: torch.dtype) -> None:
        """Make the tensors that the rank which computes this share needs."""
        # Where each matrix's weight stands in the layout, and then the same for each weight.
        positions = [layout.position[m.weight] for m, p in self.pieces for _ in range(p.count)]
        counts = dict(sorted(Counter(positions).items()))
        self.positions = to_device(positions, layout.device, torch.long)
        self.weight_positions = to_device(list(counts), layout.device, torch.long)
        order = sorted(range(len(positions)), key=positions.__getitem__)
        self.in_order_of_weights = to_device(order, self.device, torch.long)
        self.by_weight = Segments(list(counts.values()), self.device)
        # The share of each weight's matrices that is here. It is 1 but for sharded experts.
        totals = {layout.position[m.weight]: layout.matrices[m.weight] for m in self.matrices}
        parts = [n / sum(p.count for p in totals[at].pieces) for at, n in counts.items()]
        self.zero = torch.zeros((), dtype=dtype, device=self.device)
        self.parts_of_weights = to_device(parts, self.device, dtype)
        rules = [piece.rule for _, piece in self.pieces for _ in range(piece.count)]
        self.neurons = Segments([rule.neurons for rule in rules], self.device)
        self.matrix_of_neuron = self.neurons.index()
        # How far each neuron's moment is drawn toward their mean, which is 1.
        self.one = torch.ones_like(self.zero)
        self.evening = self.zero.new_full((self.sizes[NEURONS],), NEURON_FLOOR**2)
        widths = [math.sqrt(math.prod(rule.shape) / rule.neurons) for rule in rules]
        self.root_widths = to_device(widths, self.device, dtype)
        # The norm of each neuron's step. `Sizes` writes it.
        self.neuron_lengths = torch.zeros_like(self.evening)
        for bucket in self.buckets:
            none = self.root_widths.new_zeros(bucket.count, 1, 1, dtype=product_dtype)
            bucket.softening = bucket.rule.softening(none, none)
            for axis in bucket.rule.whitened_axes:
                shape = bucket.count, *bucket.rule.root_memory_shape(axis)
                bucket.root_memory[axis] = self.root_widths.new_empty(shape, dtype=product_dtype)
        # For each matrix of the low-rank rule, faint vectors to track its singular vectors from.
        shapes = [(min(rule.shape), rule.rank) for rule in rules if rule.rank]
        faint = {own: cosine_basis(*own, self.root_widths).flatten() * 1e-9 for own in set(shapes)}
        self.first_vectors = [faint[shape] for shape in shapes]


class Round:
    """Parameters of one group, type and device. They are all matrices, or all vectors."""

    def __init__(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        shares: Sequence[Share] = (),
        distributor: Distributor | None = None,
    ) -> None:
        """Each rank has one share. Weights that are not sharded are in the shares' order."""
        self.group, self.weights, self.shares = layout.group_of[weights[0]], list(weights), shares
        self.positions = to_device([layout.position[w] for w in weights], layout.device, torch.long)
        self.distributor = distributor or Distributor()
        self.device, self.dtype = weights[0].device, working_dtype(weights[0].dtype.to_real())
        # This rank's shards.
        self.packing = Packing([dense_like(plain(weight.data)) for weight in weights])
        self.is_plain = all(plain(data := weight.data) is data for weight in weights)
        # Each weight's step length, decay and radial rate, at the peak. `Sizes` writes them.
        self.lengths = torch.zeros(len(weights), dtype=self.dtype, device=self.device)
        self.decay_table = self.lengths.new_zeros(2, len(weights))
        self.decays, self.radial_rates = self.decay_table.unbind()
        # `Sizes` writes these too. The momentum's 1 − β is divided by the horizon.
        self.overshoot_multiple = self.lengths.new_zeros(())
        self.horizon = self.lengths.new_ones(())
        self.zero = self.lengths.new_zeros(())
        self.least_square = self.zero + LEAST_SQUARE
        self.span = slice(0)  # Among the plan's parameters.
        if not shares:
            is_uneven = len(set(self.packing.sizes)) > 1
            self.segments = Segments(self.packing.sizes, self.device) if is_uneven else None
            return
        self.product_dtype = _product_dtype(next(m for s in shares for m in s.matrices))
        self.is_alone = type(self.distributor) is Distributor
        self.own = shares[self.distributor.rank]
        self.own.prepare(layout, self.dtype, self.product_dtype)
        self.matrices = [layout.matrices[weight] for weight in weights]
        self.pieces = [member for share in shares for member in share.pieces]
        if self.distributor.makes_copies:
            self.pieces = [(matrix, piece) for matrix in self.matrices for piece in matrix.pieces]
        # Adjacent weights of one size: how many there are, and how many entries they have.
        runs = [list(run) for _, run in itertools.groupby(self.packing.sizes)]
        self.run_lengths, self.run_sizes = list(map(len, runs)), list(map(sum, runs))

    def runs(self, flat: Tensor) -> list[Tensor]:
        """Views that have a row for each weight."""
        runs = zip(flat.split_with_sizes(self.run_sizes), self.run_lengths, self.run_sizes)
        return [run.view(count, size // count) for run, count, size in runs]

    def whole_factors(self, flat: Tensor) -> Tensor:
        """Those of this rank's share."""
        return self.distributor.to_owner(self, {FACTORS: flat})[FACTORS]

    def keep_bases(self, factors: Tensor) -> None:
        for bucket in self.own.buckets if self.distributor.makes_copies else ():
            bucket.kept_bases = {}
            for axis in bucket.bases.keys() & bucket.rule.whitened_axes:
                basis = bucket.basis(factors, axis)
                bucket.kept_bases[axis] = basis.to(self.product_dtype, copy=True)

    def owner_bytes(self, share: Share) -> int:
        """Of what a share's owner keeps beside its state: the roots, and any copies of bases."""
        copied = [
            bucket.count * math.prod(bucket.bases[axis][0]) * self.product_dtype.itemsize
            for bucket in (share.buckets if self.distributor.makes_copies else ())
            for axis in bucket.bases.keys() & bucket.rule.whitened_axes
        ]
        return sum(copied) + sum(map(root_bytes, share.matrices))


def _vector_rounds(layout: Layout, vectors: Sequence[Tensor]) -> list[Round]:
    """Uneven sizes need an index for each entry, so large ones go only with their own size."""
    by_size: dict[int, list[Tensor]] = defaultdict(list)
    for vector in vectors:
        by_size[vector.numel() * (vector.numel() > MAX_UNEVEN_VECTOR)].append(vector)
    rounds = []
    for size, alike in by_size.items():
        count = max(1, round_limit(alike[0].device, 1) // size) if size else len(alike)
        rounds += [Round(layout, alike[i : i + count]) for i in range(0, len(alike), count)]
    return rounds


def _dearest_first(matrices: Sequence[MatrixWeight]) -> Iterator[MatrixWeight]:
    forms: dict[Any, list[MatrixWeight]] = defaultdict(list)
    for matrix in sorted(matrices, key=flops_of_weight, reverse=True):
        forms[matrix.form].append(matrix)
    return itertools.chain(*forms.values())


def owners_in_rounds(
    matrices: Sequence[MatrixWeight], loads: list[float], limit: int
) -> list[list[list[MatrixWeight]]]:
    """For each round and rank, its weights. The dearest go to the ranks with the lowest `loads`."""
    rounds: list[list[list[MatrixWeight]]] = []
    elements = 0
    for matrix in _dearest_first(matrices):
        if not rounds or elements + matrix.dense.numel() > limit:
            rounds, elements = [*rounds, [[] for _ in loads]], 0
        rounds[-1][owner := loads.index(min(loads))].append(matrix)
        loads[owner] += flops_of_weight(matrix) + 1
        elements += matrix.dense.numel()
    return rounds


def owners_of_shards(
    matrices: Sequence[MatrixWeight], loads: list[float], distributor: ShardDistributor
) -> list[list[list[MatrixWeight]]]:
    """The same for a sharded model, where no rank holds a whole round and so only shares count."""
    rounds: list[list[list[MatrixWeight]]] = []
    sizes: list[list[int]] = []
    for matrix in _dearest_first(matrices):
        parts = []
        for part, ranks in distributor.parts_of(matrix):
            parts.append((owner := min(ranks, key=loads.__getitem__), part, part.dense.numel()))
            loads[owner] += flops_of_weight(part) + 1
        fits = (all(not s[r] or s[r] + n <= MAX_ELEMENTS for r, _, n in parts) for s in sizes)
        if (number := [*fits, True].index(True)) == len(rounds):
            rounds.append([[] for _ in loads])
            sizes.append([0] * len(loads))
        for owner, part, elements in parts:
            rounds[number][owner].append(part)
            sizes[number][owner] += elements
    return rounds


def round_limit(device: torch.device, ranks: int) -> int:
    if ranks == 1:
        return ELEMENTS_IN_CACHE if device.type == "cpu" else MAX_ELEMENTS
    return MAX_ELEMENTS * min(ranks, MAX_WHOLE_SHARES)


class Plan:
    """It holds none of the state, so that the state's memory is the user's to free."""

    def __init__(self, layout: Layout, ranks: Ranks | None) -> None:
        """`ranks` train this model together, as replicas or with a shard each."""
        self.layout = layout
        # The guard's two limits on a gradient's norm, as multiples of the largest so far, and then
        # the lowest and the highest values that they may have.
        limits = [own * unit for unit in (1, *NORM_LIMITS) for own in (MAX_OUTLIER, MAX_GROWTH)]
        self.norm_limits = to_device(limits, layout.device, layout.dtype).view(3, 2)
        # `Sizes` writes these, from `pace.pacing_of`.
        self.pacing = to_device(pace.USUAL, layout.device, layout.dtype)
        self.shards = ranks if isinstance(ranks, Job) else None
        self.replicas = None if self.shards else ranks
        distributor = ReplicaDistributor(self.replicas) if self.replicas else Distributor()
        distributor = ShardDistributor(self.shards) if self.shards else distributor
        alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for weight, group in layout.group_of.items():
            product = _product_dtype(layout.matrices[weight]) if weight in layout.matrices else None
            alike[group, product, weight.dtype, weight.device].append(weight)
        self.rounds: list[Round] = []
        loads = [0.0] * distributor.size
        for (_, product, _, device), weights in alike.items():
            if product is None:
                self.rounds += _vector_rounds(layout, weights)
                continue
            matrices = [layout.matrices[weight] for weight in weights]
            if isinstance(distributor, ShardDistributor):
                rounds = owners_of_shards(matrices, loads, distributor)
            else:
                rounds = owners_in_rounds(matrices, loads, round_limit(device, distributor.size))
            for owned in rounds:
                # Neighbours of one size share the operations of their decay.
                owned = [sorted(own, key=lambda m: -m.dense.numel()) for own in owned]
                members = list(dict.fromkeys(matrix.weight for own in owned for matrix in own))
                shares = [Share(own, device) for own in owned]
                self.rounds.append(Round(layout, members, shares, distributor))
        self.parameters: list[Tensor] = []
        for own in self.rounds:
            own.span = slice(len(self.parameters), len(self.parameters) + len(own.weights))
            self.parameters += own.weights
        by_type = itertools.groupby(self.rounds, lambda own: (own.weights[0].dtype, own.device))
        runs = [list(run) for _, run in by_type]
        self.spans_of_one_type = [slice(run[0].span.start, run[-1].span.stop) for run in runs]
        self.is_plain = all(own.is_plain for own in self.rounds)
        # Its first parameter keeps the state that belongs to the whole optimizer.
        first = next(iter(layout.group_of), None)
        holds_first = [any(weight is first for weight in own.weights) for own in self.rounds]
        self.first_round = holds_first.index(True) if holds_first else 0

    def replay_bytes(self) -> int:
        """About what CUDA graphs keep: copies of gradients and sums, and a round's temporaries."""
        sizes = [own.packing.size * own.dtype.itemsize for own in self.rounds]
        sums = sum(own.own.sizes[FACTORS] * own.dtype.itemsize for own in self.rounds if own.shares)
        return sum(sizes) + sums + TEMPORARY_COPIES * max(sizes)
