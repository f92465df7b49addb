"""The rules that turn a matrix's momentum M into a direction U, up to a scale for each neuron.

    full rank   U = L · polar(L² · M · R) · R
    low rank    U = L · clip(L² · M · R²) · R
    embedding   U = M · L²
    Muon        U = polar(M), where curvature is switched off

L = G^(-1/4) and R = A^(-1/4), where G and A are K-FAC's factors, after damping (Martens and
Grosse, arXiv 1503.05671). L² makes the gradient's noise equal in all directions of the outputs, so
that large singular values stand for signal. R² does a part of the levelling that `clip` leaves out.
An embedding has no polar step, with which it learns more slowly than under AdamW. Nor is the factor
of its tokens applied, since the scale of each token would undo it. A diagonal root is not squared.

The functions work on B matrices, shaped (B, rows, columns), and may overwrite them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.optimizer.factors import DenseFactor, DiagonalFactor, Factor, orthonormalise
from kfac_train.optimizer.tensors import widest_dtype

FULL, LOW, EMBEDDING, MUON = "full rank", "low rank", "embedding", "Muon"
# Whitening has flattened the spectrum already, so three rounds do as well as Muon's five.
POLAR_ROUNDS = {FULL: 3, MUON: 5}
# Muon's polynomial (Jordan et al., 2024). Each round multiplies small singular values by 3.4, and
# keeps large ones between 0.7 and 1.2.
A, B, C = 3.4445, -4.7750, 2.0315
# From this aspect ratio up, the rounds are cheaper on the Gram matrix than on the matrix itself.
# With more than three rounds on it, its rounding errors would grow without bound.
GRAM_ASPECT, MAX_GRAM_ROUNDS = 1.5, 3
# The square of a dense root up to this size is kept, which saves an operation in a step. A larger
# root is applied twice, which saves memory. The ladder leaves both small costs out of its choices.
MAX_KEPT_SQUARE = 96
# In `clip`, the rest holds at least this share of the squared norm, which rounding cannot resolve.
MIN_REST = 0.01
# A multiple of the mean squared singular value. It keeps the basis whole for a low-rank matrix.
SHIFT = 0.05
# With its Gram matrix divided by this much more, three rounds of `polar` only scale a matrix.
MAX_SLACK = 1e4
# A neuron this far below the matrix's usual size is not raised any further.
NEURON_FLOOR = 1e-3


@dataclass(frozen=True)
class Rule:
    """The rule for matrices of one shape, as they lie in memory."""

    kind: str
    shape: tuple[int, int]
    # The axis that counts a layer's outputs, or an embedding's tokens: 1 or 2.
    neuron_axis: int
    # The factors of the rows and of the columns, if the rule uses curvature.
    factors: tuple[Factor, ...] = ()
    # How many singular values the low-rank rule clips.
    rank: int = 0

    @property
    def name(self) -> str:
        return f"rank {self.rank}" if self.kind == LOW else self.kind

    @property
    def neurons(self) -> int:
        return self.shape[self.neuron_axis - 1]

    @property
    def whitened_axes(self) -> tuple[int, ...]:
        if not self.factors:
            return ()
        return (3 - self.neuron_axis,) if self.kind == EMBEDDING else (1, 2)

    def is_squared(self, axis: int) -> bool:
        """Whether M is whitened by this axis's root twice."""
        # With a vocabulary's diagonal root squared, rare tokens would drown the others.
        is_diagonal = isinstance(self.factor_on(axis), DiagonalFactor)
        return not is_diagonal and (self.kind != FULL or axis == self.neuron_axis)

    def kept_powers(self, axis: int) -> tuple[int, ...]:
        """The powers of this axis's root that a refresh leaves for the steps."""
        if self.kind == EMBEDDING:
            return (2,)
        factor = self.factor_on(axis)
        is_large = isinstance(factor, DenseFactor) and factor.size > MAX_KEPT_SQUARE
        return (2, 1) if self.is_squared(axis) and not is_large else (1,)

    def softening(self, whitening: Tensor, levelling: Tensor) -> Tensor:
        """What the step needs in order to leave out these shares of the rule.

        That is how far a token's scale is drawn to the mean, `clip`'s power, or `polar`'s slack.
        """
        if self.kind == EMBEDDING:
            return whitening.clamp_min(NEURON_FLOOR**2)
        return (1 - levelling) / 2 if self.kind == LOW else MAX_SLACK**levelling

    def factor_on(self, axis: int) -> Factor:
        return self.factors[axis - 1]

    def root_memory_shape(self, axis: int) -> tuple[int, int]:
        """The kept powers lie one above the other."""
        rows, columns = self.factor_on(axis).root_shape(axis)
        return len(self.kept_powers(axis)) * rows, columns

    def whitening_flops(self) -> int:
        return self.shape[0] * self.shape[1] * sum(f.step_flops() for f in self.factors)

    def step_flops(self) -> int:
        """For one matrix."""
        short, long = sorted(self.shape)
        if self.kind == EMBEDDING:
            return short * long * sum(self.factor_on(a).step_flops() for a in self.whitened_axes)
        if self.kind == LOW:
            return 2 * self.whitening_flops() + 8 * self.rank * short * long
        rounds = POLAR_ROUNDS[self.kind]
        polar = rounds * (4 * short**2 * long + 2 * short**3)
        if long >= GRAM_ASPECT * short and rounds <= MAX_GRAM_ROUNDS:
            polar = 4 * short**2 * long + 2 * (4 * rounds - 3) * short**3
        return 2 * self.whitening_flops() + polar


