"""Finding the modules that an optimizer's parameters belong to.

A tensor does not know its module, but Python's garbage collector knows every module. Asking it,
and not waiting for a forward pass, gives the state its form before a checkpoint is loaded into it,
and works for a model that is compiled.
"""

import gc
import itertools
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from kfac_train.curvature.wrappers import unwrap


class ModuleHolder(nn.Module):
    """Several models, and parameters that belong to none, as one module to search for layers."""


class BareParameter(ModuleHolder):
    """It gives a parameter that belongs to no module a line of its own in the report."""

    def __init__(self, parameter: Any) -> None:
        super().__init__()
        self._parameters["weight"] = parameter


def _live(kind: type) -> list[Any]:
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # `gc.freeze()` hides objects from the search.
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    classes = [kind]
    for base in classes:
        classes += type.__subclasses__(base)
    # A process can hold millions of objects, so the loop over them runs no Python code.
    is_wanted = map(set(map(id, classes)).__contains__, map(id, map(type, objects)))
    return list(itertools.compress(objects, is_wanted))


def _is_plain(module: nn.Module) -> bool:
    """It is false for TorchScript, for our own holders and for modules that are half built."""
    return isinstance(vars(module).get("_modules"), dict) and not isinstance(module, ModuleHolder)


def _outermost_owners(parameters: Sequence[Tensor]) -> list[nn.Module]:
    """The modules that hold any of the parameters and lie in no other, largest first."""
    wanted, modules = set(map(id, parameters)), list(filter(_is_plain, _live(nn.Module)))
    parents: dict[int, list[nn.Module]] = {}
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
        size = sum(1 for _ in unwrap(root).modules())
        # A traced or exported graph shares its parameters with the model that it was made from.
        return -len(held), held, isinstance(root, GraphModule), size, type(root).__name__

    return sorted((module for module in owners if id(module) not in parents), key=precedence)


def find_models(model: nn.Module | None, parameters: Sequence[Tensor]) -> list[nn.Module]:
    """The given model, if any, and enough others to hold the parameters. Some may be wrapped."""
    models = [] if model is None else [model]
    held = {id(parameter) for known in models for parameter in known.parameters()}
    missing = [parameter for parameter in parameters if id(parameter) not in held]
    for root in _outermost_owners(missing) if missing else ():
        own = set(map(id, root.parameters()))
        if any(id(parameter) in own - held for parameter in missing):
            models.append(root)
            held |= own
    return models


def pipeline_stages(parameters: Collection[Tensor]) -> list[Any]:
    """The stages of `torch.distributed.pipelining` that hold any of the parameters."""
    if (pipelining := sys.modules.get("torch.distributed.pipelining.stage")) is None:
        return []
    stages = [s for s in _live(pipelining._PipelineStageBase) if vars(s).get("num_stages", 1) > 1]
    return [s for s in stages if any(p in parameters for p in s.submod.parameters())]


def are_copied(model: nn.Module | None, parameters: Sequence[Tensor]) -> bool:
    """During a copy or an unpickling, whether the modules of these parameters are finished."""
    if model is not None:
        return "_modules" in vars(model) and all(are_copied(m, ()) for m in model.children())
    if not all(vars(module) for module in _live(nn.Module)):
        return False
    held = {id(p) for found in find_models(None, parameters) for p in found.parameters()}
    return held.issuperset(map(id, parameters))


def as_one_module(models: Sequence[nn.Module], bare: Mapping[Tensor, str]) -> nn.Module:
    """`bare` names the parameters that no model holds. The first model's names are kept."""
    if len(models) == 1 and not bare:
        return models[0]
    holder = ModuleHolder()
    for index, model in enumerate(map(unwrap, models)):
        holder._modules[f"{type(model).__name__}{index}" if index else ""] = model
    for parameter, name in bare.items():
        while name in holder._modules:  # Two models may have given their parameters one name.
            name += "'"
        holder._modules[name] = BareParameter(parameter)
    return holder
