"""What the lm and preference recipes share: text flags, and starting from a trained model."""

from dataclasses import dataclass
from pathlib import Path

from kfac_train.data.text.tokenizers import HuggingFaceTokenizer
from kfac_train.models.huggingface import HuggingFaceModel
from kfac_train.recipes.language_state import SavedModel, is_checkpoint, open_language_model
from kfac_train.recipes.recipe import RecipeOptions
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import POSITIVE, option

PRETRAINED_CONTEXT = 256


@dataclass(kw_only=True)
class TextOptions(RecipeOptions):
    """data"""

    data: str | None = option(None, "a file, or a folder with train and valid files")
    encoding: str | None = option(None, "of text that is not UTF-8 or UTF-16", on_resume="ignore")
    context: int | None = option(
        None,
        "tokens seen at once; by default a checkpoint's own, 64 for a new model, or else 256",
        POSITIVE,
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
        model, context = HuggingFaceModel.pretrained(options.model), PRETRAINED_CONTEXT
        flag = "--tokenizer" if tokenizer_name else "--model"
        tokenizer = HuggingFaceTokenizer(tokenizer_name or options.model, flag)
        if len(tokenizer) > model.model.get_input_embeddings().num_embeddings:
            raise UsageError(f"{flag}'s tokenizer has more tokens than the model has embeddings")
    limit = getattr(model, "max_context", None)
    if options.context and limit and options.context > limit:
        raise UsageError(f"--context {options.context} is over the model's limit of {limit}")
    return SavedModel(model, tokenizer, options.context or min(context, limit or context))
