"""Write a Hugging Face model, or our Llama, as a folder that `from_pretrained` loads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from kfac_train.models.heads import FullHead
from kfac_train.models.huggingface import HuggingFaceModel
from kfac_train.models.llama import Llama
from kfac_train.recipes.language_state import open_language_model
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.runtime.files import PARTIAL_PREFIX, atomic_folder
from kfac_train.settings import command_line


def _for_transformers(model: nn.Module) -> Any:
    if isinstance(model, HuggingFaceModel):
        return model.model
    if isinstance(model, Llama) and isinstance(model.head, FullHead):
        return model.to_transformers()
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


def export(arguments: Sequence[str]) -> None:
    parser = command_line.Parser("kfac_train.export", __doc__, usage="%(prog)s CHECKPOINT FOLDER")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--model", default=None, help="package.module:factory, if the run used one")
    values = parser.parse_args(arguments)
    folder = values.folder
    others = [file for file in folder.glob("*") if not file.name.startswith(PARTIAL_PREFIX)]
    if others or folder.is_file():
        raise UsageError(f"{folder} already holds something: give a new or empty folder")
    saved = open_language_model(values.checkpoint, values.model)
    if (model := _for_transformers(saved.model)) is None:
        raise UsageError(
            f"{values.checkpoint} does not hold a Hugging Face model, or our llama with a full head"
        )
    tokenizer = saved.tokenizer.to_transformers()
    try:
        with atomic_folder(folder) as partial:
            _save(model, partial)
            if tokenizer is not None:
                tokenizer.save_pretrained(partial)
    except Exception as error:  # safetensors and tokenizers do not report a full disk as OSError.
        raise UsageError(f"cannot write to {folder}: {first_line(error)}") from None
    console.say(f"Load it with AutoModelForCausalLM.from_pretrained({str(folder)!r})")
