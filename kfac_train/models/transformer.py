"""A small causal transformer, with a full or an adaptive softmax."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_train.models.heads import OwnModel


class TransformerBlock(nn.Module):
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


class Transformer(OwnModel):
    """Pre-norm, with learned positions."""

    kind = "transformer"
    head_has_bias = True

    def _add_body(self, context: int, layers: int, width: int, heads: int, dropout: float) -> None:
        self.max_context = context
        self.positions = nn.Embedding(context, width)
        self.reset_parameters()
        self.blocks = nn.Sequential(
            *(TransformerBlock(width, heads, dropout) for _ in range(layers))
        )
        self.norm = nn.LayerNorm(width)

    def reset_parameters(self) -> None:
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=embedding.embedding_dim**-0.5)

    def _hidden(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.norm(self.blocks(self.tokens(tokens) + self.positions(positions)))
