"""Muon for hidden weights and AdamW for the rest, as one optimizer that never reads the device."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from kfac_train.preconditioner.curvature.polar import orthogonalise

MAX_STACK_ELEMENTS = 1 << 26


class Cut(NamedTuple):
    """How a weight falls into matrices shaped (outputs, inputs...)."""

    sizes: Sequence[int] = ()
    transposed: bool = False

    def pieces(self, tensor: Tensor) -> Sequence[Tensor]:
        tensor = tensor.mT if self.transposed else tensor
        return tensor.split(list(self.sizes)) if self.sizes else [tensor]


def muon_update(
    grads: Tensor, averages: Tensor, rate: Tensor, skip: Tensor, momentum: float, nesterov: bool
) -> tuple[Tensor, Tensor]:
    """For a stack of equal shapes: the new averages, and the steps to subtract."""
    grads = torch.where(skip, averages, grads)
    averages = averages.lerp(grads, 1 - momentum)
    updates = grads.lerp(averages, momentum) if nesterov else averages
    directions = orthogonalise(updates.flatten(2)).to(grads.dtype)
    aspect = math.sqrt(max(1, directions.shape[1] / directions.shape[2]))
    return averages, (directions * (rate * aspect)).reshape(grads.shape)


class Muon(torch.optim.Optimizer):
    """The update of `torch.optim.Muon`, with filters flattened, in groups that set `muon`.

    Like torch's fused optimizers, it changes nothing while its `found_inf` tensor is 1.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        groups: list[dict[str, Any]],
        *,
        lr: float,
        momentum: float,
        nesterov: bool,
        betas: tuple[float, float],
        cuts: Mapping[Tensor, Cut] | None = None,
        compile: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "betas": betas}
        super().__init__(groups, {**defaults, "weight_decay": 0.0, "muon": False})
        self._cuts = cuts or {}
        self._directions: Callable[..., Any] = _directions
        if compile:
            self._directions = torch.compile(_directions, dynamic=False)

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
        cuts = [self._cuts.get(weight, Cut()) for weight in weights]
        # A tensor, so that a new rate compiles nothing.
        exact = torch.promote_types(weights[0].dtype, torch.float32)
        rate = torch.full((), group["lr"], dtype=exact, device=weights[0].device)
        skip = rate < 0 if self.found_inf is None else self.found_inf > 0
        rate = rate.masked_fill(skip, 0)
        torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        grads = [weight.grad for weight in weights]
        steps = self._directions(
            grads, averages, cuts, rate, skip, group["momentum"], group["nesterov"]
        )
        torch._foreach_sub_(_pieces(weights, cuts), steps)

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["step"] = state["step"].to(parameter.device)  # Loading leaves it on the CPU.
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def _pieces(tensors: Sequence[Tensor], cuts: Sequence[Cut]) -> list[Tensor]:
    return [piece for tensor, cut in zip(tensors, cuts) for piece in cut.pieces(tensor)]


def _directions(
    grads: list[Tensor],
    averages: list[Tensor],
    cuts: list[Cut],
    rate: Tensor,
    skip: Tensor,
    momentum: float,
    nesterov: bool,
) -> list[Tensor]:
    """Update the averages in place, and return the step of each piece."""
    grads, averages = _pieces(grads, cuts), _pieces(averages, cuts)
    alike = defaultdict(list)
    for number, grad in enumerate(grads):
        alike[grad.shape, grad.dtype].append(number)
    steps: dict[int, Tensor] = {}
    for numbers in alike.values():
        size = max(1, MAX_STACK_ELEMENTS // max(1, grads[numbers[0]].numel()))
        for start in range(0, len(numbers), size):
            members = numbers[start : start + size]
            own = [averages[number] for number in members]
            stack = torch.stack([grads[number] for number in members])
            new, step = muon_update(stack, torch.stack(own), rate, skip, momentum, nesterov)
            torch._foreach_copy_(own, list(new.unbind()))
            steps.update(zip(members, step.unbind()))
    return [steps[number] for number in range(len(grads))]
