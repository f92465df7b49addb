"""What `optimizer.state` holds for each parameter, and making it so before a step.

Users and frameworks move, replace, zero, clear and add to an optimizer's state. So each step checks
it, converts what has another device, type or layout, fills in what is missing, and leaves other
people's keys alone. Zeros are a valid value for every tensor.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.optimizer import apply
from kfac_train.optimizer.attachment import Attachment
from kfac_train.optimizer.conversion import unpadded
from kfac_train.optimizer.guard import SKIPS
from kfac_train.optimizer.ladder import Rung
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, MatrixWeight, dense_like
from kfac_train.optimizer.rules import adamw
from kfac_train.optimizer.scales import SCALE_COUNT, SCALES
from kfac_train.optimizer.step_size import MAX_LENGTHENING
from kfac_train.optimizer.tensors import is_sharded, local, shard_like, whole, working_dtype

VERSION = 3
States = MutableMapping[Tensor, dict[str, Any]]


class StateMisfit(ValueError):
    """Says why a saved state cannot be a parameter's."""


class Entry(NamedTuple):
    """The form of a tensor of the state."""

    shape: torch.Size
    dtype: torch.dtype
    # With "parameter" it is laid out and sharded as its parameter is. With "rows" it is sharded
    # along its first axis. Otherwise every rank has all of it.
    follows: str | None = None


def entries_of(parameter: Tensor, matrix: MatrixWeight | None, is_first: bool) -> dict[str, Entry]:
    """The first parameter also keeps the optimizer's count of skipped steps."""
    dtype, shape = working_dtype(parameter.dtype), parameter.shape
    if matrix is None:
        entries = {name: Entry(shape, dtype, "parameter") for name in adamw.MOMENTS}
    else:
        # Momentum needs bfloat16's range, but not float32's precision.
        momentum = torch.bfloat16 if parameter.dtype == torch.bfloat16 else dtype
        entries = {"exp_avg": Entry(shape, momentum, "parameter")}
        entries[SCALES] = Entry(torch.Size([SCALE_COUNT]), dtype)
        for name in (FACTORS, MOMENTS):
            entries[name] = Entry(torch.Size(matrix.packed_shape(name)), dtype, "rows")
    entries["step"] = Entry(torch.Size(), torch.float32)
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
    target: Any = zeros_for(parameter, entry)
    value = torch.as_tensor(value)
    if is_sharded(target) and not is_sharded(value):
        value = shard_like(value, parameter, target.placements[-1].dim)
    elif is_sharded(value) and not is_sharded(target):
        value = whole(value)
    local(target).copy_(local(value))
    return target


def saved_rung(state: Mapping[str, Any]) -> Rung | None:
    if "rank" not in state or not state.get("is_planned"):
        return None
    return Rung(int(state["rank"]), int(state["max_dense"]))


def is_planned(states: States, weight: Tensor) -> bool:
    """Whether a batch has chosen the weight's rung."""
    state = states.get(weight, {})
    return "rank" in state and bool(state.get("is_planned"))


def rungs_in(layout: Layout, states: States) -> dict[Tensor, Rung]:
    """Until a batch has chosen its rung, a weight is on the cheapest."""
    cheapest = zip(layout.layers_of, layout.ladder.choices[-1])
    return {weight: saved_rung(states.get(weight, {})) or rung for weight, rung in cheapest}


def parameter_states(states: States) -> list[dict[str, Any]]:
    """Wrappers may keep counters of their own in `optimizer.state`, beside the parameters'."""
    return [own for own in states.values() if isinstance(own, dict)]


def steps_taken(states: States) -> int:
    """Every parameter has the count, since frameworks save state only by parameter."""
    return int(max([own.get("steps_taken", 0) for own in parameter_states(states)], default=0))


def count_step(layout: Layout, states: States, count: int, skip: Tensor) -> None:
    """A matrix's "step" counts its updates as AdamW's does, for the tools that read it."""
    counters = defaultdict(list)
    for parameter in layout.group_of:
        state = states[parameter]
        state["steps_taken"] = count
        if SCALES in state and parameter.grad is not None:
            counters[parameter.device].append(state["step"])
    for device, own in counters.items():
        torch._foreach_add_(own, 1 - skip.to(device), alpha=1)


