"""Muon for hidden weights and AdamW for the rest, as one optimizer that never reads the device."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.optim.adamw import adamw

from kfac_train.arms.newton_schulz import fastest_dtype, orthogonalise
from kfac_train.runtime.shards import is_sharded, local_part

MAX_STACK_ELEMENTS = 1 << 26


class Cut(NamedTuple):
    """How a weight divides into the matrices that are orthogonalised.

    Attributes:
        sizes: The outputs of each piece of a fused projection.
        transposed: Whether the weight is stored as (inputs, outputs).
        batched: Whether its first dimension counts separate matrices, such as experts.
    """

    sizes: tuple[int, ...] = ()
    transposed: bool = False
    batched: bool = False


def directions(stack: Tensor, cut: Cut, dtype: torch.dtype | None = None) -> Tensor:
    """Orthogonalise each matrix in a stack of whole weights' updates, and scale it as Muon does."""
    if cut.batched:
        return directions(stack.flatten(0, 1), Cut(), dtype).reshape(stack.shape)
    matrices = stack.mT if cut.transposed else stack.flatten(2)
    pieces = []
    for piece in matrices.split(list(cut.sizes or matrices.shape[1:2]), 1):
        aspect = math.sqrt(max(1, piece.shape[1] / piece.shape[2]))
        pieces.append(orthogonalise(piece, dtype).to(stack.dtype) * aspect)
    joined = torch.cat(pieces, 1) if cut.sizes else pieces[0]
    return joined.mT if cut.transposed else joined.reshape(stack.shape)


def _directions_by_owner(stack: Tensor, cut: Cut, weight: DTensor) -> Tensor:
    """Each rank gathers some of the sharded updates whole, and sends their steps back."""
    mesh, shape = weight.device_mesh, torch.Size([len(stack), *weight.shape])
    layout: dict[str, Any] = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
    by_rows = [Shard(p.dim + 1) if isinstance(p, Shard) else p for p in weight.placements]
    by_owner = [Shard(0) if isinstance(p, Shard) else p for p in weight.placements]
    shards = DTensor.from_local(stack, mesh, by_rows, **layout)
    own = shards.redistribute(mesh, by_owner).to_local()
    steps = directions(own, cut).contiguous() if len(own) else own
    return (
        DTensor.from_local(steps, mesh, by_owner, **layout).redistribute(mesh, by_rows).to_local()
    )


class MuonStack(NamedTuple):
    """This rank's parts of weights that have the same shape and cut."""

    weights: list[Tensor]
    grads: list[Tensor]
    averages: list[Tensor]
    cut: Cut
    sharded_like: DTensor | None


def _step_stacks(
    stacks: list[MuonStack],
    rate: Tensor,
    skip: Tensor,
    momentum: float,
    nesterov: bool,
    dtype: torch.dtype,
) -> None:
    for weights, grads, averages, cut, sharded_like in stacks:
        before = torch.stack(averages)
        gradient = torch.where(skip, before, torch.stack(grads))
        average = before.lerp(gradient, 1 - momentum)
        torch._foreach_copy_(averages, list(average.unbind()))
        update = gradient.lerp(average, momentum) if nesterov else average
        if sharded_like is None:
            step = directions(update, cut, dtype)
        else:
            step = _directions_by_owner(update, cut, sharded_like)
        torch._foreach_sub_(weights, list((step * rate).unbind()))


class Muon(torch.optim.Optimizer):
    """Groups that set `muon` take the update of `torch.optim.Muon`, and the others AdamW's.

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
        self._step_stacks: Callable[..., None] = _step_stacks
        if compile and not any(is_sharded(p) for group in groups for p in group["params"]):
            self._step_stacks = torch.compile(_step_stacks, dynamic=False)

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
        # The rate is a tensor, so that a new value does not cause a recompilation.
        exact = torch.promote_types(weights[0].dtype, torch.float32)
        rate = torch.full((), group["lr"], dtype=exact, device=weights[0].device)
        skip = rate < 0 if self.found_inf is None else self.found_inf > 0
        rate = rate.masked_fill(skip, 0)
        torch._foreach_mul_([local_part(w) for w in weights], 1 - rate * group["weight_decay"])
        stacks, dtype = list(self._stacks(weights)), fastest_dtype(rate.device)
        self._step_stacks(stacks, rate, skip, group["momentum"], group["nesterov"], dtype)

    def _stacks(self, weights: list[Any]) -> Iterator[MuonStack]:
        alike = defaultdict(list)
        for weight in weights:
            alike[weight.shape, weight.dtype, self._cuts.get(weight, Cut())].append(weight)
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        for (shape, _, cut), members in alike.items():
            first = members[0]
            ranks = first.device_mesh.size() if is_sharded(first) else 1
            size = ranks * max(1, MAX_STACK_ELEMENTS // max(1, shape.numel()))
            for start in range(0, len(members), size):
                some = members[start : start + size]
                yield MuonStack(
                    [local_part(weight) for weight in some],
                    [local_part(weight.grad) for weight in some],
                    [local_part(self.state[weight]["momentum_buffer"]) for weight in some],
                    cut,
                    first if is_sharded(first) else None,
                )

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["step"] = state["step"].to(parameter.device)  # Loading leaves it on the CPU.
        # The fused kernel walks memory, so a weight with gaps is stepped in a dense copy.
        dense = [
            p if p.stride() == state["exp_avg"].stride() else state["exp_avg"].clone().copy_(p)
            for p, state in zip(parameters, states)
        ]
        adamw(
            dense,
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
        for parameter, stepped in zip(parameters, dense):
            if stepped is not parameter:
                parameter.copy_(stepped)
