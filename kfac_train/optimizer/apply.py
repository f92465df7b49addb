"""The only code that writes weights: the step, the decay, and the rounding of 16-bit weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.optimizer.tensors import descend, laid_out_like, local

# A 16-bit weight w stands for w · (1 + rounding_error · UNIT), which is as fine as float32. Without
# that, a step below a 256th of a bfloat16 weight would round away.
ROUNDING_ERROR = "rounding_error"
UNIT = 2.0**-22


def apply_steps(
    weights: Sequence[Tensor],
    states: Sequence[dict[str, Any]],
    steps: list[Tensor],
    rate: Tensor,
    decay: float,
    skip: Tensor,
) -> None:
    """weight −= rate · (step + decay · weight) for weights of one type, unless `skip` is 1."""
    exact = laid_out_like(weights, steps)
    rate = rate.to(steps[0].device, steps[0].dtype if steps[0].is_cpu else torch.float32)
    if weights[0].itemsize != 2 or ROUNDING_ERROR not in states[0]:
        descend(exact, steps, rate, decay, skip)
        if copied := [index for index, weight in enumerate(weights) if weight is not exact[index]]:
            torch._foreach_copy_([weights[i] for i in copied], [exact[i] for i in copied])
    else:
        errors = [local(state[ROUNDING_ERROR]) for state in states]
        # A skipped step adds no error in, or a value halfway between two could round the other way.
        added, kept = laid_out_like(errors, steps), skip.to(steps[0])
        old = torch._foreach_mul(added, kept)
        torch._foreach_sub_(added, old)
        torch._foreach_addcmul_(exact, exact, added, value=UNIT)
        descend(exact, steps, rate, decay, skip)
        torch._foreach_copy_(list(weights), exact)
        _to_rounding_errors(exact, laid_out_like(weights, steps))
        torch._foreach_add_(exact, old)
        torch._foreach_copy_(errors, exact)
    # The fused kernel does not tell autograd that the weights have changed.
    torch.autograd.graph.increment_version(weights)


def _to_rounding_errors(exact: list[Tensor], rounded: list[Tensor]) -> None:
    """It overwrites both."""
    torch._foreach_sub_(exact, rounded)
    torch._foreach_add_(rounded, 1e-37)  # A weight of zero has no relative error.
    torch._foreach_div_(exact, rounded)
    torch._foreach_mul_(exact, 1 / UNIT)
    torch._foreach_clamp_min_(exact, -32767)
    torch._foreach_clamp_max_(exact, 32767)
    torch._foreach_round_(exact)
