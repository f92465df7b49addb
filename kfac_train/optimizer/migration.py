"""States that earlier releases saved, and factors that must change their form."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.curvature.factors import cosine_basis, multiply_left
from kfac_train.curvature.layers.fused import sizes_of_role
from kfac_train.curvature.layers.kinds import BareWeight, EmbeddingBag
from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer import schedule
from kfac_train.optimizer.factors import DenseFactor, DiagonalFactor, Factor, LowRankFactor
from kfac_train.optimizer.guard import SKIP_COUNTS, SKIPS
from kfac_train.optimizer.ladder import Rung
from kfac_train.optimizer.matrices import (
    FACTORS,
    NEURONS,
    SINGULAR_VECTORS,
    SLOT_HEADER,
    FactorSlot,
    MatrixWeight,
    Piece,
)
from kfac_train.optimizer.radial import GROWTH, SLOPES
from kfac_train.optimizer.scales import SCALES, from_version_3
from kfac_train.optimizer.state import (
    MOMENTUM,
    OVERSHOOT,
    SQUARES,
    VERSION,
    StateMisfit,
    fitted,
    rung_in,
)
from kfac_train.optimizer.tensors import Tensors, whole, working_dtype

# The versions of earlier states. Version 3 packed all of a weight's factors, with their roots,
# into one tensor, and its moments into another.
UNVERSIONED, PACKED = 2, 3
_OLD_TENSORS = (
    "momentum",
    "row_moments",
    "input_factor",
    "output_factor",
    "input_root",
    "output_root",
)
_OLD_NUMBERS = ("step", "period", "in_bfloat16", "has_rows", "few_rows")
PARTLY_LOADED = (
    "only a part of it was loaded. That happens when torch.distributed.checkpoint is given another "
    "optimizer's checkpoint, or one that an older kfac_train wrote. See 'Older checkpoints' in "
    "docs/frameworks.md"
)
# From (B, size, columns) to a factor's product with it.
Multiply = Callable[[Tensor], Tensor]
SUBSPACE_ROUNDS = 16
COLUMNS_AT_ONCE = 1024


def _blank(piece: Piece, like: Tensor) -> Tensors:
    return {name: like.new_zeros(shape) for name, shape in piece.shapes().items()}


def _factor_views(piece: Piece, entries: Tensors, axis: int) -> Tensors:
    return FactorSlot.of(piece.rule).views(entries[FACTORS].view(piece.count, -1), axis)


def _named(piece: Piece, entries: Tensors) -> Tensors:
    return {name + piece.suffix: value for name, value in entries.items()}


def _unit_vectors(size: int, start: int, count: int, like: Tensor) -> Tensor:
    vectors = like.new_zeros(len(like), size, min(count, size - start))
    vectors.diagonal(-start, 1, 2).fill_(1)
    return vectors


def _fit_factor(factor: Factor, blank: Tensors, multiply: Multiply) -> None:
    """Write the factor that `multiply` applies into a blank state, as a refresh would."""
    size, like = factor.size, blank["factor"]
    if isinstance(factor, DenseFactor):
        measured = multiply(_unit_vectors(size, 0, size, like))[:, None]
        state = factor.refreshed(blank, measured, None, 0.0)
    elif isinstance(factor, LowRankFactor):
        # Only the trace of the diagonal is read, and every saved factor's equals its size.
        diagonal = like.new_ones(len(like), 1, size)
        state = {"basis": cosine_basis(size, factor.rank, like).repeat(len(like), 1, 1)}
        for _ in range(SUBSPACE_ROUNDS):
            measured = multiply(state["basis"]).mT
            sums = torch.cat([measured, diagonal], 1)[:, None]
            state = factor.refreshed(blank, sums, state["basis"], 0.0)
    else:
        starts = range(0, size, COLUMNS_AT_ONCE)
        parts = (multiply(_unit_vectors(size, s, COLUMNS_AT_ONCE, like)) for s in starts)
        measured = torch.cat([part.diagonal(-s, 1, 2) for s, part in zip(starts, parts)], 1)
        state = factor.refreshed(blank, measured, None, 0.0)
    # A factor of zeros was never measured.
    is_known = measured.flatten(1).any(1) & state["factor"].isfinite().flatten(1).all(1)
    for name, view in blank.items():
        view.copy_(state[name].where(is_known[:, None, None], 0))


def to_rung(old: MatrixWeight, new: MatrixWeight, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state of today's version, with its factors fitted to another rung's."""
    result = dict(state) | new.rung._asdict()
    for before, after in zip(old.pieces, new.pieces):
        names = [name for name in before.shapes() if name + before.suffix in state]
        saved = {name: whole(result.pop(name + before.suffix)).contiguous() for name in names}
        if NEURONS not in saved:
            continue
        entries = _blank(after, saved[NEURONS]) | {NEURONS: saved[NEURONS]}
        if FACTORS in saved and FACTORS in entries:
            left_out = saved[FACTORS].view(after.count, -1)[:, :SLOT_HEADER]
            entries[FACTORS].view(after.count, -1)[:, :SLOT_HEADER] = left_out
            for axis in (1, 2):
                own = _factor_views(before, saved, axis)
                multiply = partial(before.rule.factor_on(axis).multiply, own, axis=1)
                _fit_factor(
                    after.rule.factor_on(axis), _factor_views(after, entries, axis), multiply
                )
        result |= _named(after, entries)
    return result


