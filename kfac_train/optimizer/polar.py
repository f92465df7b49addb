"""The nearest orthogonal matrix, roughly, by a Newton-Schulz iteration that needs no host."""

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, as in `torch.optim.Muon`, except on a CPU that would only emulate it.

    There it is several times slower than float32, which would handicap Muon in a comparison.
    """
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return torch.bfloat16 if device.type != "cpu" or native() else torch.float32


def orthogonalise(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """For a stack of them, shaped (count, rows, columns). The default dtype is the fastest.

    This is the iteration of Muon (Jordan et al., 2024). Singular values end between 0.7 and 1.2.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).to(dtype or fastest_dtype(matrices.device))
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.bmm(x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
