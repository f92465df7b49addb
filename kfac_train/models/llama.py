"""A Llama: RMSNorm, rotary positions, a gated MLP, no biases, and an untied head."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_train.models import huggingface
from kfac_train.models.heads import OwnModel

ROTARY_BASE = 10_000.0
NORM_EPSILON = 1e-6


def gated_width(width: int) -> int:
    """About 8/3 of the width, so that three matrices hold as much as a plain MLP's two."""
    multiple = 64 if width >= 64 else 8
    return multiple * math.ceil(8 * width / 3 / multiple)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of features, one from each half of a head, by its position's angle."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, gated_width(width), bias=False)
        self.up_proj = nn.Linear(width, gated_width(width), bias=False)
        self.down_proj = nn.Linear(gated_width(width), width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class LlamaBlock(nn.Module):
    """Its attribute names are those of transformers' Llama."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(width, NORM_EPSILON)
        self.self_attn = Attention(width, heads)
        self.post_attention_layernorm = nn.RMSNorm(width, NORM_EPSILON)
        self.mlp = GatedMLP(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), cos, sin))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Llama(OwnModel):
    kind = "llama"
    head_has_bias = False

    def _add_body(self, context: int, layers: int, width: int, heads: int, dropout: float) -> None:
        self.head_width = width // heads
        self.reset_parameters()
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, dropout) for _ in range(layers))
        self.norm = nn.RMSNorm(width, NORM_EPSILON)

    @property
    def tp_plan(self) -> dict[str, str]:
        """How tensor parallelism splits it, in transformers' terms."""
        plan = {f"blocks.*.self_attn.{name}_proj": "colwise" for name in "qkv"}
        plan |= {f"blocks.*.mlp.{name}_proj": "colwise" for name in ("gate", "up")}
        plan |= dict.fromkeys(["blocks.*.self_attn.o_proj", "blocks.*.mlp.down_proj"], "rowwise")
        head = {"head": "colwise_gather_output"} if isinstance(self.head, nn.Linear) else {}
        return plan | head | {"tokens": "embedding_rowwise"}

    def reset_parameters(self) -> None:
        nn.init.normal_(self.tokens.weight, std=self.tokens.embedding_dim**-0.5)

    def _hidden(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        # Angles are made here, and are no buffer, so that casting the model cannot round them.
        exact: dict[str, Any] = {
            "device": x.device,
            "dtype": torch.promote_types(x.dtype, torch.float32),
        }
        rates = ROTARY_BASE ** (torch.arange(0, self.head_width, 2, **exact) / -self.head_width)
        angles = torch.arange(tokens.shape[1], **exact)[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.norm(x)

    def transformers_config(self) -> dict[str, Any]:
        """The keywords of a `LlamaConfig` of the same shape."""
        shape = self.architecture
        return {
            "vocab_size": shape["vocab_size"],
            "hidden_size": shape["width"],
            "intermediate_size": gated_width(shape["width"]),
            "num_hidden_layers": shape["layers"],
            "num_attention_heads": shape["heads"],
            "max_position_embeddings": shape["context"],
            "rms_norm_eps": NORM_EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROTARY_BASE},
            "tie_word_embeddings": False,
            "bos_token_id": None,
            "eos_token_id": None,
        }

    def copy_to(self, model: Any) -> Any:
        """Give these weights to a `LlamaForCausalLM` with the same shape and kind of head."""
        model.model.embed_tokens.load_state_dict(self.tokens.state_dict())
        model.model.layers.load_state_dict(self.blocks.state_dict())
        model.model.norm.load_state_dict(self.norm.state_dict())
        model.lm_head.load_state_dict(self.head.state_dict())
        return model

    def to_transformers(self) -> Any:
        """The same function as a `LlamaForCausalLM`. The head must be a full one."""
        config = {"model_type": "llama", **self.transformers_config()}
        return self.copy_to(huggingface.rebuild(config))