def _earlier_layers(layers: Sequence[Layer]) -> Sequence[Layer]:
    """A weight's layers as states up to version 3 have them. Most are as they are today.

    An `EmbeddingBag` was a bare matrix, and a projection that alternates by head was cut.
    """
    first = layers[0]
    if isinstance(first.kind, EmbeddingBag):
        return [Layer(first.name, BareWeight(first.kind.module, first.weight))]
    role = first.name.rpartition(".")[2]
    sizes = sizes_of_role(role, first.kind.module, first.outputs, first.inputs)
    if len(layers) > 1 or first.is_embedding or len(sizes) == 1:
        return layers
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [Layer(first.name, first.kind, slice(*pair)) for pair in ends]


def _to_layers(
    earlier: Sequence[Layer], layers: Sequence[Layer], state: Mapping[str, Any]
) -> dict[str, Any]:
    """A state of today's version, with the factors of `earlier` fitted to the one layer of today.

    The neurons' moments were of another direction, so they start again.
    """
    result, parts = dict(state), []
    if earlier is layers or (rung := rung_in(state)) is None:
        return result
    old, [new] = MatrixWeight(earlier, rung), MatrixWeight(layers, rung).pieces
    for piece in old.pieces:
        saved = {name: result.pop(name + piece.suffix, None) for name in piece.shapes()}
        if (factors := saved.get(FACTORS)) is not None:
            parts += [
                (piece.rule, own) for own in factors.view(piece.count, -1).chunk(len(piece.layers))
            ]
    if not parts:
        return result

    def multiply(axis: int, columns: Tensor) -> Tensor:
        """The pieces share their inputs, and each has its own stretch of the outputs."""
        own = parts[:1] if axis == old.pieces[0].input_axis else parts
        stretches = columns.split([rule.shape[axis - 1] for rule, _ in own], 1)
        products = [
            rule.factor_on(axis).multiply(FactorSlot.of(rule).views(slots, axis), stretch, axis=1)
            for (rule, slots), stretch in zip(own, stretches)
        ]
        return torch.cat(products, 1)

    entries = _blank(new, parts[0][1])
    for axis in (1, 2):
        views = _factor_views(new, entries, axis)
        _fit_factor(new.rule.factor_on(axis), views, partial(multiply, axis))
    return result | _named(new, entries)


