"""One matrix of a model: where it lies in its parameter, and the shape of its factors."""

import copy
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from kfac_train.curvature.factors import MAX_FACTOR_DIM, Side
from kfac_train.curvature.layers.kinds import Embedding, LayerKind


class Layer:
    """A weight or a piece of one, seen as (groups, outputs, inputs). A bias is a last column."""

    def __init__(self, name: str, kind: LayerKind, piece: slice | None = None) -> None:
        self.name = name
        self.kind = kind
        self.weight = kind.weight
        self.bias = kind.bias
        self._take_shape(self.weight.shape, piece)
        self.is_embedding = isinstance(kind, Embedding)
        self.fit_sides(MAX_FACTOR_DIM, MAX_FACTOR_DIM)

    def _take_shape(self, shape: Sequence[int], piece: slice | None) -> None:
        self.piece = piece
        self.weight_shape = torch.Size(shape)
        self.view_shape = self.view(torch.empty(self.weight_shape, device="meta")).shape
        self.groups, self.outputs = self.view_shape[:2]
        self.inputs = self.view_shape[2:].numel()

    def resized(self, shape: Sequence[int], piece: slice | None) -> "Layer":
        """The layer of a part of the weight, such as some of its experts or one rank's shard."""
        layer = copy.copy(self)
        layer._take_shape(shape, piece)
        sides = [dataclasses.replace(side, groups=layer.groups) for side in self.sides]
        layer.input_side, layer.output_side = sides
        return layer

    def fit_sides(self, max_input_dim: int, max_output_dim: int) -> None:
        self.output_side = Side.fitting(self.groups, self.outputs, max_output_dim)
        if self.is_embedding:
            self.input_side = Side(self.groups, self.inputs, block_size=1)
        else:
            has_bias = self.bias is not None
            self.input_side = Side.fitting(self.groups, self.inputs, max_input_dim, bias=has_bias)

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.input_side, self.output_side

    @property
    def shorter_side(self) -> int:
        return min(self.groups * self.outputs, self.inputs)

    @property
    def dtype(self) -> torch.dtype:
        """Of its factors."""
        return torch.promote_types(self.weight.dtype, torch.float32)

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def view(self, weight: Tensor) -> Tensor:
        """This layer's part of the weight, or of anything shaped like it."""
        whole = self.kind.weight_view(weight)
        return whole if self.piece is None else whole[:, self.piece]

    def describe_factors(self) -> str:
        text = f"inputs {self.input_side}, outputs {self.output_side}"
        return text if self.groups == 1 else f"{text}, in each of {self.groups} groups"
