"""States that `KFACOptimizer` saved before they had a version."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from kfac_train.curvature.factors import multiply_left
from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer.conversion import blank_packed, fit_factor
from kfac_train.optimizer.ladder import Rung
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, MatrixWeight
from kfac_train.optimizer.state import VERSION, StateMisfit
from kfac_train.optimizer.tensors import whole, working_dtype

UNVERSIONED = 2
_TENSORS = ("momentum", "row_moments", "input_factor", "output_factor", "input_root", "output_root")
_NUMBERS = ("step", "period", "in_bfloat16", "has_rows", "few_rows")
PARTLY_LOADED = (
    "only a part of it was loaded. That happens when torch.distributed.checkpoint is given another "
    "optimizer's checkpoint, or one that an older kfac_train wrote. See 'Older checkpoints' in "
    "docs/frameworks.md"
)


def labelled(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Mark the parts of such a state that could be taken for AdamW's, or for today's.

    `torch.distributed.checkpoint` may have laid it over a new optimizer's state, version included.
    """
    states = [own for own in state_dict["state"].values() if isinstance(own, dict)]
    is_old = any("period" in own or "few_rows" in own for own in states)
    # A frozen weight may still hold its old state in a newer run.
    if not is_old or any(own.get("steps_taken") for own in states):
        return state_dict

    def label(own: dict[str, Any]) -> dict[str, Any]:
        # A weight outside the model took AdamW's step then, as one with few samples did.
        own = {key: value for key, value in own.items() if key not in ("version", FACTORS, MOMENTS)}
        return own | {"few_rows": True} if "exp_avg_sq" in own else own

    state = {key: label(own) for key, own in state_dict["state"].items()}
    groups = [{"lr_is_named": True} | group for group in state_dict["param_groups"]]
    return state_dict | {"state": state, "param_groups": groups}


def from_unversioned(
    parameter: Tensor, layers: Sequence[Layer] | None, top: Rung | None, saved: dict[str, Any]
) -> dict[str, Any]:
    """Momentum, factors and the count of steps are kept, and so is the length of a step."""
    has_adams = "exp_avg" in saved and "exp_avg_sq" in saved
    is_whitened = any(key in saved for key in ("momentum", "momentum_0"))
    if not (is_whitened if layers else has_adams) and not (has_adams and saved.get("few_rows")):
        raise StateMisfit(
            f"it holds {', '.join(map(repr, saved))}, so another optimizer saved it, or one with "
            "other skip_layers"
        )
    count = {"version": VERSION, "steps_taken": int(saved.get("step", 0))}
    if not layers or top is None:
        return {key: value for key, value in saved.items() if key != "few_rows"} | count
    state = {
        key: value
        for key, value in saved.items()
        if key not in (*_NUMBERS, "exp_avg_sq") and str(key).rstrip("_0123456789") not in _TENSORS
    }
    # That release's steps had exactly the length that its rate named.
    state |= count | top._asdict() | {"max_lengthening": 1.0, "is_planned": is_whitened}
    state["step"] = float(saved.get("step", 0))
    if not is_whitened:  # It took AdamW's step. The next batch chooses its rung.
        return state
    return state | _matrix_tensors(MatrixWeight(layers, top), saved)


def _matrix_tensors(matrix: MatrixWeight, saved: dict[str, Any]) -> dict[str, Tensor]:
    weight = matrix.weight
    momentum = matrix.dense.new_zeros(weight.shape, device=weight.device)
    momentum = momentum.to(working_dtype(weight.dtype))
    packed = blank_packed(matrix, momentum)
    for number, (layer, piece) in enumerate(zip(matrix.layers, matrix.pieces)):
        suffix = f"_{number}" if len(matrix.layers) > 1 else ""
        old = {n: whole(saved[n + suffix]).to(momentum) for n in _TENSORS if n + suffix in saved}
        shape = layer.groups, layer.outputs, layer.inputs
        if "row_moments" not in old or getattr(old.get("momentum"), "shape", None) != shape:
            raise StateMisfit(
                f"it has no {'momentum' + suffix!r} of the shape {shape} with its row moments"
            )
        layer.view(momentum).copy_(old["momentum"].reshape(layer.view_shape))
        neurons = piece.moments.views(packed[MOMENTS][None])["neurons"]
        neurons.copy_(old["row_moments"].reshape(neurons.shape))
        for name, axis in zip(("input_factor", "output_factor"), piece.axes):
            if name in old and axis in piece.factors:
                multiply = partial(_multiply_blocks, old[name])
                fit_factor(
                    piece.rule.factor_on(axis), piece.factors[axis], packed[FACTORS], multiply
                )
    return packed | {"exp_avg": momentum}


def _multiply_blocks(blocks: Tensor, columns: Tensor) -> Tensor:
    size = columns.shape[1]
    padded = F.pad(columns, (0, 0, 0, blocks.shape[1] * blocks.shape[2] - size))
    return multiply_left(blocks, padded)[:, :size]
