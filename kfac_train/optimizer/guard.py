"""Keeping a bad batch from doing harm. None of it waits for the device."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from kfac_train.curvature import batching
from kfac_train.curvature.shards import local
from kfac_train.optimizer.pace import FRESH_NORM, JUMP_FADING, SIZE_WEIGHT
from kfac_train.optimizer.ranks import have_drifted
from kfac_train.optimizer.tensors import HostCopy, Tensors, widest_dtype

if TYPE_CHECKING:
    from kfac_train.optimizer.plan import Plan

# The first parameter's state keeps these for the whole optimizer.
SKIPS, NORMS = "skips", "gradient_norms"
# The counts in the first: all skipped steps, those in a row, a loss scaler's in a row, and the
# steps in which replicas had different gradients.
ALL_SKIPS, IN_A_ROW, SCALERS_IN_A_ROW, DRIFTS, SKIP_COUNTS = range(5)
# The norms in the second: the gradient's largest, its running mean, and its latest jump above that.
LARGEST, NORM_COUNT = 0, 3
MAX_SKIPS_IN_A_ROW = 10
# A loss scaler skips as a matter of course, but after this many its scale has fallen by 2^100.
MAX_SCALER_SKIPS_IN_A_ROW = 100
# A gradient whose norm is over this many times the largest so far is scaled down, and far beyond
# that to the largest norm itself, so that no batch can flood the moments. A mean norm would not do
# as the yardstick, because batches with a rare class lie far above it, and must count in full.
MAX_OUTLIER = 100.0
# The largest norm grows by at most this factor in a step.
MAX_GROWTH = 2.0
# The yardstick stays within these bounds, so that the moments' squares fit in float32.
NORM_LIMITS = 1e-12, 1e13
# The `stacklevel` of the user's line in `KFACOptimizer.step`, past torch's three wrappers.
CALLER_OF_STEP = 5
# Larger buffers are masks and tables, and too costly to copy in every step.
MAX_BUFFER_ELEMENTS = 1 << 16


class Screening(NamedTuple):
    # 1 if the step is to be taken, and 0 if it is to be skipped.
    is_sound: Tensor
    # What the gradient is to be multiplied by, or `None` if that is known to be 1. Whatever
    # is then not finite counts as zero.
    factor: Tensor | None
    # The gradient's norm, up to the limit.
    norm: Tensor
    # The share of their step that vectors take, which is `is_sound`, and then that of matrices.
    paces: Tensor
    # In a sharded model, each parameter's radial slope, which is summed with the norm.
    slopes: Tensor | None


def _norms(plan: "Plan", gradients: Sequence[Tensor | None], dtype: torch.dtype | None) -> Tensor:
    """One for each parameter that has a gradient."""
    device, norms = plan.layout.device, []
    for span in plan.spans_of_one_type:
        if own := [gradient for gradient in gradients[span] if gradient is not None]:
            wide = dtype or (torch.float32 if own[0].itemsize == 2 else None)
            norms.append(torch.stack(torch._foreach_norm(own, 2, dtype=wide)).to(device))
    return torch.cat(norms) if len(norms) > 1 else norms[0]


def _summed_over_shards(
    plan: "Plan", gradients: Sequence[Tensor | None], norms: Tensor, slopes: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The whole gradient's norm and the whole slopes, by one collective."""
    assert plan.shards
    stepped = [p for p, own in zip(plan.parameters, gradients) if own is not None]
    sums = norms.square().dot(plan.shards.shares_of(stepped, norms)).view(1)
    if slopes is not None:
        sums = torch.cat([sums, slopes * plan.shards.shares_of(plan.parameters, norms)])
    sums = plan.shards.sum_numbers(sums)
    return sums[0].sqrt(), None if slopes is None else sums[1:]


def _share_of_step(
    mean: Tensor, jump: Tensor, norm: Tensor, weight: Tensor, is_sound: Tensor, pacing: Tensor
) -> Tensor:
    """It may be above 1 or NaN. This also brings `mean` and `jump` up to date with `norm`."""
    own_jump, size = norm.addcmul(mean.lerp_(norm, weight), pacing[:2])
    jump.addcmul_(jump, is_sound, value=-JUMP_FADING).clamp_min_(own_jump)
    return pacing[2].addcdiv(size, jump, value=SIZE_WEIGHT)


