"""A corpus as tokens, cut into windows for next-token prediction."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kfac_train.data.digests import whole_file_keys
from kfac_train.data.examples import Examples, Request
from kfac_train.data.identity import extended, file_key, fingerprint, key_of, scrambled
from kfac_train.data.text.batches import TokenBatch, pad_sequences
from kfac_train.data.text.shards import Splits, find_splits
from kfac_train.data.text.text_files import UNSEEN_CHARACTERS, DataFile, format_suffix
from kfac_train.data.text.token_cache import (
    SIDES,
    CacheIndex,
    Tokenising,
    copied_documents,
    token_type,
)
from kfac_train.data.text.token_files import (
    CHUNK_TOKENS,
    Span,
    TokenFile,
    Tokens,
    chunks_of,
    open_tokens,
)
from kfac_train.data.text.tokenizers import Tokenizer, check_unknown
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError, first_line

# A smaller corpus is quicker to tokenise again than it is worth keeping a copy of.
CACHE_FROM_BYTES = 4_000_000
CACHE_VERSION = 3
# A fingerprint starts with a hash of about this much of a split. Stored runs hold only that.
FINGERPRINT_BYTES = 1 << 28
VALIDATION_SHARE = 0.1


class Corpus(NamedTuple):
    tokenizer: Tokenizer
    train: np.ndarray | Tokens
    valid: np.ndarray | Tokens
    vocab_size: int
    fingerprints: list[str]  # Of the training files, and of any validation files.
    cache_index: CacheIndex | None  # Unless it came as tokens.
    copied_documents: list[list[int]]  # Where `valid` has documents that `train` has too.
    identity: str  # It changes with the tokens of either side.

    def counts(self) -> Tensor:
        """How often each token occurs in the training part."""
        counts = np.zeros(self.vocab_size, np.int64)
        for chunk in chunks_of(self.train):
            counts += np.bincount(chunk, minlength=len(counts))
        return torch.from_numpy(counts)


def is_tokenised(splits: Splits) -> bool:
    kinds = {format_suffix(file.path) == ".bin": file for side in splits for file in side}
    if len(kinds) > 1:
        raise UsageError(
            f"{kinds[True].path} holds tokens, and {kinds[False].path} text: name one kind, with a "
            "pattern such as '*.bin'"
        )
    return True in kinds


def _fingerprint(files: list[DataFile], cache_dir: Path) -> tuple[int, str]:
    """The files' size, and a text that changes with any byte of them."""
    paths, budget = [file.path for file in files], max(1 << 16, FINGERPRINT_BYTES // len(files))
    try:
        sizes = [path.stat().st_size for path in paths]
        whole = whole_file_keys(paths, cache_dir)
        sampled = [
            file_key(path, budget) if size > budget else key
            for path, size, key in zip(paths, sizes, whole)
        ]
    except OSError as error:
        problem = f"{error.filename} cannot be read: {first_line(error)}"
        raise UsageError(f"{files[0].flag} {problem}") from None
    return sum(sizes), extended(fingerprint(sum(sizes), "bytes", sampled), whole)


def load_corpus(
    data: Path | Splits,
    tokenizer: str | Tokenizer,
    cache_dir: Path,
    *,
    text_field: str = "text",
    val_share: float = VALIDATION_SHARE,
    vocab_size: int | None = None,
    quiet: bool = False,
) -> Corpus:
    """`tokenizer` is a ready one, or the kind to learn from the training files.

    Without validation files, `val_share` of the documents is held out by their content, and of
    each other file, that share at its end.
    """
    splits = find_splits([data]) if isinstance(data, Path) else data
    measured = [_fingerprint(side, cache_dir) for side in splits if side]
    fingerprints = [text for _, text in measured]
    share, index, copied = 0 if splits.valid else val_share, None, []
    identity = _identity(splits, fingerprints, tokenizer, text_field, share)
    if is_tokenised(splits) and not isinstance(tokenizer, str):
        vocab_size = vocab_size or len(tokenizer)
        files = [[open_tokens(file, vocab_size) for file in side] for side in splits]
        train, valid = ([Span(file, 0, file.count) for file in side] for side in files)
        parts = _hold_out_ends(train, [], valid, share, splits)
    else:
        large = sum(size for size, _ in measured) >= CACHE_FROM_BYTES
        work = Tokenising(splits, text_field, share, large, quiet)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                folder = cache_dir / identity if large else Path(scratch)
                tokenizer, index = work.into(folder, tokenizer)
                _report(index, splits)
                copied = copied_documents(folder, index)
                parts = _from_folder(folder, tokenizer, index, work)
                parts = parts if work.large else [part[:] for part in parts]
        except OSError as error:
            where = f"--cache-dir {cache_dir}" if work.large else "a temporary folder"
            raise UsageError(f"cannot tokenise --data into {where}: {first_line(error)}") from None
        if vocab_size and vocab_size < len(tokenizer):
            raise UsageError(f"--vocab-size is below the tokenizer's {len(tokenizer):,} tokens")
    size = vocab_size or len(tokenizer)
    return Corpus(tokenizer, parts[0], parts[1], size, fingerprints, index, copied, identity)


def _identity(
    splits: Splits, fingerprints: list[str], tokenizer: str | Tokenizer, field: str, share: float
) -> str:
    state = tokenizer if isinstance(tokenizer, str) else tokenizer.state_dict()
    forms = [(format_suffix(f.path), f.encoding) for side in splits for f in side]
    return f"{key_of(repr((CACHE_VERSION, state, field, share, fingerprints, forms))):016x}"


def _from_folder(
    folder: Path, tokenizer: Tokenizer, index: CacheIndex, work: Tokenising
) -> list[Tokens | np.ndarray]:
    train, valid = (
        TokenFile(folder / side, token_type(tokenizer), count, len(tokenizer))
        for side, count in zip(SIDES, index.tokens)
    )
    texts = [Span(train, start, stop) for start, stop in index.texts]
    edges = [0, *(edge for text in index.texts for edge in text), train.count]
    rows = [Span(train, start, stop) for start, stop in zip(edges[::2], edges[1::2])]
    return _hold_out_ends(texts, rows, [Span(valid, 0, valid.count)], work.share, work.splits)


def _hold_out_ends(
    streams: list[Span], train: list[Span], valid: list[Span], share: float, splits: Splits
) -> list[Tokens | np.ndarray]:
    """Add each of `streams` to the two sides, with its last `share` for validation."""
    for file, start, stop in streams:
        held = max(2 if share and len(streams) == 1 else 0, round(share * (stop - start)))
        cut = max(start, stop - held)
        train.append(Span(file, start, cut))
        valid.append(Span(file, cut, stop))
    parts: list[Tokens | np.ndarray] = [Tokens(train), Tokens(valid)]
    if share and min(map(len, parts)) < 2 <= len(whole := Tokens(train + valid)) - 2:
        console.warn("there are too few documents to hold some out, so the text's end is held out")
        cut = len(whole) - min(max(2, round(share * len(whole))), len(whole) - 2)
        parts = [Tokens(whole.between(0, cut)), Tokens(whole.between(cut, len(whole)))]
    for files, part in zip((splits.train, splits.valid or splits.train), parts):
        if len(part) < 2:
            raise UsageError(f"{files[0]} is empty or too short to train and validate on")
    return parts


def _report(index: CacheIndex, splits: Splits) -> None:
    for side, files in enumerate(splits):
        if files:
            others = " and the files after it" * (len(files) > 1)
            text_tokens = index.tokens[side] - index.ends[side]
            check_unknown(index.unknown[side], text_tokens, f"{files[0]}{others}")
    if unused := index.notes["unused_fields"]:
        console.warn(f"these fields are not used: {console.some(list(map(repr, unused)), 30)}")
    if path := index.notes["unseen_in"]:
        console.warn(f"{path} holds {UNSEEN_CHARACTERS}")
    if empty := index.notes["empty_rows"]:
        first = index.notes["first_empty"]
        console.warn(f"{empty:,} rows have no text, and are skipped; the first is {first}")


class Windows(Examples):
    """Consecutive windows in which each token but the first is a target exactly once.

    With a `limit`, only that many targets are.
    """

    def __init__(self, tokens: np.ndarray | Tokens, context: int, limit: int = 0) -> None:
        self.tokens = tokens
        self.context = context
        self.targets = min(len(tokens) - 1, limit or len(tokens))

    def __len__(self) -> int:
        return -(-self.targets // self.context)

    def load(self, request: Request) -> TokenBatch:
        starts = [index * self.context for index in request.indices]
        windows = [self.tokens[s : min(s + self.context, self.targets) + 1] for s in starts]
        return pad_sequences(windows, [1] * len(windows))

    def keys(self) -> np.ndarray:
        """A weighted sum of each window's tokens: a hash of each would take minutes."""
        size = self.context
        weights, sums = scrambled(np.arange(size, dtype=np.uint64)), []
        for chunk in chunks_of(self.tokens, max(1, CHUNK_TOKENS // size) * size):
            padded = np.pad(chunk.astype(np.uint64) + np.uint64(1), (0, -len(chunk) % size))
            sums.append(padded.reshape(-1, size) @ weights)
        return scrambled(np.concatenate(sums)[: len(self)])
