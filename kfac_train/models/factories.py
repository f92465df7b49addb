"""Turning `--model` into a module."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.models.resnet import DEPTHS, CifarResNet
from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.settings.options import import_object


class Logits(nn.Module):
    """A model's logits as a plain tensor, without the outputs past the first `count`.

    A factory's model may wrap them as transformers does, or have more outputs than there are names.
    """

    def __init__(self, model: nn.Module, count: int) -> None:
        super().__init__()
        self.model = model
        self.count = count

    def forward(self, inputs: Tensor) -> Tensor:
        # A model that calls `.view` needs this layout, and tracing would drop a `.contiguous()`.
        output = self.model(inputs.clone(memory_format=torch.contiguous_format))
        return getattr(output, "logits", output)[..., : self.count]


def call_factory(path: str, **offered: Any) -> nn.Module:
    """Call `package.module:factory` with those of the offered keywords that it takes."""
    factory = import_object(path, "--model")
    try:
        signature = inspect.signature(factory)
        if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            offered = {key: value for key, value in offered.items() if key in signature.parameters}
        signature.bind(**offered)
    except (TypeError, ValueError) as error:
        raise UsageError(f"--model {path} cannot be called: {first_line(error)}") from None
    model = factory(**offered)
    if not isinstance(model, nn.Module):
        raise UsageError(f"--model {path} returned {type(model).__name__}, not a torch.nn.Module")
    return model


def build_small_classifier(name: str, num_classes: int) -> nn.Module:
    if ":" in name:
        return call_factory(name, num_classes=num_classes)
    if name not in DEPTHS:
        raise UsageError(
            f"--model {name!r} is unknown: choose from {', '.join(DEPTHS)}, "
            "or give package.module:factory"
        )
    return CifarResNet(DEPTHS[name], num_classes)


def _make_contiguous(model: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0].contiguous(),)


def fit_to_images(
    model: nn.Module, name: str, images: Tensor, num_classes: int, *, channels_last: bool
) -> nn.Module:
    """Check the model on sample images, and give it the fastest memory format that it can run.

    A model that calls `.view` on its activations cannot take `channels_last`.
    """
    model.to(images.device).eval()
    formats = [torch.channels_last] * channels_last + [torch.contiguous_format]
    for memory_format in formats:
        try:
            with torch.no_grad():
                if any(map(nn.parameter.is_lazy, model.parameters())):
                    model(images.contiguous())
                model.to(memory_format=memory_format)
                output = model(images.contiguous(memory_format=memory_format))
            break
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            problem = first_line(error)
    else:
        size = "x".join(map(str, images.shape[1:]))
        raise UsageError(f"--model {name} cannot run on {size} images: {problem}")
    if isinstance(output, Tensor) and (output.ndim != 2 or output.shape[1] < num_classes):
        raise UsageError(
            f"--model {name} gives scores of shape {tuple(output.shape[1:])} for each image, "
            f"but the data has {num_classes} classes"
        )
    if memory_format == torch.contiguous_format:
        model.register_forward_pre_hook(_make_contiguous)
    return model.train()