def screen(
    plan: "Plan",
    gradients: Sequence[Tensor | None],
    state: Tensors,
    loss_scale: Tensor | None,
    found_inf: Tensor | None,
    slopes: Tensor | None,
) -> Screening:
    """Decide whether to skip the step and how far to clip it, and keep count in `state`.

    `slopes` are this rank's terms of those of a sharded model.
    """
    (largest, mean, jump), counts, layout = state[NORMS].unbind(), state[SKIPS], plan.layout
    pacing = plan.pacing.to(largest)
    # Squares of a finite gradient may overflow in float32. A CPU is slow in float64, but can look.
    is_on_host, wide = batching.is_on_host(largest), widest_dtype(layout.device)
    norms = _norms(plan, gradients, None if is_on_host else wide)
    norm = torch.linalg.vector_norm(norms)
    if is_on_host and not 1e-15 < norm.item() < math.inf:
        norm = torch.linalg.vector_norm(norms := _norms(plan, gradients, wide))
    if plan.shards:  # Ranks hold different shards, so they must all-reduce the norm.
        norm, slopes = _summed_over_shards(plan, gradients, norms.to(wide), slopes)

    norm, in_a_row = norm.to(largest.device), counts[IN_A_ROW:DRIFTS]
    paces = largest.new_empty(2)
    is_sound, pace = paces.unbind()
    torch.lt(norm, math.inf, out=is_sound)
    is_alone = loss_scale is None and found_inf is None and not plan.replicas
    if is_on_host and is_alone and 0 < norm.item() <= largest.item():
        in_a_row.zero_()  # A CPU can see that the batch is ordinary, which saves the rest.
        norm = norm.to(largest.dtype)
        share = _share_of_step(mean, jump, norm, is_sound * FRESH_NORM, is_sound, pacing)
        torch.fmin(share, is_sound, out=pace)
        return Screening(is_sound, None, norm, paces, slopes)

    if found_inf is not None:
        is_sound *= found_inf.to(largest.device).view(()) == 0
    if plan.replicas:
        present = [index for index, own in enumerate(gradients) if own is not None]
        by_parameter = norms.new_zeros(len(gradients))
        by_parameter[batching.to_device(present, norms.device, torch.long)] = norms
        has_drifted = have_drifted(plan.replicas, by_parameter, gradients[present[-1]])  # type: ignore[arg-type]
        counts[DRIFTS].add_(has_drifted)
        is_sound *= ~has_drifted
    skip = torch.rsub(is_sound, 1)
    counts[slice(SCALERS_IN_A_ROW) if found_inf is None else SCALERS_IN_A_ROW].add_(skip)
    in_a_row.mul_(skip)

    is_first = torch.eq(largest, 0, out=torch.empty_like(largest))
    multiples, lowest, highest = plan.norm_limits.to(largest).unbind()
    # `addr` gives largest × multiples. The first gradient has no yardstick, so it adds a number
    # that the clamp turns into the highest limits.
    limits = is_first.addr(largest.view(1), multiples, beta=MAX_OUTLIER * NORM_LIMITS[1])[0]
    unscaled = norm if loss_scale is None else norm / loss_scale.to(norm).view(())
    limited = torch.fmin(unscaled.view(1), limits.clamp_(lowest, highest))
    counted, noted = torch.mul(limited, is_sound, out=torch.empty_like(paces)).unbind()
    largest.clamp_min_(noted)
    kept = counted / unscaled
    factor = kept.clamp_min(1 / MAX_OUTLIER).mul_(kept)
    factor = factor if loss_scale is None else factor.div_(loss_scale.to(norm).view(()))
    is_needed = not is_on_host or factor.item() != 1
    weight = is_first.lerp_(is_sound, FRESH_NORM)
    share = _share_of_step(mean, jump, noted, weight, is_sound, pacing)
    torch.fmin(share, is_sound, out=pace)
    slopes = None if slopes is None else slopes * factor.to(slopes.device)
    return Screening(is_sound, factor if is_needed else None, limited[0], paces, slopes)


def shrink_first_outliers(state: Tensors, norm: Tensor) -> Tensor:
    """The first batches have nothing to be compared with, so they are judged by those after them.

    If this early gradient's norm is far below theirs, it becomes the largest. The result is the
    factor by which the moments must then shrink, and is otherwise 1.
    """
    norms = state[NORMS]
    ratio = (norm / norms[LARGEST]).to(norms)
    ratio = ratio.where((ratio > 0) & (ratio < MAX_OUTLIER**-2), 1)
    norms.mul_(ratio)
    return ratio


