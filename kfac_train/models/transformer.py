"""A small causal transformer, with a full or an adaptive softmax."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_train.models.language import LanguageModel, scatter_scores
from kfac_train.runtime.scores import IGNORE_INDEX, Scores, target_scores

# The shares of the training tokens that the adaptive head, and its first tail, should cover.
CLUSTER_MASSES = (0.8, 0.95)


def cutoffs_from_counts(counts: Tensor) -> list[int]:
    mass = counts.sort(descending=True).values.cumsum(0) / counts.sum()
    ends = (int((mass < share).sum()) + 1 for share in CLUSTER_MASSES)
    return sorted({min(end, len(counts) - 1) for end in ends})


class FullHead(nn.Linear):
    def scores(self, hidden: Tensor, targets: Tensor, with_others: bool) -> Scores:
        kept = targets != IGNORE_INDEX
        return target_scores(self(hidden), targets, kept, with_others=with_others)

    def log_probs(self, hidden: Tensor) -> Tensor:
        return self(hidden).float().log_softmax(-1)


class AdaptiveHead(nn.Module):
    """The adaptive softmax of Grave et al. (arXiv 1609.04309), for tokens in any order."""

    ranks: Tensor

    def __init__(self, width: int, vocab_size: int, cutoffs: Sequence[int]) -> None:
        super().__init__()
        # Each tail is narrower than the last by this factor, down to no less than one unit.
        shrink = min(2.0, width ** (1 / (len(cutoffs) + 1)))
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(
            width, vocab_size, list(cutoffs), div_value=shrink, head_bias=True
        )
        self.register_buffer("ranks", torch.arange(vocab_size))

    def order_by(self, counts: Tensor) -> None:
        self.ranks.copy_(counts.argsort(descending=True, stable=True).argsort())

    def scores(self, hidden: Tensor, targets: Tensor, with_others: bool) -> Scores:
        kept = targets != IGNORE_INDEX  # Dropped before clustering, so it shifts no tail's words.
        rows = hidden[kept].to(self.softmax.head.weight.dtype)
        if not len(rows):
            return Scores(hidden.sum(-1) * 0)
        # torch's module normalises in the type of its input, and must not do so in half.
        with torch.autocast(hidden.device.type, enabled=False):
            return Scores(
                scatter_scores(self.softmax(rows, self.ranks[targets[kept]]).output, kept)
            )

    def log_probs(self, hidden: Tensor) -> Tensor:
        return self.softmax.log_prob(hidden)[:, self.ranks]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))))


class Transformer(LanguageModel):
    """Pre-norm, with learned positions. With `cutoffs`, the head is adaptive."""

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
            "kind": "transformer",
            "vocab_size": vocab_size,
            "context": context,
            "layers": layers,
            "width": width,
            "heads": heads,
            "dropout": dropout,
            "cutoffs": list(cutoffs),
        }
        self.max_context = context
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=width**-0.5)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = (
            AdaptiveHead(width, vocab_size, cutoffs) if cutoffs else FullHead(width, vocab_size)
        )

    def _hidden(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.norm(self.blocks(self.tokens(tokens) + self.positions(positions)))

    def forward(self, tokens: Tensor, targets: Tensor, with_others: bool = False) -> Scores:
        return self.head.scores(self._hidden(tokens), targets, with_others)

    def next_log_probs(self, tokens: Tensor) -> Tensor:
        return self.head.log_probs(self._hidden(tokens)[:, -1])
