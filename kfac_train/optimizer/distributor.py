"""Who computes each stack's direction, and how values travel: one process, DDP or FSDP2.

Every rank advances its own momentum and writes its own weights. Between the two, each stack has
one owner, who sees it whole.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfac_train.curvature.ranks import Ranks
from kfac_train.curvature.stacks import MAX_ELEMENTS
from kfac_train.curvature.wrappers import class_names
from kfac_train.optimizer.matrices import FACTORS, MOMENTS
from kfac_train.optimizer.stacks import WeightStack
from kfac_train.optimizer.tensors import is_sharded

Tensors = dict[str, Tensor]
Gather = Callable[[WeightStack], Tensors]
Compute = Callable[[WeightStack, Tensors], Tensors]
Results = Iterator[tuple[WeightStack, Tensors]]

WHAT_WORKS = (
    "KFACOptimizer works with DistributedDataParallel, and with fully_shard (FSDP2) on a 1-D mesh "
    "or on one that replicates and shards."
)


class Distributor:
    """One process, which computes everything."""

    size = 1

    def run(
        self, stacks: Sequence[WeightStack], gather: Gather, compute: Compute, names: Sequence[str]
    ) -> Results:
        """Each stack with this rank's part of the named tensors that `compute` gave its owner."""
        for stack in stacks:
            yield stack, compute(stack, gather(stack))

    def whole_factors(self, stack: WeightStack, factors: Tensor) -> Tensor:
        """On every rank, from each rank's part."""
        return factors

    def summed(self, values: Tensor) -> Tensor:
        """Over the ranks that share the stacks."""
        return values


def owners_in_rounds(stacks: Sequence[WeightStack], ranks: int) -> list[dict[WeightStack, int]]:
    """Owners for the stacks, in rounds of bounded memory. The dearest go to the idlest ranks."""
    rounds: list[dict[WeightStack, int]] = []
    loads, elements = [0.0] * ranks, 0
    for stack in sorted(stacks, key=lambda stack: stack.flops, reverse=True):
        if not rounds or (elements >= MAX_ELEMENTS and len(rounds[-1]) % ranks == 0):
            rounds, elements = [*rounds, {}], 0
        rounds[-1][stack] = owner = loads.index(min(loads))
        loads[owner] += stack.flops + 1
        elements += stack.elements
    return rounds


def _by_dtype(parts: Sequence[tuple[int, Tensor]]) -> dict[torch.dtype, list[tuple[int, Tensor]]]:
    alike = defaultdict(list)
    for rank, tensor in parts:
        alike[tensor.dtype].append((rank, tensor))
    return alike


def _copy_out(buffer: Tensor, targets: list[Tensor]) -> None:
    if targets:
        pieces = buffer.split([target.numel() for target in targets])
        torch._foreach_copy_(targets, [p.view(t.shape) for p, t in zip(pieces, targets)])


