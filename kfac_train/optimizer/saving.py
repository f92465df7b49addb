"""A parameter's state as `state_dict()` gives it, and as `load_state_dict()` takes it back.

`torch.distributed.checkpoint` loads into the state of a new optimizer, whose tensors must have the
saved shapes. A new optimizer has seen no batch, and so does not know the rungs. For that library,
and wherever they are sharded, packed tensors are therefore padded to the size of the largest rung.
Any other caller gets them as they are, which on a low rung is far smaller.
"""

import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kfac_train.optimizer import migration
from kfac_train.optimizer.apply import ROUNDING_ERROR
from kfac_train.optimizer.conversion import convert_rung, unpadded, with_columns
from kfac_train.optimizer.ladder import Rung
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, MatrixWeight
from kfac_train.optimizer.state import VERSION, StateMisfit, converted, entries_of
from kfac_train.optimizer.tensors import is_sharded, whole


def _is_called_by_distributed_checkpoint() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.distributed.checkpoint") for name in modules)


def exported(layout: Layout, weight: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    if not (is_sharded(weight) or _is_called_by_distributed_checkpoint()):
        return state
    state = dict(state)
    if ROUNDING_ERROR in state:  # Neither NCCL nor gloo can send 16-bit integers.
        state[ROUNDING_ERROR] = state[ROUNDING_ERROR].int()
    if weight not in layout.layers_of or len(layout.ladder.choices) == 1:
        return state
    rungs = {choice[layout.position[weight]] for choice in layout.ladder.choices}
    forms = [MatrixWeight(layout.layers_of[weight], rung) for rung in rungs]
    for name in state.keys() & {FACTORS, MOMENTS}:
        columns = max(form.packed_shape(name)[1] for form in forms)
        if state[name].shape[1] < columns:
            state[name] = with_columns(state[name], columns)
    return state


def imported(layout: Layout, parameter: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a saved state, in today's form and on the parameter's device."""
    state = dict(saved)
    if parameter not in layout.group_of:  # It is frozen, and keeps its state for when it thaws.
        return state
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

    matrix = (
        MatrixWeight(layers, Rung(int(state["rank"]), int(state["max_dense"]))) if layers else None
    )
    for name, entry in entries_of(parameter, matrix, is_first="skips" in state).items():
        value = state.get(name)
        if value is None and name != "exp_avg":
            continue
        if name in (FACTORS, MOMENTS):
            value = unpadded(value, entry.shape[1])
        if (shape := getattr(value, "shape", torch.Size())) != entry.shape:
            raise StateMisfit(
                f"its {name!r} has the shape {tuple(shape)}, not {tuple(entry.shape)}"
            )
        state[name] = converted(value, parameter, entry)

    if matrix and top and FACTORS in state and layout.ladder.refuses(matrix.rung):
        packed = {name: whole(state[name]) for name in (FACTORS, MOMENTS)}
        state |= convert_rung(matrix, MatrixWeight(matrix.layers, top), packed) | top._asdict()
    return state
