"""Train or fine-tune a causal language model on text: by default a Llama, with KFACOptimizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kfac_train.arms.arm import TaskKind
from kfac_train.data.digests import default_cache_dir
from kfac_train.data.text.corpus import Corpus, Windows, is_tokenised, load_corpus
from kfac_train.data.text.overlap import without_overlap
from kfac_train.data.text.shards import Splits
from kfac_train.data.text.tables import TABLE_SUFFIXES
from kfac_train.data.text.text_files import format_suffix
from kfac_train.data.text.tokenizers import OWN_KINDS, HuggingFaceTokenizer, Tokenizer, TokenNumbers
from kfac_train.models.factories import call_factory
from kfac_train.models.heads import AdaptiveHead, cutoffs_from_counts
from kfac_train.recipes.data_record import DataRecord
from kfac_train.recipes.language_state import OWN_MODELS, LanguageState, is_checkpoint
from kfac_train.recipes.recipe import Recipe, Task
from kfac_train.recipes.text import (
    TextOptions,
    excerpt,
    load_pretrained,
    name_files,
    own_model,
    paths_of,
)
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import FRACTION, NON_NEGATIVE, POSITIVE, option

OWN_MODEL = "llama"
OWN_CONTEXT = 64


@dataclass(kw_only=True)
class LMOptions(TextOptions):
    """corpus and tokenizer"""

    text_field: str = option(
        "text", "the field of a row that holds its document; '' reads JSON as text"
    )
    val_tokens: int = option(
        2_000_000, "score at most this many validation tokens; 0 for all", NON_NEGATIVE
    )
    vocab_size: int | None = option(
        None,
        "the vocabulary size of .bin token files and of a new model; by default the tokenizer's",
        POSITIVE,
        on_resume="refuse",
    )
    tokenizer: str | None = option(
        None,
        "char, word or a Hugging Face name; by default a pretrained model's own, or char",
        on_resume="refuse",
    )
    cache_dir: str | None = option(
        None,
        "where a large corpus's tokens are kept; by default ~/.cache/kfac_train",
        on_resume="ignore",
    )
    dropout: float = option(0.0, "dropout on each block's two branches", FRACTION)
    tensor_parallel: int = option(
        1, "split each layer over this many processes, which then share each batch", POSITIVE
    )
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
    if cutoffs != sorted(set(cutoffs)) or cutoffs[-1] >= corpus.vocab_size:
        raise UsageError(f"--cutoffs must rise, and stay below {corpus.vocab_size:,} tokens")
    return cutoffs


def _new_model(options: LMOptions, corpus: Corpus, context: int) -> nn.Module:
    if options.model not in OWN_MODELS:
        return call_factory(options.model, vocab_size=corpus.vocab_size)
    model = own_model(
        options,
        corpus.vocab_size,
        context,
        dropout=options.dropout,
        cutoffs=_cutoffs(options, corpus),
    )
    if isinstance(model.head, AdaptiveHead):
        model.head.order_by(corpus.counts())
    return model


def _new_tokenizer(options: LMOptions, splits: Splits) -> str | Tokenizer:
    """A ready one, or the kind to learn."""
    if options.tokenizer and options.tokenizer not in OWN_KINDS:
        return HuggingFaceTokenizer(options.tokenizer, may_download=options.download)
    if not is_tokenised(splits):
        return options.tokenizer or "char"
    if options.tokenizer or not options.vocab_size:
        raise UsageError(
            f"{splits.train[0]} holds tokens: give --vocab-size, or name the Hugging Face "
            "--tokenizer that made them"
        )
    return TokenNumbers(options.vocab_size)


def _understood(corpus: Corpus, splits: Splits, valid: Windows) -> list[str]:
    lines, index = [], corpus.cache_index
    sources = [f"from {name_files(files)}" if files else "held out" for files in splits]
    for side, (title, tokens) in enumerate(
        (("training", corpus.train), ("validation", corpus.valid))
    ):
        line = f"{title}: {len(tokens):,} tokens {sources[side]}"
        if index and index.documents[side]:
            line += f", {index.documents[side]:,} documents"
        if index and index.tokens[side]:
            line += f", {index.unknown[side] / index.tokens[side]:.1%} unknown"
        lines.append(line)
    if valid.targets < len(corpus.valid) - 1:
        lines[-1] += f"; the first {valid.targets:,} are scored (--val-tokens)"
    start = [
        token for token in corpus.train[: valid.context].tolist() if token < len(corpus.tokenizer)
    ]
    return [*lines, f"example: {excerpt(corpus.tokenizer.decode(start))}"]


def build_task(options: LMOptions, device: torch.device) -> Task:
    splits, left_out = options.find_files()  # A mistake here shows before a model is fetched.
    if not options.text_field and format_suffix(splits.train[0].path) in TABLE_SUFFIXES:
        console.warn(
            f"{splits.train[0].path} is read as plain text, so the model learns its syntax too. "
            "To learn one field, start a new run with --text-field"
        )
    tokenizer: str | Tokenizer
    pretrained = None
    if _is_new(options.model):
        tokenizer, context = _new_tokenizer(options, splits), options.context or OWN_CONTEXT
    elif options.tokenizer in OWN_KINDS and not is_checkpoint(options.model):
        raise UsageError(
            f"--model {options.model} is taken as a Hugging Face model, which cannot use "
            f"--tokenizer {options.tokenizer}: drop one of them, or give --model {OWN_MODEL}"
        )
    else:
        pretrained, tokenizer, context = load_pretrained(options, options.tokenizer)
        shape = getattr(pretrained, "architecture", {})
        known = shape.get("config", shape).get("vocab_size", len(tokenizer))
        if (options.vocab_size or 0) > known:
            raise UsageError(f"--vocab-size is over the {known:,} tokens that --model has")
    cache = Path(options.cache_dir).expanduser() if options.cache_dir else default_cache_dir()
    corpus = load_corpus(
        splits,
        tokenizer,
        cache,
        text_field=options.text_field,
        val_share=options.val_share,
        vocab_size=options.vocab_size,
        quiet=options.quiet,
    )
    held_out = len(corpus.valid)
    if options.split_version > 1:
        corpus = without_overlap(corpus, options.val_tokens, cache)
    valid = Windows(corpus.valid, context, options.val_tokens)

    def make_model() -> nn.Module:
        model = pretrained or _new_model(options, corpus, context)
        adaptive = any(isinstance(module, AdaptiveHead) for module in model.modules())
        if adaptive != (options.criterion == "adaptive_loss") and ":" not in options.criterion:
            raise UsageError(
                f"--criterion {options.criterion} does not suit --model {options.model}: "
                "adaptive_loss goes with our own models' adaptive head, and only with it"
            )
        return model

    title = f"{Path(options.model).name} on {options.data_name}"
    title += f" ({len(corpus.train):,} tokens, {corpus.vocab_size:,} in the vocabulary)"
    record = DataRecord(
        left_out,
        **paths_of(splits),
        training_tokens=len(corpus.train),
        validation_tokens=len(corpus.valid),
        validation_tokens_also_in_training=held_out - len(corpus.valid),
    )
    resolved = {"context": context, **options.without_effect(splits)}
    if options.model not in OWN_MODELS:
        resolved["dropout"] = None
    if corpus.tokenizer.kind in OWN_KINDS:
        resolved["tokenizer"] = corpus.tokenizer.kind
    return Task(
        "\n  ".join([title, *_understood(corpus, splits, valid)]),
        make_model,
        Windows(corpus.train, context),
        valid,
        callbacks=[LanguageState(corpus.tokenizer, context, corpus.vocab_size), record],
        scored_on=options.scored_on(splits),
        fingerprints=dict(zip(("--data", "--val-data"), corpus.fingerprints)),
        resolved=resolved,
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
        "optimizer": "kfac",
        "epochs": 2,
        "batch_size": 32,
        "clip_grad_norm": 1.0,
        "warmup_fraction": 0.3,
    },
    task_kinds=_task_kinds,
)
