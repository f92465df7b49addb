"""A parameter's state as `state_dict()` gives it, and as `load_state_dict()` takes it back.

`torch.distributed.checkpoint` loads into the state of a new optimizer, whose tensors must have the
saved shapes. A new optimizer has seen no batch, and so does not know the rungs. Where the batch can
change the shape of a packed tensor, it is therefore saved in a form that does not depend on it:
inside a tuple, which that library stores as an opaque object, or, if it is sharded, padded to the
size of the largest rung.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.optimizer import migration
from kfac_train.optimizer.conversion import convert_rung
from kfac_train.optimizer.ladder import Rung
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, MatrixWeight
from kfac_train.optimizer.state import VERSION, StateMisfit, converted, entries_of, saved_rung
from kfac_train.optimizer.tensors import is_sharded, local, whole


def _possible_rungs(layout: Layout, weight: Tensor) -> set[Rung]:
    return {choice[layout.position[weight]] for choice in layout.ladder.choices}


def _with_columns(packed: Any, columns: int) -> Tensor:
    """Cut, or padded with zeros. Packed tensors are sharded by rows, so this needs no other rank."""
    if packed.shape[1] == columns:
        return packed
    part = F.pad(local(packed), (0, columns - packed.shape[1]))
    if not is_sharded(packed):
        return part
    shape, mesh = torch.Size([len(packed), columns]), packed.device_mesh
    return type(packed).from_local(part, mesh, packed.placements, shape=shape, stride=(columns, 1))


def exported(layout: Layout, weight: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    if weight not in layout.layers_of or FACTORS not in state or len(layout.ladder.choices) == 1:
        return state
    if not is_sharded(state[FACTORS]):
        return state | {name: (state[name],) for name in (FACTORS, MOMENTS)}
    forms = [MatrixWeight(layout.layers_of[weight], r) for r in _possible_rungs(layout, weight)]
    return state | {
        name: _with_columns(
            state[name], max(state[name].shape[1], *(form.packed_shape(name)[1] for form in forms))
        )
        for name in (FACTORS, MOMENTS)
    }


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
            value = value[0] if isinstance(value, tuple | list) else value
            if is_padded := value.ndim == 2 and value.shape[1] > entry.shape[1]:
                is_padded = not local(value)[:, entry.shape[1] :].any()
            value = _with_columns(value, entry.shape[1]) if is_padded else value
        if (shape := getattr(value, "shape", torch.Size())) != entry.shape:
            raise StateMisfit(
                f"its {name!r} has the shape {tuple(shape)}, not {tuple(entry.shape)}"
            )
        state[name] = converted(value, parameter, entry)

    if matrix and top and saved_rung(state) and FACTORS in state:
        if layout.ladder.refuses(matrix.rung):
            packed = {name: whole(state[name]) for name in (FACTORS, MOMENTS)}
            state |= convert_rung(matrix, MatrixWeight(matrix.layers, top), packed) | top._asdict()
    return state
