"""A model's repeated blocks: the units in which it is sharded, recomputed and initialised."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from kfac_train.runtime.errors import UsageError
from kfac_train.training.skipping import leaving_buffers_alone


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The composite members of its outermost lists, unless they share a weight with the rest."""
    uses = _uses(model)
    return {
        name: block
        for name, block in _members(model, "")
        if (own := _uses(block)) and all(uses[weight] == count for weight, count in own.items())
    }


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _members(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, nn.AdaptiveLogSoftmaxWithLoss):
        return  # A rank may skip a tail, and the others would wait for it to gather the weights.
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    for name, child in module.named_children():
        if listed and any(True for _ in child.children()) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _members(child, f"{prefix}{name}.")


def recompute_activations(model: nn.Module, cleanup: contextlib.ExitStack) -> None:
    """Keep only each block's inputs for backward. No module is wrapped, so names stay the same."""
    blocks = find_blocks(model)
    if not blocks:
        raise UsageError(
            "--activation-checkpointing needs a model whose blocks are in an nn.ModuleList or an "
            "nn.Sequential"
        )
    for block in blocks.values():
        more: dict[str, Any] = {}
        if any(getattr(module, "track_running_stats", False) for module in block.modules()):
            more["context_fn"] = functools.partial(_counting_once, block)
        cleanup.callback(_restore_forward, block, vars(block).get("forward"))
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **more)


def _counting_once(block: nn.Module) -> tuple[Any, Any]:
    return contextlib.nullcontext(), leaving_buffers_alone(block)


def _restore_forward(block: nn.Module, own: Any) -> None:
    del block.forward
    if own is not None:
        block.forward = own
