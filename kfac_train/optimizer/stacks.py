"""Weights of one form, stacked so that each operation serves them all.

A stack keeps no tensor between steps. It copies from `optimizer.state` and back, so that the state
is the only truth. A stack of one weight works on that weight's own tensors.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.batching import cpu_has_bfloat16
from kfac_train.curvature.stacks import MAX_ELEMENTS
from kfac_train.optimizer.factors import LowRankFactor
from kfac_train.optimizer.ladder import flops_of
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, MatrixWeight
from kfac_train.optimizer.tensors import descend, laid_out_like, local, working_dtype

States = Mapping[Tensor, dict[str, Any]]
# A CPU is fastest while a stack fits in its cache.
ELEMENTS_IN_CACHE = 1 << 21
# On a CPU, bfloat16 products of smaller matrices than this are no faster than float32's.
MIN_BFLOAT16_FLOPS = 10_000_000


def _product_dtype(first: MatrixWeight) -> torch.dtype:
    """A direction needs no more than bfloat16, so products use it wherever that is faster."""
    device, dtype = first.weight.device, working_dtype(first.weight.dtype)
    if device.type == "cpu":
        is_faster = cpu_has_bfloat16() and first.pieces[0].rule.step_flops() >= MIN_BFLOAT16_FLOPS
    elif device.type == "cuda":
        is_faster = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        is_faster = device.type == "meta"  # Counts of operations stand for a card's.
    return torch.bfloat16 if is_faster and dtype == torch.float32 else dtype


class WeightStack:
    """Its tensors are contiguous, and shaped (weights, *a weight's axes in the order of memory)."""

    def __init__(self, members: Sequence[MatrixWeight], group_index: int) -> None:
        self.members, self.group_index = members, group_index
        self.weights = [member.weight for member in members]
        self.first = first = members[0]
        self.pieces, self.device = first.pieces, first.weight.device
        self.state_dtype = working_dtype(first.weight.dtype)
        self.product_dtype = _product_dtype(first)
        self.order = sorted(range(first.dense.ndim), key=first.dense.stride, reverse=True)
        self._restoring = [0, *(self.order.index(axis) + 1 for axis in range(len(self.order)))]
        self.has_probes = any(
            isinstance(factor, LowRankFactor)
            for p in self.pieces
            for factor in p.rule.factors or ()
        )
        # Where its weights stand among all of the optimizer's matrices, once a step has asked.
        self.positions: Tensor | None = None
        self.elements = len(members) * first.dense.numel()
        self.flops = len(members) * sum(
            flops_of(layer, piece.rule, 0) for layer, piece in zip(first.layers, self.pieces)
        )

    def with_gradients(self) -> "WeightStack | None":
        members = [member for member in self.members if member.weight.grad is not None]
        if len(members) == len(self.members):
            return self
        return WeightStack(members, self.group_index) if members else None

    def whole_like(self, name: str) -> Tensor:
        """A meta tensor with the shape and type that a named tensor has when it is not sharded."""
        count = len(self.members)
        if name in (FACTORS, MOMENTS):
            shape, dtype = list(self.first.packed_shape(name)), self.state_dtype
        else:
            shape, dtype = [self.first.dense.shape[axis] for axis in self.order], self.product_dtype
        return torch.empty(count, *shape, dtype=dtype, device="meta")

    def _stacked(self, tensors: list[Tensor]) -> Tensor:
        """The tensors as a stack, which for a single one may be a view of it."""
        if len(tensors) == 1 and tensors[0].dtype == self.product_dtype:
            return tensors[0].permute(self.order)[None].contiguous()
        shape = [tensors[0].shape[axis] for axis in self.order]
        stack = torch.empty(len(tensors), *shape, dtype=self.product_dtype, device=self.device)
        torch._foreach_copy_(self.unstacked(stack), tensors)
        return stack

    def unstacked(self, stack: Tensor) -> list[Tensor]:
        return list(stack.permute(self._restoring).unbind())

    def advance_momentum(self, states: States, beta: float, skip: Tensor) -> None:
        averages = [local(states[weight]["exp_avg"]) for weight in self.weights]
        grads = laid_out_like([local(weight.grad) for weight in self.weights], averages)
        descend(averages, grads, 1 - beta, 1.0, skip, ascend=True)

    def gather(self, states: States, beta: float, with_weights: bool) -> dict[str, Tensor]:
        """This rank's part of what a rule reads. "momentum" is Nesterov's look-ahead."""
        grads = [local(weight.grad).to_dense() for weight in self.weights]
        averages = [local(states[weight]["exp_avg"]) for weight in self.weights]
        gradient = self._stacked(grads)
        momentum = self._stacked(averages)
        look_ahead = momentum.lerp if momentum._base is not None else momentum.lerp_
        tensors = {"gradient": gradient, "momentum": look_ahead(gradient, 1 - beta)}
        if with_weights:
            tensors["weight"] = self._stacked([local(weight) for weight in self.weights])
        return tensors | {name: self.packed(states, name) for name in (FACTORS, MOMENTS)}

    def packed(self, states: States, name: str) -> Tensor:
        parts = [local(states[weight][name]) for weight in self.weights]
        return torch.stack(parts) if len(parts) > 1 else parts[0][None]

    def store(self, states: States, name: str, packed: Tensor) -> None:
        parts = [local(states[weight][name]) for weight in self.weights]
        if len(parts) > 1 or packed._base is not parts[0]:
            torch._foreach_copy_(parts, list(packed.unbind()))


def build_stacks(
    members: Iterable[MatrixWeight], group_of: Mapping[Tensor, int], ranks: int
) -> list[WeightStack]:
    """Stacks of bounded size. Each form is cut into enough of them for every rank to get one."""
    alike: dict[Any, list[MatrixWeight]] = defaultdict(list)
    for member in members:
        alike[group_of[member.weight], member.form].append(member)
    stacks = []
    for (group_index, _), own in alike.items():
        limit = ELEMENTS_IN_CACHE if own[0].weight.is_cpu else MAX_ELEMENTS
        most = max(1, limit // max(own[0].dense.numel(), own[0].numbers[FACTORS]))
        count = min(len(own), max(ranks, math.ceil(len(own) / most)))
        stacks += [WeightStack(own[start::count], group_index) for start in range(count)]
    return stacks