def skip_counts(layout: Layout, states: States) -> Tensor:
    return states[next(iter(layout.group_of))][SKIPS]


def drop_resized(parameters: Iterable[Tensor], states: States) -> None:
    """A parameter that was resized in place, as an embedding is for new tokens, starts afresh."""
    for parameter in parameters:
        momentum = states.get(parameter, {}).get("exp_avg")
        if isinstance(momentum, Tensor) and momentum.shape != parameter.shape:
            del states[parameter]


_attributes = operator.attrgetter("__class__", "shape", "dtype", "device", "requires_grad")


def _forms(state: Mapping[str, Any], names: Iterable[str]) -> list[Any] | None:
    """All that `_fits` looks at, in a form that is quick to compare in every step."""
    try:
        return [(_attributes(value := state[name]), value.stride()) for name in names]
    except (KeyError, AttributeError):
        return None


def _fits(value: Any, parameter: Tensor, entry: Entry) -> bool:
    if not isinstance(value, Tensor) or value.requires_grad:
        return False
    if (value.shape, value.dtype, value.device) != (entry.shape, entry.dtype, parameter.device):
        return False
    if is_sharded(value) != (is_sharded(parameter) and entry.follows is not None):
        return False
    if entry.follows == "parameter":
        return value.stride() == dense_like(parameter).stride()
    return value.is_contiguous()


def _has_other_factors(state: Mapping[str, Any], entries: Mapping[str, Entry]) -> bool:
    shape = getattr(state.get(FACTORS), "shape", None)
    return shape is not None and FACTORS in entries and shape != entries[FACTORS].shape


class _Checked(NamedTuple):
    matrix: MatrixWeight | None
    names: list[str]
    forms: list[Any] | None


class StateKeeper:
    """Brings the state into the form that a step needs."""

    def __init__(self, layout: Layout, attachment: Attachment) -> None:
        self._layout, self._names, self._bare = layout, attachment.names, attachment.bare
        # What each parameter's state looked like when it last passed the full check.
        self._checked: list[_Checked | None] = [None] * len(layout.group_of)

    def conform(self, states: States) -> None:
        matrices = self._layout.matrices
        for index, parameter in enumerate(self._layout.group_of):
            state, matrix = states.setdefault(parameter, {}), matrices.get(parameter)
            if "version" not in state:
                state |= {"version": VERSION, "steps_taken": 0}
            if matrix and (state.get("rank"), state.get("max_dense")) != matrix.rung:
                for name in (FACTORS, MOMENTS):
                    state.pop(name, None)
                state |= matrix.rung._asdict() | {"is_planned": False}
                state.setdefault("max_lengthening", MAX_LENGTHENING)
            last = self._checked[index]
            if not (last and last.matrix is matrix and last.forms == _forms(state, last.names)):
                self._checked[index] = self._check(parameter, matrix, state, is_first=index == 0)

    def _check(
        self, parameter: Tensor, matrix: MatrixWeight | None, state: dict[str, Any], is_first: bool
    ) -> _Checked:
        entries = entries_of(parameter, matrix, is_first)
        if apply.ROUNDING_ERROR not in entries:  # The weight may have had 16 bits before.
            state.pop(apply.ROUNDING_ERROR, None)
        if parameter in self._bare and _has_other_factors(state, entries):
            # An optimizer that was copied without its model no longer knows its kinds of layer.
            state[FACTORS] = state[MOMENTS] = None
        for name, entry in entries.items():
            if not _fits(state.get(name), parameter, entry):
                state[name] = self._replacement(parameter, name, state.get(name), entry)
        return _Checked(matrix, list(entries), _forms(state, entries))

    def _replacement(self, parameter: Tensor, name: str, value: Any, entry: Entry) -> Tensor:
        if value is None:
            return zeros_for(parameter, entry)
        if entry.follows == "rows":  # It may have been copied from a state dict.
            value = unpadded(value, entry.shape[1])
        value = torch.as_tensor(value)
        if value.shape != entry.shape:
            raise ValueError(
                f"the optimizer's state {name!r} for {self._names[parameter]!r} has the shape "
                f"{tuple(value.shape)}, not {tuple(entry.shape)}. To start that parameter afresh, "
                "delete its entry from optimizer.state."
            )
        return converted(value.detach(), parameter, entry)
