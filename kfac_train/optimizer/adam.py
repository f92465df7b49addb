"""AdamW for vectors and whatever else is no matrix, by torch's fused kernel."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from kfac_train.optimizer.shards import local

MOMENTS = ("exp_avg", "exp_avg_sq")


def prepare_state(parameter: Tensor, state: dict[str, Any]) -> None:
    """New, or with the values that it has, in the parameter's own type, place and layout."""
    fits = all(name in state and state[name].shape == parameter.shape for name in MOMENTS)
    old = dict(state) if fits else {}
    state.clear()
    state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
    state.update({name: torch.zeros_like(parameter) for name in MOMENTS})
    for name in state if old else ():
        state[name].copy_(old[name])


def _real(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def adam_step(
    parameters: Sequence[Tensor],
    states: Mapping[Tensor, dict[str, Any]],
    group: dict[str, Any],
    is_finite: Tensor,
) -> None:
    operands: dict[torch.device, list[list[Tensor]]] = defaultdict(list)
    stand_ins = []
    for parameter in parameters:
        if parameter.grad is not None:
            state, weight, grad = states[parameter], _real(parameter), _real(parameter.grad)
            moments = [_real(state[name]) for name in MOMENTS]
            # The kernel walks memory, and so needs all in one dense layout.
            if grad.is_sparse or grad.stride() != moments[0].stride():
                grad = torch.empty_like(moments[0]).copy_(grad.to_dense())
            if weight.stride() != moments[0].stride():
                stand_ins.append((weight, weight := torch.empty_like(moments[0]).copy_(weight)))
            operands[weight.device].append([weight, grad, *moments, state["step"]])
    for device, rows in operands.items():
        weights, grads, averages, squares, steps = map(list, zip(*rows))
        adamw(
            weights,
            grads,
            averages,
            squares,
            [],
            steps,
            fused=True,
            found_inf=(~is_finite).to(device, torch.float32),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
    for weight, stand_in in stand_ins:
        weight.copy_(stand_in)
