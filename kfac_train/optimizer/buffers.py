"""The state as flat buffers, one for each round and kind of entry. `optimizer.state` holds views.

Users and frameworks move, replace, zero, clear and add to an optimizer's state. So each step checks
that the views are still in place. If one is not, all of the state is copied into new buffers, and
what is missing is filled in. Other people's keys are left alone. Only the views hold the memory,
so replacing them frees it, as it would AdamW's.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.shards import is_sharded, local, own_region, shape_of
from kfac_train.optimizer import migration
from kfac_train.optimizer.attachment import Attachment
from kfac_train.optimizer.examples import HASHES
from kfac_train.optimizer.guard import NORMS
from kfac_train.optimizer.matrices import FACTORS, PIECE_ENTRIES
from kfac_train.optimizer.plan import Plan, Round
from kfac_train.optimizer.scales import SCALES
from kfac_train.optimizer.state import (
    OVERSHOOT,
    ROUNDING_ERROR,
    VERSION,
    Entry,
    StateMisfit,
    States,
    entries_of,
    fitted,
    rung_in,
)
from kfac_train.optimizer.tensors import (
    HostCopy,
    Packing,
    Tensors,
    as_sharded,
    dense_like,
    own_part,
    plain,
    row_placements,
    whole,
)

_OF_A_PIECE = re.compile(rf"({'|'.join(PIECE_ENTRIES)})(_\d+)?")


class _Slot(NamedTuple):
    parameter: Any
    key: str
    entry: Entry


def _placements(slot: _Slot) -> tuple[Any, ...]:
    """Of an entry that is sharded."""
    if slot.entry.follows == "parameter":
        return tuple(slot.parameter.placements)
    return row_placements(slot.parameter, slot.entry.shape[0])


def _is_sharded(slot: _Slot) -> bool:
    return slot.entry.follows is not None and is_sharded(slot.parameter)


def _local_form(slot: _Slot) -> Tensor:
    if slot.entry.follows == "parameter":
        return dense_like(plain(slot.parameter.data))
    shape: Any = slot.entry.shape
    if _is_sharded(slot):
        shape = shape_of(own_region(shape, _placements(slot), slot.parameter.device_mesh))
    return torch.empty(shape, device="meta")


def _as_entry(view: Tensor, slot: _Slot) -> Tensor:
    """It is detached from its buffer, so that it refers to the memory alone."""
    parameter, shape = slot.parameter, slot.entry.shape
    view = (torch.view_as_complex(view) if slot.entry.dtype.is_complex else view).data
    if not _is_sharded(slot):
        return view
    return as_sharded(view, parameter.device_mesh, _placements(slot), shape)


def _local_part(value: Any, slot: _Slot) -> Tensor:
    if not _is_sharded(slot):
        return whole(value)
    place = slot.parameter.device_mesh, _placements(slot)
    if is_sharded(value) and (value.device_mesh, tuple(value.placements)) == place:
        return local(value)
    return own_part(whole(value), *place)


class Buffers:
    """Where the state lies for one plan. Making it takes over whatever `states` holds."""

    def __init__(self, plan: Plan, attachment: Attachment, states: States) -> None:
        self._plan, self._attachment = plan, attachment
        layout = plan.layout
        self._first = next(iter(layout.group_of), None)
        entries = {p: self._conform(p, states) for p in layout.group_of}
        kinds = [self._slots_of(round, entries) for round in plan.rounds]
        slots = [slot for own in kinds for members in own.values() for slot in members]
        for slot in slots:  # Nothing is replaced until all is known to fit.
            self._value(slot, states)
        # For each round and kind, the slot at the start of the buffer, and the buffer's length.
        self._anchors = [
            [(kind, *own[0][:2], self._fill(own, states)) for kind, own in members.items()]
            for members in kinds
        ]
        for parameter, own in states.items():
            # The views of a weight that was frozen or replaced would keep whole buffers alive.
            if isinstance(parameter, Tensor) and parameter not in layout.group_of:
                own.update({k: value.clone() for k, value in own.items() if torch.is_tensor(value)})
        self._keys = [slot[:2] for slot in slots]
        # Roots and step lengths follow from these, so a change in place must be noticed too.
        self._sources = [slot[:2] for slot in slots if slot.key.startswith((FACTORS, SCALES))]
        self._signature = self._signature_of(states)
        # Whether all matrices' first sizes are known. Until a GPU's answer has come, they are
        # measured again and not used, so a late answer changes no result.
        self.have_sizes = HostCopy(1, layout.device.type == "cuda")

    def are_in_place(self, states: States) -> bool:
        try:
            return self._signature_of(states) == self._signature
        # An entry may be missing, a plain number, or an inference tensor, which has no version.
        except (KeyError, AttributeError, TypeError, RuntimeError):
            return False

    def _signature_of(self, states: States) -> list[list[int]]:
        known: dict[str, Any] = {}
        tensors = [states.get(parameter, known)[key] for parameter, key in self._keys]
        sources = [states[parameter][key] for parameter, key in self._sources]
        if not self._plan.is_plain:
            tensors, sources = list(map(local, tensors)), list(map(local, sources))
        signature = [list(map(f, tensors)) for f in (id, Tensor.data_ptr, Tensor.storage_offset)]
        return [*signature, [source._version for source in sources]]  # type: ignore[list-item]

    def flats(self, states: States) -> list[Tensors]:
        """Each round's buffers, by the kind of entry."""
        flats: list[Tensors] = []
        for anchors in self._anchors:
            flats.append(own := {})
            for kind, parameter, key, size in anchors:
                first = states[parameter][key]
                first = first if self._plan.is_plain else plain(first)
                own[kind] = first.data.as_strided((size,), (1,), 0)
        return flats

    def _conform(self, parameter: Tensor, states: States) -> dict[str, Entry]:
        """Bring a parameter's state to today's version and to its rung."""
        layout, state = self._plan.layout, states.setdefault(parameter, {})
        matrix = layout.matrices.get(parameter)
        if state.setdefault("version", VERSION) == migration.PACKED:
            upgraded = migration.from_packed(matrix.layers if matrix else None, state)
            state.clear()
            state |= upgraded
        state.setdefault("steps_taken", 0)
        entries = entries_of(layout, parameter, matrix, parameter is self._first)
        is_on_rung = not matrix or rung_in(state) == matrix.rung
        for key in list(state):
            if isinstance(key, str) and _OF_A_PIECE.fullmatch(key):
                # An optimizer that was copied without its model no longer knows its kinds of layer.
                is_known = parameter not in self._attachment.bare or self._fits(state, key, entries)
                if not (is_on_rung and is_known and key in entries):
                    del state[key]
            elif key in (OVERSHOOT, ROUNDING_ERROR, NORMS, *HASHES) and key not in entries:
                del state[key]
        if matrix and not is_on_rung:
            state |= matrix.rung._asdict() | {"is_planned": False}
        return entries

    @staticmethod
    def _fits(state: Mapping[str, Any], key: str, entries: Mapping[str, Entry]) -> bool:
        return key in entries and getattr(state[key], "shape", None) == entries[key].shape

    def _slots_of(
        self, round: Round, entries: Mapping[Tensor, dict[str, Entry]]
    ) -> dict[str, list[_Slot]]:
        """Entries of pieces lie in the order of the buckets, and the others as the weights do."""
        kinds: dict[str, list[_Slot]] = {}
        for weight in round.weights:
            for key, entry in entries[weight].items():
                if entry.follows != "rows":
                    kinds.setdefault(key, []).append(_Slot(weight, key, entry))
        for matrix, piece in round.pieces if round.shares else ():
            for kind in piece.shapes():
                key = kind + piece.suffix
                slot = _Slot(matrix.weight, key, entries[matrix.weight][key])
                kinds.setdefault(kind, []).append(slot)
        return kinds

    def _value(self, slot: _Slot, states: States) -> Tensor | None:
        if (value := states[slot.parameter].get(slot.key)) is None:
            return None
        try:
            return fitted(slot.key, value, slot.entry.shape, slot.entry.follows == "rows")
        except StateMisfit:
            name = self._attachment.names[slot.parameter]
            raise ValueError(
                f"the optimizer's state {slot.key!r} for {name!r} "
                f"has the shape {tuple(torch.as_tensor(value).shape)}, not "
                f"{tuple(slot.entry.shape)}. To start that parameter afresh, delete its entry from "
                "optimizer.state."
            ) from None

    def _fill(self, slots: list[_Slot], states: States) -> int:
        packing, (parameter, _, entry) = Packing(list(map(_local_form, slots))), slots[0]
        flat = torch.zeros(packing.size, dtype=entry.dtype.to_real(), device=parameter.device)
        for slot, view in zip(slots, packing.views(flat)):
            value, target = self._value(slot, states), _as_entry(view, slot)
            if value is not None:
                local(target).copy_(_local_part(value, slot))
            states[slot.parameter][slot.key] = target
        return packing.size
