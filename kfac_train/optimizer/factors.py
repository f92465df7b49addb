"""The three forms of a Kronecker factor: dense, low-rank and diagonal.

A factor is a running average of a layer's input covariance A, or of the covariance G of its output
gradients. Each batch's is scaled to a mean eigenvalue of 1, so the scale of the loss never reaches
it. Its root is (factor + damping)^(-1/4), up to a constant. Roots are no part of the state, as they
follow from it. A state of zeros means that nothing is known yet, and its root whitens nothing.

Every method works on a batch of B matrices. `axis` is the axis of the matrices that the factor
belongs to: 1 for their rows, and 2 for their columns.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.factors import Side, SketchedSide, cosine_basis
from kfac_train.optimizer.roots import rounds_for
from kfac_train.optimizer.tensors import Tensors, widest_dtype

# A dense factor is damped by the first share of its own diagonal, plus the second number. The other
# forms do not know each feature's variance apart from the rest, and add the first number itself.
DAMPING, LEAST_DAMPING = 0.1, 0.003

Shapes = dict[str, tuple[int, int]]


class Omission(NamedTuple):
    """How much of the whitening along one axis is left out."""

    # From 0 to 1, for each matrix.
    share: Tensor
    # Whether a dense factor still evens out its features' variances, and ignores only correlations.
    keeps_units: bool

    def gives_identity(self) -> bool:
        return not self.keeps_units and bool((self.share == 1).all())


def orthonormalise(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Q and a lower triangular P with columns = Q Pᵀ, by Cholesky QR, which needs no host.

    It squares the condition number, so give it float64.
    """
    lower = torch.linalg.cholesky_ex(columns.mT.bmm(columns)).L
    return torch.linalg.solve_triangular(lower.mT, columns, upper=True, left=False), lower


@functools.lru_cache(maxsize=64)
def _cosines(size: int, rank: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return cosine_basis(size, rank, torch.empty(0, dtype=dtype, device=device))


def _trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1)


def _identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def _damped_roots(eigenvalues: Tensor) -> Tensor:
    return eigenvalues * (eigenvalues + DAMPING).rsqrt()


def _averaged(old: Tensor, fresh: Tensor, is_known: Tensor, decay: float) -> Tensor:
    return fresh.lerp(old, is_known.to(old.dtype) * decay)


@dataclass(frozen=True)
class Factor(ABC):
    size: int

    @abstractmethod
    def shapes(self) -> Shapes:
        """Of the state for one matrix."""

    @abstractmethod
    def root_shape(self, axis: int) -> tuple[int, int]:
        """Of what `root` gives for one matrix."""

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
        self, state: Tensors, sums: Tensor, probe: Tensor | None, decay: float
    ) -> Tensors:
        """The state with a batch's sums averaged in."""

    @abstractmethod
    def root(
        self, state: Tensors, of_core: Tensor, axis: int, left_out: Omission | None, twice: bool
    ) -> Tensor:
        """The root, or with `twice` its square.

        `of_core` is the damped inverse fourth root of `state["factor"]`, where that is square.
        """

    @abstractmethod
    def multiply(self, state: Tensors, x: Tensor, axis: int) -> Tensor:
        """x times the factor."""

    def damped(self, core: Tensor) -> tuple[Tensor, float]:
        """The damped `state["factor"]`, as a matrix and a multiple of the identity to add to it."""
        return core, DAMPING

    def root_trace(self, state: Tensors, of_core: Tensor | None) -> Tensor:
        """tr(F · (F + damping)^-½), which is about that of F's square root.

        Without `of_core`, F is taken to be diagonal, as a head's G nearly is.
        """
        core = state["factor"]
        if of_core is None:
            return _damped_roots(core.diagonal(dim1=1, dim2=2)).sum(1)
        return (of_core.bmm(of_core) * core).sum((1, 2))

    def probe(self, state: Tensors) -> Tensor | None:
        """The vectors that the hooks multiply the next batch's covariance with, if any."""
        return None


