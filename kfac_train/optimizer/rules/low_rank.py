"""The lower rungs: the top rung's rule, worked out in the top k directions only.

    U = L · clip(L · M · R) · R

L and R are roots of low-rank factors. Where `polar` levels all singular values, `clip` lowers the k
largest to the size of the rest. It tracks their directions by one round of subspace iteration in
each step, starting from the last step's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kfac_train.optimizer.factors import Shapes, Tensors, orthonormalise, precise, started
from kfac_train.optimizer.rules.matrix import Live, MatrixRule, squares_along, to_unit_norm

# The rest is taken to hold at least this share of the squared norm, which rounding cannot resolve.
MIN_REST = 0.01
# A multiple of the mean squared singular value. It keeps the basis whole for a low-rank matrix.
SHIFT = 0.05


def _project(x: Tensor, vectors: Tensor, axis: int) -> Tensor:
    """x contracted along an axis with (B, that side, k), as (B, k, the other side).

    x is never transposed, which can make a thin product on a CPU thirty times slower.
    """
    return vectors.mT.bmm(x) if axis == 1 else x.bmm(vectors).mT


def clip_top_singular_values(x: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """x is (B, rows, columns), and is overwritten. `basis` is (B, the shorter side, k)."""
    is_wide = x.shape[1] <= x.shape[2]
    axis, (short, rank) = 1 if is_wide else 2, basis.shape[1:]
    total = squares_along(x, 1).to(basis.dtype).sum(1, keepdim=True)
    image = _project(x, _project(x, basis.to(x.dtype), axis).mT, 3 - axis).mT.to(basis.dtype)
    image = image.addcmul_(basis, total + 1e-20, value=SHIFT / short)
    basis = orthonormalise(precise(image))[0].to(basis.dtype)

    directions = basis.to(x.dtype)
    top = _project(x, directions, axis)  # (B, k, the longer side)
    squares = squares_along(top, 1).to(basis.dtype)
    rest = torch.maximum(total - squares.sum(1, keepdim=True), MIN_REST * total) / (short - rank)
    top = top.mul_(((rest / (squares + 1e-30)).sqrt().clamp_max(1) - 1).to(x.dtype))
    return x.baddbmm_(*((directions, top) if is_wide else (top.mT, directions.mT))), basis


@dataclass(frozen=True)
class LowRankRule(MatrixRule):
    rank: int

    @property
    def name(self) -> str:
        return f"rank {self.rank}"

    def moment_shapes(self) -> Shapes:
        return super().moment_shapes() | {"singular_vectors": (min(self.shape), self.rank)}

    def step_flops(self) -> int:
        return 2 * self.whitening_flops() + 8 * self.rank * self.shape[0] * self.shape[1]

    def direction(
        self,
        momentum: Tensor,  # (B, rows, columns)
        live: Live,
        roots: dict[int, Tensors],  # Each has a basis (B, side, k) and a root (B, k, k) within it.
        moments: Tensors,  # "neurons", and "singular_vectors": (B, the shorter side, k).
        beta2: Tensor,  # ()
    ) -> tuple[Tensor, Tensors]:
        whiten = self.whitener(roots, momentum.dtype)
        x = whiten(to_unit_norm(momentum))
        x, vectors = clip_top_singular_values(x, started(moments["singular_vectors"]))
        x, neurons = self.normalise_neurons(whiten(x), live, moments["neurons"], beta2)
        return x, {"neurons": neurons, "singular_vectors": vectors}
