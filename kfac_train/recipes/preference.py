"""Tune a language model on preference pairs, with K-FAC unless --kfac-update-freq is 0."""

from dataclasses import dataclass
from pathlib import Path

import torch

from kfac_train.data.examples import Examples, hold_out
from kfac_train.data.text.corpus import find_splits
from kfac_train.data.text.pairs import Pairs, read_pairs
from kfac_train.recipes.language_state import LanguageState
from kfac_train.recipes.recipe import Recipe, Task
from kfac_train.recipes.text import TextOptions, load_pretrained
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import OPEN_FRACTION, option
from kfac_train.training import Callback, Trainer


@dataclass(kw_only=True)
class PreferenceOptions(TextOptions):
    """validation"""

    val_data: str | None = option(None, "a validation file, beside a --data file")
    val_share: float = option(0.1, "share of the pairs held out if there is none", OPEN_FRACTION)


class WithoutDropout(Callback):
    """Dropout would swamp the small differences in log-probability that these losses compare."""

    def on_train_start(self, trainer: Trainer) -> None:
        trainer.model.eval()


def build_task(options: PreferenceOptions, device: torch.device) -> Task:
    files = find_splits(options.data_path)
    if options.val_data:
        if not Path(options.val_data).is_file():
            raise UsageError(f"--val-data {options.val_data} is not a file")
        files = [files[0], Path(options.val_data)]
    if not options.model:
        raise UsageError("--model is required: a Hugging Face name or folder, or an lm checkpoint")
    model, tokenizer, context = load_pretrained(options)
    splits: list[Examples] = [
        Pairs(read_pairs(file, tokenizer, context, options.encoding)) for file in files
    ]
    if len(splits) == 1:
        if len(splits[0]) < 2:
            raise UsageError(f"--data {files[0]} needs two usable pairs, so that one is held out")
        splits = list(hold_out(splits[0], options.val_share))
    return Task(
        f"{options.criterion} of {Path(options.model).name} on {options.data_path.name} "
        f"({len(splits[0]):,} pairs)",
        lambda: model,
        splits[0],
        splits[1],
        callbacks=[LanguageState(tokenizer, context), WithoutDropout()],
    )


RECIPE = Recipe(
    name="preference",
    description=__doc__,
    options=PreferenceOptions,
    build_task=build_task,
    criteria={name: name for name in ("dpo", "simpo", "cpo", "orpo")},
    defaults={"epochs": 1, "batch_size": 8, "clip_grad_norm": 1.0},
    task_kinds=lambda values: ["text-fine-tuning"],
)
