"""Next-token losses, for batches of (tokens, targets)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kfac_train.criteria.base import Criterion, CriterionsFactory, LossTerm
from kfac_train.criteria.classification import SmoothingOptions
from kfac_train.models.language import score_tokens
from kfac_train.runtime.scores import IGNORE_INDEX, smoothed_loss
from kfac_train.settings.options import option


@dataclass(frozen=True)
class TokenOptions:
    sentence_avg: bool = option(False, "divide the loss by sentences (rows), and not by tokens")
    padding_index: int = option(IGNORE_INDEX, "a target that is padding, beside -100")


@dataclass(frozen=True)
class SmoothedTokenOptions(SmoothingOptions, TokenOptions):
    pass


class TokenCriterion(Criterion):
    def __call__(self, batch: Any, *, per_token: bool = False) -> LossTerm:
        """With `per_token`, the loss is shaped like the targets, and 0 at padding."""
        return self.forward(batch, per_token)

    def forward(self, batch: Any, per_token: bool = False) -> LossTerm:
        _, targets = batch
        smoothing = getattr(self.options, "label_smoothing", 0.0)
        scores = score_tokens(self.model, batch, smoothing > 0, self.options.padding_index)
        losses: Tensor = smoothed_loss(scores, smoothing)
        kept = (targets != IGNORE_INDEX) & (targets != self.options.padding_index)
        token_count, sentence_count = kept.sum(), kept.any(-1).sum()
        return LossTerm(
            losses if per_token else losses.sum(),
            sentence_count if self.options.sentence_avg else token_count,
            summands={"nll": (-scores.target.sum(), token_count)},
            counters={"num_target_elements": token_count, "num_sentences": sentence_count},
        )

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        try:
            perplexity = math.exp(means["nll"])
        except OverflowError:
            perplexity = math.inf
        bits = {f"{name}_bits": means[name] / math.log(2) for name in ("loss", "nll")}
        return bits | {"perplexity": perplexity}


@CriterionsFactory.register("token_cross_entropy")
class TokenCrossEntropy(TokenCriterion):
    """Cross-entropy over a full softmax. Perplexity comes from the unsmoothed loss."""

    Options = SmoothedTokenOptions  # type: ignore[assignment]


@CriterionsFactory.register("adaptive_loss")
class AdaptiveLoss(TokenCriterion):
    """For a model with an adaptive head, which never scores all words and so cannot smooth."""

    Options = TokenOptions  # type: ignore[assignment]
