"""Write a tuned Hugging Face model as a folder that `from_pretrained` loads."""

from collections.abc import Sequence
from pathlib import Path

from kfac_train.data.text.tokenizers import HuggingFaceTokenizer
from kfac_train.models.huggingface import HuggingFaceModel
from kfac_train.recipes import command_line
from kfac_train.recipes.language_state import open_language_model
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError, first_line


def export(arguments: Sequence[str]) -> None:
    parser = command_line.Parser("kfac_train.export", __doc__, usage="%(prog)s CHECKPOINT FOLDER")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    values = parser.parse_args(arguments)
    folder = values.folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already holds something: give a new or empty folder")
    model, tokenizer, _ = open_language_model(values.checkpoint)
    if not (isinstance(model, HuggingFaceModel) and isinstance(tokenizer, HuggingFaceTokenizer)):
        raise UsageError(f"{values.checkpoint} does not hold a Hugging Face model")
    try:
        model.model.save_pretrained(folder)
        tokenizer.inner.save_pretrained(folder)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {first_line(error)}") from None
    console.say(f"Load it with AutoModelForCausalLM.from_pretrained({str(folder)!r})")
