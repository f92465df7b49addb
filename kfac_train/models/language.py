"""Language models. Each returns its targets' log-probabilities, whichever head it has."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.preconditioner.wrappers import unwrap
from kfac_train.runtime import huggingface
from kfac_train.runtime.scores import IGNORE_INDEX, Scores, target_scores


class LanguageModel(nn.Module):
    """`architecture` holds the plain values that it can be rebuilt from."""

    architecture: dict[str, Any]

    def forward(self, tokens: Tensor, targets: Tensor, with_others: bool = False) -> Scores:
        raise NotImplementedError

    def next_log_probs(self, tokens: Tensor) -> Tensor:
        """For each sequence, the distribution of the token that follows it."""
        raise NotImplementedError


def _logits(output: Any) -> Tensor:
    return getattr(output, "logits", output)


def score_tokens(
    model: nn.Module, tokens: Tensor, targets: Tensor, with_others: bool = False
) -> Scores:
    """Scores from one of our models, or from any other that maps tokens to logits."""
    if isinstance(unwrap(model), LanguageModel):
        return Scores(*model(tokens, targets, with_others))
    logits = _logits(model(tokens))
    return target_scores(logits, targets, targets != IGNORE_INDEX, with_others=with_others)


def next_log_probs(model: nn.Module, tokens: Tensor) -> Tensor:
    if isinstance(model, LanguageModel):
        return model.next_log_probs(tokens)
    return _logits(model(tokens))[:, -1].float().log_softmax(-1)


def scatter_scores(values: Tensor, kept: Tensor) -> Tensor:
    """One value for each kept position, put back in place among zeros."""
    return values.new_zeros(kept.shape).masked_scatter(kept, values)


class HuggingFaceModel(LanguageModel):
    """A causal model from transformers. Padding is on the right, so it needs no mask."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        config = json.loads(model.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)
        self.architecture = {"kind": "huggingface", "config": config}
        self._kept: Tensor | None = None
        model.get_output_embeddings().register_forward_pre_hook(self._select_positions)

    @classmethod
    def pretrained(cls, name: str) -> "HuggingFaceModel":
        transformers = huggingface.require("transformers", f"--model {name}")
        with huggingface.loading("--model", name, "one of ours, a checkpoint or a factory"):
            load = transformers.AutoModelForCausalLM.from_pretrained
            return cls(load(name, dtype=torch.float32, trust_remote_code=False))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HuggingFaceModel":
        transformers = huggingface.require("transformers", "This checkpoint's model")
        built = transformers.AutoConfig.for_model(**config)
        return cls(transformers.AutoModelForCausalLM.from_config(built, trust_remote_code=False))

    @property
    def max_context(self) -> int | None:
        return getattr(self.model.config, "max_position_embeddings", None)

    def _select_positions(self, head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        """The head is often the dearest layer, and prompts and padding need none of it."""
        return args if self._kept is None else (args[0][self._kept][None],)

    def forward(self, tokens: Tensor, targets: Tensor, with_others: bool = False) -> Scores:
        kept = self._kept = targets != IGNORE_INDEX
        try:
            logits = self.model(input_ids=tokens, use_cache=False).logits[0]
        finally:
            self._kept = None
        scores = target_scores(logits, targets[kept], kept[kept], with_others=with_others)
        others = None if scores.others is None else scatter_scores(scores.others, kept)
        return Scores(scatter_scores(scores.target, kept), others)

    def next_log_probs(self, tokens: Tensor) -> Tensor:
        return next_log_probs(self.model, tokens)
