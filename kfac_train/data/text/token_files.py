"""Tokens that stay on disk, and are read a slice at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kfac_train.data.text.text_files import DataFile
from kfac_train.runtime.errors import UsageError, first_line

# llm.c's header is 256 int32s: a magic number, a version, and the count of tokens.
HEADER_BYTES = 1024
HEADER_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
CHUNK_TOKENS = 1 << 20


@dataclass(frozen=True)
class TokenFile:
    """Each slice is read anew: a memory map would hold a descriptor and every page it touched."""

    path: Path
    dtype: np.dtype[Any]
    count: int
    vocab_size: int
    offset: int = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        offset = self.offset + start * self.dtype.itemsize
        try:
            tokens = np.fromfile(self.path, self.dtype, stop - start, offset=offset)
        except OSError as error:
            raise UsageError(f"{self.path} cannot be read: {first_line(error)}") from None
        if len(tokens) < stop - start:
            raise UsageError(f"{self.path} was cut short while it was in use")
        if len(tokens) and tokens.max() >= self.vocab_size:
            raise UsageError(
                f"{self.path} holds the token {tokens.max():,}, but the vocabulary has "
                f"{self.vocab_size:,}: check --vocab-size and --tokenizer"
            )
        return tokens


class Span(NamedTuple):
    file: TokenFile
    start: int
    stop: int


class Tokens:
    """Spans of files as one sequence, which gives slices as an array does."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = [span for span in spans if span.stop > span.start]
        self._starts = np.cumsum([0, *(span.stop - span.start for span in self.spans)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def between(self, start: int, stop: int) -> list[Span]:
        first = int(np.searchsorted(self._starts, start, side="right")) - 1
        spans = []
        for number in range(first, min(len(self.spans), int(np.searchsorted(self._starts, stop)))):
            file, begin, end = self.spans[number]
            shift = begin - int(self._starts[number])
            spans.append(Span(file, max(begin, start + shift), min(end, stop + shift)))
        return spans

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        spans = self.between(start, max(start, stop))
        pieces = [file.read(begin, end) for file, begin, end in spans]
        return np.concatenate([np.empty(0, np.int32), *pieces], dtype=np.int32, casting="unsafe")


def chunks_of(tokens: Tokens | np.ndarray, size: int = CHUNK_TOKENS) -> Iterator[np.ndarray]:
    return (tokens[start : start + size] for start in range(0, len(tokens), size))


def open_tokens(file: DataFile, vocab_size: int) -> TokenFile:
    """nanoGPT's bare uint16 tokens, or llm.c's behind their header."""
    if file.path.suffix.lower() != ".bin":
        raise UsageError(f"{file} is read in place, so it cannot be compressed: unpack it")
    try:
        size, header = file.path.stat().st_size, np.fromfile(file.path, "<i4", 3).tolist()
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {first_line(error)}") from None
    if len(header) == 3 and header[0] in {magic for magic, _ in HEADER_TYPES}:
        if (kind := HEADER_TYPES.get((header[0], header[1]))) is None:
            raise UsageError(f"{file} has llm.c's header, in the unknown version {header[1]}")
        tokens = TokenFile(file.path, np.dtype(kind), header[2], vocab_size, HEADER_BYTES)
        if (held := (size - HEADER_BYTES) / tokens.dtype.itemsize) != tokens.count:
            raise UsageError(
                f"{file} is cut short or damaged: its header counts {tokens.count:,} tokens, and "
                f"it holds {max(0, int(held)):,}"
            )
    elif size % 2:
        raise UsageError(f"{file} is cut short or does not hold uint16 tokens: its size is odd")
    else:
        tokens = TokenFile(file.path, np.dtype("<u2"), size // 2, vocab_size)
    # The start is checked now. The rest is checked as it is read.
    start = tokens.read(0, min(tokens.count, 1 << 16))
    wide = len(start) >= 64 and start[::2].any() and start[1::2].max() <= (vocab_size - 1) >> 16
    if wide and not tokens.offset:
        raise UsageError(f"{file} seems to hold tokens of 32 or 64 bits: save them as uint16")
    return tokens
