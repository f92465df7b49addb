"""The last layer of our language models: a full softmax, or an adaptive one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from kfac_train.models.language import LanguageModel, scatter_scores
from kfac_train.runtime.scores import IGNORE_INDEX, Scores, target_scores

# The shares of the training tokens that the adaptive head, and its first tail, should cover.
CLUSTER_MASSES = (0.8, 0.95)


def cutoffs_from_counts(counts: Tensor) -> list[int]:
    mass = counts.sort(descending=True).values.cumsum(0) / counts.sum()
    ends = (int((mass < share).sum()) + 1 for share in CLUSTER_MASSES)
    return sorted({min(end, len(counts) - 1) for end in ends})


class FullHead(nn.Linear):
    def select(self, targets: np.ndarray) -> list[np.ndarray]:
        return []

    def scores(
        self, hidden: Tensor, targets: Tensor, with_others: bool, selected: Sequence[Tensor]
    ) -> Scores:
        kept = targets != IGNORE_INDEX
        return target_scores(self(hidden), targets, kept, with_others=with_others)

    def log_probs(self, hidden: Tensor) -> Tensor:
        return self(hidden).float().log_softmax(-1)


class AdaptiveHead(nn.Module):
    """The adaptive softmax of Grave et al. (arXiv 1609.04309), for tokens in any order.

    torch's module holds the layers. Its `forward` is not used, as it asks the device which rows
    each cluster has.
    """

    ranks: Tensor

    def __init__(self, width: int, vocab_size: int, cutoffs: Sequence[int]) -> None:
        super().__init__()
        # Each tail is narrower than the last by this factor, down to no less than one unit.
        shrink = min(2.0, width ** (1 / (len(cutoffs) + 1)))
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(
            width, vocab_size, list(cutoffs), div_value=shrink, head_bias=True
        )
        self._host_ranks = np.arange(vocab_size)
        self.register_buffer("ranks", torch.arange(vocab_size))
        self.register_load_state_dict_post_hook(AdaptiveHead._copy_ranks_to_host)

    def _copy_ranks_to_host(self, _: object) -> None:
        self._host_ranks = self.ranks.cpu().numpy().copy()

    def reset_parameters(self) -> None:
        self.ranks.copy_(torch.from_numpy(self._host_ranks))

    def order_by(self, counts: Tensor) -> None:
        self._host_ranks = counts.argsort(descending=True, stable=True).argsort().numpy()
        self.reset_parameters()

    def select(self, targets: np.ndarray) -> list[np.ndarray]:
        kept = np.flatnonzero(targets != IGNORE_INDEX)
        ranks = self._host_ranks[targets.ravel()[kept]]
        clusters = np.searchsorted(self.softmax.cutoffs, ranks, side="right")
        return [kept, *(kept[clusters == n + 1] for n in range(len(self.softmax.tail)))]

    def scores(
        self, hidden: Tensor, targets: Tensor, with_others: bool, selected: Sequence[Tensor]
    ) -> Scores:
        cutoffs, layers = self.softmax.cutoffs, [self.softmax.head, *self.softmax.tail]
        kept = targets.flatten() != IGNORE_INDEX
        ranks = self.ranks.index_select(0, targets.flatten() * kept)
        # The head scores a frequent word itself, and for a rare one, the word's cluster.
        in_head = ranks.clamp_max(cutoffs[0]) + sum(ranks >= end for end in cutoffs[1:])
        parts = [(in_head, kept)] + [
            (ranks - start, kept & (ranks >= start) & (ranks < end))
            for start, end in zip(cutoffs, cutoffs[1:])
        ]
        rows = hidden.flatten(0, -2)
        selected = selected or [torch.arange(len(rows), device=rows.device)[None]] * len(layers)
        total = rows[:, 0].view(targets.shape) * 0  # In the graph even if no target is kept.
        for layer, row, part in zip(layers, selected, parts):
            if len(places := row[0]):
                some, wanted, mask = (t.index_select(0, places) for t in (rows, *part))
                scores = target_scores(layer(some), wanted, mask, with_others=False)
                total = total + scatter_scores(scores.target, places, targets)
        return Scores(total)

    def log_probs(self, hidden: Tensor) -> Tensor:
        return self.softmax.log_prob(hidden)[:, self.ranks]


class OwnModel(LanguageModel):
    """An embedding, a body that a subclass gives, and a head, which is adaptive with `cutoffs`."""

    kind: str
    head_has_bias: bool

    def __init__(
        self,
        vocab_size: int,
        *,
        context: int,
        layers: int,
        width: int,
        heads: int,
        dropout: float = 0.0,
        cutoffs: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.architecture = {
            "kind": self.kind,
            "vocab_size": vocab_size,
            "context": context,
            "layers": layers,
            "width": width,
            "heads": heads,
            "dropout": dropout,
            "cutoffs": list(cutoffs),
        }
        self.tokens = nn.Embedding(vocab_size, width)
        self._add_body(context, layers, width, heads, dropout)
        self.head = (
            AdaptiveHead(width, vocab_size, cutoffs)
            if cutoffs
            else FullHead(width, vocab_size, bias=self.head_has_bias)
        )

    def _add_body(self, context: int, layers: int, width: int, heads: int, dropout: float) -> None:
        raise NotImplementedError

    def _hidden(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def select(self, targets: np.ndarray) -> list[np.ndarray]:
        return self.head.select(targets)

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor,
        with_others: bool = False,
        selected: Sequence[Tensor] = (),
    ) -> Scores:
        return self.head.scores(self._hidden(tokens), targets, with_others, selected)

    def next_log_probs(self, tokens: Tensor) -> Tensor:
        return self.head.log_probs(self._hidden(tokens)[:, -1])