class Root(NamedTuple):
    """A power of L or R. For a low-rank factor it is 1 + matrix · basisᵀ."""

    factor: Factor
    axis: int
    matrix: Tensor
    basis: Tensor | None = None


def whiten(x: Tensor, roots: Sequence[Root]) -> Tensor:
    for factor, axis, matrix, basis in roots:
        if basis is not None and axis == 1:
            x = x.baddbmm_(matrix, basis.mT.bmm(x))
        elif basis is not None:
            x = x.baddbmm_(x.bmm(basis), matrix.mT)
        elif isinstance(factor, DenseFactor):
            x = matrix.bmm(x) if axis == 1 else x.bmm(matrix)
        else:
            x = x.mul_(matrix)
    return x


def polar(x: Tensor, rounds: int, slack: Tensor, roots: Sequence[Root] = ()) -> Tensor:
    """A multiple of the polar decomposition's orthogonal factor, roughly, by Newton-Schulz.

    The rounds start from singular values of at most 1 / √slack, so with a slack above 1 they level
    only the larger ones. The result is whitened by `roots`.
    """
    _, rows, columns = x.shape
    if min(rows, columns) == 1:  # It has one singular value.
        return whiten(x, roots)
    is_wide = rows <= columns
    gram = x.bmm(x.mT) if is_wide else x.mT.bmm(x)
    # The Gram matrix's norm bounds the top singular value more tightly than the matrix's own does.
    bound = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True)
    bound = slack.baddbmm(bound, slack, beta=1e-18)
    gram = gram.div_(bound)
    change = gram.baddbmm(gram, gram, beta=B, alpha=C)
    if max(rows, columns) >= GRAM_ASPECT * min(rows, columns) and rounds <= MAX_GRAM_ROUNDS:
        change.diagonal(dim1=1, dim2=2).add_(A)
        total, half = change, change.bmm(gram)
        gram = half.bmm(change)
        for number in range(1, rounds):
            change = gram.baddbmm(gram, gram, beta=B, alpha=C)
            total = total.baddbmm(*((change, total) if is_wide else (total, change)), beta=A)
            if number < rounds - 1:
                half = gram.baddbmm(change, gram, beta=A)
                gram = half.baddbmm(half, change, beta=A)
        # The short side's root is cheaper to apply to this small matrix than to x.
        cut = int(bool(roots) and roots[0].axis == 1)
        near, far = (roots[:cut], roots[cut:]) if is_wide else (roots[cut:], roots[:cut])
        total = whiten(total, near)
        return whiten(total.bmm(x) if is_wide else x.bmm(total), far)
    x = x.mul_(bound.rsqrt_())
    for number in range(rounds):
        if number:
            gram = x.bmm(x.mT) if is_wide else x.mT.bmm(x)
            change = gram.baddbmm(gram, gram, beta=B, alpha=C)
        x = x.baddbmm(change, x, beta=A) if is_wide else x.baddbmm(x, change, beta=A)
    return whiten(x, roots)


def clip(x: Tensor, start: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
    """Lower the k largest singular values to the size of the rest, where `polar` levels them all.

    Their directions are tracked by one round of subspace iteration from `start`, which is
    (B, the shorter side, k). The new ones are returned too. x is never transposed, which can make
    a thin product on a CPU thirty times slower. With a power under a half, they are lowered less.
    """
    is_wide, (_, short, rank), wide = x.shape[1] <= x.shape[2], start.shape, widest_dtype(x.device)
    total = torch.linalg.vector_norm(x, dim=2, keepdim=True).to(wide)
    total = total.mT.bmm(total).add_(1e-12)
    image = x.bmm(start.mT.bmm(x).mT) if is_wide else x.bmm(start).mT.bmm(x).mT
    image = torch.addcmul(image, start, total, value=SHIFT / short)
    basis = orthonormalise(image)[0].to(x.dtype).nan_to_num_(0, 0, 0)

    top = basis.mT.bmm(x) if is_wide else x.bmm(basis).mT  # (B, k, the longer side)
    shares = top.square().sum(2, keepdim=True).div(total)
    rest = torch.rsub(shares.sum(1, keepdim=True), 1).clamp_min_(MIN_REST)
    top = top.mul_(
        rest.div_(short - rank).div(shares).pow_(power).clamp_max_(1).sub_(1).to(x.dtype)
    )
    return x.baddbmm_(*((basis, top) if is_wide else (top.mT, basis.mT))), basis
