"""Adam's direction, for vectors and for whatever else is no matrix. The decay is applied later."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.optimizer.tensors import laid_out_like, local

MOMENTS = ("exp_avg", "exp_avg_sq")


def as_real(tensor: Any) -> Tensor:
    tensor = local(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def directions(
    weights: Sequence[Tensor],
    states: Sequence[dict[str, Any]],
    betas: tuple[float, float],
    eps: float | Tensor,
    skip: Tensor,
) -> list[Tensor]:
    """For weights of one device and type. The moments advance unless `skip` is 1."""
    averages, squares = ([as_real(state[name]) for state in states] for name in MOMENTS)
    grads = laid_out_like([as_real(weight.grad) for weight in weights], averages)
    # torch's fused kernel, at a rate of -1, leaves the direction in weights that start at zero.
    found = [torch.empty_like(average) for average in averages]
    torch._foreach_zero_(found)
    steps = [state["step"] for state in states]
    torch._foreach_add_(steps, 1 - skip, alpha=1)
    settings = {"beta1": float(betas[0]), "beta2": float(betas[1]), "weight_decay": 0.0}
    torch._fused_adamw_(  # type: ignore[call-overload]
        *(found, grads, averages, squares, [], steps),
        **settings,
        lr=-1.0,
        eps=1e-30 if isinstance(eps, Tensor) else eps,
        amsgrad=False,
        maximize=False,
        found_inf=skip,
    )
    if isinstance(eps, Tensor):  # The kernel takes no tensor for it.
        roots = torch._foreach_sqrt(squares)
        torch._foreach_mul_(found, roots)
        torch._foreach_add_(roots, eps.to(roots[0]).clamp_min(1e-30), alpha=1)
        torch._foreach_div_(found, roots)
    return found
