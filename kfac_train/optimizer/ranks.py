"""Finding out how the optimizers of a job's ranks are related, and refusing what cannot work."""

import enum
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfac_train.curvature.ranks import Ranks
from kfac_train.curvature.wrappers import class_names
from kfac_train.optimizer.tensors import is_sharded, plain

WHAT_WORKS = (
    "KFACOptimizer works with DistributedDataParallel, and with fully_shard (FSDP2) on a 1-D mesh "
    "or on one that replicates and shards."
)
# Cards of different kinds may round a sum over one gradient differently.
ROUNDING = 1e-5
SAMPLED_ENTRIES = 64


class Relation(enum.Enum):
    # The same parameters and the same gradient, as under DDP.
    REPLICAS = enum.auto()
    # One model and gradient, of which each steps a part, as under `ZeroRedundancyOptimizer`.
    PARTS = enum.auto()
    STRANGERS = enum.auto()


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
    if parameters:
        return Ranks(group, parameters[0].device)
    needs_card = dist.is_available() and dist.is_initialized() and dist.get_backend(group) == "nccl"
    return Ranks(group, torch.device("cuda" if needs_card else "cpu"))


class SomeRanks(Ranks):
    """Sums over some of a group's ranks. To make a group of them would need the others too."""

    def __init__(self, ranks: Ranks, members: Sequence[int]) -> None:
        super().__init__(ranks.group, ranks.device)
        self._members = members

    def sum_numbers(self, vector: Tensor) -> Tensor:
        vector, (first, *others) = vector.to(self.device), map(self.global_rank, self._members)
        if self.rank != self._members[0]:
            dist.send(vector, first, self.group)
            dist.recv(vector, first, self.group)
            return vector
        for other in others:
            dist.recv(part := torch.empty_like(vector), other, self.group)
            vector += part
        for other in others:
            dist.send(vector, other, self.group)
        return vector


def sample_of(gradient: Tensor) -> Tensor:
    """A few evenly spaced entries. Norms alone do not tell clipped gradients apart."""
    flat = gradient.flatten()
    return flat[:: len(flat) // SAMPLED_ENTRIES | 1][:SAMPLED_ENTRIES]


def _fingerprint(names: Mapping[Tensor, str], device: torch.device) -> Tensor:
    """A checksum of the names and shapes, and then two sums over a sample of the gradient."""
    description = str([(name, tuple(p.shape)) for p, name in names.items()])
    samples = [sample_of(plain(p.grad)).to(device).float() for p in names if p.grad is not None]
    sample = torch.cat([torch.zeros(1, device=device), *samples])
    signs = torch.arange(len(sample), device=device).cos()
    checksum = torch.full((), float(zlib.crc32(description.encode()) >> 8), device=device)
    return torch.stack([checksum, sample.abs().sum(), sample.dot(signs)]).nan_to_num(0, 0, 0)


def relation_of(
    ranks: Ranks, own: Mapping[Tensor, str], of_model: Mapping[Tensor, str]
) -> tuple[Relation | None, Ranks | None]:
    """From the names of the optimizer's parameters, and of all that the model trains.

    It also returns the ranks that work together, as ZeRO may leave some without parameters. A
    gradient that is zero or not finite on all ranks proves nothing, and the answer is then `None`.
    The host waits for it, so ask only until there is one.
    """
    mine = torch.stack([_fingerprint(names, ranks.device) for names in (own, of_model)])
    every = [torch.empty_like(mine) for _ in range(ranks.world_size)]
    dist.all_gather(every, mine if own else torch.full_like(mine, -1), group=ranks.group)
    of_own, of_models = torch.stack(every).transpose(0, 1).tolist()
    busy = [rank for rank, (checksum, *_) in enumerate(of_own) if checksum >= 0]
    if len(busy) < ranks.world_size:
        ranks, of_models = SomeRanks(ranks, busy), [of_models[rank] for rank in busy]
    for relation, found in ((Relation.REPLICAS, of_own), (Relation.PARTS, of_models)):
        if busy and len({checksum for checksum, *_ in found}) == 1:
            _, *sums = zip(*found)
            if not (size := max(sums[0])):
                return None, ranks if relation is Relation.REPLICAS else None
            are_equal = all(max(own) - min(own) <= ROUNDING * size for own in sums)
            if are_equal and own:
                return relation, ranks
            break
    return Relation.STRANGERS, None


def have_drifted(replicas: Ranks, norms: Tensor, gradient: Tensor) -> Tensor:
    """Whether the ranks' gradients differ, from each parameter's norm and one's entries."""
    own = torch.cat([norms.new_zeros(SAMPLED_ENTRIES), norms]).to(replicas.device)
    sample = sample_of(gradient)
    own[: len(sample)] = sample
    bounds = torch.stack([own, -own]).nan_to_num_(0, 0, 0)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group=replicas.group)
    return (bounds.sum(0) > ROUNDING * bounds.amax()).any().to(norms.device)
