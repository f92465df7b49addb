"""Layers of one shape, gathered so that an operation serves them all."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.capture.statistics import Statistics, packed_sizes
from kfac_train.curvature.layers.layer import Layer

# A stack's temporaries are a few times this many numbers, so memory does not follow the depth.
MAX_ELEMENTS = 1 << 26
# A CPU gains nothing from stacks beyond its cache, and pays for the copies.
MAX_ELEMENTS_ON_CPU = 1 << 19
# A compiled function sees one set of shapes for each stack.
MAX_COMPILED_SHAPES = 512


def group_alike(
    layers: Iterable[Layer],
    also_by: Callable[[Layer], Hashable] = lambda layer: None,
    parts: int = 1,
) -> list[list[Layer]]:
    """Layers that can be stacked, in pieces of bounded memory, and in at least `parts` pieces."""
    alike: dict[Any, list[Layer]] = defaultdict(list)
    for layer in layers:
        weight = layer.weight
        form = layer.view_shape, layer.sides, type(layer.kind), weight.dtype, weight.device
        # An embedding's gradient may be sparse.
        alike[layer if layer.is_embedding else (form, also_by(layer))].append(layer)
    pieces = []
    for members in alike.values():
        first = members[0]
        limit = MAX_ELEMENTS_ON_CPU if first.weight.is_cpu else MAX_ELEMENTS
        elements = max(first.view_shape.numel(), *(side.numel for side in first.sides))
        count = max(parts, math.ceil(len(members) / max(1, limit // elements)))
        size = math.ceil(len(members) / count)
        pieces += [members[start : start + size] for start in range(0, len(members), size)]
    return pieces


def stack_like(views: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """An empty stack laid out as the views are, so that one fast call copies all of them."""
    first = views[0]
    order = sorted(range(first.ndim), key=first.stride, reverse=True)
    layout = [0, *(axis + 1 for axis in order)]
    return torch.empty_permuted(
        (len(views), *first.shape), layout, dtype=dtype, device=first.device
    )


def gather(views: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
    """One stack of them, with zeros for those missing. A lone one may be given back as it is."""
    present = [view for view in views if view is not None]
    if len(views) == 1:
        return present[0][None].to(dtype)
    stack = stack_like(present[:1] * len(views), dtype)
    if len(present) < len(views):
        stack.zero_()
    slots = [slot for slot, view in zip(stack.unbind(), views) if view is not None]
    torch._foreach_copy_(slots, present)
    return stack


def scaled_slots(
    views: Sequence[Tensor | None], values: Tensor, scales: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """The views that are there, and beside each its part of values · scales, in its own form.

    `values` is (layers, groups, outputs, inputs), and `scales` broadcasts over (layers, groups).
    """
    present = [view for view in views if view is not None]
    stack = stack_like(present[:1] * len(views), present[0].dtype)
    scales = scales.view(*scales.shape, *[1] * (stack.ndim - scales.ndim))
    torch.mul(values.reshape(stack.shape), scales, out=stack)
    return present, [slot for slot, view in zip(stack.unbind(), views) if view is not None]


def scatter(views: Sequence[Tensor | None], values: Tensor, scales: Tensor) -> None:
    """Write values · scales into the views, which keep their strides and their storage."""
    if len(views) == 1 and (view := views[0]) is not None:
        torch.mul(values.reshape(view.shape), scales.view(()), out=view)
    elif any(view is not None for view in views):
        torch._foreach_copy_(*scaled_slots(views, values, scales))


def stacked_sums(members: Sequence[Statistics]) -> list[Tensor]:
    """Sums of inputs and of gradients, and rows, over all groups. The layers' own are used up."""
    first = members[0].layer
    sizes = packed_sizes(first)
    packed = [statistics.packed for statistics in members]
    if all(part is None for part in packed):
        stack = torch.zeros(len(members), sum(sizes), dtype=first.dtype, device=first.weight.device)
    else:
        stack = gather(packed, first.dtype)
    for statistics in members:
        statistics.packed = None
    inputs, outputs, rows = (part.contiguous() for part in stack.split(sizes, 1))
    return [
        inputs.view(-1, *first.input_side.shape[1:]),
        outputs.view(-1, *first.output_side.shape[1:]),
        rows.view(-1),
    ]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pure function of stacks, with a graph for each stack's shapes."""
    graphs = torch.compile(function, fullgraph=True, dynamic=False)
    limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], MAX_COMPILED_SHAPES)
    return torch._dynamo.config.patch(limits)(graphs)
