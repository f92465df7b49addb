"""What a checkpoint needs for a language model to be rebuilt from it alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from kfac_train.curvature.wrappers import unwrap
from kfac_train.data.text.tokenizers import Tokenizer, restore_tokenizer
from kfac_train.models.factories import call_factory
from kfac_train.models.heads import OwnModel
from kfac_train.models.huggingface import HuggingFaceModel, describe, is_stock_model, rebuild
from kfac_train.models.llama import Llama
from kfac_train.models.transformer import Transformer
from kfac_train.runtime.errors import UsageError
from kfac_train.training.callbacks import Callback
from kfac_train.training.checkpoints.file import load_weights
from kfac_train.training.checkpoints.run_folder import open_checkpoint
from kfac_train.training.trainer import Trainer

OWN_MODELS: dict[str, Callable[..., OwnModel]] = {"transformer": Transformer, "llama": Llama}


def _architecture(model: nn.Module) -> dict[str, Any]:
    if is_stock_model(model):
        return {"kind": "factory", **describe(model)}
    return getattr(model, "architecture", {"kind": "factory"})


class LanguageState(Callback):
    """Stores the architecture and the vocabulary, and refuses to resume with another one."""

    def __init__(self, tokenizer: Tokenizer, context: int, vocab_size: int | None = None) -> None:
        self._tokenizer = tokenizer.state_dict()
        self._context = context
        self._vocab_size = vocab_size or len(tokenizer)

    def on_save_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        checkpoint["language_model"] = {
            "architecture": _architecture(unwrap(trainer.model)),
            "tokenizer": self._tokenizer,
            "context": self._context,
            "vocab_size": self._vocab_size,
        }

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("language_model", {}).get("tokenizer", {})
        if saved.get("symbols") != self._tokenizer.get("symbols"):
            raise UsageError(
                "its vocabulary is not the one that --data and --tokenizer give. To go on with "
                "other text, pass the checkpoint as --model"
            )


class SavedModel(NamedTuple):
    model: nn.Module
    tokenizer: Tokenizer
    context: int


def is_checkpoint(name: str) -> bool:
    """Whether `--model` names a checkpoint or a run's folder, and not a Hugging Face model."""
    path = Path(name)
    suffixes = (".pt", ".dcp")
    inside = any(file.suffix in suffixes for file in path.glob("checkpoint-*"))
    return path.is_file() or path.suffix in suffixes or inside


def open_language_model(path: Path, factory: str | None = None) -> SavedModel:
    checkpoint = open_checkpoint(path)
    if "language_model" not in checkpoint:
        raise UsageError(f"{path} is not a checkpoint of the lm or the preference recipe")
    saved = checkpoint["language_model"]
    tokenizer = restore_tokenizer(saved["tokenizer"])
    settings = dict(saved["architecture"])
    kind = settings.pop("kind")
    model: nn.Module
    weights = checkpoint["model"]
    if kind in OWN_MODELS:
        model = OWN_MODELS[kind](**settings)
    elif kind == "huggingface":
        model = HuggingFaceModel(rebuild(**settings))
    elif factory:
        model = call_factory(factory, vocab_size=saved.get("vocab_size", len(tokenizer)))
    elif "config" in settings:
        model = HuggingFaceModel(rebuild(**settings))
        weights = {f"model.{name}": value for name, value in weights.items()}
    else:  # A file never gets to choose code to import.
        raise UsageError(
            f"{path} holds a model of your own, which only its factory can rebuild. `sample` and "
            "`export` take that as --model package.module:factory"
        )
    load_weights(model, weights)
    return SavedModel(model, tokenizer, saved["context"])
