"""What the taps at a model's output report, and the sums that are made of it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.capture.direct_gradients import Trail
from kfac_train.curvature.capture.logits import margin_of, slope_of_logits
from kfac_train.curvature.capture.rare_examples import Unevenness, unevenness_of


class DirectPart(NamedTuple):
    """A part of a call's gradient that came from the loss, beside what later calls sent.

    A GPU cannot tell the host that it is zero, so there is one for each branching of the model.
    They are therefore kept as they are, and summed many at a time.
    """

    # A sample of the output, stacked on the gradient at it.
    sample: Tensor
    # The part's 2-norm, 1-norm and sum, and the whole gradient's 2-norm.
    norms: Tensor


class Reading(NamedTuple):
    """Of one call in one backward pass, with g the direct gradient at its output."""

    # The `id` of the call's module, or of the weight that it uses.
    source: int
    is_last: bool
    # The optimizer's `Output` up to `total`, and then Σ g² times its share of the whole gradient.
    sums: Tensor | DirectPart
    backward_pass: int
    # It is false for a pass that computes only some gradients, such as `autograd.grad`.
    is_whole_pass: bool
    # A sample of g, for a last call whose output is not very wide.
    sample: Tensor | None = None
    # For a last call, unless autograd is compiled. It grows until the pass ends.
    trail: Trail | None = None


class Summary(NamedTuple):
    """Of a sample of the output. `logits.py` defines the margin and the slope."""

    variance: Tensor
    # From 0 to 1, as far as the output behaves as logits do.
    likeness: Tensor | float
    margin: Tensor
    slope: Tensor | float = 1.0
    unevenness: Unevenness = Unevenness()


def summary_of(values: Tensor, grad: Tensor) -> Summary:
    """Of (vectors, values), or of a stack of such samples."""
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    grad = grad.to(values.dtype)
    variance = (values - values.mean(-1, keepdim=True)).square().mean((-2, -1))
    slope = slope_of_logits(values, grad)
    likeness = (2 * slope).clamp_max(1).square()
    unevenness = unevenness_of(grad, likeness)
    return Summary(variance, likeness, margin_of(values, grad), slope, unevenness)


def sums_of(
    energy: Tensor, magnitude: Tensor, summary: Summary, total: Tensor, share: Any = 1
) -> Tensor:
    variance, of_logits = energy * summary.variance, energy * summary.variance * summary.likeness
    judged = magnitude * summary.margin.isfinite()
    lead = judged * summary.margin.nan_to_num(0, 0, 0)
    weighted = [magnitude * own for own in (summary.slope, *summary.unevenness)]
    sums = [energy, variance, magnitude, of_logits, judged, lead, *weighted, total, energy * share]
    return torch.stack(sums, -1)


def with_sums(readings: Sequence[Reading]) -> list[Reading]:
    """The same readings, with sums in place of direct parts. Like parts share their operations."""
    results, alike = list(readings), defaultdict[Any, dict[int, DirectPart]](dict)
    for index, reading in enumerate(readings):
        if isinstance(part := reading.sums, DirectPart):
            alike[part.sample.shape, part.sample.dtype, part.sample.device][index] = part
    for parts in alike.values():
        samples, norms = (torch.stack(own, 1) for own in zip(*parts.values()))
        norm, magnitude, total, whole_norm = norms
        share = (norm / whole_norm).square().nan_to_num(0).clamp_max(1)
        rows = sums_of(norm.square(), magnitude, summary_of(*samples), total, share)
        for index, row in zip(parts, rows):
            results[index] = readings[index]._replace(sums=row)
    return results
