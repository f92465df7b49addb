"""The state as `state_dict()` gives it, and as `load_state_dict()` takes it back.

`torch.distributed.checkpoint` loads into the state of a new optimizer, whose tensors must have the
saved names and shapes. A new optimizer has seen no batch, and so does not know the rungs. A state
dict therefore has the entries of all rungs, each padded with zeros to its largest size.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kfac_train.curvature.shards import is_sharded
from kfac_train.optimizer import migration
from kfac_train.optimizer.arguments import check_group
from kfac_train.optimizer.attachment import Attachment, Groups
from kfac_train.optimizer.guard import SKIPS
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import NEURONS, MatrixWeight
from kfac_train.optimizer.state import (
    MOMENTUM,
    ROUNDING_ERROR,
    VERSION,
    Entry,
    StateMisfit,
    States,
    entries_of,
    fitted,
    rung_in,
    with_columns,
)
from kfac_train.optimizer.tensors import as_sharded, own_part, row_placements


def _sharded_by_rows(whole: Tensor, weight: Any) -> Tensor:
    place = weight.device_mesh, row_placements(weight, len(whole))
    return as_sharded(own_part(whole, *place), *place, whole.shape)


def exported(layout: Layout, weight: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    if ROUNDING_ERROR in state:  # Neither NCCL nor gloo can send 16-bit integers.
        state[ROUNDING_ERROR] = state[ROUNDING_ERROR].int()
    if weight not in layout.layers_of or len(layout.ladder.choices) == 1:
        return state
    if not any(str(key).startswith(NEURONS) for key in state):
        return state
    largest: dict[str, Entry] = {}
    for rung in {choice[layout.position[weight]] for choice in layout.ladder.choices}:
        matrix = MatrixWeight(layout.layers_of[weight], rung)
        for key, entry in entries_of(layout, weight, matrix).items():
            if entry.follows == "rows" and len(entry.shape) == 2:
                largest[key] = max(largest.get(key, entry), entry)
    for key, entry in sorted(largest.items()):
        if key not in state:
            zeros = torch.zeros(entry.shape[0], 1, dtype=entry.dtype, device=weight.device)
            state[key] = _sharded_by_rows(zeros, weight) if is_sharded(weight) else zeros
        if state[key].shape[1] < entry.shape[1]:
            state[key] = with_columns(state[key], entry.shape[1])
    return state


def take_states(
    attachment: Attachment, layout: Layout, groups: Groups, state_dict: Mapping[str, Any]
) -> tuple[States, dict[str, Any]]:
    """Return the parameters' states, all checked, and the rest of the dict for torch to load.

    torch must not load the states, because it would cast every tensor to its parameter's type.
    """
    state_dict = migration.labelled(dict(state_dict))
    saved, saved_groups = dict(state_dict["state"]), state_dict["param_groups"]
    found, expected = ([len(group["params"]) for group in own] for own in (saved_groups, groups))
    if found != expected:
        raise ValueError(
            f"the saved state is not this KFACOptimizer's: its groups hold {found} parameters, "
            f"not {expected}"
        )
    states: States = {}
    keys, parameters = ([p for g in own for p in g["params"]] for own in (saved_groups, groups))
    for key, parameter in zip(keys, parameters):
        try:
            if own := saved.pop(key, None):
                states[parameter] = _imported(layout, parameter, own)
        except StateMisfit as why:
            name = attachment.names[parameter]
            raise ValueError(
                f"the saved state of {name!r} is not this KFACOptimizer's: {why}"
            ) from None
    for group in saved_groups:
        if missing := {"lr", "betas", "eps", "weight_decay"} - group.keys():
            raise ValueError(
                f"the saved state is not a KFACOptimizer's: its groups have no {min(missing)!r}"
            )
    upgraded = list(map(migration.upgraded_group, saved_groups, groups))
    for group in upgraded:
        check_group(group)
    return states, {**state_dict, "state": saved, "param_groups": upgraded}


def _imported(layout: Layout, parameter: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved state in today's form. Our own tensors are copied later, into the buffers."""
    state, own = dict(saved), set[str]()
    # A frozen weight keeps its state for when it thaws.
    if parameter in layout.group_of:
        state, own = _checked(layout, parameter, state)
    for key in state.keys() - own:  # Others' tensors go to the parameter's device, as under AdamW.
        state[key] = tree_map_only(Tensor, lambda t: t.to(parameter.device, copy=True), state[key])
    return state


def _checked(
    layout: Layout, parameter: Tensor, state: dict[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    version = int(state.get("version", migration.UNVERSIONED))
    if version > VERSION:
        raise StateMisfit(f"its version is {version}, so it needs a newer kfac_train")
    layers = layout.layers_of.get(parameter)
    top = layout.ladder.choices[0][layout.position[parameter]] if layers else None
    if version == migration.UNVERSIONED:
        state = migration.from_unversioned(parameter, layers, top, state)
    elif not state.get("steps_taken") and state.get("step", 0):
        raise StateMisfit(migration.PARTLY_LOADED)
    if bool(layers) != ("rank" in state):
        saved_as, now = ("a vector", "a matrix") if layers else ("a matrix", "a vector")
        raise StateMisfit(f"it was stepped as {saved_as}, and is now stepped as {now}")
    fitted(MOMENTUM, state.get(MOMENTUM, 0), parameter.shape, may_be_padded=False)
    if version == migration.PACKED:
        state = migration.from_packed(layers, state)

    matrix = MatrixWeight(layers, rung) if layers and (rung := rung_in(state)) else None
    entries = entries_of(layout, parameter, matrix, is_first=SKIPS in state)
    for key, entry in entries.items():
        if state.get(key) is not None:
            state[key] = fitted(key, state[key], entry.shape, entry.follows == "rows")
    if matrix and top and layout.ladder.refuses(matrix.rung):
        state = migration.to_rung(matrix, MatrixWeight(matrix.layers, top), state)
    return state, set(entries)
