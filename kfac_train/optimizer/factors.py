"""The three forms of a Kronecker factor: dense, low-rank and diagonal.

A factor is a running average of a layer's input covariance A, or of the covariance G of its output
gradients. Each batch's is scaled to a mean eigenvalue of 1, so the scale of the loss never reaches
it. Its root is (factor + DAMPING)^(-1/4), up to a constant. Roots are stored less the
identity, so that a state of zeros means "nothing is known yet", and whitens nothing.

Every method works on a batch of B matrices. `axis` is the axis of the matrices that the factor
belongs to: 1 for their rows, and 2 for their columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kfac_train.curvature.factors import Side, SketchedSide, cosine_basis
from kfac_train.optimizer.roots import inverse_fourth_root, rounds_for

DAMPING = 0.1

Tensors = dict[str, Tensor]
Whiten = Callable[[Tensor], Tensor]
Shapes = dict[str, tuple[int, int]]


def started(basis: Tensor) -> Tensor:
    """The basis, with cosines in place of each matrix of zeros."""
    is_blank = basis.square().sum((1, 2), keepdim=True) == 0
    return torch.where(is_blank, cosine_basis(*basis.shape[1:], basis), basis)  # type: ignore[call-arg, misc]


def precise(tensor: Tensor) -> Tensor:
    """Cholesky QR squares the condition number, which float32 and TensorFloat-32 cannot bear."""
    return tensor if tensor.device.type == "mps" else tensor.double()


def orthonormalise(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Q and a lower triangular P with columns = Q Pᵀ, by Cholesky QR, which needs no host."""
    lower = torch.linalg.cholesky_ex(columns.mT @ columns).L
    return torch.linalg.solve_triangular(lower.mT, columns, upper=True, left=False), lower


def _trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1)


def _identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def _add_projection(total: Tensor, x: Tensor, basis: Tensor, scaled: Tensor, axis: int) -> Tensor:
    """total += x multiplied along an axis by scaled · basisᵀ, which is symmetric."""
    if axis == 1:
        return total.baddbmm_(scaled, basis.mT.bmm(x))
    return total.baddbmm_(x.bmm(basis), scaled.mT)


def _averaged(old: Tensor, fresh: Tensor, is_known: Tensor, decay: float) -> Tensor:
    return fresh.lerp(old, is_known.to(old.dtype) * decay)


@dataclass(frozen=True)
class Factor(ABC):
    size: int

    @abstractmethod
    def shapes(self) -> Shapes:
        """Of the state for one matrix."""

    @abstractmethod
    def side(self, groups: int) -> Side:
        """How the hooks sum a batch's samples for this factor."""

    @abstractmethod
    def step_flops(self) -> int:
        """Of one whitening, for each weight of the matrix."""

    @abstractmethod
    def refresh_flops(self, samples: float) -> float: ...

    @abstractmethod
    def refreshed(
        self, state: Tensors, sums: Tensor, probe: Tensor | None, decay: float, dtype: torch.dtype
    ) -> Tensors:
        """The state with a batch's sums averaged in. Roots may be finished in `dtype`."""

    @abstractmethod
    def whitener(
        self, state: Tensors, axis: int, dtype: torch.dtype, twice: bool = False
    ) -> Whiten:
        """A function that multiplies x by the root, or by its square. It may overwrite x."""

    @abstractmethod
    def multiply(self, state: Tensors, x: Tensor, axis: int) -> Tensor:
        """x times the factor."""

    def probe(self, state: Tensors) -> Tensor | None:
        """The vectors that the hooks multiply the next batch's covariance with, if any."""
        return None


@dataclass(frozen=True)
class DenseFactor(Factor):
    def __str__(self) -> str:
        return str(self.size)

    def shapes(self) -> Shapes:
        return dict.fromkeys(("factor", "root"), (self.size, self.size))

    def side(self, groups: int) -> Side:
        return Side(groups, self.size, self.size)

    def step_flops(self) -> int:
        return 2 * self.size

    def refresh_flops(self, samples: float) -> float:
        rounds = len(rounds_for(self.size, DAMPING, torch.float32))
        return 2 * samples * self.size**2 + 8 * (rounds - 1) * self.size**3

    def refreshed(
        self, state: Tensors, sums: Tensor, probe: Tensor | None, decay: float, dtype: torch.dtype
    ) -> Tensors:
        fresh, old = sums[:, 0], state["factor"]
        factor = _averaged(old, fresh * (self.size / _trace(fresh)), _trace(old) > 0, decay)
        rounds = rounds_for(self.size, DAMPING, factor.dtype)
        root = inverse_fourth_root(factor, DAMPING, rounds, dtype)
        return {"factor": factor, "root": root - _identity_like(root)}

    def whitener(
        self, state: Tensors, axis: int, dtype: torch.dtype, twice: bool = False
    ) -> Whiten:
        root = state["root"] + _identity_like(state["root"])
        root = (root.bmm(root) if twice else root).to(dtype)
        return root.bmm if axis == 1 else lambda x: x.bmm(root)

    def multiply(self, state: Tensors, x: Tensor, axis: int) -> Tensor:
        factor = state["factor"].to(x.dtype)
        return factor.bmm(x) if axis == 1 else x.bmm(factor)


