"""Helpers that find the model inside DDP, FSDP and torch.compile wrappers."""

from collections.abc import Iterator

from torch import nn

# Wrappers are matched by class name, because importing FSDP or dynamo is slow.
_INNER_ATTRIBUTE = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
}


def class_names(module: object) -> list[str]:
    """The names of an object's class and of its bases."""
    return [base.__name__ for base in type(module).__mro__]


def wrapper_chain(model: nn.Module) -> Iterator[nn.Module]:
    """Yield each wrapper from the outside in, and then the model itself."""
    yield model
    for name in class_names(model):
        if name in _INNER_ATTRIBUTE:
            yield from wrapper_chain(getattr(model, _INNER_ATTRIBUTE[name]))
            return


def unwrap(model: nn.Module) -> nn.Module:
    """The model under all wrappers."""
    return list(wrapper_chain(model))[-1]


def plain_name(name: str) -> str:
    """A submodule's or parameter's name without the `_orig_mod` that torch.compile adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP1, FSDP2 or tensor parallelism has sharded any part of the model."""
    marks = {"FullyShardedDataParallel", "FSDPModule", "DTensor"}
    return any(marks & set(class_names(part)) for part in (*model.modules(), *model.parameters()))