def _cause(names: Mapping[Tensor, str]) -> str:
    for parameter, name in names.items():
        if not local(parameter).isfinite().all():
            return f"The weight {name!r} is itself not finite, so go back to a checkpoint."
    return (
        "The weights are finite. So the data holds NaN, or an operation of the model or the loss "
        "overflows at these weights. torch.autograd.set_detect_anomaly(True) finds the operation."
    )


class SkipAlarm:
    """Warns of the first skipped step, and raises after many in a row.

    The counts reach the host by a copy that nothing waits for, so a GPU's are read a little later.
    """

    def __init__(self) -> None:
        self._host: HostCopy | None = None
        self._has_warned = False

    def check(self, counts: Tensor, names: Mapping[Tensor, str]) -> None:
        self._host = self._host or HostCopy(SKIP_COUNTS, counts.is_cuda)
        self._host.send(counts)
        _, in_a_row, by_scaler, drifts = self._host.numbers
        if drifts:
            counts[DRIFTS].zero_()
            raise RuntimeError(
                "the ranks had the same gradient at first, so they share KFACOptimizer's work, but "
                "their gradients now differ. No such step was taken. If each rank trains its own "
                "copy of the model, as in local SGD, give each a process_group of its own."
            )
        if in_a_row >= MAX_SKIPS_IN_A_ROW or by_scaler >= MAX_SCALER_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"the gradient was not finite in the last {max(in_a_row, by_scaler):.0f} steps, so "
                "KFACOptimizer skipped them all and the model is not learning. " + _cause(names)
            )
        if in_a_row and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "KFACOptimizer skipped a step whose gradient was not finite. report() counts such "
                f"steps, and {MAX_SKIPS_IN_A_ROW} in a row raise an error.",
                stacklevel=CALLER_OF_STEP + 1,
            )


class BufferGuard:
    """Repairs running statistics, such as BatchNorm's, that a bad batch has poisoned.

    Only `eval()` reads them, so training would look healthy without this.
    """

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module._buffers, name, isinstance(module, _NormBase))
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self.remember()

    def remember(self) -> None:
        """Take the buffers as they now are for the last good values."""
        self._addresses: list[int | None] = []
        self._batches: list[_BufferBatch] = []
        self._follow_buffers()

    def _follow_buffers(self) -> None:
        """Buffers are replaced when a model is moved or cast. Their good values carry over."""
        buffers: list[Any] = [table.get(name) for table, name, _ in self._places]
        addresses = [
            b.data_ptr() if type(b) is Tensor and b.layout == torch.strided else None
            for b in buffers
        ]
        if addresses == self._addresses:
            return
        known = {i: part for batch in self._batches for i, part in zip(batch.places, batch.parts)}
        alike = defaultdict(list)
        for place, buffer in enumerate(buffers):
            if _can_guard(buffer):
                alike[buffer.dtype, buffer.device, self._places[place][2]].append(place)
        self._addresses, self._batches = addresses, []
        for (*_, is_norm), places in alike.items():
            views = [buffers[place].data.view(-1) for place in places]
            good = torch.cat([_last_good(known.get(i), view) for i, view in zip(places, views)])
            parts = list(good.split([len(view) for view in views]))
            self._batches.append(_BufferBatch(places, views, good, parts, is_norm))

    def repair(self, is_sound: Tensor) -> None:
        """Put back the last step's values in place of those that are not finite."""
        if self._places:
            self._follow_buffers()
        for batch in self._batches:
            now = torch.cat(batch.views)
            is_kept = now.abs() < math.inf
            if not batch.is_norm:  # Others may hold infinities on purpose, as observers do.
                is_kept |= is_sound.to(now.device) > 0
            torch.where(is_kept, now, batch.good, out=batch.good)
            torch._foreach_copy_(batch.views, batch.parts)


class _BufferBatch(NamedTuple):
    """Flat views of buffers of one type and device, and one tensor of their last good values."""

    places: list[int]
    views: list[Tensor]
    good: Tensor
    parts: list[Tensor]  # Views of `good`, one for each buffer.
    is_norm: bool


def _last_good(known: Tensor | None, view: Tensor) -> Tensor:
    if known is None or known.shape != view.shape or known.is_meta:
        return view
    return batching.sent_to(known, view.device).to(view.dtype) if known.is_cpu else known.to(view)


def _can_guard(buffer: Any) -> bool:
    if (
        type(buffer) is not Tensor
        or buffer.layout != torch.strided
        or not buffer.is_floating_point()
    ):
        return False
    is_writable = buffer.is_contiguous() and not buffer.is_inference() and buffer.itemsize > 1
    return bool(is_writable and buffer.numel() <= MAX_BUFFER_ELEMENTS)
