"""Checking a whole state dict before any of it is loaded."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from kfac_train.optimizer import migration, saving, schedule
from kfac_train.optimizer.arguments import check_group
from kfac_train.optimizer.attachment import Groups
from kfac_train.optimizer.binding import Binding
from kfac_train.optimizer.state import StateMisfit, States


def take_states(
    binding: Binding, groups: Groups, state_dict: Mapping[str, Any]
) -> tuple[States, dict[str, Any]]:
    """Return the parameters' states, ready for use, and the rest of the dict for torch to load.

    torch must not load the states, because it would cast every tensor to its parameter's type.
    """
    state_dict = migration.labelled(dict(state_dict))
    saved, saved_groups = dict(state_dict["state"]), state_dict["param_groups"]
    if (found := _sizes(saved_groups)) != (expected := _sizes(groups)):
        raise ValueError(
            f"the saved state is not this KFACOptimizer's: its groups hold {found} parameters, "
            f"not {expected}"
        )
    states: States = {}
    for key, parameter in zip(_members(saved_groups), _members(groups)):
        try:
            if own := saved.pop(key, None):
                states[parameter] = _imported(binding, parameter, own)
        except StateMisfit as why:
            name = binding.attachment.names[parameter]
            raise ValueError(
                f"the saved state of {name!r} is not this KFACOptimizer's: {why}"
            ) from None
    for group in saved_groups:
        if missing := {"lr", "betas", "eps", "weight_decay"} - group.keys():
            raise ValueError(
                f"the saved state is not a KFACOptimizer's: its groups have no {min(missing)!r}"
            )
        check_group(group)
    filled = [schedule.GROUP_DEFAULTS | group for group in saved_groups]
    return states, {**state_dict, "state": saved, "param_groups": filled}


def _sizes(groups: Groups) -> list[int]:
    return [len(group["params"]) for group in groups]


def _members(groups: Groups) -> list[Any]:
    return [member for group in groups for member in group["params"]]


def _imported(binding: Binding, parameter: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors that others added go to the parameter's device too, as they do under AdamW."""
    state = saving.imported(binding.layout, parameter, saved)
    for name in state.keys() & saved.keys():
        if state[name] is saved[name]:
            state[name] = tree_map_only(
                Tensor, lambda tensor: tensor.to(parameter.device, copy=True), saved[name]
            )
    return state
