"""A layer kind describes a type of module as a weight matrix that is applied to vectors.

Each application gives one sample: an input vector, and the gradient at the output vector. The
methods return samples as the rows of a matrix, which explains their names.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kfac_train.curvature.layers.patches import gather_patches, gather_positions


class LayerKind:
    """Describes a module that computes `output = matrix @ input (+ bias)` for each sample.

    This base class describes `nn.Linear`. Override what differs, and register the subclass with
    `register_layer_kind`. With several groups, a sample holds the groups' features one after
    the other.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.weight: Tensor = module.weight
        self.bias: Tensor | None = getattr(module, "bias", None)

    def weight_view(self, weight: Tensor) -> Tensor:
        """A view of the weight, or of its gradient, shaped (groups, outputs, *inputs)."""
        return weight[None]

    def bias_view(self, bias: Tensor) -> Tensor:
        """A view of the part of the bias, or of its gradient, that belongs to this matrix."""
        return bias

    def count_rows(self, output_grad: Tensor) -> int:
        """The number of samples in one call, which is how often it applied the matrix."""
        return output_grad.shape[:-1].numel()

    def input_rows(self, inputs: Tensor, output_grad: Tensor, index: Tensor) -> Tensor:
        """The input vectors of the samples at `index`, shaped (samples, features)."""
        if inputs.layout != torch.strided:
            return inputs.to_sparse_coo().index_select(0, index).to_dense()
        return inputs.reshape(-1, inputs.shape[-1]).index_select(0, index)

    def output_rows(self, inputs: Tensor, output_grad: Tensor, index: Tensor) -> Tensor:
        """The output gradients of the samples at `index`, shaped (samples, features)."""
        return output_grad.reshape(-1, output_grad.shape[-1]).index_select(0, index)


class TransposedLinear(LayerKind):
    """A linear layer that stores its weight as (inputs, outputs), like Hugging Face's Conv1D."""

    def weight_view(self, weight: Tensor) -> Tensor:
        return weight.T[None]


class Embedding(TransposedLinear):
    """A linear layer on one-hot inputs, whose input factor is therefore exactly diagonal."""


class EmbeddingBag(Embedding):
    """An embedding whose lookups are pooled. Each lookup is a sample, as if they were not."""


class Convolution(LayerKind):
    """Any of torch's convolutions. A sample's input is a patch, with channels innermost."""

    def weight_view(self, weight: Tensor) -> Tensor:
        input_channels = 1 if self.module.transposed else 2
        return weight.unflatten(0, (self.module.groups, -1)).movedim(input_channels, -1)

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == self.weight.ndim else tensor[None]

    def count_rows(self, output_grad: Tensor) -> int:
        return output_grad.numel() // self._batched(output_grad).shape[1]

    def input_rows(self, inputs: Tensor, output_grad: Tensor, index: Tensor) -> Tensor:
        output_size = self._batched(output_grad).shape[2:]
        patches = gather_patches(self.module, self._batched(inputs), output_size, index)
        return patches.unflatten(2, (self.module.groups, -1)).transpose(1, 2).flatten(1)

    def output_rows(self, inputs: Tensor, output_grad: Tensor, index: Tensor) -> Tensor:
        return gather_positions(self._batched(output_grad), index)


class BareWeight(LayerKind):
    """A parameter of no known module: a matrix, a stack of them (as of experts), or a filter."""

    def __init__(self, module: nn.Module, weight: Tensor) -> None:
        self.module, self.weight, self.bias = module, weight, None

    def weight_view(self, weight: Tensor) -> Tensor:
        if weight.ndim > 3 and len(weight) > 1:
            return weight[None].movedim(2, -1)
        weight = weight.squeeze() if weight.ndim > 3 else weight
        return weight if weight.ndim == 3 else weight[None]


def autograd_keeps_input(kind: LayerKind, module: Any, inputs: Tensor, output: Tensor) -> bool:
    """Whether autograd is known to save this very input, so that nobody may change it in place.

    It saves a copy instead when the layer casts, pads or reshapes its input. We cannot tell what
    a user's layer kind or a replaced `forward` does.
    """
    if "forward" in module.__dict__:
        return False
    if type(kind) is Embedding:
        return True
    if inputs.dtype != output.dtype:
        return False
    if type(kind) is Convolution:
        return module.padding_mode == "zeros" and module.padding != "same"
    is_linear = type(kind) is LayerKind or type(kind) is TransposedLinear
    return is_linear and (inputs.ndim <= 2 or inputs.is_contiguous())


def copy_of_input(inputs: Tensor, output: Tensor) -> Tensor:
    """Copy a layer's input. Under autocast, the copy has the 16-bit type that the layer used."""
    is_cast = inputs.is_floating_point() and output.dtype.itemsize < inputs.dtype.itemsize
    return inputs.detach().to(output.dtype) if is_cast else inputs.detach().clone()


# A class from an optional package is keyed by its import path, so we need not import it.
_KINDS: dict[type | str, type[LayerKind]] = {
    nn.Linear: LayerKind,
    nn.Embedding: Embedding,
    nn.EmbeddingBag: EmbeddingBag,
    nn.Conv1d: Convolution,
    nn.Conv2d: Convolution,
    nn.Conv3d: Convolution,
    nn.ConvTranspose1d: Convolution,
    nn.ConvTranspose2d: Convolution,
    nn.ConvTranspose3d: Convolution,
    "transformers.pytorch_utils.Conv1D": TransposedLinear,
}

_Kind = TypeVar("_Kind", bound=type[LayerKind])


def register_layer_kind(module_class: type[nn.Module]) -> Callable[[_Kind], _Kind]:
    """A class decorator. Optimizers created afterwards treat `module_class` as this kind."""

    def register(kind: _Kind) -> _Kind:
        if not (isinstance(kind, type) and issubclass(kind, LayerKind)):
            raise TypeError(f"register_layer_kind needs a subclass of LayerKind, not {kind!r}")
        _KINDS[module_class] = kind
        return kind

    return register


def find_kind(module: nn.Module) -> tuple[Any, type[LayerKind]] | None:
    """The nearest registered base class of a module, and its kind."""
    for base in type(module).__mro__:
        kind = _KINDS.get(base) or _KINDS.get(f"{base.__module__}.{base.__name__}")
        if kind is not None:
            return base, kind
    return None