@dataclass(frozen=True)
class DenseFactor(Factor):
    def __str__(self) -> str:
        return str(self.size)

    def shapes(self) -> Shapes:
        return {"factor": (self.size, self.size)}

    def root_shape(self, axis: int) -> tuple[int, int]:
        return self.size, self.size

    def side(self, groups: int) -> Side:
        return Side(groups, self.size, self.size)

    def step_flops(self) -> int:
        return 2 * self.size

    def refresh_flops(self, samples: float) -> float:
        """It is up to two rounds short. Stored states depend on the rules that it picks."""
        rounds = len(rounds_for(self.size, DAMPING, torch.float32))
        return 2 * samples * self.size**2 + 8 * (rounds - 1) * self.size**3

    def damped(self, core: Tensor) -> tuple[Tensor, float]:
        """One damping for all would hide the faint features beside a few with large units."""
        return core.addcmul(core, _identity_like(core), value=DAMPING), LEAST_DAMPING

    def refreshed(
        self, state: Tensors, sums: Tensor, probe: Tensor | None, decay: float
    ) -> Tensors:
        fresh, old = sums[:, 0], state["factor"]
        return {
            "factor": _averaged(old, fresh * (self.size / _trace(fresh)), _trace(old) > 0, decay)
        }

    def root(
        self, state: Tensors, of_core: Tensor, axis: int, left_out: Omission | None, twice: bool
    ) -> Tensor:
        root = of_core
        if left_out is not None:
            plain = _identity_like(root)
            if left_out.keeps_units:
                variances = state["factor"].diagonal(dim1=1, dim2=2)
                plain = (variances * (1 + DAMPING)).add_(LEAST_DAMPING).pow_(-0.25).diag_embed()
            root = root.lerp(plain.to(root), left_out.share.to(root))
        return root.bmm(root) if twice else root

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
        return {"basis": (self.size, self.rank), "factor": (self.rank, self.rank)}

    def root_shape(self, axis: int) -> tuple[int, int]:
        return self.rank, self.rank

    def side(self, groups: int) -> Side:
        return SketchedSide(groups, self.size, self.rank)

    def step_flops(self) -> int:
        return 4 * self.rank

    def refresh_flops(self, samples: float) -> float:
        return (4 * samples + 12 * self.rank) * self.size * self.rank + 50 * self.rank**3

    def probe(self, state: Tensors) -> Tensor:
        basis = state["basis"]
        return basis.where(
            basis.any((1, 2), True), _cosines(self.size, self.rank, basis.dtype, basis.device)
        )

    def _rest(self, core: Tensor) -> Tensor:
        """The mean eigenvalue outside the basis, since all of them sum to `size`."""
        return (self.size - _trace(core)).clamp_min(0) / (self.size - self.rank)

    def refreshed(
        self, state: Tensors, sums: Tensor, probe: Tensor | None, decay: float
    ) -> Tensors:
        if probe is None:
            probe = cosine_basis(self.size, self.rank, sums).repeat(len(sums), 1, 1)
        fresh = sums[:, 0, :-1].mT * (self.size / sums[:, 0, -1].sum(1).view(-1, 1, 1))
        is_known, wide = state["basis"].any((1, 2), True), widest_dtype(sums.device)
        image = _averaged(self.multiply(state, probe, 1), fresh, is_known, decay)
        # The damped factor is the one approximated, as it has full rank however small the batch.
        image, probe = image.add_(probe, alpha=DAMPING).to(wide), probe.to(wide)
        basis, lower = orthonormalise(image)
        half = torch.linalg.solve_triangular(
            torch.linalg.cholesky_ex(probe.mT.bmm(image)).L, lower, upper=False
        )
        core = _identity_like(half).baddbmm(half.mT, half, beta=-DAMPING)
        return {"basis": basis.to(sums.dtype), "factor": core.to(sums.dtype)}

    def root(
        self, state: Tensors, of_core: Tensor, axis: int, left_out: Omission | None, twice: bool
    ) -> Tensor:
        """The root is 1 + basis · change · basisᵀ, and this is the change."""
        change = of_core * (self._rest(state["factor"]) + DAMPING).pow(0.25)
        change = change.sub_(_identity_like(change))
        change = change if left_out is None else change.mul_(1 - left_out.share)
        return change.baddbmm(change, change, beta=2) if twice else change

    def root_trace(self, state: Tensors, of_core: Tensor | None) -> Tensor:
        of_rest = _damped_roots(self._rest(state["factor"])).view(-1)
        return super().root_trace(state, of_core).add_(of_rest, alpha=self.size - self.rank)

    def multiply(self, state: Tensors, x: Tensor, axis: int) -> Tensor:
        core, rest = state["factor"], self._rest(state["factor"])
        basis = state["basis"].to(x.dtype)
        scaled = basis.bmm((core - rest * _identity_like(core)).to(x.dtype))
        pair = (scaled, basis.mT.bmm(x)) if axis == 1 else (x.bmm(basis), scaled.mT)
        return (x * rest.to(x.dtype)).baddbmm_(*pair)


@dataclass(frozen=True)
class DiagonalFactor(Factor):
    """For a vocabulary, whose covariance is mostly how often each token occurs."""

    def __str__(self) -> str:
        return f"{self.size} diagonal"

    def shapes(self) -> Shapes:
        return {"factor": (1, self.size)}

    def root_shape(self, axis: int) -> tuple[int, int]:
        return (self.size, 1) if axis == 1 else (1, self.size)

    def side(self, groups: int) -> Side:
        return Side(groups, self.size, 1)

    def step_flops(self) -> int:
        return 1

    def refresh_flops(self, samples: float) -> float:
        return 2 * samples * self.size

    def refreshed(
        self, state: Tensors, sums: Tensor, probe: Tensor | None, decay: float
    ) -> Tensors:
        fresh, old = sums.reshape(-1, 1, self.size), state["factor"]
        is_known = old.any(2, True)
        return {"factor": _averaged(old, fresh / fresh.mean(2, keepdim=True), is_known, decay)}

    def root(
        self, state: Tensors, of_core: Tensor, axis: int, left_out: Omission | None, twice: bool
    ) -> Tensor:
        root = (state["factor"] + DAMPING).pow(-0.5 if twice else -0.25)
        return root.mT if axis == 1 else root

    def root_trace(self, state: Tensors, of_core: Tensor | None) -> Tensor:
        return _damped_roots(state["factor"]).sum((1, 2))

    def multiply(self, state: Tensors, x: Tensor, axis: int) -> Tensor:
        factor = state["factor"].to(x.dtype)
        return x * (factor.mT if axis == 1 else factor)
