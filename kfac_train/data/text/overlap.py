"""Leaving out of the validation text whatever the training text holds too."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from kfac_train.data.identity import key_of
from kfac_train.data.text.corpus import Corpus
from kfac_train.data.text.token_files import CHUNK_TOKENS, Tokens
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.files import write_json

# A shared run this long is a copy. Lee et al. (arXiv 2107.06499) use 50 tokens too.
PASSAGE_TOKENS, PASSAGE_CHARACTERS = 50, 200
# This many validation tokens are compared in one pass over the training tokens.
TOKENS_AT_ONCE = 1 << 22
CACHE_FROM_TOKENS = 1 << 24
# If all of the validation text recurs this often in training, the corpus is one text repeated.
REPEATS = 3
_BASE = 0x9E3779B97F4A7C15
Text = np.ndarray | Tokens


def _powers(base: int, count: int) -> np.ndarray:
    return np.cumprod(np.full(count, base, np.uint64))


def _run_hashes(tokens: np.ndarray, length: int) -> np.ndarray:
    """A polynomial hash, modulo 2**64, of the run of `length` tokens at each position."""
    if len(tokens) < length:
        return np.empty(0, np.uint64)
    sums = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum(tokens.astype(np.uint64) * _powers(_BASE, len(tokens)), out=sums[1:])
    hashes = sums[length:] - sums[:-length]
    hashes[1:] *= _powers(pow(_BASE, -1, 1 << 64), len(hashes) - 1)
    return hashes


def _places(hashes: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each hash would stand in a sorted table, and whether it is there."""
    places = np.searchsorted(table, hashes).clip(max=len(table) - 1)
    return places, table[places] == hashes


def times_trained(valid: np.ndarray, train: Text, length: int) -> np.ndarray:
    """How often `train` holds the run of `length` tokens at each position of `valid`.

    A shared run covers a whole block of half its length. So the training tokens are hashed by
    blocks, which is quick, and at each position only around a block that `valid` holds.
    """
    if len(valid) < length:
        return np.zeros(0, np.int64)
    half = length // 2
    halves = np.sort(_run_hashes(valid, half))
    runs, run_at = np.unique(_run_hashes(valid, length), return_inverse=True)
    counts, weights = np.zeros(len(runs), np.int64), _powers(_BASE, half)
    for start in range(0, len(train), CHUNK_TOKENS):
        chunk = train[start : start + CHUNK_TOKENS + length - 1]
        blocks = chunk[: len(chunk) // half * half].astype(np.uint64).reshape(-1, half)
        _, hit = _places(blocks @ weights, halves)
        if hit.any():
            near = np.convolve(hit, [1, 1, 1])[1:].astype(bool).repeat(half)[: len(chunk)]
            places, hit = _places(_run_hashes(chunk[near], length), runs)
            np.add.at(counts, places[hit], 1)
    return counts[run_at]


def _stretches(mask: np.ndarray) -> list[list[int]]:
    """The start and the stop of each stretch of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _shared_passages(valid: Text, train: Text, length: int, wanted: int) -> list[list[int]]:
    """The stretches of `valid` that `train` holds, sought until `wanted` new tokens are found."""
    shared: list[list[int]] = []
    for start in range(0, len(valid), TOKENS_AT_ONCE):
        part = valid[start : start + TOKENS_AT_ONCE + length - 1]
        for first, last in _stretches(times_trained(part, train, length) > 0):
            stop = start + last + length - 1
            if shared and shared[-1][1] >= start + first:
                shared[-1][1] = stop
            else:
                shared.append([start + first, stop])
        if start + TOKENS_AT_ONCE - sum(stop - first for first, stop in shared) > wanted:
            break
    return shared


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Other ranks wait for the first one's result, if the cache can be written."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def _without(text: Text, stretches: list[list[int]]) -> Text:
    edges = [0, *(edge for stretch in stretches for edge in stretch), len(text)]
    kept = zip(edges[::2], edges[1::2])
    if isinstance(text, Tokens):
        return Tokens([span for start, stop in kept for span in text.between(start, stop)])
    return np.concatenate([text[start:stop] for start, stop in kept])


def without_overlap(corpus: Corpus, val_tokens: int, cache_dir: Path) -> Corpus:
    """The corpus, less the validation documents and passages that are trained on.

    With `val_tokens`, only as much is compared as it takes to score that many tokens.
    """
    length = PASSAGE_CHARACTERS if corpus.tokenizer.kind == "char" else PASSAGE_TOKENS
    valid = _without(corpus.valid, corpus.copied_documents)
    arguments = valid, corpus.train, length, val_tokens or len(valid)
    if len(corpus.train) < CACHE_FROM_TOKENS:
        shared = _shared_passages(*arguments)
    else:
        path = cache_dir / f"overlap-{key_of(corpus.identity, *arguments[2:]):016x}.json"
        with _locked(path):
            try:
                shared = json.loads(path.read_bytes())
            except (OSError, ValueError):
                console.say("Looking for validation passages in the training text")
                shared = _shared_passages(*arguments)
                with contextlib.suppress(OSError):
                    write_json(path, shared)
    new = _without(valid, shared)
    if len(new) < max(2, min(length, len(valid) // 10)):
        has_own_files = len(corpus.fingerprints) > 1
        times = times_trained(valid[:TOKENS_AT_ONCE], corpus.train, length)
        if len(valid) < 2 or (has_own_files and (not len(times) or np.median(times) < REPEATS)):
            raise UsageError(
                "all of the validation text is in the training text too, so its score would mean "
                "nothing. Give --val-data text that is not trained on, or give --data the "
                "training files alone, so that a share is held out"
            )
        console.warn(
            "the corpus repeats one text throughout, so no part of it is new to the model: the "
            "validation score measures only how well it has memorised that text"
        )
        new, shared = valid, []
    copies = [(len(corpus.copied_documents), "documents"), (len(shared), "passages")]
    if found := [f"{count:,} {what}" for count, what in copies if count]:
        console.warn(
            f"{' and '.join(found)} of the validation text are also in the training text, and "
            f"are left out of the score: {len(corpus.valid) - len(new):,} of "
            f"{len(corpus.valid):,} tokens"
        )
    return corpus._replace(valid=new, copied_documents=[])
