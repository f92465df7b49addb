"""What `optimizer.state` holds for each parameter. Zeros are a valid value for every tensor."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.curvature.shards import is_sharded, local
from kfac_train.optimizer.examples import HASHES
from kfac_train.optimizer.guard import NORM_COUNT, NORMS, SKIP_COUNTS, SKIPS
from kfac_train.optimizer.ladder import Rung
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import MatrixWeight
from kfac_train.optimizer.radial import GROWTH, SLOPES
from kfac_train.optimizer.scales import SCALE_COUNT, SCALES
from kfac_train.optimizer.tensors import as_sharded, working_dtype

VERSION = 4
MOMENTUM, SQUARES, COUNT, ROUNDING_ERROR = "exp_avg", "exp_avg_sq", "step", "rounding_error"
OVERSHOOT = "overshoot"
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


def entries_of(
    layout: Layout, parameter: Tensor, matrix: MatrixWeight | None, is_first: bool = False
) -> dict[str, Entry]:
    dtype, shape = working_dtype(parameter.dtype), parameter.shape
    if matrix is None:
        entries = {name: Entry(shape, dtype, "parameter") for name in (MOMENTUM, SQUARES)}
    else:
        # Momentum needs bfloat16's range, but not float32's precision.
        momentum = torch.bfloat16 if parameter.dtype == torch.bfloat16 else dtype
        entries = {MOMENTUM: Entry(shape, momentum, "parameter")}
        entries[SCALES] = Entry(torch.Size([SCALE_COUNT]), dtype)
        entries[SLOPES] = entries[GROWTH] = Entry(torch.Size(), dtype)
        if layout.step_size.may_overshoot:
            entries[OVERSHOOT] = Entry(shape, dtype, "parameter")
        for piece in matrix.pieces:
            for name, own in piece.shapes().items():
                entries[name + piece.suffix] = Entry(torch.Size(own), dtype, "rows")
    entries[COUNT] = Entry(torch.Size(), torch.float32)
    if parameter.dtype.itemsize == 2:
        entries[ROUNDING_ERROR] = Entry(shape, torch.int16, "parameter")
    if is_first:
        entries[SKIPS] = Entry(torch.Size([SKIP_COUNTS]), torch.float32)
        entries[NORMS] = Entry(torch.Size([NORM_COUNT]), dtype.to_real())
        entries |= {key: Entry(torch.Size(own), torch.float32) for key, own in HASHES.items()}
    return entries


def with_columns(tensor: Any, columns: int) -> Tensor:
    """Cut, or padded with zeros. It is sharded by rows, if at all, so no other rank is needed."""
    part = F.pad(local(tensor), (0, columns - tensor.shape[1]))
    if not is_sharded(tensor):
        return part
    return as_sharded(part, tensor.device_mesh, tensor.placements, (len(tensor), columns))


def fitted(name: str, value: Any, shape: tuple[int, ...], may_be_padded: bool) -> Tensor:
    """A value of the state as a tensor of this shape, less the zeros of a state dict's padding."""
    value = torch.as_tensor(value).detach()
    is_wider = may_be_padded and value.ndim == len(shape) == 2 and value.shape[1] > shape[1]
    if is_wider and not local(value)[:, shape[1] :].any():
        value = with_columns(value, shape[1])
    if value.shape != shape:
        raise StateMisfit(f"its {name!r} has the shape {tuple(value.shape)}, not {tuple(shape)}")
    return value  # type: ignore[no-any-return]


def rung_in(state: Mapping[str, Any]) -> Rung | None:
    return Rung(int(state["rank"]), int(state["max_dense"])) if "rank" in state else None


def chosen_rung(state: Mapping[str, Any]) -> Rung | None:
    """It is `None` until a batch has chosen the weight's rung."""
    return rung_in(state) if state.get("is_planned") else None


def rungs_in(layout: Layout, states: States) -> dict[Tensor, Rung]:
    """Until a batch has chosen its rung, a weight is on the cheapest."""
    cheapest = zip(layout.layers_of, layout.ladder.choices[-1])
    return {weight: chosen_rung(states.get(weight, {})) or rung for weight, rung in cheapest}


def drop_resized(parameters: Iterable[Tensor], states: States) -> None:
    """A parameter that was resized in place, as an embedding is for new tokens, starts afresh."""
    for parameter in parameters:
        momentum = states.get(parameter, {}).get(MOMENTUM)
        if isinstance(momentum, Tensor) and momentum.shape != parameter.shape:
            del states[parameter]
