"""The storage of one Kronecker factor: dense, block-diagonal or diagonal."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# The defaults of `max_rows` and `max_factor_dim`.
MAX_ROWS = 1024
MAX_FACTOR_DIM = 1024
# Past this, blocks hold too small a share of the factor to be worth their memory.
MAX_BLOCKS = 8


class Factors(NamedTuple):
    """A and G, or something made from each, in their sides' storage."""

    inputs: Tensor
    outputs: Tensor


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

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def add_outer_products(
        self, sums: Tensor, rows: Tensor, weight: float = 1.0, probe: Tensor | None = None
    ) -> None:
        """sums += weight · Σ r rᵀ over samples shaped (groups, samples, dim)."""
        if self.block_size == 1:
            sums.flatten(1).add_(rows.square().sum(1), alpha=weight)
            return
        blocks = rows
        if self.block_size != self.dim:
            if self.padded_dim != self.dim:
                rows = F.pad(rows, (0, self.padded_dim - self.dim))
            blocks = rows.unflatten(2, (-1, self.block_size)).transpose(1, 2).flatten(0, 1)
        if 1 not in blocks.stride()[1:]:
            blocks = blocks.contiguous()
        sums.flatten(0, 1).baddbmm_(blocks.mT, blocks, alpha=weight)

    def add_to_diagonal(self, sums: Tensor, counts: Tensor, probe: Tensor | None = None) -> None:
        """Σ r rᵀ for one-hot rows, given how often each is hot."""
        counts = F.pad(counts, (0, self.padded_dim - self.dim))
        sums.diagonal(dim1=-2, dim2=-1).add_(counts.view(self.blocks, self.block_size))

    def traces(self, factor: Tensor) -> Tensor:
        """One for each group."""
        return factor.diagonal(dim1=-2, dim2=-1).sum((1, 2))

    def mean_eigenvalues(self, factor: Tensor) -> Tensor:
        return self.traces(factor) / self.dim


@dataclass(frozen=True)
class SketchedSide(Side):
    """A factor known only by its product with `block_size` probe vectors, and by its diagonal.

    It is stored as (groups, 1, probes + 1, dim), with the diagonal last. Both are sums over
    samples, so they add up over micro-batches and ranks as a dense factor does.
    """

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.groups, 1, self.block_size + 1, self.dim

    def add_outer_products(
        self, sums: Tensor, rows: Tensor, weight: float = 1.0, probe: Tensor | None = None
    ) -> None:
        if probe is None:
            probe = cosine_basis(self.dim, self.block_size, rows).expand(len(rows), -1, -1)
        products, diagonal = sums.flatten(1, 2).split_with_sizes([self.block_size, 1], 1)
        products.baddbmm_(rows.bmm(probe.to(rows)).mT, rows, alpha=weight)
        diagonal.add_(rows.square().sum(1, keepdim=True), alpha=weight)

    def add_to_diagonal(self, sums: Tensor, counts: Tensor, probe: Tensor | None = None) -> None:
        probe = cosine_basis(self.dim, self.block_size, counts) if probe is None else probe[0]
        sums[0, 0, :-1].addcmul_(probe.to(counts).mT, counts)
        sums[0, 0, -1].add_(counts)

    def traces(self, factor: Tensor) -> Tensor:
        return factor[:, 0, -1].sum(1)


def cosine_basis(size: int, rank: int, like: Tensor) -> Tensor:
    """Orthonormal columns to start a subspace iteration from. They need no random generator.

    None is constant, since a softmax or a LayerNorm leaves exactly nothing along that direction.
    """
    rows, columns = (torch.arange(n, device=like.device, dtype=like.dtype) for n in (size, rank))
    basis = torch.outer(rows + 0.5, (columns + 0.5) * (math.pi / size)).cos_()
    return basis / torch.linalg.vector_norm(basis, dim=0)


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


def pad_matrices(matrices: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
    """(groups, outputs, inputs), with zeros up to the whole blocks of both factors."""
    columns = inputs.shape[1] * inputs.shape[2] - matrices.shape[2]
    rows = outputs.shape[1] * outputs.shape[2] - matrices.shape[1]
    return F.pad(matrices, (0, columns, 0, rows)) if columns or rows else matrices
