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
from kfac_train.models.transformer import AdaptiveHead, Transformer, cutoffs_from_counts
from kfac_train.recipes.language_state import LanguageState, is_checkpoint
from kfac_train.recipes.recipe import Recipe, Task
from kfac_train.recipes.text import FINE_TUNING, TextOptions, load_pretrained
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import FRACTION, POSITIVE, option

OWN_MODEL = "transformer"
OWN_CONTEXT = 64


@dataclass(kw_only=True)
class LMOptions(TextOptions):
    """tokenizer, and our own transformer"""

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
    return model == OWN_MODEL or (":" in model and not is_checkpoint(model))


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
    if options.model != OWN_MODEL:
        return call_factory(options.model, vocab_size=len(corpus.tokenizer))
    if options.width % options.heads:
        raise UsageError(f"--width {options.width} must be a multiple of --heads {options.heads}")
    model = Transformer(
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
                "adaptive_loss goes with our transformer's adaptive head, and only with it"
            )
        return model

    return Task(
        f"{Path(options.model).name} on {options.data_path.name} ({len(corpus.train):,} tokens, "
        f"{len(corpus.tokenizer):,} in the vocabulary)",
        make_model,
        Windows(corpus.train, context),
        Windows(corpus.valid, context),
        callbacks=[LanguageState(corpus.tokenizer, context)],
        may_idle=options.model != OWN_MODEL or options.criterion == "adaptive_loss",
    )


def _for_own_model(values: Mapping[str, Any], arm: str) -> dict[str, Any]:
    if arm != "kfac" or values["model"] != OWN_MODEL:
        return {}
    return {
        # Blocks as wide as the model train it as well as whole factors, for half the work.
        "kfac_max_factor_dim": max(values.get("width", 0), LMOptions.width),
        # Its curvature goes stale within ten steps, which makes the result touchy about the rate.
        "kfac_update_freq": 5,
    }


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
    # The best of each arm's search in benchmarks/results/lm-shakespeare.
    tuned={
        "kfac": {
            "base_lr": 0.92,
            "momentum": 0.88,
            "weight_decay": 5.3e-5,
            "kfac_step_size": 0.036,
        },
        "sgd": {"base_lr": 0.5, "momentum": 0.86, "weight_decay": 1e-5},
        "adamw": {"base_lr": 0.011, "momentum": 0.76, "weight_decay": 0.021, "beta2": 0.983},
        "muon": {
            "base_lr": 0.043,
            "momentum": 0.89,
            "weight_decay": 0.021,
            "muon_companion_lr": 0.014,
        },
    },
    search={
        "kfac": {
            "base_lr": (0.15, 4),
            "momentum": (0.4, 0.94),
            "weight_decay": (1e-5, 3e-3),
            "kfac_step_size": (0.008, 0.15),
        },
        "sgd": {"base_lr": (0.1, 3), "momentum": (0.5, 0.97), "weight_decay": (1e-5, 3e-3)},
        "adamw": {
            "base_lr": (0.0015, 0.04),
            "momentum": (0.5, 0.96),
            "weight_decay": (0.005, 1),
            "beta2": (0.9, 0.998),
        },
        "muon": {
            "base_lr": (0.006, 0.15),
            "momentum": (0.5, 0.97),
            "weight_decay": (0.002, 0.3),
            "muon_companion_lr": (0.002, 0.06),
        },
    },
    fine_tuning=FINE_TUNING,
    is_fine_tuning=lambda values: not _is_new(values["model"]),
    variants=_for_own_model,
)
