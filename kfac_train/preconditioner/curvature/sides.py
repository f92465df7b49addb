"""The storage of one Kronecker factor: dense, block-diagonal or diagonal."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

# Past this, blocks hold too small a share of the factor to be worth their memory.
MAX_BLOCKS = 8


@dataclass(frozen=True)
class Side:
    """A factor over `dim` features, stored as (groups, blocks, block_size, block_size).

    Dense is one block, and diagonal is blocks of size 1. The last block is padded with zeros.
    """

    groups: int
    dim: int
    block_size: int

    @classmethod
    def fitting(cls, groups: int, features: int, max_dim: int, *, bias: bool = False) -> "Side":
        """The fullest structure within `max_dim`. A bias column alone never splits a side."""
        blocks = math.ceil(features / max_dim)
        dim = features + bias
        return cls(groups, dim, math.ceil(dim / blocks) if blocks <= MAX_BLOCKS else 1)

    @property
    def blocks(self) -> int:
        return math.ceil(self.dim / self.block_size)

    @property
    def padded_dim(self) -> int:
        return self.blocks * self.block_size

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.groups, self.blocks, self.block_size, self.block_size

    def __str__(self) -> str:
        if self.blocks == 1:
            return str(self.dim)
        return f"{self.dim} " + ("diagonal" if self.block_size == 1 else f"in {self.blocks} blocks")

    def sum_outer_products(self, rows: Tensor) -> Tensor:
        """Σ r rᵀ over (rows, groups, dim), in this side's storage."""
        if self.block_size == 1:
            return rows.square().sum(0).reshape(self.shape)
        if self.padded_dim != self.dim:
            rows = F.pad(rows, (0, self.padded_dim - self.dim))
        blocks = rows.reshape(len(rows), -1, self.block_size).transpose(0, 1)
        if blocks.stride(-1) != 1:
            blocks = blocks.contiguous()
        return blocks.mT.bmm(blocks).view(self.shape)

    def mean_eigenvalues(self, factor: Tensor) -> Tensor:
        """Trace over dimension, for each group."""
        return factor.diagonal(dim1=-2, dim2=-1).sum((1, 2)) / self.dim


def multiply_right(matrix: Tensor, blocks: Tensor) -> Tensor:
    """(groups, rows, padded_dim) times a block-diagonal matrix in a side's storage."""
    _, count, size, _ = blocks.shape
    if size == 1:
        return matrix * blocks.flatten(1)[:, None]
    if count == 1:
        return matrix.bmm(blocks[:, 0])
    return (matrix.unflatten(2, (count, size)).transpose(1, 2) @ blocks).transpose(1, 2).flatten(2)


def multiply_left(blocks: Tensor, matrix: Tensor) -> Tensor:
    """A block-diagonal matrix in a side's storage times (groups, padded_dim, columns)."""
    _, count, size, _ = blocks.shape
    if size == 1:
        return blocks.flatten(1)[:, :, None] * matrix
    if count == 1:
        return blocks[:, 0].bmm(matrix)
    return (blocks @ matrix.unflatten(1, (count, size))).flatten(1, 2)
