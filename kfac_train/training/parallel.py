"""One model over many ranks."""

import contextlib
import inspect
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from kfac_train.runtime import distributed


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