@dataclass(frozen=True)
class LowRankFactor(Factor):
    """The top `rank` directions and a flat rest: basis · core · basisᵀ + rest · (1 − basis basisᵀ).

    A refresh is one round of subspace iteration, read as a Nyström approximation. It needs only the
    product of the batch's covariance with the old basis, so no dense factor is ever formed.
    """

    rank: int

    def __str__(self) -> str:
        return f"{self.size} at rank {self.rank}"

    def shapes(self) -> Shapes:
        square = self.rank, self.rank
        return {"basis": (self.size, self.rank), "factor": square, "root": square}

    def side(self, groups: int) -> Side:
        return SketchedSide(groups, self.size, self.rank)

    def step_flops(self) -> int:
        return 4 * self.rank

    def refresh_flops(self, samples: float) -> float:
        return (4 * samples + 12 * self.rank) * self.size * self.rank + 50 * self.rank**3

    def probe(self, state: Tensors) -> Tensor:
        return started(state["basis"])

    def _rest(self, core: Tensor) -> Tensor:
        """The mean eigenvalue outside the basis, since all of them sum to `size`."""
        return (self.size - _trace(core)).clamp_min(0) / (self.size - self.rank)

    def refreshed(
        self, state: Tensors, sums: Tensor, probe: Tensor | None, decay: float, dtype: torch.dtype
    ) -> Tensors:
        if probe is None:
            probe = cosine_basis(self.size, self.rank, sums).repeat(len(sums), 1, 1)
        fresh = sums[:, 0, :-1].mT * (self.size / sums[:, 0, -1].sum(1).view(-1, 1, 1))
        is_known = state["basis"].square().sum((1, 2), keepdim=True) > 0
        image = _averaged(self.multiply(state, probe, 1), fresh, is_known, decay)
        # The damped factor is the one approximated, as it has full rank however small the batch.
        image, probe = precise(image.add_(probe, alpha=DAMPING)), precise(probe)
        basis, lower = orthonormalise(image)
        half = torch.linalg.solve_triangular(
            torch.linalg.cholesky_ex(probe.mT @ image).L, lower, upper=False
        )
        core = (half.mT @ half - DAMPING * _identity_like(half)).to(sums.dtype)
        rounds = rounds_for(self.size, DAMPING, core.dtype)
        root = inverse_fourth_root(core, DAMPING, rounds, core.dtype)
        root = root * (self._rest(core) + DAMPING).pow(0.25) - _identity_like(root)
        return {"basis": basis.to(sums.dtype), "factor": core, "root": root}

    def whitener(
        self, state: Tensors, axis: int, dtype: torch.dtype, twice: bool = False
    ) -> Whiten:
        root, basis = state["root"], state["basis"].to(dtype)
        root = root.baddbmm(root, root, beta=2) if twice else root
        scaled = basis.bmm(root.to(dtype))
        return lambda x: _add_projection(x, x, basis, scaled, axis)

    def multiply(self, state: Tensors, x: Tensor, axis: int) -> Tensor:
        core, rest = state["factor"], self._rest(state["factor"])
        basis = state["basis"].to(x.dtype)
        scaled = basis.bmm((core - rest * _identity_like(core)).to(x.dtype))
        return _add_projection(x * rest.to(x.dtype), x, basis, scaled, axis)


@dataclass(frozen=True)
class DiagonalFactor(Factor):
    """For a vocabulary, whose covariance is mostly how often each token occurs."""

    def __str__(self) -> str:
        return f"{self.size} diagonal"

    def shapes(self) -> Shapes:
        return {"factor": (1, self.size)}

    def side(self, groups: int) -> Side:
        return Side(groups, self.size, 1)

    def step_flops(self) -> int:
        return 1

    def refresh_flops(self, samples: float) -> float:
        return 2 * samples * self.size

    def refreshed(
        self, state: Tensors, sums: Tensor, probe: Tensor | None, decay: float, dtype: torch.dtype
    ) -> Tensors:
        fresh, old = sums.view(-1, 1, self.size), state["factor"]
        is_known = old.sum(2, keepdim=True) > 0
        return {"factor": _averaged(old, fresh / fresh.mean(2, keepdim=True), is_known, decay)}

    def whitener(
        self, state: Tensors, axis: int, dtype: torch.dtype, twice: bool = False
    ) -> Whiten:
        root = (state["factor"] + DAMPING).pow(-0.5 if twice else -0.25).to(dtype)
        return lambda x: x.mul_(root.mT if axis == 1 else root)

    def multiply(self, state: Tensors, x: Tensor, axis: int) -> Tensor:
        factor = state["factor"].to(x.dtype)
        return x * (factor.mT if axis == 1 else factor)
