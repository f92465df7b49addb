"""Muon's Newton-Schulz iteration (Jordan et al., 2024), which roughly orthogonalises a matrix."""

import functools

import torch
from torch import Tensor

from kfac_train.curvature.batching import cpu_has_bfloat16

A, B, C = 3.4445, -4.7750, 2.0315
ROUNDS = 5
# A single row or column has one singular value, which the rounds take from 1 to this.
VECTOR_LENGTH = functools.reduce(lambda s, _: A * s + B * s**3 + C * s**5, range(ROUNDS), 1.0)
# Above this aspect ratio, a round on the Gram matrix takes less arithmetic than a plain one.
GRAM_ASPECT_RATIO = 1.5
# On a CPU, float32 is faster for a stack whose Gram matrices take fewer multiplications than this.
# Iterating on the Gram matrix doubles that bound.
MIN_BFLOAT16_WORK = 2_000_000


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, as in `torch.optim.Muon`, except on a CPU where it would handicap Muon."""
    return torch.bfloat16 if device.type != "cpu" or cpu_has_bfloat16() else torch.float32


def orthogonalise(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Move the singular values of a (count, rows, columns) stack to between 0.7 and 1.2.

    The products are in `dtype`, except that a small stack on a CPU always uses float32.
    """
    x, (short, long) = matrices, sorted(matrices.shape[1:])
    is_wide = long > GRAM_ASPECT_RATIO * short
    if x.is_cpu and x.numel() * short < MIN_BFLOAT16_WORK * (2 if is_wide else 1):
        dtype = torch.float32
    x = x.to(dtype or fastest_dtype(x.device))
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min_(1e-7)
    if short == 1:
        return x * VECTOR_LENGTH
    # Each round multiplies the Gram matrix's rounding errors by about twelve. In 16 bits it must
    # therefore be formed again from x after two rounds.
    gram_spans = [1, 2, 2] if x.dtype.itemsize < 4 else [ROUNDS]
    for rounds in gram_spans if is_wide else [1] * ROUNDS:
        x = _iterate(x, rounds)
    return x


def _iterate(x: Tensor, rounds: int) -> Tensor:
    """Apply x <- (A + B G + C G²) x that many times, where G = x xᵀ.

    Every round's polynomial is as small as G, so they are multiplied together and applied to x
    once. This is the Gram Newton-Schulz of Dao-AILab. A tall x is multiplied from the right,
    which spares a transposed copy.
    """
    tall = x.shape[1] > x.shape[2]
    gram = x.mT.bmm(x) if tall else x.bmm(x.mT)
    terms = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    if rounds == 1:
        return torch.baddbmm(x, x, terms, beta=A) if tall else torch.baddbmm(x, terms, x, beta=A)
    product = terms.add(torch.eye(gram.shape[1], dtype=x.dtype, device=x.device), alpha=A)
    for _ in range(rounds - 1):
        half = torch.baddbmm(gram, gram, terms, beta=A)
        gram = torch.baddbmm(half, terms, half, beta=A)
        terms = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        product = torch.baddbmm(product, terms, product, beta=A)
    return x.bmm(product.mT) if tall else product.bmm(x)
