"""A causal model from transformers, as one of our language models."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kfac_train.models.language import LanguageModel, next_log_probs, scatter_scores
from kfac_train.runtime import huggingface
from kfac_train.runtime.scores import IGNORE_INDEX, Scores, target_scores


def is_stock_class(model_class: type) -> bool:
    """Whether it is one of transformers' own, which a config names."""
    return model_class.__module__.startswith("transformers.models.")


def describe(model: Any) -> dict[str, Any]:
    """The plain values that `rebuild` takes."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    if (generation := getattr(model, "generation_config", None)) is None:
        return {"config": config}
    return {"config": config, "generation": json.loads(generation.to_json_string())}


def rebuild(config: dict[str, Any], generation: dict[str, Any] | None = None) -> Any:
    transformers = huggingface.require("transformers", "This checkpoint's model")
    # Through a file, as only that route decodes the JSON form of values such as infinity.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        built = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model = transformers.AutoModelForCausalLM.from_config(built, trust_remote_code=False)
    if generation is not None:
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model


class HuggingFaceModel(LanguageModel):
    """Padding is on the right, so it needs no mask."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.architecture = {"kind": "huggingface", **describe(model)}
        self._selected: Sequence[Tensor] = ()
        model.get_output_embeddings().register_forward_pre_hook(self._select_positions)

    @classmethod
    def pretrained(cls, name: str, may_download: bool = True) -> "HuggingFaceModel":
        transformers = huggingface.require("transformers", f"--model {name}")
        others = "one of ours, a checkpoint or a factory"
        with huggingface.loading("--model", name, others, may_download):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name,
                dtype=torch.float32,
                trust_remote_code=False,
                local_files_only=not may_download,
            )
            return cls(model)

    @property
    def max_context(self) -> int | None:
        return getattr(self.model.config, "max_position_embeddings", None)

    def select(self, targets: np.ndarray) -> list[np.ndarray]:
        """The head is often the dearest layer, and prompts and padding need none of it."""
        return [np.flatnonzero(targets != IGNORE_INDEX)]

    def _select_positions(self, head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        if not self._selected:
            return args
        return (args[0].flatten(0, 1).index_select(0, self._selected[0])[None],)

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor,
        with_others: bool = False,
        selected: Sequence[Tensor] = (),
    ) -> Scores:
        self._selected = selected = [row[0] for row in selected]
        try:
            logits = self.model(input_ids=tokens, use_cache=False).logits
        finally:
            self._selected = ()
        if not selected:
            return target_scores(logits, targets, targets != IGNORE_INDEX, with_others=with_others)
        places = selected[0]
        wanted = targets.flatten().index_select(0, places)
        scores = target_scores(logits[0], wanted, wanted != IGNORE_INDEX, with_others=with_others)
        others = None if scores.others is None else scatter_scores(scores.others, places, targets)
        return Scores(scatter_scores(scores.target, places, targets), others)

    def next_log_probs(self, tokens: Tensor) -> Tensor:
        return next_log_probs(self.model, tokens)
