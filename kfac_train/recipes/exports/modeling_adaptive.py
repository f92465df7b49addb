"""Llama and GPT-2 with an adaptive softmax (Grave et al., arXiv 1609.04309) as the head.

transformers has no such model, so an export carries a copy of this file, which may import only
torch and transformers. The logits are log-probabilities.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM


class AdaptiveSoftmax(nn.Module):
    """The softmax numbers tokens by frequency, and `ranks` holds each token's number."""

    ranks: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(
            config.hidden_size, config.vocab_size, config.cutoffs, config.div_value, head_bias=True
        )
        self.register_buffer("ranks", torch.arange(config.vocab_size))

    def forward(self, hidden: Tensor) -> Tensor:
        log_probs = self.softmax.log_prob(hidden.flatten(0, -2))
        return log_probs[:, self.ranks].unflatten(0, hidden.shape[:-1])


# With model types of their own, these cannot be mistaken for the stock models with a missing head.
class AdaptiveLlamaConfig(LlamaConfig):
    model_type = "adaptive_llama"


class AdaptiveGPT2Config(GPT2Config):
    model_type = "adaptive_gpt2"


class AdaptiveLlamaForCausalLM(LlamaForCausalLM):
    config_class = AdaptiveLlamaConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.lm_head = AdaptiveSoftmax(config)


class AdaptiveGPT2ForCausalLM(GPT2LMHeadModel):
    config_class = AdaptiveGPT2Config

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.lm_head = AdaptiveSoftmax(config)
