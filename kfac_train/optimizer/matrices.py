"""A weight as the matrices that rules work on, and the layout of their state.

A weight's factors are packed into one tensor of its state, and its moments into another. So a stack
of weights is gathered, sent and saved in a few operations, whatever its rule.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer.factors import Shapes, Tensors
from kfac_train.optimizer.ladder import Rung, is_stored_transposed, rule_for
from kfac_train.optimizer.rules.matrix import MatrixRule

FACTORS, MOMENTS = "factors", "moments"


@dataclass(frozen=True)
class Packing:
    """Where some named matrices lie in a packed tensor. Each is there once for each group."""

    start: int
    groups: int
    shapes: tuple[tuple[str, tuple[int, int]], ...]

    @property
    def end(self) -> int:
        return self.start + self.groups * sum(math.prod(shape) for _, shape in self.shapes)

    def views(self, packed: Tensor) -> Tensors:
        """From a stack of packed tensors, views shaped (weights, groups, rows, columns)."""
        return self._views(packed, (len(packed), self.groups))

    def _views(self, packed: Tensor, batch: tuple[int, ...]) -> Tensors:
        views, start, stride = {}, int(packed.storage_offset()) + self.start, packed.stride(0)
        for name, (rows, columns) in self.shapes:
            strides = (stride, rows * columns)[: len(batch)]
            views[name] = packed.as_strided((*batch, rows, columns), (*strides, columns, 1), start)
            start += self.groups * rows * columns
        return views

    def read(self, packed: Tensor) -> Tensors:
        """Shaped (weights × groups, rows, columns)."""
        if self.groups == 1:
            return self._views(packed, (packed.shape[0],))
        return {name: view.flatten(0, 1) for name, view in self.views(packed).items()}

    def write(self, packed: Tensor, values: Tensors, where: Tensor) -> None:
        """Only for the matrices that `where` picks."""
        batch = (packed.shape[0], self.groups) if self.groups > 1 else (packed.shape[0],)
        for name, view in self._views(packed, batch).items():
            torch.where(where.view(*batch, 1, 1), values[name].reshape(view.shape), view, out=view)


@dataclass(frozen=True)
class Piece:
    """One matrix of a weight, or one for each group. A fused projection has several pieces."""

    rule: MatrixRule
    # The axis of the matrices that counts the layer's inputs: 1 or 2.
    input_axis: int
    # The size, strides and offset of the piece in the weight's memory.
    window: tuple[tuple[int, ...], tuple[int, ...], int]
    # Whether the weight's memory is just these matrices, one after the other.
    is_whole_weight: bool
    factors: dict[int, Packing]
    moments: Packing

    @property
    def axes(self) -> tuple[int, int]:
        """Of the layer's inputs and of its outputs, in the order of its factors A and G."""
        return self.input_axis, 3 - self.input_axis

    def _view(self, stack: Tensor) -> Tensor:
        size, strides, offset = self.window
        start = int(stack.storage_offset()) + offset
        return stack.as_strided((len(stack), *size), (stack.stride(0), *strides), start)

    def read(self, stack: Tensor) -> Tensor:
        """From a stack of whole weights, as (weights × groups, rows, columns)."""
        if self.is_whole_weight:
            return stack.view(-1, *self.rule.shape)
        copy = self._view(stack).clone(memory_format=torch.contiguous_format)
        return copy.view(-1, *self.rule.shape)

    def write(self, stack: Tensor, matrices: Tensor) -> None:
        view = self._view(stack)
        view.copy_(matrices.view(view.shape))


class MatrixWeight:
    """A weight on its rung."""

    def __init__(self, layers: Sequence[Layer], rung: Rung) -> None:
        self.layers, self.rung, self.weight = layers, rung, layers[0].weight
        self.dense = dense_like(self.weight)
        self.pieces: list[Piece] = []
        self.numbers = {FACTORS: 0, MOMENTS: 0}
        for layer in layers:
            rule, view = rule_for(layer, rung), layer.view(self.dense)
            is_transposed = is_stored_transposed(layer)
            view = view.mT if is_transposed else view
            factors = {
                axis: self._pack(FACTORS, layer, factor.shapes())
                for axis, factor in enumerate(rule.factors or (), 1)
            }
            window = tuple(view.shape), view.stride(), int(view.storage_offset())
            moments = self._pack(MOMENTS, layer, rule.moment_shapes())
            self.pieces.append(
                Piece(
                    rule,
                    1 if is_transposed else 2,
                    window,
                    view.is_contiguous() and len(layers) == 1,
                    factors,
                    moments,
                )
            )

    def _pack(self, name: str, layer: Layer, shapes: Shapes) -> Packing:
        packing = Packing(self.numbers[name], layer.groups, tuple(shapes.items()))
        self.numbers[name] = packing.end
        return packing

    def packed_shape(self, name: str) -> tuple[int, int]:
        """Its rows follow from the weight's shape alone, so that ranks can shard any rung alike."""
        rows = math.isqrt(self.dense.numel()) // 4 + 1
        return rows, max(1, math.ceil(self.numbers[name] / rows))

    @functools.cached_property
    def form(self) -> Hashable:
        """Weights with the same form can be stacked."""
        weight, pieces = self.weight, [(p.rule, p.window, p.input_axis) for p in self.pieces]
        placement = weight.dtype, weight.device, getattr(weight, "placements", None)
        return *placement, self.dense.shape, self.dense.stride(), *pieces


def dense_like(weight: Tensor) -> Tensor:
    """A meta tensor of the whole weight's shape, with its order of strides and no gaps."""
    return torch.empty_like(torch.empty_strided(weight.shape, weight.stride(), device="meta"))
