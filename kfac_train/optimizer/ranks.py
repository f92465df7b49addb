"""Finding out how the optimizers of a job's ranks are related, and refusing what cannot work."""

import enum
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfac_train.curvature.ranks import Ranks
from kfac_train.curvature.shards import is_sharded, local, own_region, shape_of, sharded_axis
from kfac_train.curvature.wrappers import class_names
from kfac_train.optimizer.job import Job, group_of_meshes
from kfac_train.optimizer.tensors import plain

WHAT_WORKS = (
    "KFACOptimizer works with DistributedDataParallel, and with weights that are DTensors, as "
    "fully_shard (FSDP2) and torch's parallel styles make them."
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
        if hasattr(parameter, "_st_info"):
            raise ValueError(
                f"{name!r} is a tensor-parallel shard that was made a plain tensor for DDP, which "
                "is not supported. Use fully_shard on a mesh that replicates."
            )
        if not is_sharded(parameter):
            continue
        mesh, placements = parameter.device_mesh, parameter.placements
        is_known = all(p.is_replicate() or sharded_axis(p, 1) is not None for p in placements)
        if not is_known or (
            local(parameter).numel()
            and local(parameter).shape != shape_of(own_region(parameter.shape, placements, mesh))
        ):
            raise ValueError(
                f"{name!r} is placed as {placements}, with a shard of shape "
                f"{tuple(local(parameter).shape)}. KFACOptimizer supports Replicate, and Shard as "
                "torch.chunk cuts it."
            )
        if parameter.device.type == "cpu" and parameter.device_mesh.device_type != "cpu":
            raise ValueError(
                f"{name!r} is kept on the host by FSDP's CPU offload, which KFACOptimizer does not "
                "support. Shard without CPUOffloadPolicy."
            )


def ranks_of(parameters: Sequence[Any], group: Any) -> Ranks:
    if parameters:
        return Ranks(group, parameters[0].device)
    needs_card = dist.is_available() and dist.is_initialized() and dist.get_backend(group) == "nccl"
    return Ranks(group, torch.device("cuda" if needs_card else "cpu"))


def job_of(names: Mapping[Any, str], matrices: Collection[Tensor], group: Any) -> Job:
    """Unless a group is given, the ranks of the largest mesh. The host waits for it."""
    meshes = list(dict.fromkeys(p.device_mesh for p in names if is_sharded(p)))
    ranks = Ranks(group or group_of_meshes(meshes), next(iter(names)).device)
    members = set(map(ranks.global_rank, range(ranks.world_size)))
    if not all(members.issuperset(mesh.mesh.flatten().tolist()) for mesh in meshes):
        raise ValueError(
            "the model's weights lie on meshes that reach outside KFACOptimizer's ranks: give all "
            "the ranks that train this model as process_group"
        )
    # Where a mesh repeats over the ranks, or there is none, the ranks must hold copies.
    repeated = [
        p
        for p in matrices
        if (p.device_mesh.size() if is_sharded(p) else 1) < len(members)  # type: ignore[attr-defined]
    ]
    own = (
        [(name, tuple(p.shape)) for p, name in names.items()],
        [tuple(mesh.get_coordinate()) for mesh in meshes],
        [_sums_of([p] if p.grad is None else [p, p.grad], ranks.device).tolist() for p in repeated],
    )
    every: list[Any] = [None] * ranks.world_size
    dist.all_gather_object(every, own, ranks.group)
    shapes, coordinates, sums = zip(*every)
    if any(other != own[0] for other in shapes):
        raise ValueError(
            "the ranks of a sharded model gave KFACOptimizer different parameters. Give each the "
            "same ones, and give each pipeline stage a process_group of its own ranks."
        )
    job = Job(ranks.group, ranks.device, dict(zip(meshes, zip(*coordinates))))
    for weight, found in zip(repeated, zip(*sums)):
        for holders in job.holders(
            weight, weight.shape, getattr(weight, "placements", ())
        ).values():
            if not _are_equal(list(zip(*[found[rank] for rank in holders]))):
                raise ValueError(
                    f"{names[weight]!r} is not sharded over all of the model's ranks, so those "
                    "that repeat it must hold copies, but its values or its gradient differ. Make "
                    "it a DTensor on a mesh of all ranks, or give it an optimizer of its own."
                )
    return job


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


def _sums_of(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Two sums over a sample of the tensors. The first is of magnitudes."""
    samples = [sample_of(plain(tensor.detach())).to(device).float() for tensor in tensors]
    sample = torch.cat([torch.zeros(1, device=device), *samples])
    signs = torch.arange(len(sample), device=device).cos()
    return torch.stack([sample.abs().sum(), sample.dot(signs)]).nan_to_num(0, 0, 0)


def _are_equal(sums: Sequence[Sequence[float]]) -> bool:
    """From each of those two sums on all ranks."""
    return all(max(own) - min(own) <= ROUNDING * max(sums[0]) for own in sums)


def _fingerprint(names: Mapping[Tensor, str], device: torch.device) -> Tensor:
    """A checksum of the names and shapes, and then the sums of the gradient."""
    description = str([(name, tuple(p.shape)) for p, name in names.items()])
    checksum = torch.full((1,), float(zlib.crc32(description.encode()) >> 8), device=device)
    return torch.cat([checksum, _sums_of([p.grad for p in names if p.grad is not None], device)])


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
            if not max(sums[0]):
                return None, ranks if relation is Relation.REPLICAS else None
            if own and _are_equal(sums):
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
