"""A weight as the matrices that rules work on, and the form of their state."""

import copy
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer.ladder import Rung, is_stored_transposed, rule_for
from kfac_train.optimizer.rules import Rule
from kfac_train.optimizer.tensors import Tensors, dense_like

# The entries of the state that each piece of a weight has.
NEURONS, SINGULAR_VECTORS, FACTORS = "neurons", "singular_vectors", "factors"
PIECE_ENTRIES = NEURONS, SINGULAR_VECTORS, FACTORS
# The numbers in a slot before its factors.
SLOT_HEADER = 3


@dataclass(frozen=True)
class FactorSlot:
    """How one matrix's factors lie in its stretch of the state, which has `rows` × `columns`.

    The first numbers say how much is left out, from 0 to 1, of the whitening of the layer's
    outputs and inputs, and of the levelling. The rows follow from the matrix's shape alone, so
    that ranks can shard the state of any rung alike.
    """

    rows: int
    columns: int
    # For each axis, each tensor's name, shape and start.
    places: tuple[tuple[tuple[str, tuple[int, int], int], ...], ...]

    @classmethod
    def of(cls, rule: Rule) -> "FactorSlot":
        end, places = SLOT_HEADER, []
        for factor in rule.factors:
            own = []
            for name, shape in factor.shapes().items():
                own.append((name, shape, end))
                end += math.prod(shape)
            places.append(tuple(own))
        rows = math.isqrt(math.prod(rule.shape)) // 4 + 1
        return cls(rows, math.ceil(end / rows), tuple(places))

    def views(self, slots: Tensor, axis: int) -> Tensors:
        """From (B, rows × columns), one factor's tensors as views shaped (B, ·, ·)."""
        count, stride, offset = len(slots), slots.stride(0), slots.storage_offset()
        views = {}
        for name, shape, start in self.places[axis - 1]:
            views[name] = slots.as_strided((count, *shape), (stride, shape[1], 1), offset + start)
        return views


@dataclass(frozen=True)
class Piece:
    """Matrices of one shape in a weight: its groups, or the equal parts of a fused projection."""

    layers: tuple[Layer, ...]
    rule: Rule
    # The axis of the matrices that counts the layer's inputs: 1 or 2.
    input_axis: int
    # The size, strides and offset of the matrices in the weight's memory. It is `None` if that
    # memory is just the matrices, one after the other.
    window: tuple[tuple[int, ...], tuple[int, ...], int] | None
    # It ends the names of the piece's entries in the state, where a weight has several pieces.
    suffix: str

    @property
    def count(self) -> int:
        return len(self.layers) * self.layers[0].groups

    @property
    def axes(self) -> tuple[int, int]:
        """Of the layer's inputs and of its outputs, in the order of its factors A and G."""
        return self.input_axis, 3 - self.input_axis

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the entries of the state that its rule needs. Each can be sharded by its rows."""
        rule, count = self.rule, self.count
        shapes: dict[str, tuple[int, ...]] = {NEURONS: (count * rule.neurons,)}
        if rule.rank:
            shapes[SINGULAR_VECTORS] = count * min(rule.shape), rule.rank
        if rule.factors:
            slot = FactorSlot.of(rule)
            shapes[FACTORS] = count * slot.rows, slot.columns
        return shapes


class MatrixWeight:
    """A weight on its rung."""

    def __init__(self, layers: Sequence[Layer], rung: Rung) -> None:
        self.layers, self.rung, self.weight = layers, rung, layers[0].weight
        self.dense = dense_like(self.weight)
        is_even = all(x.view_shape == layers[0].view_shape and x.groups == 1 for x in layers)
        parts = [layers] if is_even else [[layer] for layer in layers]
        self.pieces = [
            self._piece(part, f"_{number}" * (len(parts) > 1)) for number, part in enumerate(parts)
        ]
        # Which of the weight's groups it stands for.
        self.groups = range(layers[0].groups)
        # Whether its first axis counts its groups, as that of stacked experts does.
        self.is_stack = layers[0].view_shape[:1] == self.dense.shape[:-2] and len(self.groups) > 1
        self.is_stack &= self.dense.is_contiguous()

    @functools.cached_property
    def form(self) -> Hashable:
        """Weights of one form can share their operations."""
        return tuple((p.rule, p.input_axis, p.layers[0].groups, p.window) for p in self.pieces)

    def of_groups(self, groups: range) -> "MatrixWeight":
        """Some of a stack's matrices, as a weight of their own."""
        part = copy.copy(self)
        vars(part).pop("form", None)
        part.groups, part.dense, part.pieces = groups, self.dense[: len(groups)], []
        for piece in self.pieces:
            layers = tuple(x.resized(part.dense.shape, x.piece) for x in piece.layers)
            window = piece.window and ((len(groups), *piece.window[0][1:]), *piece.window[1:])
            part.pieces.append(replace(piece, layers=layers, window=window))
        part.layers = [layer for piece in part.pieces for layer in piece.layers]
        return part

    def _piece(self, layers: Sequence[Layer], suffix: str) -> Piece:
        is_transposed = is_stored_transposed(layers[0])
        first, *others = (layer.view(self.dense) for layer in layers)
        first = first.mT if is_transposed else first
        size, strides, offset = tuple(first.shape), first.stride(), int(first.storage_offset())
        if others:
            size = len(layers), *size[1:]
            strides = int(others[0].storage_offset()) - offset, *strides[1:]
        view = torch.empty_strided(size, strides, device="meta")
        is_whole = view.is_contiguous() and view.numel() == self.dense.numel()
        window = None if is_whole else (size, strides, offset)
        rule = rule_for(layers[0], self.rung)
        return Piece(tuple(layers), rule, 1 if is_transposed else 2, window, suffix)