class ReplicaDistributor(Distributor):
    """DDP. Owners broadcast directions and the state that changed, so replicas stay bit-equal."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.size = ranks, ranks.world_size

    def run(
        self, stacks: Sequence[WeightStack], gather: Gather, compute: Compute, names: Sequence[str]
    ) -> Results:
        for owners in owners_in_rounds(stacks, self.size):
            results = {
                stack: compute(stack, gather(stack))
                if owner == self._ranks.rank
                else {n: torch.empty_like(stack.whole_like(n), device=stack.device) for n in names}
                for stack, owner in owners.items()
            }
            self._broadcast([(owners[s], results[s][name]) for s in owners for name in names])
            yield from results.items()

    def summed(self, values: Tensor) -> Tensor:
        return self._ranks.sum_numbers(values)

    def _broadcast(self, parts: Sequence[tuple[int, Tensor]]) -> None:
        ranks = self._ranks
        pending: list[tuple[Any, Tensor, list[Tensor]]] = []
        for dtype, alike in _by_dtype(parts).items():
            for owner in sorted({rank for rank, _ in alike}):
                tensors = [tensor for rank, tensor in alike if rank == owner]
                if owner == ranks.rank:
                    buffer = torch.cat([tensor.flatten().to(ranks.device) for tensor in tensors])
                else:
                    count = sum(tensor.numel() for tensor in tensors)
                    buffer = torch.empty(count, dtype=dtype, device=ranks.device)
                work = dist.broadcast(buffer, ranks.global_rank(owner), ranks.group, async_op=True)
                pending.append((work, buffer, [] if owner == ranks.rank else tensors))
        for work, buffer, targets in pending:
            work.wait()
            _copy_out(buffer, targets)


class ShardDistributor(Distributor):
    """FSDP2. The state stays sharded. Shards go to the owner, and results back, by all-to-all."""

    def __init__(self, mesh: Any) -> None:
        self._group = mesh.get_group(mesh.ndim - 1)
        self._rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)

    def _shard(self, stack: WeightStack, name: str, whole: Tensor, rank: int) -> Tensor:
        """A rank's part, cut as `torch.chunk` cuts it."""
        axis = 1
        if name not in (FACTORS, MOMENTS):
            axis += stack.order.index(stack.weights[0].placements[-1].dim)  # type: ignore[attr-defined]
        length = whole.shape[axis]
        chunk = math.ceil(length / self.size)
        start = min(length, rank * chunk)
        return whole.narrow(axis, start, min(chunk, length - start))

    def _shards(self, wholes: dict[WeightStack, Tensors]) -> list[tuple[int, Tensor]]:
        return [
            (rank, self._shard(stack, name, whole, rank))
            for stack, tensors in wholes.items()
            for name, whole in tensors.items()
            for rank in range(self.size)
        ]

    def run(
        self, stacks: Sequence[WeightStack], gather: Gather, compute: Compute, names: Sequence[str]
    ) -> Results:
        def empty(stack: WeightStack, like: Tensor) -> Tensor:
            return torch.empty(like.shape, dtype=like.dtype, device=stack.device)

        for owners in owners_in_rounds(stacks, self.size):
            parts = {stack: gather(stack) for stack in owners}
            wholes = {
                stack: {name: empty(stack, stack.whole_like(name)) for name in parts[stack]}
                for stack, owner in owners.items()
                if owner == self._rank
            }
            mine = [(owners[s], part) for s in owners for part in parts[s].values()]
            self._all_to_all(mine, self._shards(wholes), mine)

            computed = {stack: compute(stack, tensors) for stack, tensors in wholes.items()}
            results = {s: {name: parts[s][name] for name in names} for s in owners}
            mine = [(owners[s], part) for s in owners for part in results[s].values()]
            named = {s: {name: own[name] for name in names} for s, own in computed.items()}
            self._all_to_all(self._shards(named), mine, mine)
            yield from results.items()

    def _all_to_all(
        self,
        outgoing: Sequence[tuple[int, Tensor]],
        incoming: Sequence[tuple[int, Tensor]],
        on_every_rank: Sequence[tuple[int, Tensor]],
    ) -> None:
        """Each tensor comes with the rank that it goes to or comes from. One call for each type."""
        for dtype, [(_, like), *_] in _by_dtype(on_every_rank).items():
            sent, received = (
                [
                    [t for r, t in parts if r == rank and t.dtype == dtype]
                    for rank in range(self.size)
                ]
                for parts in (outgoing, incoming)
            )
            coming, going = ([sum(t.numel() for t in own) for own in s] for s in (received, sent))
            sending = torch.cat([like.new_empty(0), *(t.flatten() for own in sent for t in own)])
            buffer = like.new_empty(sum(coming))
            dist.all_to_all_single(buffer, sending, coming, going, group=self._group)
            _copy_out(buffer, [tensor for own in received for tensor in own])

    def whole_factors(self, stack: WeightStack, factors: Tensor) -> Tensor:
        whole = torch.empty_like(stack.whole_like(FACTORS), device=stack.device)
        to_all = [(rank, factors) for rank in range(self.size)]
        self._all_to_all(to_all, self._shards({stack: {FACTORS: whole}}), to_all)
        return whole

    def summed(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self._group)
        return values


def refuse_other_parallelism(model: nn.Module) -> None:
    names = {name for module in model.modules() for name in class_names(module)}
    if "FullyShardedDataParallel" in names:
        raise ValueError(f"FSDP1 flattens weights, so it is not supported. {WHAT_WORKS}")
    parameters: Any = model.named_parameters()
    for name, parameter in parameters:
        if not is_sharded(parameter):
            continue
        *outer, last = parameter.placements
        is_plain = type(last).__name__ == "Shard" and all(p.is_replicate() for p in outer)
        if "FSDPModule" not in names or not is_plain or len(outer) > 1:
            raise ValueError(f"{name!r} is tensor-parallel, which is not supported. {WHAT_WORKS}")
        if parameter.device.type == "cpu" and parameter.device_mesh.device_type != "cpu":
            raise ValueError(
                f"{name!r} is kept on the host by FSDP's CPU offload, which KFACOptimizer does not "
                "support. Shard without CPUOffloadPolicy."
            )


def ranks_of(parameters: Sequence[Any], group: Any) -> Ranks:
    """Unless a group is given, those of the parameters' mesh, or else the whole job."""
    mesh = next((p.device_mesh for p in parameters if is_sharded(p)), None)
    if group is None and mesh is not None and mesh.size() < dist.get_world_size():
        if mesh.ndim > 1:
            raise ValueError("the model's mesh is only part of the job: give its process_group")
        group = mesh.get_group()
    return Ranks(group, parameters[0].device if parameters else torch.device("cpu"))


def compare_ranks(ranks: Ranks, description: str, squares: Tensor) -> bool | None:
    """Whether all ranks have the same parameters and the same gradient, and so are replicas.

    `squares` is the gradient's squared norm. If it is zero or not finite on all ranks, it proves
    nothing, and the answer is `None`. The host waits for it, so ask only until there is one.
    """
    checksum = torch.full((), zlib.crc32(description.encode()) >> 8, device=ranks.device)
    own = torch.stack([checksum.float(), squares.to(ranks.device).float().nan_to_num(0, 0)])
    every = [torch.empty_like(own) for _ in range(ranks.world_size)]
    dist.all_gather(every, own, group=ranks.group)
    checksums, norms = torch.stack(every).mT.tolist()
    if len(set(checksums)) > 1:  # As under `ZeroRedundancyOptimizer`.
        return False
    # Cards of different kinds may round the norm of one gradient differently.
    return math.isclose(min(norms), max(norms), rel_tol=1e-6) if any(norms) else None
