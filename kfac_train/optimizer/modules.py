"""Finding the modules that an optimizer's parameters belong to.

A tensor does not know its module, but Python's garbage collector knows every module. Asking it,
and not waiting for a forward pass, gives the state its form before a checkpoint is loaded into it,
and works for a model that is compiled.
"""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from kfac_train.curvature.wrappers import unwrap


class ModuleHolder(nn.Module):
    """Several models, and parameters that belong to none, as one module to search for layers."""


def _live_modules() -> list[nn.Module]:
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # `gc.freeze()` hides objects from the search.
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    modules = (item for item in objects if issubclass(type(item), nn.Module))
    return [m for m in modules if isinstance(vars(m).get("_modules"), dict)]


def _outermost_owners(parameters: Sequence[Tensor]) -> list[nn.Module]:
    """The modules that hold any of the parameters and lie in no other, largest first."""
    wanted, parents = set(map(id, parameters)), {}  # type: ignore[var-annotated]
    modules = [module for module in _live_modules() if not isinstance(module, ModuleHolder)]
    for module in modules:
        for child in module._modules.values():
            parents.setdefault(id(child), []).append(module)
    owners = [m for m in modules if not wanted.isdisjoint(map(id, m._parameters.values()))]
    seen = set(map(id, owners))
    for module in owners:
        owners += [m for m in parents.get(id(module), ()) if id(m) not in seen]
        seen.update(map(id, parents.get(id(module), ())))
    position = {id(parameter): index for index, parameter in enumerate(parameters)}

    def precedence(root: nn.Module) -> tuple[Any, ...]:
        held = sorted(position[id(p)] for p in root.parameters() if id(p) in wanted)
        return -len(held), held, sum(1 for _ in unwrap(root).modules()), type(root).__name__

    return sorted((module for module in owners if id(module) not in parents), key=precedence)


def find_models(model: nn.Module | None, parameters: Sequence[Tensor]) -> list[nn.Module]:
    """The model, if one was given, and enough others to hold the parameters. Some may be wrapped."""
    models = [] if model is None else [model]
    held = {id(parameter) for known in models for parameter in known.parameters()}
    missing = [parameter for parameter in parameters if id(parameter) not in held]
    for root in _outermost_owners(missing) if missing else ():
        own = set(map(id, root.parameters()))
        if any(id(parameter) in own - held for parameter in missing):
            models.append(root)
            held |= own
    return models


def as_one_module(models: Sequence[nn.Module], names: Mapping[Tensor, str]) -> nn.Module:
    """`names` has all of the optimizer's parameters. The first model's layers keep their names."""
    held = {parameter for model in models for parameter in model.parameters()}
    loose = {name: parameter for parameter, name in names.items() if parameter not in held}
    if len(models) == 1 and not loose:
        return models[0]
    holder = ModuleHolder()
    holder._parameters.update(loose)  # type: ignore[arg-type]
    for index, model in enumerate(map(unwrap, models)):
        holder._modules[f"{type(model).__name__}{index}" if index else ""] = model
    return holder
