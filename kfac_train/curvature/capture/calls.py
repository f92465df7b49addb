"""Describes calls of torch's functions as products, convolutions or lookups with a weight."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.curvature.layers.bags import bag_lookups
from kfac_train.curvature.layers.kinds import Convolution


class LinearCall(NamedTuple):
    """A matrix product. `weight` is shaped (groups, outputs, inputs).

    `inputs` is shaped (..., features), or (..., groups, features) if there are several groups.
    `arrange_output` brings the call's output, or its gradient, into the same layout.
    """

    weight: Tensor
    inputs: Tensor
    arrange_output: Callable[[Tensor], Tensor]


class GroupedCall(NamedTuple):
    """A `grouped_mm`, as for experts. `inputs` is sorted by group, and `ends` has the offsets."""

    weight: Tensor
    inputs: Tensor
    ends: Tensor


class ConvolutionCall(NamedTuple):
    weight: Tensor
    inputs: Tensor
    kind: Convolution


class LookupCall(NamedTuple):
    weight: Tensor
    tokens: Tensor
    padding_idx: int | None


class BagCall(NamedTuple):
    weight: Tensor
    lookups: Tensor  # As `bag_lookups` gives them.


WeightUse = LinearCall | GroupedCall | ConvolutionCall | LookupCall | BagCall
# Most operands are activations, so each parser first asks whether one is a weight.
IsWeight = Callable[[Any], bool]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _linear(
    is_weight: IsWeight, input: Any, weight: Any, *_: Any, **__: Any
) -> Iterator[WeightUse]:
    if is_weight(weight) and weight.ndim == 2:
        yield LinearCall(weight[None], input, _unchanged)


def _product(is_weight: IsWeight, *operands: Any, **named: Any) -> Iterator[WeightUse]:
    """Parse matmul, addmm and the like, which multiply their last two tensor arguments."""
    tensors = [value for value in (*operands, *named.values()) if isinstance(value, Tensor)]
    if len(tensors) < 2:
        return
    left, right = tensors[-2:]
    if is_weight(right) and right.ndim >= 2:
        yield from _linear_call(right.mT, left, _unchanged)
    if is_weight(left) and left.ndim >= 2:
        flip = _unchanged if right.ndim == 1 else lambda tensor: tensor.mT
        yield from _linear_call(left, flip(right), flip)


def _linear_call(
    weight: Tensor, inputs: Tensor, arrange: Callable[[Tensor], Tensor]
) -> Iterator[WeightUse]:
    axes = [axis for axis in range(-weight.ndim, -2) if weight.shape[axis] > 1]
    if not axes and inputs.ndim >= weight.ndim - 1:
        yield LinearCall(weight.view(1, *weight.shape[-2:]), inputs, arrange)
    elif len(axes) == 1 and inputs.ndim >= weight.ndim:
        [axis] = axes
        stack = weight.view(-1, *weight.shape[-2:])
        yield LinearCall(stack, inputs.movedim(axis, -2), lambda y: arrange(y).movedim(axis, -2))


def _grouped_product(
    is_weight: IsWeight, input: Any, mat2: Any, offs: Any = None, **_: Any
) -> Iterator[WeightUse]:
    if offs is not None and input.ndim == 2 and mat2.ndim == 3 and is_weight(mat2):
        yield GroupedCall(mat2.mT, input, offs)


def _einsum(is_weight: IsWeight, equation: Any, *operands: Any) -> Iterator[WeightUse]:
    operands = (
        tuple(operands[0])
        if len(operands) == 1 and type(operands[0]) in (list, tuple)
        else operands
    )
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return
    terms, output = equation.replace(" ", "").replace("...", ".").split("->")
    pairs = list(zip(terms.split(","), operands))
    for (own, weight), (other, inputs) in (pairs, pairs[::-1]):
        summed = [axis for axis in own if axis in other and axis not in output]
        made = [axis for axis in own if axis in output and axis not in other]
        shared = [axis for axis in own if axis in other and axis in output]
        if not is_weight(weight) or "." in own or len(summed) != 1 or len(made) != 1:
            continue
        rest = [axis for axis in output if axis not in own]
        if len(own) != 2 + len(shared) or len(shared) > 1 or set(other) - set(own) != set(rest):
            continue

        def rearrange(source: str, *parts: list[str]) -> Callable[[Tensor], Tensor]:
            pattern = f"{source}->{''.join(sum(parts, []))}".replace(".", "...")
            return lambda tensor: torch.einsum(pattern, tensor)

        matrix = rearrange(own, shared, made, summed)(weight)
        yield LinearCall(
            matrix if shared else matrix[None],
            rearrange(other, rest, shared, summed)(inputs),
            rearrange(output, rest, shared, made),
        )


def _convolution(transposed: bool) -> Callable[..., Iterator[WeightUse]]:
    order = ["output_padding", "groups", "dilation"] if transposed else ["dilation", "groups"]
    order = ["input", "weight", "bias", "stride", "padding", *order]

    def read(is_weight: IsWeight, *positional: Any, **named: Any) -> Iterator[WeightUse]:
        given = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        given |= dict(zip(order, positional)) | named
        weight: Any = given["weight"]
        if not is_weight(weight):
            return

        def each_axis(value: Any) -> Any:
            values = tuple(value) if isinstance(value, tuple | list) else (value,)
            return value if isinstance(value, str) else values * ((weight.ndim - 2) // len(values))

        geometry = SimpleNamespace(
            weight=weight,
            kernel_size=weight.shape[2:],
            groups=given["groups"],
            transposed=transposed,
            padding_mode="zeros",
            **{name: each_axis(given[name]) for name in ("stride", "padding", "dilation")},
        )
        yield ConvolutionCall(weight, given["input"], Convolution(geometry))  # type: ignore[arg-type]

    return read


def _embedding(
    is_weight: IsWeight, input: Any, weight: Any, padding_idx: Any = None, *_: Any, **__: Any
) -> Iterator[WeightUse]:
    if is_weight(weight) and weight.ndim == 2:
        yield LookupCall(weight, input, None if padding_idx is None else padding_idx % len(weight))


def _embedding_bag(
    is_weight: IsWeight, input: Any, weight: Any, **named: Any
) -> Iterator[WeightUse]:
    """torch hands a mode all the later arguments by name."""
    if input.is_nested or not (is_weight(weight) and weight.ndim == 2):
        return
    offsets, padding_idx = named["offsets"], named["padding_idx"]
    lookups = bag_lookups(
        input,
        offsets,
        named["per_sample_weights"],
        mode=named["mode"],
        padding_idx=None if padding_idx is None else padding_idx % len(weight),
        bags=len(input) if input.ndim == 2 else len(offsets) - named["include_last_offset"],
    )
    yield BagCall(weight, lookups)


def _indexing(is_weight: IsWeight, weight: Any, index: Any) -> Iterator[WeightUse]:
    is_tokens = isinstance(index, Tensor) and index.ndim and index.dtype in (torch.int, torch.long)
    if is_tokens and is_weight(weight) and weight.ndim == 2:
        yield LookupCall(weight, index % len(weight), None)


def _index_select(is_weight: IsWeight, input: Any, dim: Any, index: Any) -> Iterator[WeightUse]:
    if dim == 0:
        yield from _indexing(is_weight, input, index)


_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm")
PARSERS: dict[Any, Callable[..., Iterator[WeightUse]]] = {
    F.linear: _linear,
    **{getattr(owner, name): _product for owner in (torch, Tensor) for name in _PRODUCTS},
    Tensor.__matmul__: _product,
    torch._grouped_mm: _grouped_product,
    torch.einsum: _einsum,
    **{getattr(torch, f"conv{rank}d"): _convolution(False) for rank in (1, 2, 3)},
    **{getattr(torch, f"conv_transpose{rank}d"): _convolution(True) for rank in (1, 2, 3)},
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    Tensor.__getitem__: _indexing,
    torch.index_select: _index_select,
    Tensor.index_select: _index_select,
}
