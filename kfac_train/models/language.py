"""Language models. Each returns its targets' log-probabilities, whichever head it has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kfac_train.curvature.batching import sent_to
from kfac_train.curvature.wrappers import unwrap
from kfac_train.runtime.scores import IGNORE_INDEX, Scores, target_scores


class LanguageModel(nn.Module):
    """`architecture` holds the plain values that it can be rebuilt from."""

    architecture: dict[str, Any]

    def select(self, targets: np.ndarray) -> list[np.ndarray]:
        """For each part of the head, the flat positions that it must score. With none, all."""
        return []

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor,
        with_others: bool = False,
        selected: Sequence[Tensor] = (),
    ) -> Scores:
        """`selected` is what `select` gave. It saves work, and leaves the scores as they are.

        Each of its tensors has one row, which tells `KFACOptimizer` that it holds no examples. As a
        vector it would make every batch look new, and so hide that the data repeats.
        """
        raise NotImplementedError

    def next_log_probs(self, tokens: Tensor) -> Tensor:
        """For each sequence, the distribution of the token that follows it."""
        raise NotImplementedError


def _logits(output: Any) -> Tensor:
    return getattr(output, "logits", output)


def score_tokens(
    model: nn.Module, batch: Any, with_others: bool = False, padding_index: int = IGNORE_INDEX
) -> Scores:
    """Scores from one of our models, or from any other that maps tokens to logits."""
    tokens, targets = batch
    targets = targets.masked_fill(targets == padding_index, IGNORE_INDEX)
    if not isinstance(inner := unwrap(model), LanguageModel):
        logits = _logits(model(tokens))
        return target_scores(logits, targets, targets != IGNORE_INDEX, with_others=with_others)
    selected = []
    if (on_host := getattr(batch, "host_targets", None)) is not None:
        places = inner.select(np.where(on_host == padding_index, IGNORE_INDEX, on_host))
        selected = [sent_to(torch.from_numpy(p)[None], tokens.device) for p in places]
    return Scores(*model(tokens, targets, with_others, selected))


def next_log_probs(model: nn.Module, tokens: Tensor) -> Tensor:
    if isinstance(model, LanguageModel):
        return model.next_log_probs(tokens)
    return _logits(model(tokens))[:, -1].float().log_softmax(-1)


def scatter_scores(values: Tensor, places: Tensor, like: Tensor) -> Tensor:
    """One value for each flat position, put back in place among zeros."""
    flat = values.new_zeros(like.numel()).index_copy(0, places, values)
    return flat.view(like.shape).clone()  # FSDP2 warns of a model that returns a view.
