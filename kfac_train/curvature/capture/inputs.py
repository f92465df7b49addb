"""Finds the data among a model's arguments, and the axis along which its examples lie."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from kfac_train.curvature.capture.taps import can_tap


def _is_like_mapping(value: Any) -> bool:
    if isinstance(value, fx.Proxy):  # It pretends to have every method.
        return False
    return hasattr(type(value), "keys") and callable(getattr(value, "values", None))


def data_in(arguments: Any) -> list[Tensor]:
    """The tensors that have examples and come from no trained layer.

    Where no tensor is given, they may be in a tokenizer's output or a batch of graphs.
    """
    leaves = tree_leaves(arguments)
    if not any(isinstance(own, Tensor) for own in leaves):
        leaves = [value for own in leaves if _is_like_mapping(own) for value in own.values()]
    tensors = [own for own in leaves if can_tap(own)]
    return [own for own in tensors if own.ndim and own.numel() and not own.requires_grad]


def shows_sequence_first(module: nn.Module, args: Any, inputs: Sequence[Tensor]) -> bool:
    """Whether a layer with torch's default of (length, examples, ...) is called as the model was.

    Where those two sizes are equal, the model may have transposed its input itself.
    """
    if getattr(module, "batch_first", True) is not False or not args:
        return False
    if not isinstance(given := args[0], Tensor) or given.ndim != 3:
        return False
    length, examples = shape = given.shape[:2]
    return any(own is given or (own.shape[:2] == shape and length != examples) for own in inputs)


def _without_masks(inputs: Sequence[Tensor], axis: int) -> list[Tensor]:
    """A sequence's square mask can be larger than its tokens, and would be taken for the data."""
    sequences = [own for own in inputs if own.ndim == 2 + own.is_floating_point()]
    masks = {(own.shape[axis],) * 2 for own in sequences if own.shape[0] != own.shape[1]}
    return [own for own in inputs if own.shape not in masks]


def examples_first(inputs: Sequence[Tensor], grad: Tensor, is_sequence_first: bool) -> list[Tensor]:
    """`grad` is at the last layer. If that has one row for each example, it shows their axis."""
    others = _without_masks(inputs, 0)
    shape, rows = max(others, key=Tensor.numel).shape, grad.shape[:-1]
    if len(shape) > 1 and shape[0] != shape[1] and rows in (shape[:1], shape[1:2]):
        is_sequence_first = rows == shape[1:2] and shape[0] > 1
    if not is_sequence_first or len(shape) == 1:
        return _without_masks(inputs, 1)
    return [own.transpose(0, 1) if own.shape[1:2] == shape[1:2] else own for own in others]
