"""Tune a language model on preference pairs, with K-FAC unless --kfac-update-freq is 0."""

from pathlib import Path

import torch

from kfac_train.data.examples import Examples, Subset, hold_out
from kfac_train.data.text.pairs import Pairs, read_pairs
from kfac_train.data.text.tokenizers import Tokenizer
from kfac_train.recipes.language_state import LanguageState
from kfac_train.recipes.recipe import Recipe, Task
from kfac_train.recipes.text import TextOptions, excerpt, load_pretrained, name_files
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.training import Callback, Trainer


class WithoutDropout(Callback):
    """Dropout would swamp the small differences in log-probability that these losses compare."""

    def on_train_start(self, trainer: Trainer) -> None:
        trainer.model.eval()


def _example(pairs: Pairs, train: Examples, tokenizer: Tokenizer) -> list[str]:
    pair = pairs.pairs[int(train.indices[0]) if isinstance(train, Subset) else 0]
    texts = (excerpt(tokenizer.decode(list(tokens))) for tokens in pair)
    return [f"example's {name}: {text}" for name, text in zip(pair._fields, texts)]


def build_task(options: TextOptions, device: torch.device) -> Task:
    files = [side for side in options.find_files() if side]
    if not options.model:
        raise UsageError("--model is required: a Hugging Face name or folder, or an lm checkpoint")
    model, tokenizer, context = load_pretrained(options)
    named: set[str] = set()
    sets = [read_pairs(side, tokenizer, context, named) for side in files]
    lines = [f"{name_files(side)}: {pairs.summary()}" for side, pairs in zip(files, sets)]
    train: Examples = sets[0]
    valid: Examples = sets[-1]
    if len(sets) == 1:
        if len(train) < 2:
            raise UsageError(f"{files[0][0]} needs two usable pairs, so that one is held out")
        train, valid = hold_out(train, options.val_share, options.split)
        lines.append(f"validation: {len(valid):,} of them, held out")
    elif shared := set(sets[0].prompt_keys) & set(sets[1].prompt_keys):
        console.warn(f"{len(shared):,} validation prompts are in the training data too")
    lines += _example(sets[0], train, tokenizer)
    title = f"{options.criterion} of {Path(options.model).name} on {options.data_path.name}"
    return Task(
        "\n  ".join([f"{title} ({len(train):,} pairs)", *lines]),
        lambda: model,
        train,
        valid,
        callbacks=[LanguageState(tokenizer, context), WithoutDropout()],
        fingerprints={flag: p.fingerprint() for flag, p in zip(("--data", "--val-data"), sets)},
        resolved={"context": context},
    )


RECIPE = Recipe(
    name="preference",
    description=__doc__,
    options=TextOptions,
    build_task=build_task,
    criteria={name: name for name in ("dpo", "simpo", "cpo", "orpo")},
    defaults={"epochs": 1, "batch_size": 8, "clip_grad_norm": 1.0},
    task_kinds=lambda values: ["text-fine-tuning", "preference-tuning"],
)
