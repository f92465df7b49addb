"""One model over many ranks: replicated by DDP, sharded by FSDP2, or split layer by layer."""

import contextlib
import copy
import inspect
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from kfac_train.curvature.wrappers import class_names
from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.shards import is_sharded, split_like
from kfac_train.training.blocks import find_blocks
from kfac_train.training.meta_init import initial_values
from kfac_train.training.options import TrainingOptions
from kfac_train.training.tensor_parallel import split_layers


def check_layout(model: nn.Module, parallel: str) -> None:
    """A user's model may arrive wrapped or sharded already."""
    wrappers = {name for module in model.modules() for name in class_names(module)}
    split = any(map(is_sharded, model.parameters()))
    if "FullyShardedDataParallel" in wrappers or (split and "FSDPModule" not in wrappers):
        raise UsageError(
            "a model under FSDP1 or tensor parallelism is not supported. Give the plain model, "
            "with --parallel fsdp (FSDP2) or ddp, or with the lm recipe's --tensor-parallel"
        )
    if split and parallel != "fsdp":
        raise UsageError("the model is under fully_shard, which needs --parallel fsdp")
    if parallel == "fsdp" and "DistributedDataParallel" in wrappers:
        raise UsageError("--parallel fsdp needs the plain model, and not one under DDP")


def replicate(model: nn.Module, may_idle: bool) -> nn.Module:
    if distributed.world_size() == 1 or isinstance(model, DistributedDataParallel):
        return model
    # Buffers are shared before validation and not at every forward pass, so that ranks may
    # validate different numbers of batches.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    # The search also stops DDP from reordering its buckets after the first step. With three
    # ranks or more that reorders sums, and a resumed run would differ in the last bits.
    search = may_idle or distributed.world_size() > 2
    return DistributedDataParallel(model, find_unused_parameters=search, **buffers)


def gradient_sync(model: nn.Module, *, wanted: bool) -> contextlib.AbstractContextManager[None]:
    if wanted or not isinstance(model, DistributedDataParallel):
        return contextlib.nullcontext()
    return model.no_sync()


@torch.no_grad()
def shard(model: nn.Module, device: torch.device, may_idle: bool, options: TrainingOptions) -> None:
    """In place, a block at a time, so that the card never holds the whole model."""
    if isinstance(model, FSDPModule):
        return
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            raise UsageError(f"--parallel fsdp cannot shard the scalar {name}: give it shape (1,)")
        weight.data = weight.data.contiguous()  # FSDP2 refuses channels_last.
    on_meta = any(weight.is_meta for weight in model.parameters())
    skeleton = copy.deepcopy(model) if on_meta else None
    for weight in () if on_meta else model.parameters():  # As DDP does.
        weight.copy_(distributed.as_on_rank_zero(weight.to(device)))
    width = options.tensor_parallel
    ranks, wants_shards = distributed.world_size() // width, options.parallel == "fsdp"
    if width == 1:
        mesh = init_device_mesh(device.type, (ranks,))
    else:  # DDP cannot wrap split layers, so FSDP2 replicates them.
        shape = (1, ranks, width) if wants_shards else (ranks, 1, width)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicas", "shards", "tensor"))
        split_layers(model, mesh["tensor"])
        mesh = mesh["shards"] if wants_shards else mesh["replicas", "shards"]
    if width == 1 or ranks > 1:
        for module in [*find_blocks(model).values(), model]:
            fully_shard(module, mesh=mesh)
    elif not on_meta:
        model.to(device)
    if may_idle and hasattr(model, "set_reduce_scatter_unused_params"):  # Not in older torch.
        model.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
    if skeleton is not None:
        model.to_empty(device=device)
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, value in initial_values(skeleton):
            tensors[name].copy_(split_like(value.to(device), tensors[name]))


def free_gathered_weights(model: nn.Module) -> None:
    """FSDP2 keeps the outermost module's whole after a forward pass, ready for a backward one."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
