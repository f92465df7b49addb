"""The orthogonal factor of a matrix's polar decomposition, roughly, by Newton-Schulz iteration.

The polynomial is Muon's (Jordan et al., 2024). Each round multiplies small singular values by 3.4,
and keeps large ones between 0.7 and 1.2.
"""

import torch
from torch import Tensor

A, B, C = 3.4445, -4.7750, 2.0315
# From this aspect ratio up, the rounds are cheaper on the Gram matrix than on the matrix itself.
GRAM_ASPECT = 2
# With more rounds on it, rounding errors in the Gram matrix would grow without bound.
MAX_GRAM_ROUNDS = 3


def _uses_gram(short: int, long: int, rounds: int) -> bool:
    return long >= GRAM_ASPECT * short and rounds <= MAX_GRAM_ROUNDS


def polar_flops(short: int, long: int, rounds: int) -> int:
    if _uses_gram(short, long, rounds):
        return 4 * short**2 * long + 2 * (4 * rounds - 3) * short**3
    return rounds * (4 * short**2 * long + 2 * short**3)


def polar(x: Tensor, rounds: int) -> Tensor:
    """For matrices shaped (B, rows, columns), with norms near 1."""
    is_wide = x.shape[1] <= x.shape[2]

    def gram_of(x: Tensor) -> Tensor:
        return x.bmm(x.mT) if is_wide else x.mT.bmm(x)

    def times(square: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return (square, x) if is_wide else (x, square)

    # The Gram matrix's norm bounds the top singular value more tightly than the matrix's own does.
    gram = gram_of(x)
    scale = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True).clamp_min_(1e-20).rsqrt_()
    gram = gram.mul_(scale.square())
    if _uses_gram(*sorted(x.shape[1:]), rounds):  # type: ignore[call-arg, misc]
        identity = A * torch.eye(gram.shape[1], dtype=x.dtype, device=x.device)
        total = None
        for number in range(rounds):
            change = gram.baddbmm(gram, gram, beta=B, alpha=C).add_(identity)
            total = change * scale if total is None else torch.bmm(*times(change, total))
            if number < rounds - 1:
                gram = change.bmm(gram).bmm(change)
        assert total is not None
        return torch.bmm(*times(total, x))
    x = x * scale
    for number in range(rounds):
        gram = gram_of(x) if number else gram
        x = x.baddbmm(*times(gram.baddbmm(gram, gram, beta=B, alpha=C), x), beta=A)
    return x
