"""Tokenising a corpus into a folder, in a way that goes on after a kill."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from kfac_train.data.identity import is_held_out, text_key
from kfac_train.data.parallel import map_on_all_cores
from kfac_train.data.text.documents import Notes, TextPiece, documents, holds_rows, running_text
from kfac_train.data.text.shards import Splits
from kfac_train.data.text.text_files import has_unseen_characters
from kfac_train.data.text.tokenizers import END_OF_LINE, Tokenizer, restore_tokenizer, split_symbols
from kfac_train.runtime.files import write_json

SIDES = ("train", "valid")
# Beside each side's tokens, these records say which texts they are. Part of a file has key 0.
TEXT_RECORD = np.dtype([("key", "<u8"), ("tokens", "<i8")])
SECONDS_BETWEEN_SAVES = 2.0


@dataclass
class CacheIndex:
    """How far the work has come. Tokens in the files beyond `tokens` are not to be trusted."""

    finished: bool = False
    pieces: int = 0
    vocabulary: dict[str, Any] | None = None  # If it was learned.
    # Each of these five has a count for each of `SIDES`.
    tokens: list[int] = field(default_factory=lambda: [0, 0])
    unknown: list[int] = field(default_factory=lambda: [0, 0])
    ends: list[int] = field(default_factory=lambda: [0, 0])
    documents: list[int] = field(default_factory=lambda: [0, 0])
    records: list[int] = field(default_factory=lambda: [0, 0])
    # Where the running text of each training file starts and stops.
    texts: list[list[int]] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)


class TokenizingJob(NamedTuple):
    piece: TextPiece
    side: int


def token_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<u2" if len(tokenizer) <= 1 << 16 else "<u4")


def _count(kind: str, framed: bool, job: TokenizingJob) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text in job.piece.texts:
        counts.update(split_symbols(kind, text))
    if framed and job.piece.closes:
        counts[END_OF_LINE] += len(job.piece.texts)
    return counts


def _encode(tokenizer: Tokenizer, framed: bool, share: float, job: TokenizingJob) -> Any:
    """The job without its text, and for each side, its tokens, documents and text records."""
    piece, finished = job.piece, [0, 0]
    sides: tuple[list[int], list[int]] = ([], [])
    records: tuple[list[tuple[int, int]], ...] = ([], [])
    for text in piece.texts:
        key = text_key(text) if piece.opens and piece.closes else 0
        side = job.side or int(piece.whole and is_held_out(key, share))
        before = len(sides[side])
        if piece.whole and tokenizer.end_token is None:
            text = text.rstrip("\n") + "\n"  # All that can then keep documents apart.
        if framed and piece.closes:
            sides[side].extend(tokenizer.encode_whole(text, opens=piece.opens))
            finished[side] += 1
        else:
            encode = tokenizer.encode_start if framed and piece.opens else tokenizer.encode
            sides[side].extend(encode(text))
        if not share:  # A hold-out by content has no document on both sides.
            records[side].append((key, len(sides[side]) - before))
    tokens = [np.array(side, token_type(tokenizer)) for side in sides]
    return TokenizingJob(piece._replace(texts=[]), job.side), tokens, finished, records


@dataclass
class Tokenising:
    """With `share`, documents of the training files are held out by their content."""

    splits: Splits
    text_field: str
    share: float
    large: bool
    quiet: bool = False

    def __post_init__(self) -> None:
        self._has_rows = {f: holds_rows(f, self.text_field) for side in self.splits for f in side}
        # A lone text file is one stream, which has no documents to mark the ends of.
        self._framed = any(self._has_rows.values()) or max(map(len, self.splits)) > 1

    def _jobs(self, sides: int, notes: Notes, title: str) -> Iterator[TokenizingJob]:
        files = [(side, file) for side in range(sides) for file in self.splits[side]]
        sizes = [file.path.stat().st_size for _, file in files]
        with tqdm(
            desc=title,
            total=sum(sizes),
            unit="B",
            unit_scale=True,
            mininterval=0.5 if sys.stderr.isatty() else 30,
            disable=self.quiet or not self.large,
        ) as bar:
            for (side, file), size, end in zip(files, sizes, itertools.accumulate(sizes)):
                rows = self._has_rows[file]
                for piece in (
                    documents(file, self.text_field, notes) if rows else running_text(file)
                ):
                    if not notes.unseen_in and any(map(has_unseen_characters, piece.texts)):
                        notes.unseen_in = str(file.path)
                    yield TokenizingJob(piece, side)
                    bar.update(max(0, end - size + file.bytes_read() - bar.n))
                bar.update(end - bar.n)

    def _map(
        self, work: Callable[[TokenizingJob], Any], jobs: Iterator[TokenizingJob]
    ) -> Iterator[Any]:
        return map_on_all_cores(work, jobs) if self.large else map(work, jobs)

    def _learn(self, kind: str) -> Tokenizer:
        counts: Counter[str] = Counter()
        count = functools.partial(_count, kind, self._framed)
        for found in self._map(count, self._jobs(1, Notes(), "Counting symbols")):
            counts.update(found)
        return Tokenizer.from_counts(kind, counts)

    def into(self, folder: Path, tokenizer: str | Tokenizer) -> tuple[Tokenizer, CacheIndex]:
        """`tokenizer` is a ready one, or the kind to learn. Other processes wait for the first."""
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            try:
                index = CacheIndex(**json.loads((folder / "index.json").read_bytes()))
            except (OSError, ValueError, TypeError):
                index = CacheIndex()
            if isinstance(tokenizer, str):
                index.vocabulary = index.vocabulary or self._learn(tokenizer).state_dict()
                tokenizer = restore_tokenizer(index.vocabulary)
            for name, size in _file_sizes(index, tokenizer).items():
                if size and not ((path := folder / name).exists() and path.stat().st_size >= size):
                    index = CacheIndex(vocabulary=index.vocabulary)
            if not index.finished:
                self._go_on(folder, tokenizer, index)
        return tokenizer, index

    def _go_on(self, folder: Path, tokenizer: Tokenizer, index: CacheIndex) -> None:
        with contextlib.ExitStack() as stack:
            outputs = {}
            for name, size in _file_sizes(index, tokenizer).items():
                outputs[name] = stack.enter_context((folder / name).open("ab"))
                outputs[name].truncate(size)

            def save() -> float:
                for output in outputs.values():
                    output.flush()
                    os.fsync(output.fileno())
                write_json(folder / "index.json", vars(index))
                return time.monotonic()

            saved_at, notes = save(), Notes()
            title = "Tokenising, from where it stopped" if index.pieces else "Tokenising"
            jobs = itertools.islice(self._jobs(2, notes, title), index.pieces, None)
            encode = functools.partial(_encode, tokenizer, self._framed, self.share)
            for job, tokens, finished, records in self._map(encode, jobs):
                if not job.piece.whole and not job.side:
                    if job.piece.opens:
                        index.texts.append([index.tokens[0]] * 2)
                    index.texts[-1][1] += len(tokens[0])
                for side, part in enumerate(tokens):
                    outputs[SIDES[side]].write(part.tobytes())
                    texts = np.array(records[side], TEXT_RECORD)
                    outputs[f"{SIDES[side]}.texts"].write(texts.tobytes())
                    index.records[side] += len(texts)
                    index.tokens[side] += len(part)
                    index.unknown[side] += _occurrences(part, tokenizer.unknown_token)
                    index.ends[side] += _occurrences(part, tokenizer.end_token)
                    index.documents[side] += finished[side]
                index.pieces += 1
                if time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
                    saved_at = save()
            index.finished = True
            index.notes = dataclasses.asdict(notes) | {"unused_fields": sorted(notes.unused_fields)}
            save()


def _file_sizes(index: CacheIndex, tokenizer: Tokenizer) -> dict[str, int]:
    sizes = {}
    for side, tokens, records in zip(SIDES, index.tokens, index.records):
        sizes[side] = tokens * token_type(tokenizer).itemsize
        sizes[f"{side}.texts"] = records * TEXT_RECORD.itemsize
    return sizes


def copied_documents(folder: Path, index: CacheIndex) -> list[list[int]]:
    """The start and the stop of each validation document that the training files hold too."""
    if not all(index.records):
        return []
    train, valid = (
        np.memmap(folder / f"{side}.texts", TEXT_RECORD, "r", shape=count)
        for side, count in zip(SIDES, index.records)
    )
    copied = np.zeros(len(valid), bool)
    for start in range(0, len(train), 1 << 22):
        copied |= np.isin(valid["key"], train["key"][start : start + (1 << 22)])
    stops = np.cumsum(valid["tokens"])
    return np.stack([stops - valid["tokens"], stops], 1)[copied & (valid["key"] != 0)].tolist()


def _occurrences(tokens: np.ndarray, token: int | None) -> int:
    return 0 if token is None else int(np.count_nonzero(tokens == token))