def labelled(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Mark the parts of an older state that could be taken for AdamW's, or for today's.

    `torch.distributed.checkpoint` may have laid it over a new optimizer's state, version included.
    """
    states = [own for own in state_dict["state"].values() if isinstance(own, dict)]
    is_old = any("period" in own or "few_rows" in own for own in states)
    # A frozen weight may still hold its old state in a newer run.
    if not is_old or any(own.get("steps_taken") for own in states):
        return state_dict

    of_decay = SLOPES, GROWTH, OVERSHOOT

    def label(own: dict[str, Any]) -> dict[str, Any]:
        # A weight outside the model took AdamW's step then, as one with few samples did.
        newer = ("version", FACTORS, NEURONS, SINGULAR_VECTORS, "moments", SKIPS, *of_decay)
        own = {key: value for key, value in own.items() if not str(key).startswith(newer)}
        return own | {"few_rows": True} if SQUARES in own else own

    state = {key: label(own) for key, own in state_dict["state"].items()}
    groups = [group | {"lr_is_named": True} for group in state_dict["param_groups"]]
    return state_dict | {"state": state, "param_groups": groups}


def upgraded_group(saved: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """Version 3 decided at the first step whether a rate was named, by the rate alone."""
    group = {"auto_lr": False, "step_scale": present["step_scale"]} | schedule.HISTORY | saved
    if group["lr_is_named"] is None:
        group["lr_is_named"] = float(group.get("initial_lr", group["lr"])) != schedule.NOMINAL_LR
    return group


def from_packed(layers: Sequence[Layer] | None, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Everything is kept but the roots, which follow from the factors."""
    state = {k: v for k, v in saved.items() if k not in (FACTORS, "moments", "max_lengthening")}
    state["version"] = VERSION
    if SKIPS in state:
        state[SKIPS] = F.pad(state[SKIPS], (0, SKIP_COUNTS - len(state[SKIPS])))
    if not layers or (rung := rung_in(saved)) is None or FACTORS not in saved:
        return state
    # The column that said whether the layer gives the model's output.
    is_head, state[SCALES] = saved[SCALES][4], from_version_3(saved[SCALES])
    matrix, sizes = MatrixWeight(_earlier_layers(layers), rung), {FACTORS: 0, "moments": 0}
    # In the order in which they were packed: each tensor's source, its start, and its target.
    moves: list[tuple[str, int, Tensor]] = []
    like = whole(saved["moments"])
    for piece in matrix.pieces:
        entries, rule, count = _blank(piece, like), piece.rule, len(piece.layers)
        targets = [
            ("moments", entries[name]) for name in (NEURONS, SINGULAR_VECTORS) if name in entries
        ]
        for axis, factor in enumerate(rule.factors, 1):
            entries[FACTORS].view(piece.count, -1)[:, 0] = is_head
            views = _factor_views(piece, entries, axis)
            roots = [] if isinstance(factor, DiagonalFactor) else [views["factor"].clone()]
            targets += [(FACTORS, view) for view in (*views.values(), *roots)]
        for number in range(count):
            for source, target in targets:
                moves.append((source, sizes[source], part := target.chunk(count)[number]))
                sizes[source] += part.numel()
        state |= _named(piece, entries)
    rows, packed = math.isqrt(matrix.dense.numel()) // 4 + 1, {}
    for name, size in sizes.items():
        shape = rows, max(1, math.ceil(size / rows))
        packed[name] = fitted(name, whole(saved[name]), shape, may_be_padded=True).flatten()
    for source, start, target in moves:
        target.copy_(packed[source][start : start + target.numel()].view(target.shape))
    return _to_layers(matrix.layers, layers, state)


def from_unversioned(
    parameter: Tensor, layers: Sequence[Layer] | None, top: Rung | None, saved: dict[str, Any]
) -> dict[str, Any]:
    """Momentum, factors and the count of steps are kept."""
    has_adams = MOMENTUM in saved and SQUARES in saved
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
        if key not in (*_OLD_NUMBERS, SQUARES)
        and str(key).rstrip("_0123456789") not in _OLD_TENSORS
    }
    state |= (
        count | top._asdict() | {"is_planned": is_whitened, "step": float(saved.get("step", 0))}
    )
    if not is_whitened:  # It took AdamW's step. The next batch chooses its rung.
        return state
    matrix = MatrixWeight(_earlier_layers(layers), top)
    return _to_layers(matrix.layers, layers, state | _unversioned_tensors(matrix, saved))


def _unversioned_tensors(matrix: MatrixWeight, saved: dict[str, Any]) -> Tensors:
    weight = matrix.weight
    momentum = matrix.dense.new_zeros(weight.shape, device=weight.device)
    momentum = momentum.to(working_dtype(weight.dtype))
    state = {MOMENTUM: momentum}
    for piece in matrix.pieces:
        state |= _named(piece, entries := _blank(piece, momentum))
        count = len(piece.layers)
        for number, layer in enumerate(piece.layers):
            suffix = f"_{matrix.layers.index(layer)}" if len(matrix.layers) > 1 else ""
            names = [name for name in _OLD_TENSORS if name + suffix in saved]
            old = {name: whole(saved[name + suffix]).to(momentum) for name in names}
            shape = layer.groups, layer.outputs, layer.inputs
            if "row_moments" not in old or getattr(old.get("momentum"), "shape", None) != shape:
                raise StateMisfit(
                    f"it has no {'momentum' + suffix!r} of the shape {shape} with its row moments"
                )
            layer.view(momentum).copy_(old["momentum"].reshape(layer.view_shape))
            entries[NEURONS].chunk(count)[number].copy_(old["row_moments"].flatten())
            for name, axis in zip(("input_factor", "output_factor"), piece.axes):
                if name in old and piece.rule.factors:
                    views = _factor_views(piece, entries, axis).items()
                    own = {key: view.chunk(count)[number] for key, view in views}
                    _fit_factor(
                        piece.rule.factor_on(axis), own, partial(_multiply_blocks, old[name])
                    )
    return state


def _multiply_blocks(blocks: Tensor, columns: Tensor) -> Tensor:
    size = columns.shape[1]
    padded = F.pad(columns, (0, 0, 0, blocks.shape[1] * blocks.shape[2] - size))
    return multiply_left(blocks, padded)[:, :size]
