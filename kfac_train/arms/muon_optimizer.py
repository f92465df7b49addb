"""Muon for matrices and AdamW for the rest, as one optimizer that never reads the device.

It is Muon at its strongest: each neuron's step is divided by its running size, as in NorMuon
(arXiv 2510.05491), and fused projections and stacked experts are taken matrix by matrix.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim.adamw import adamw

from kfac_train.arms.newton_schulz import fastest_dtype, orthogonalise
from kfac_train.curvature.batching import bypass_autograd
from kfac_train.runtime.shards import is_sharded, local_part

MAX_STACK_ELEMENTS = 1 << 26
NEURON_BETA = 0.95
# The root mean square of AdamW's step over its rate (Liu et al., arXiv 2502.16982).
ADAMW_RMS = 0.2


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

    def neurons(self, shape: torch.Size) -> int:
        return shape[0] * shape[1] if self.batched else shape[1 if self.transposed else 0]


class StepSettings(NamedTuple):
    rate: Tensor | float
    skip: Tensor | None
    momentum: float
    nesterov: bool
    match_adamw: bool
    dtype: torch.dtype


def _matrix_steps(updates: Tensor, moments: Tensor, settings: StepSettings) -> Tensor:
    """From (count, neurons, inputs) to steps of that shape. It advances `moments` in place."""
    _, neurons, inputs = updates.shape
    polar = orthogonalise(updates, settings.dtype).to(moments.dtype)
    sizes = torch.linalg.vector_norm(polar, dim=2, keepdim=True)
    squares, skip = sizes * sizes, settings.skip
    moments.lerp_(squares if skip is None else torch.where(skip, moments, squares), 1 - NEURON_BETA)
    scales = moments.clamp_min(1e-20).rsqrt_()
    # The scales share the step out among the neurons, and leave its length alone.
    scales /= torch.linalg.vector_norm(sizes * scales, dim=1, keepdim=True).clamp_min_(1e-12)
    if settings.match_adamw:
        scales *= settings.rate * (ADAMW_RMS * math.sqrt(neurons * inputs))
    else:
        scales *= settings.rate * (squares.sum(1, keepdim=True) * max(1, neurons / inputs)).sqrt()
    return polar.mul_(scales).to(updates.dtype)


def _steps(stack: Tensor, moments: Tensor, cut: Cut, settings: StepSettings) -> Tensor:
    """The steps for a stack of whole weights' updates. `moments` is (count, neurons)."""
    rows = stack.mT if cut.transposed else stack.flatten(1, 2) if cut.batched else stack.flatten(2)
    sizes = cut.sizes or (stack.shape[2] if cut.batched else rows.shape[1],)
    if len(set(sizes)) == 1:
        matrices = rows.reshape(-1, sizes[0], rows.shape[2])
        steps = _matrix_steps(matrices, moments.view(-1, sizes[0], 1), settings)
    else:
        pieces = zip(rows.split(list(sizes), 1), moments[..., None].split(list(sizes), 1))
        steps = torch.cat([_matrix_steps(*piece, settings) for piece in pieces], 1)
    return steps.reshape(rows.shape).mT if cut.transposed else steps.reshape(stack.shape)


def _steps_by_owner(
    stack: Tensor, moments: Tensor, cut: Cut, settings: StepSettings, weight: DTensor
) -> Tensor:
    """Each rank gathers some of the sharded updates whole, and sends their steps back.

    The neurons' moments are small, so every rank keeps them all.
    """
    mesh, shape = weight.device_mesh, torch.Size([len(stack), *weight.shape])
    by_rows = [Shard(p.dim + 1) if isinstance(p, Shard) else p for p in weight.placements]
    by_owner = [Shard(0) if isinstance(p, Shard) else p for p in weight.placements]
    everywhere = [Replicate()] * mesh.ndim

    def send(part: Tensor, whole: torch.Size, source: list[Any], target: list[Any]) -> Tensor:
        stride = torch.empty(whole, device="meta").stride()
        spread = DTensor.from_local(part, mesh, source, shape=whole, stride=stride)
        return spread.redistribute(mesh, target).to_local()

    own = send(stack, shape, by_rows, by_owner)
    own_moments = send(moments, moments.shape, everywhere, by_owner)
    steps = _steps(own, own_moments, cut, settings).contiguous() if len(own) else own
    moments.copy_(send(own_moments, moments.shape, by_owner, everywhere))
    return send(steps, shape, by_owner, by_rows)


