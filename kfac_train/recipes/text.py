"""What the lm and preference recipes share: text flags, and starting from a trained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kfac_train.data.text.shards import Splits, find_splits
from kfac_train.data.text.text_files import DataFile
from kfac_train.data.text.tokenizers import HuggingFaceTokenizer
from kfac_train.models.huggingface import HuggingFaceModel
from kfac_train.recipes.language_state import SavedModel, is_checkpoint, open_language_model
from kfac_train.recipes.recipe import RecipeOptions
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import OPEN_FRACTION, POSITIVE, option

PRETRAINED_CONTEXT = 256


@dataclass(kw_only=True)
class TextOptions(RecipeOptions):
    """data"""

    data: str | None = option(
        None, "a file, or a folder or pattern of train and valid files", once=True
    )
    val_data: str | None = option(
        None, "the validation set: a file, a folder or a pattern", goes_with="data", once=True
    )
    val_share: float = option(
        0.1, "share of --data held out if there is none", OPEN_FRACTION, on_resume="refuse"
    )
    encoding: str | None = option(None, "of text that is not UTF-8 or UTF-16", on_resume="ignore")
    context: int | None = option(
        None,
        "tokens seen at once; by default a checkpoint's own, 64 for a new model, or else 256",
        POSITIVE,
    )
    download: bool = option(
        True, "fetch a model or a tokenizer that is not cached", on_resume="ignore"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UsageError(
                "--data is required: give a file, or a folder with train and valid files"
            )

    @property
    def data_path(self) -> Path:
        return Path(str(self.data)).expanduser()

    def find_files(self) -> Splits:
        val_path = Path(self.val_data).expanduser() if self.val_data else None
        return find_splits(self.data_path, val_path, self.encoding)


def name_files(files: Sequence[DataFile]) -> str:
    return console.some([file.path for file in files], 3)


def excerpt(text: str, length: int = 300) -> str:
    """In quotes, with line breaks spelled out, and without its middle if it is long."""
    if len(text) <= length:
        return repr(text)
    return f"{text[: length // 2]!r} ... {text[-length // 2 :]!r}"


def load_pretrained(options: TextOptions, tokenizer_name: str | None = None) -> SavedModel:
    """The checkpoint or Hugging Face model that `--model` names, and the context to use."""
    if is_checkpoint(options.model):
        try:
            model, tokenizer, context = open_language_model(Path(options.model))
        except UsageError as error:
            raise UsageError(f"--model: {error}") from None
        if tokenizer_name not in (None, tokenizer.kind):
            raise UsageError(f"--model {options.model} has its own tokenizer: drop --tokenizer")
    else:
        model = HuggingFaceModel.pretrained(options.model, options.download)
        context = PRETRAINED_CONTEXT
        flag = "--tokenizer" if tokenizer_name else "--model"
        tokenizer = HuggingFaceTokenizer(tokenizer_name or options.model, flag, options.download)
        if len(tokenizer) > model.model.get_input_embeddings().num_embeddings:
            raise UsageError(f"{flag}'s tokenizer has more tokens than the model has embeddings")
    limit = getattr(model, "max_context", None)
    if options.context and limit and options.context > limit:
        raise UsageError(f"--context {options.context} is over the model's limit of {limit}")
    return SavedModel(model, tokenizer, options.context or min(context, limit or context))
