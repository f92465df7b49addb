"""What the lm and preference recipes share: text flags, and starting from a trained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfac_train.data.splits import LeftOut, is_named_as_test
from kfac_train.data.text.shards import Splits, find_splits
from kfac_train.data.text.text_files import DataFile
from kfac_train.data.text.tokenizers import HuggingFaceTokenizer
from kfac_train.models.heads import OwnModel
from kfac_train.models.huggingface import HuggingFaceModel
from kfac_train.recipes.language_state import (
    OWN_MODELS,
    SavedModel,
    is_checkpoint,
    open_language_model,
)
from kfac_train.recipes.recipe import RecipeOptions
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import OPEN_FRACTION, POSITIVE, option

PRETRAINED_CONTEXT = 256
SHAPE = ("layers", "width", "heads")


@dataclass(kw_only=True)
class TextOptions(RecipeOptions):
    """model and data"""

    model: str = option(
        "",
        "llama or transformer for a new model, or else a Hugging Face model or a run to start "
        "from; lm also takes package.module:factory",
        on_resume="refuse",
    )
    data: tuple[str, ...] = option(
        (), "files, folders or patterns; names such as train and valid give the splits"
    )
    val_data: tuple[str, ...] = option(
        (), "the validation set: files, folders or patterns", goes_with="data"
    )
    val_share: float = option(
        0.1,
        "share of --data to hold out if there is no validation set",
        OPEN_FRACTION,
        on_resume="refuse",
    )
    encoding: str | None = option(
        None,
        "the encoding of files that are not UTF-8 or UTF-16, such as cp1252",
        on_resume="ignore",
    )
    context: int | None = option(
        None,
        "tokens seen at once; by default a checkpoint's own, or else 1024 for preference, and for "
        "lm 64 with a new model and 256 with a Hugging Face one",
        POSITIVE,
    )
    download: bool = option(
        True, "fetch a model or a tokenizer that is not cached", on_resume="ignore"
    )
    layers: int = option(3, "blocks of a new model", POSITIVE, on_resume="refuse")
    width: int = option(128, "features per token in a new model", POSITIVE, on_resume="refuse")
    heads: int = option(4, "attention heads of a new model", POSITIVE, on_resume="refuse")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UsageError(
                "--data is required: give a file, or a folder with train and valid files"
            )

    @property
    def data_name(self) -> str:
        return console.some([Path(path).name or path for path in self.data], 3)

    def find_files(self) -> tuple[Splits, LeftOut]:
        data, val_data = (
            [Path(path).expanduser() for path in paths] for paths in (self.data, self.val_data)
        )
        left_out = LeftOut()
        splits = find_splits(data, val_data, self.encoding, left_out, self.split_version)
        left_out.report()
        return splits, left_out

    def scored_on(self, splits: Splits) -> str:
        tests = [is_named_as_test(f.path) or is_named_as_test(f.path.parent) for f in splits.valid]
        is_test = self.split_version > 1 and self.val_data and all(tests)
        return "test" if is_test else "validation"

    def without_effect(self, splits: Splits) -> dict[str, Any]:
        """The options that have no effect on this model and these files, to be recorded as null."""
        names = () if self.model in OWN_MODELS else SHAPE
        return dict.fromkeys([*names, *["val_share"] * bool(splits.valid)])


def own_model(options: TextOptions, vocab_size: int, context: int, **more: Any) -> OwnModel:
    """A new llama or transformer."""
    if options.width % options.heads:
        raise UsageError(f"--width {options.width} must be a multiple of --heads {options.heads}")
    if options.model == "llama" and options.width // options.heads % 2:
        raise UsageError(
            "the Llama's rotary positions turn features in pairs, so --width / --heads must be even"
        )
    shape = {name: getattr(options, name) for name in SHAPE}
    return OWN_MODELS[options.model](vocab_size, context=context, **shape, **more)


def paths_of(splits: Splits) -> dict[str, list[str]]:
    sides = zip(("training_files", "validation_files"), splits)
    return {name: [str(file.path) for file in files] for name, files in sides}


def name_files(files: Sequence[DataFile]) -> str:
    return console.some([file.path for file in files], 3)


def excerpt(text: str, length: int = 300) -> str:
    """In quotes, with line breaks spelled out, and without its middle if it is long."""
    if len(text) <= length:
        return repr(text)
    return f"{text[: length // 2]!r} ... {text[-length // 2 :]!r}"


def load_pretrained(
    options: TextOptions,
    tokenizer_name: str | None = None,
    default_context: int = PRETRAINED_CONTEXT,
) -> SavedModel:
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
        context = default_context
        flag = "--tokenizer" if tokenizer_name else "--model"
        tokenizer = HuggingFaceTokenizer(tokenizer_name or options.model, flag, options.download)
        if len(tokenizer) > model.model.get_input_embeddings().num_embeddings:
            raise UsageError(f"{flag}'s tokenizer has more tokens than the model has embeddings")
    limit = getattr(model, "max_context", None)
    if options.context and limit and options.context > limit:
        raise UsageError(f"--context {options.context} is over the model's limit of {limit}")
    return SavedModel(model, tokenizer, options.context or min(context, limit or context))