class MuonStack(NamedTuple):
    """This rank's parts of weights that have the same shape and cut."""

    weights: list[Tensor]
    grads: list[Tensor]
    averages: list[Tensor]
    neuron_moments: list[Tensor]
    cut: Cut
    sharded_like: DTensor | None


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0].unsqueeze(0)


def _step_stacks(stacks: list[MuonStack], settings: StepSettings) -> None:
    momentum = settings.momentum
    for weights, grads, averages, neuron_moments, cut, sharded_like in stacks:
        if settings.skip is not None:
            kept = torch.where(settings.skip, _stacked(averages), _stacked(grads))
            grads = list(kept.unbind())
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        updates = torch._foreach_lerp(grads, averages, momentum) if settings.nesterov else averages
        stack = _stacked(list(updates))
        moments = _stacked(neuron_moments).to(torch.promote_types(stack.dtype, torch.float32))
        if sharded_like is None:
            steps = _steps(stack, moments, cut, settings)
        else:
            steps = _steps_by_owner(stack, moments, cut, settings, sharded_like)
        torch._foreach_copy_(neuron_moments, list(moments.unbind()))
        torch._foreach_sub_(weights, list(steps.unbind()))


class Muon(torch.optim.Optimizer):
    """Groups that set `muon` take Muon's update, and the others AdamW's.

    A step is as long as that of `torch.optim.Muon`. With `match_adamw`, it is as long as AdamW's
    at the same rate. Like torch's fused optimizers, it changes nothing while `found_inf` is 1.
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
        match_adamw: bool = False,
        cuts: Mapping[Tensor, Cut] | None = None,
        compile: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "betas": betas}
        super().__init__(groups, {**defaults, "weight_decay": 0.0, "muon": False})
        self._cuts, self._match_adamw = cuts or {}, match_adamw
        self._step_stacks: Callable[..., None] = _step_stacks
        if compile and not any(is_sharded(p) for group in groups for p in group["params"]):
            self._step_stacks = torch.compile(_step_stacks, dynamic=False)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            is_plain = self._step_stacks is _step_stacks and not any(map(is_sharded, parameters))
            with bypass_autograd() if is_plain else contextlib.nullcontext():
                (self._muon_step if group["muon"] else self._adamw_step)(parameters, group)
            if is_plain:
                torch.autograd.graph.increment_version(parameters)
        return loss

    def _muon_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        exact = torch.promote_types(weights[0].dtype, torch.float32)
        rate, device = group["lr"], weights[0].device
        skip = None if self.found_inf is None else self.found_inf > 0
        if skip is not None or self._step_stacks is not _step_stacks:
            # As a tensor it can be masked, and a new value causes no recompilation.
            rate = torch.full((), rate, dtype=exact, device=device)
            rate = rate if skip is None else rate.masked_fill(skip, 0)
        if group["weight_decay"]:
            torch._foreach_mul_([local_part(w) for w in weights], 1 - rate * group["weight_decay"])
        rule = group["momentum"], group["nesterov"], self._match_adamw, fastest_dtype(device)
        self._step_stacks(list(self._stacks(weights, exact)), StepSettings(rate, skip, *rule))

    def _stacks(self, weights: list[Any], exact: torch.dtype) -> Iterator[MuonStack]:
        alike, whole = defaultdict(list), Cut()
        for weight in weights:
            state, cut = self.state[weight], self._cuts.get(weight, whole)
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            if "neuron_moments" not in state:  # Only their ratios count, so they may start late.
                count = cut.neurons(weight.shape)
                state["neuron_moments"] = torch.zeros(count, dtype=exact, device=weight.device)
            parts = weight, weight.grad, state["momentum_buffer"]
            if is_sharded(weight):
                parts = tuple(map(local_part, parts))  # type: ignore[assignment]
            alike[weight.shape, weight.dtype, cut].append((weight, *parts, state["neuron_moments"]))
        for (shape, _, cut), members in alike.items():
            sharded_like = first if is_sharded(first := members[0][0]) else None
            ranks = 1 if sharded_like is None else sharded_like.device_mesh.size()
            size = ranks * max(1, MAX_STACK_ELEMENTS // max(1, shape.numel()))
            for start in range(0, len(members), size):
                _, own, grads, averages, moments = map(list, zip(*members[start : start + size]))
                yield MuonStack(own, grads, averages, moments, cut, sharded_like)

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
