"""Train a causal language model on text, with K-FAC unless --kfac-update-freq is 0."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kfac_train.data.text.corpus import Corpus, Windows, find_splits, load_corpus
from kfac_train.data.text.tokenizers import OWN_KINDS, HuggingFaceTokenizer, Tokenizer
from kfac_train.models.factories import call_factory
from kfac_train.models.heads import AdaptiveHead, cutoffs_from_counts
from kfac_train.optimizers.arm import TaskKind
from kfac_train.recipes.language_state import OWN_MODELS, LanguageState, is_checkpoint
from kfac_train.recipes.recipe import Recipe, Task
from kfac_train.recipes.text import TextOptions, load_pretrained
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import FRACTION, POSITIVE, option

OWN_MODEL = "transformer"
OWN_CONTEXT = 64


@dataclass(kw_only=True)
class LMOptions(TextOptions):
    """tokenizer, and our own models: transformer and llama"""

    tokenizer: str | None = option(
        None,
        "char, word or a Hugging Face name; by default a pretrained model's own, or char",
        on_resume="refuse",
    )
    cache_dir: str | None = option(
        None, "for large corpora's tokens; by default ~/.cache/kfac_train", on_resume="ignore"
    )
    layers: int = option(3, "transformer blocks", POSITIVE, on_resume="refuse")
    width: int = option(128, "features per token", POSITIVE, on_resume="refuse")
    heads: int = option(4, "attention heads", POSITIVE, on_resume="refuse")
    dropout: float = option(0.0, "on each block's two branches", FRACTION)
    cutoffs: tuple[int, ...] = option(
        (),
        "frequency ranks at which adaptive_loss starts each tail; by default from the counts",
        POSITIVE,
        on_resume="refuse",
    )


def _is_new(model: str) -> bool:
    return model in OWN_MODELS or (":" in model and not is_checkpoint(model))


def _cutoffs(options: LMOptions, corpus: Corpus) -> list[int]:
    if options.criterion != "adaptive_loss":
        if options.cutoffs:
            raise UsageError("--cutoffs needs --criterion adaptive_loss")
        return []
    cutoffs = list(options.cutoffs) or cutoffs_from_counts(corpus.counts())
    if cutoffs != sorted(set(cutoffs)) or cutoffs[-1] >= len(corpus.tokenizer):
        raise UsageError(f"--cutoffs must rise, and stay below {len(corpus.tokenizer):,} tokens")
    return cutoffs


def _new_model(options: LMOptions, corpus: Corpus, context: int) -> nn.Module:
    if options.model not in OWN_MODELS:
        return call_factory(options.model, vocab_size=len(corpus.tokenizer))
    if options.width % options.heads:
        raise UsageError(f"--width {options.width} must be a multiple of --heads {options.heads}")
    if options.model == "llama" and options.width // options.heads % 2:
        raise UsageError("--model llama turns features in pairs: --width / --heads must be even")
    model = OWN_MODELS[options.model](
        len(corpus.tokenizer),
        context=context,
        layers=options.layers,
        width=options.width,
        heads=options.heads,
        dropout=options.dropout,
        cutoffs=_cutoffs(options, corpus),
    )
    if isinstance(model.head, AdaptiveHead):
        model.head.order_by(corpus.counts())
    return model


def build_task(options: LMOptions, device: torch.device) -> Task:
    find_splits(options.data_path)  # Before a model is fetched.
    tokenizer: str | Tokenizer
    pretrained = None
    if _is_new(options.model):
        name, context = options.tokenizer or "char", options.context or OWN_CONTEXT
        tokenizer = name if name in OWN_KINDS else HuggingFaceTokenizer(name)
    elif options.tokenizer in OWN_KINDS and not is_checkpoint(options.model):
        raise UsageError(
            f"--model {options.model} is taken as a Hugging Face model, which cannot use "
            f"--tokenizer {options.tokenizer}: drop one of them, or give --model {OWN_MODEL}"
        )
    else:
        pretrained, tokenizer, context = load_pretrained(options, options.tokenizer)
    cache = options.cache_dir or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "kfac_train"
    corpus = load_corpus(options.data_path, tokenizer, Path(cache).expanduser(), options.encoding)

    def make_model() -> nn.Module:
        model = pretrained or _new_model(options, corpus, context)
        adaptive = any(isinstance(module, AdaptiveHead) for module in model.modules())
        if adaptive != (options.criterion == "adaptive_loss") and ":" not in options.criterion:
            raise UsageError(
                f"--criterion {options.criterion} does not suit --model {options.model}: "
                "adaptive_loss goes with our own models' adaptive head, and only with it"
            )
        return model

    return Task(
        f"{Path(options.model).name} on {options.data_path.name} ({len(corpus.train):,} tokens, "
        f"{len(corpus.tokenizer):,} in the vocabulary)",
        make_model,
        Windows(corpus.train, context),
        Windows(corpus.valid, context),
        callbacks=[LanguageState(corpus.tokenizer, context)],
        may_idle=options.model not in OWN_MODELS or options.criterion == "adaptive_loss",
    )


def _task_kinds(values: Mapping[str, Any]) -> list[TaskKind]:
    if not _is_new(values["model"]):
        return ["text-fine-tuning"]
    return ["lm", "lm-transformer"] if values["model"] in OWN_MODELS else ["lm"]


RECIPE = Recipe(
    name="lm",
    description=__doc__,
    options=LMOptions,
    build_task=build_task,
    criteria={"cross_entropy": "token_cross_entropy", "adaptive_loss": "adaptive_loss"},
    defaults={
        "model": OWN_MODEL,
        "epochs": 2,
        "batch_size": 32,
        "clip_grad_norm": 1.0,
        "warmup_fraction": 0.3,
    },
    task_kinds=_task_kinds,
)
