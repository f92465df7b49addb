"""The logits of a head that no hook sees, such as one inside a fused or chunked cross-entropy.

The last call that is seen gives hidden vectors h. For a head W and a target t, their gradient is
c · (softmax(W h) − one-hot(t)) · W. We find c and t for a few vectors, and they give the gradient
at the logits. If no target explains the gradient, the loss is of another kind.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kfac_train.curvature.capture.logits import margin_of

SAMPLES = 32
# A larger table is no vocabulary, and its logits would take too much memory.
MAX_VOCABULARY = 1 << 20


class Logits(NamedTuple):
    """With g the gradient at the logits of a whole call."""

    # Whether the head explains the gradient at the hidden vectors, as 1 or 0.
    fits: Tensor
    energy: Tensor  # Σ g²
    variance: Tensor
    magnitude: Tensor  # Σ |g|
    margin: Tensor


def possible_heads(model: nn.Module) -> list[nn.Module]:
    """The model's last linear layer, and its largest embedding, which a head may be tied to."""
    modules = [m for m in model.modules() if m._parameters.get("weight") is not None]
    linear = [m for m in modules if isinstance(m, nn.Linear)][-1:]
    tables = [m for m in modules if isinstance(m, nn.Embedding)]
    tables = sorted(tables, key=lambda table: table.num_embeddings)[-1:]
    if linear and tables and linear[0].weight is tables[0].weight:
        tables = []
    return [m for m in (*linear, *tables) if _is_matrix(m._parameters["weight"])]


def _is_matrix(weight: Tensor | None) -> bool:
    if weight is None or nn.parameter.is_lazy(weight) or weight.ndim != 2:
        return False
    return weight.is_floating_point() and weight.itemsize > 1 and 1 < len(weight) <= MAX_VOCABULARY


def logits_of(head: nn.Module, hidden: Tensor, gradient: Tensor) -> Logits | None:
    """`None` if the head's weight is not whole on this device."""
    weight, bias = head._parameters.get("weight"), head._parameters.get("bias")
    if weight is None or type(weight) not in (Tensor, nn.Parameter) or not _is_matrix(weight):
        return None
    if weight.device != gradient.device or not weight.untyped_storage().size():
        return None
    (vocabulary, width), dtype = weight.shape, torch.promote_types(gradient.dtype, torch.float32)
    if width != gradient.shape[-1]:
        return None
    gradient = gradient.reshape(-1, width)
    sizes = torch.linalg.vector_norm(gradient, dim=1, dtype=dtype)
    # Vectors are drawn in proportion to their gradients, so padding and prompts never are.
    ends = sizes.cumsum(0)
    places = (torch.arange(SAMPLES, device=ends.device) + 0.5) * (ends[-1] / SAMPLES)
    index = torch.searchsorted(ends, places).clamp_max(len(ends) - 1)
    sizes = sizes[index, None]
    directions = gradient[index].to(dtype) / sizes

    def times(rows: Tensor, matrix: Tensor) -> Tensor:
        return (rows.to(matrix.dtype) @ matrix).to(dtype)

    logits = times(hidden.reshape(-1, width)[index], weight.T)
    logits = logits if bias is None else logits + bias
    chances = logits.softmax(1)
    mean = times(chances, weight)
    # For each target t, the squared norm of mean − W[t], and its product with the direction.
    squares = torch.linalg.vector_norm(weight, dim=1).to(dtype).square()
    distances = mean.square().sum(1, keepdim=True) - 2 * times(mean, weight.T) + squares
    products = (directions * mean).sum(1, keepdim=True) - times(directions, weight.T)
    rounding = 4 * torch.finfo(weight.dtype).eps * squares
    targets = (products.square() / distances.maximum(rounding)).argmax(1, keepdim=True)
    errors = chances.scatter_add(1, targets, -torch.ones_like(sizes))
    back = times(errors, weight)
    lengths = torch.linalg.vector_norm(back, dim=1, keepdim=True).clamp_min(1e-30)
    cosines = (directions * back / lengths).sum(1, keepdim=True)
    # Some target would explain about this share of any direction.
    by_chance = 1 - math.exp(-2 * math.log(2 * vocabulary) / width)
    errors, share = errors / lengths, ends[-1] / SAMPLES
    return Logits(
        cosines.square().mean() > math.sqrt(by_chance),
        (errors.square() * sizes).sum() * share,
        logits.var(1, correction=0).mean(),
        errors.abs().sum() * share,
        margin_of(logits, errors * cosines.sign()),
    )
