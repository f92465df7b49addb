"""Building a model without its weights, and filling them in one block at a time."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.training.blocks import find_blocks


@contextlib.contextmanager
def weights_on_meta() -> Iterator[None]:
    """Buffers stay real, unlike under `torch.device("meta")`: few models can recompute them."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    try:
        with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
            yield
    except RuntimeError as error:
        if "meta" not in str(error):
            raise
        raise UsageError(
            "--meta-init cannot build a model that is moved, run or read while it is made, as the "
            f"image recipes' are: {first_line(error)}"
        ) from None


def initial_values(skeleton: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each weight and buffer of a meta model, whole, on the CPU. One block is alive at a time.

    They are drawn before any sharding, so they do not depend on the number of ranks.
    """
    tensors = dict(skeleton.named_parameters()) | dict(skeleton.named_buffers())
    # What was built with a value keeps it, whatever a reset would do.
    built = {name: t.detach().clone() for name, t in tensors.items() if not t.is_meta}
    for block in [*find_blocks(skeleton), ""]:
        prefix = block and f"{block}."
        own = {name: tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
        empty = {name: tensor for name, tensor in own.items() if tensor.is_meta}
        for tensor in empty.values():
            unset = math.nan if tensor.is_floating_point() else 0
            _become(tensor, torch.full_like(tensor, unset, device="cpu"))
        _initialise(skeleton, "", prefix)
        for name, tensor in own.items():
            if name in empty and tensor.isnan().any():
                raise UsageError(
                    f"the model is built on the meta device, and no reset_parameters() sets {name}"
                )
            yield name, built.pop(name, tensor.detach())
        for tensor in own.values():
            _become(tensor, tensor.to("meta"))


def _become(tensor: Tensor, value: Tensor) -> None:
    """In place, so that tied weights stay tied."""
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value.detach(), tensor.requires_grad)
    torch.utils.swap_tensors(tensor, value)


@torch.no_grad()
def _initialise(module: nn.Module, name: str, prefix: str) -> None:
    """The block's modules and then those around it, which have the last word, as in `__init__`."""
    if not (name.startswith(prefix) or prefix.startswith(name)):
        return
    for child_name, child in module.named_children():
        _initialise(child, f"{name}{child_name}.", prefix)
    for method in ("reset_parameters", "_reset_parameters"):  # The second is attention's.
        getattr(module, method, lambda: None)()
    if hasattr(module, "_init_weights") and hasattr(module, "config"):  # Hugging Face's way.
        for part in module.modules():
            if any(not weight.is_meta for weight in part.parameters()):
                module._init_weights(part)  # type: ignore[operator]
