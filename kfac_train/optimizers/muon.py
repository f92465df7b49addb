"""Muon for hidden weights and AdamW for the rest, as one optimizer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adamw import adamw

from kfac_train.preconditioner.curvature.batching import batches_of_alike
from kfac_train.preconditioner.curvature.polar import orthogonalise


class Muon(torch.optim.Optimizer):
    """The update of `torch.optim.Muon`, with filters flattened, in groups that set `muon`."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        *,
        lr: float,
        momentum: float,
        nesterov: bool,
        betas: tuple[float, float],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "betas": betas}
        super().__init__(groups, {**defaults, "weight_decay": 0.0, "muon": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            if group["muon"]:
                self._muon_step(parameters, group)
            else:
                self._adamw_step(parameters, group)
        return loss

    def _muon_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        averages = [self.state[weight]["momentum_buffer"] for weight in weights]
        grads, momentum = [weight.grad for weight in weights], group["momentum"]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        updates = torch._foreach_lerp(grads, averages, momentum) if group["nesterov"] else averages
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        for batch in batches_of_alike(zip(weights, updates), lambda pair: pair[1:]):
            stack = torch.stack([update for _, update in batch])
            results = orthogonalise(stack.flatten(2))
            rate = group["lr"] * math.sqrt(max(1, results.shape[1] / results.shape[2]))
            for (weight, _), result in zip(batch, results.reshape(stack.shape)):
                weight.add_(result, alpha=-rate)

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states):
            if not state:
                state["step"] = torch.tensor(0.0)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
