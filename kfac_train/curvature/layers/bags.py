"""A call of `embedding_bag`, seen as lookups whose gradients are shares of their bags'."""

from typing import Any

import torch
from torch import Tensor


def bag_lookups(
    tokens: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    *,
    mode: str,
    padding_idx: int | None,
    bags: int,
) -> Tensor:
    """Each lookup's token, bag and share. They come as one tensor, because a tap saves one."""
    places = torch.arange(tokens.numel(), device=tokens.device)
    if offsets is None or tokens.ndim == 2:
        owners = places // max(1, tokens.shape[-1])
    else:
        owners = torch.searchsorted(offsets.long(), places, right=True) - 1
    tokens = tokens.flatten().long()
    # With `include_last_offset`, tokens past the last offset are in no bag.
    is_used = owners < bags if padding_idx is None else (owners < bags) & (tokens != padding_idx)
    owners, shares = owners.clamp_max(bags - 1), is_used.float()
    if mode != "sum":
        sizes = shares.new_zeros(bags).index_add(0, owners, shares).clamp_min(1)[owners]
        # Under "max" a token gets 1/n of its bag's features, which is as much energy as this.
        shares = shares / (sizes if mode == "mean" else sizes.sqrt())
    if weights is not None:
        shares = shares * weights.detach().flatten().float()
    return torch.stack([tokens, owners, shares.view(torch.int32).long()])


def lookups_of_call(module: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor | None:
    """For a call of `nn.EmbeddingBag`. A nested input gives none."""
    given = dict(zip(("input", "offsets", "per_sample_weights"), args)) | kwargs
    if given["input"].is_nested:
        return None
    return bag_lookups(
        given["input"],
        given.get("offsets"),
        given.get("per_sample_weights"),
        mode=module.mode,
        padding_idx=module.padding_idx,
        bags=len(output),
    )


def unpacked(lookups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tokens, owners, shares = lookups.unbind()
    return tokens, owners, shares.int().view(torch.float32)
