"""Tune a language model on preference pairs, by default with DPO and KFACOptimizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kfac_train.arms.arm import TaskKind
from kfac_train.data.examples import Examples, Subset, hold_out, must_leave_out, only
from kfac_train.data.text.pairs import Pairs, asked_in_training, character_tokenizer, read_pairs
from kfac_train.data.text.tokenizers import Tokenizer
from kfac_train.recipes.data_record import DataRecord
from kfac_train.recipes.language_state import OWN_MODELS, LanguageState
from kfac_train.recipes.recipe import Recipe, Task
from kfac_train.recipes.text import (
    PRETRAINED_CONTEXT,
    TextOptions,
    excerpt,
    load_pretrained,
    name_files,
    own_model,
    paths_of,
)
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.training import Callback, Trainer

# This is TRL's max_length. A batch is padded only to its longest pair.
CONTEXT = 1024


class WithoutDropout(Callback):
    """Dropout would swamp the small differences in log-probability that these losses compare."""

    def on_train_start(self, trainer: Trainer) -> None:
        trainer.model.eval()


def _example(pairs: Pairs, train: Examples, tokenizer: Tokenizer) -> list[str]:
    pair = pairs.pairs[int(train.indices[0]) if isinstance(train, Subset) else 0]
    texts = (excerpt(tokenizer.decode(list(tokens))) for tokens in pair)
    return [f"example's {name}: {text}" for name, text in zip(pair._fields, texts)]


def _without_known_questions(valid: Examples, train: Examples, split_version: int) -> Examples:
    asked = asked_in_training(valid, train)
    found = "validation pairs have their question in training"
    remedy = "Give --val-data other questions, or let --split content hold out a share of --data"
    if not must_leave_out(asked, found, remedy, split_version):
        return valid
    console.warn(f"{asked.sum():,} of {len(valid):,} {found}, and are left out of the score")
    return only(valid, ~asked)


def build_task(options: TextOptions, device: torch.device) -> Task:
    splits, left_out = options.find_files()
    files, lines = [side for side in splits if side], []
    pretrained: nn.Module | None = None
    if options.model in OWN_MODELS:
        tokenizer, context = character_tokenizer(splits.train), options.context or CONTEXT
        lines.append("the model is new and reads characters; give --model to tune a trained one")
    else:
        # The oldest stored runs do not record their context.
        default = CONTEXT if options.split_version > 1 else PRETRAINED_CONTEXT
        pretrained, tokenizer, context = load_pretrained(options, default_context=default)
    named: set[str] = set()
    sets = [read_pairs(side, tokenizer, context, named, options.split_version) for side in files]
    lines += [f"{name_files(side)}: {pairs.summary()}" for side, pairs in zip(files, sets)]
    train: Examples = sets[0]
    held_out: Examples = sets[-1]
    if len(sets) == 1:
        if len(train) < 2:
            raise UsageError(f"{files[0][0]} needs two usable pairs, so that one is held out")
        train, held_out = hold_out(train, options.val_share, options.split)
    valid = _without_known_questions(held_out, train, options.split_version)
    lines.append(f"validation: {len(valid):,} pairs{', held out' * (len(sets) == 1)}")
    lines += _example(sets[0], train, tokenizer)
    record = DataRecord(
        left_out,
        **paths_of(splits),
        training_pairs=len(train),
        validation_pairs=len(valid),
        validation_pairs_also_in_training=len(held_out) - len(valid),
    )
    title = f"{options.criterion} of {Path(options.model).name} on {options.data_name}"
    return Task(
        "\n  ".join([f"{title} ({len(train):,} pairs)", *lines]),
        lambda: pretrained or own_model(options, len(tokenizer), context),
        train,
        valid,
        callbacks=[LanguageState(tokenizer, context), WithoutDropout(), record],
        scored_on=options.scored_on(splits),
        fingerprints={flag: p.fingerprint() for flag, p in zip(("--data", "--val-data"), sets)},
        resolved={"context": context, **options.without_effect(splits)},
    )


def _task_kinds(values: Mapping[str, Any]) -> list[TaskKind]:
    if values["model"] in OWN_MODELS:
        return ["lm", "lm-transformer"]
    return ["text-fine-tuning", "preference-tuning"]


RECIPE = Recipe(
    name="preference",
    description=__doc__,
    options=TextOptions,
    build_task=build_task,
    criteria={name: name for name in ("dpo", "simpo", "cpo", "orpo")},
    defaults={
        "model": "llama",
        "optimizer": "kfac",
        "epochs": 1,
        "batch_size": 8,
        "clip_grad_norm": 1.0,
    },
    task_kinds=_task_kinds,
)
