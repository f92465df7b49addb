"""What a checkpoint needs for a language model to be rebuilt from it alone."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.fsdp import FSDPModule

from kfac_train.curvature.wrappers import unwrap
from kfac_train.data.text.tokenizers import Tokenizer, restore_tokenizer
from kfac_train.models.factories import call_factory
from kfac_train.models.heads import OwnModel
from kfac_train.models.huggingface import HuggingFaceModel, describe, is_stock_class, rebuild
from kfac_train.models.llama import Llama
from kfac_train.models.transformer import Transformer
from kfac_train.recipes.saved_runs import is_image_run, needs_factory, no_recipe_wrote
from kfac_train.runtime.errors import UsageError
from kfac_train.training.callbacks import Callback
from kfac_train.training.checkpoints.file import load_weights
from kfac_train.training.checkpoints.run_folder import open_checkpoint
from kfac_train.training.trainer import Trainer

OWN_MODELS: dict[str, Callable[..., OwnModel]] = {"transformer": Transformer, "llama": Llama}


def _unsharded_class(model: nn.Module) -> type:
    """FSDP2 moves a model into a subclass of its own."""
    return next(c for c in type(model).__mro__ if not issubclass(c, FSDPModule))


def is_own_model(model: nn.Module) -> bool:
    """A user's subclass may compute something else, so it does not count."""
    return _unsharded_class(model) in OWN_MODELS.values()


def _architecture(model: Any) -> dict[str, Any]:
    if is_stock_class(_unsharded_class(model)):
        return {"kind": "factory", **describe(model)}
    if is_own_model(model) or isinstance(model, HuggingFaceModel):
        return model.architecture
    return {"kind": "factory"}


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
    if is_image_run(checkpoint):
        raise UsageError(
            f"{path} is not a checkpoint of the lm or the preference recipe. It holds an image "
            "classifier, which `python -m kfac_train.predict` runs"
        )
    return restore_language_model(checkpoint, path, factory)


def restore_language_model(
    checkpoint: Mapping[str, Any], path: Path, factory: str | None = None
) -> SavedModel:
    if "language_model" not in checkpoint:
        raise no_recipe_wrote(path)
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
    else:
        raise needs_factory(path, checkpoint.get("settings", {}).get("model"))
    load_weights(model, weights)
    return SavedModel(model, tokenizer, saved["context"])
