"""What `optimizer.state` holds for each parameter, and making it so before a step.

Users and frameworks move, replace, zero, clear and add to an optimizer's state. So each step checks
it, converts what has another device, type or layout, fills in what is missing, and leaves other
people's keys alone. Zeros are a valid value for every tensor.
"""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.optimizer import apply
from kfac_train.optimizer.guard import SKIPS
from kfac_train.optimizer.ladder import Rung
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, MatrixWeight, dense_like
from kfac_train.optimizer.rules import adamw
from kfac_train.optimizer.step_size import MAX_LENGTHENING, SCALE_COUNT, SCALES
from kfac_train.optimizer.tensors import is_sharded, local, shard_like, working_dtype

VERSION = 3
States = MutableMapping[Tensor, dict[str, Any]]


class StateMisfit(ValueError):
    """Says why a saved state cannot be a parameter's."""


class Entry(NamedTuple):
    """The form of a tensor of the state."""

    shape: torch.Size
    dtype: torch.dtype
    # It is laid out and sharded as its parameter, or sharded by rows, or whole on every rank.
    follows: str | None = None


def entries_of(parameter: Tensor, matrix: MatrixWeight | None, is_first: bool) -> dict[str, Entry]:
    """The first parameter also keeps the optimizer's count of skipped steps."""
    dtype, shape = working_dtype(parameter.dtype), parameter.shape
    if matrix is None:
        entries = {name: Entry(shape, dtype, "parameter") for name in adamw.MOMENTS}
        entries["step"] = Entry(torch.Size(), torch.float32)
    else:
        # Momentum needs bfloat16's range, but not float32's precision.
        momentum = torch.bfloat16 if parameter.dtype == torch.bfloat16 else dtype
        entries = {"exp_avg": Entry(shape, momentum, "parameter")}
        entries[SCALES] = Entry(torch.Size([SCALE_COUNT]), dtype)
        for name in (FACTORS, MOMENTS):
            entries[name] = Entry(torch.Size(matrix.packed_shape(name)), dtype, "rows")
    if parameter.dtype.itemsize == 2:
        entries[apply.ROUNDING_ERROR] = Entry(shape, torch.int16, "parameter")
    if is_first:
        entries[SKIPS] = Entry(torch.Size([3]), torch.float32)
    return entries


def zeros_for(parameter: Tensor, entry: Entry) -> Tensor:
    if entry.follows == "parameter":
        return torch.zeros_like(parameter, dtype=entry.dtype)
    zeros = torch.zeros(entry.shape, dtype=entry.dtype, device=parameter.device)
    return shard_like(zeros, parameter, 0) if entry.follows and is_sharded(parameter) else zeros


def converted(value: Any, parameter: Tensor, entry: Entry) -> Tensor:
    """A new tensor of the entry's form, with the value in it."""
    target, value = zeros_for(parameter, entry), torch.as_tensor(value)
    if is_sharded(target) and not is_sharded(value):
        value = shard_like(value, parameter, target.placements[-1].dim)  # type: ignore[attr-defined]
    elif is_sharded(value) and not is_sharded(target):
        value = value.full_tensor()  # type: ignore[attr-defined]
    local(target).copy_(local(value))
    return target


def saved_rung(state: Mapping[str, Any]) -> Rung | None:
    if "rank" not in state or not state.get("is_planned"):
        return None
    return Rung(int(state["rank"]), int(state["max_dense"]))


def rungs_in(layout: Layout, states: States) -> dict[Tensor, Rung]:
    """Until a batch has chosen its rung, a weight is on the cheapest."""
    cheapest = layout.rungs_of(layout.ladder.choices[-1])
    return {w: saved_rung(states.get(w, {})) or rung for w, rung in cheapest.items()}


def steps_taken(layout: Layout, states: States) -> int:
    """Every parameter has the count, since frameworks save state only by parameter."""
    return max((int(states.get(p, {}).get("steps_taken", 0)) for p in layout.group_of), default=0)


def drop_resized(parameters: Iterable[Tensor], states: States) -> None:
    """A parameter that was resized in place, as an embedding is for new tokens, starts afresh."""
    for parameter in parameters:
        momentum = states.get(parameter, {}).get("exp_avg")
        if isinstance(momentum, Tensor) and momentum.shape != parameter.shape:
            del states[parameter]


def _fits(value: Any, parameter: Tensor, entry: Entry, strides: tuple[int, ...]) -> bool:
    if not isinstance(value, Tensor) or value.requires_grad:
        return False
    if (value.shape, value.dtype, value.device) != (entry.shape, entry.dtype, parameter.device):
        return False
    if is_sharded(value) != (is_sharded(parameter) and entry.follows is not None):
        return False
    return value.stride() == strides if entry.follows == "parameter" else value.is_contiguous()


class StateKeeper:
    def __init__(self, layout: Layout, names: Mapping[Tensor, str]) -> None:
        self._layout, self._names = layout, names
        self._strides = {p: dense_like(p).stride() for p in layout.group_of}
        self._entries: dict[Tensor, tuple[MatrixWeight | None, dict[str, Entry]]] = {}

    def entries(self, parameter: Tensor) -> dict[str, Entry]:
        matrix = self._layout.matrices.get(parameter)
        if parameter not in self._entries or self._entries[parameter][0] is not matrix:
            is_first = parameter is next(iter(self._layout.group_of))
            self._entries[parameter] = matrix, entries_of(parameter, matrix, is_first)
        return self._entries[parameter][1]

    def conform(self, states: States) -> None:
        for parameter, strides in self._strides.items():
            state, matrix = states.setdefault(parameter, {}), self._layout.matrices.get(parameter)
            if "version" not in state:
                state |= {"version": VERSION, "steps_taken": 0}
            if matrix and (state.get("rank"), state.get("max_dense")) != matrix.rung:
                state.pop(FACTORS, None), state.pop(MOMENTS, None)
                state |= matrix.rung._asdict() | {"is_planned": False}
                state.setdefault("max_lengthening", MAX_LENGTHENING)
            for name, entry in self.entries(parameter).items():
                value = state.get(name)
                if not _fits(value, parameter, entry, strides):
                    state[name] = self._replacement(parameter, name, value, entry)

    def _replacement(self, parameter: Tensor, name: str, value: Any, entry: Entry) -> Tensor:
        if value is None:
            return zeros_for(parameter, entry)
        if torch.as_tensor(value).shape != entry.shape:
            raise ValueError(
                f"the optimizer's state {name!r} for {self._names[parameter]!r} has the shape "
                f"{tuple(value.shape)}, not {tuple(entry.shape)}. To start that parameter afresh, "
                "delete its entry from optimizer.state."
            )
        return converted(value.detach() if isinstance(value, Tensor) else value, parameter, entry)
