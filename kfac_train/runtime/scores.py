"""Log-probabilities of targets: the one place where logits are masked and normalised."""

from typing import NamedTuple

import torch
from torch import Tensor

IGNORE_INDEX = -100


class Scores(NamedTuple):
    """Shaped like the targets, in float32 or better, and 0 wherever a target is ignored."""

    target: Tensor  # The target's log-probability.
    others: Tensor | None = None  # The mean log-probability of the other classes.


def target_scores(logits: Tensor, targets: Tensor, kept: Tensor, *, with_others: bool) -> Scores:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # Masking first keeps a nan or -inf at an ignored position out of the gradient as well.
    log_probs = torch.where(kept[..., None], logits, 0.0).log_softmax(-1)
    target = log_probs.gather(-1, (targets * kept)[..., None]).squeeze(-1)
    if not with_others:
        return Scores(target * kept)
    others = (log_probs.sum(-1) - target) / max(1, logits.shape[-1] - 1)
    return Scores(target * kept, others * kept)


def smoothed_loss(scores: Scores, smoothing: float) -> Tensor:
    if scores.others is None:
        return -scores.target
    return -(1 - smoothing) * scores.target - smoothing * scores.others
