"""A language model as a folder that `from_pretrained` opens, with its tokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kfac_train.models.factories import Logits
from kfac_train.models.huggingface import HuggingFaceModel
from kfac_train.models.llama import Llama
from kfac_train.models.transformer import Transformer
from kfac_train.recipes.exports import own_models, program
from kfac_train.recipes.exports import tokenizer as tokenizers
from kfac_train.recipes.language_state import SavedModel, is_own_model


def _for_transformers(saved: SavedModel, tokenizer: Any) -> Any:
    """`None` for a factory's model that is not of that library."""
    model = saved.model
    if isinstance(model, HuggingFaceModel):
        return model.model
    if isinstance(model, Llama | Transformer) and is_own_model(model):
        converted = own_models.for_transformers(model)
        # A word model's end token closes a line, and generation should go on after it.
        end = None if saved.tokenizer.kind == "word" else saved.tokenizer.end_token
        for config in (converted.config, converted.generation_config):
            config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, end
        return converted
    if merge := getattr(model, "merge_and_unload", None):  # PEFT's adapters.
        return merge()
    return model if hasattr(model, "save_pretrained") else None


def _save(model: Any, folder: Path) -> None:
    """Many published generation configs fail the check that saving one makes: keep them anyway."""
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        model.generation_config = type(generation)()
    model.save_pretrained(folder)
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")


def prepare(saved: SavedModel) -> tuple[Callable[[Path], None], str]:
    """A function that writes the export into a folder, and the call that opens it."""
    tokenizer = tokenizers.for_transformers(saved.tokenizer)
    if (model := _for_transformers(saved, tokenizer)) is None:
        example = torch.zeros(2, saved.context, dtype=torch.long)
        free_axes = [0, 1] if saved.context > 1 else [0]
        logits = Logits(saved.model, len(saved.tokenizer)).eval()
        traced = program.trace(logits, example, free_axes)
        call = "torch.export.load({program!r}).module()"
    elif getattr(model, "_auto_class", None):
        call = "AutoModelForCausalLM.from_pretrained({folder!r}, trust_remote_code=True)"
    else:
        call = "AutoModelForCausalLM.from_pretrained({folder!r})"

    def write(folder: Path) -> None:
        if model is None:
            torch.export.save(traced, folder / program.FILE)
        else:
            _save(model, folder)
        tokenizer.save_pretrained(folder)

    return write, call
