"""A text corpus as tokens, cut into windows for next-token prediction."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from kfac_train.data.examples import Examples, Request
from kfac_train.data.text.batches import pad_sequences
from kfac_train.data.text.text_files import read_blocks
from kfac_train.data.text.tokenizers import OWN_KINDS, Tokenizer, restore_tokenizer
from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.runtime.files import atomic_write, write_json

# A smaller corpus is quicker to tokenise again than it is worth keeping a copy of.
CACHE_FROM_BYTES = 4_000_000
VALIDATION_SHARE = 0.1
VALIDATION_NAMES = {"valid", "val", "validation", "dev"}


class Corpus(NamedTuple):
    tokenizer: Tokenizer
    train: np.ndarray
    valid: np.ndarray

    def counts(self) -> Tensor:
        """How often each token occurs in the training part."""
        counts = np.zeros(len(self.tokenizer), np.int64)
        for start in range(0, len(self.train), 1 << 24):
            counts += np.bincount(self.train[start : start + (1 << 24)], minlength=len(counts))
        return torch.from_numpy(counts)


def find_splits(path: Path) -> list[Path]:
    """A lone file, or a folder's training file and, if it has one, its validation file."""
    if not path.exists():
        raise UsageError(f"--data {path} does not exist")
    if not path.is_dir():
        return [path]
    files = [f for f in sorted(path.iterdir()) if f.is_file() and not f.name.startswith(".")]
    found = []
    for names in ({"train"}, VALIDATION_NAMES):
        matches = [
            file
            for file in files
            if names & set(file.name.lower().replace("_", ".").replace("-", ".").split("."))
        ]
        if len(matches) > 1:
            listed = ", ".join(file.name for file in matches)
            raise UsageError(f"--data {path} has several files for one split ({listed}): keep one")
        found.append(matches)
    if found[0]:
        return found[0] + found[1]
    if len(files) == 1 and not found[1]:
        return files
    raise UsageError(
        f"--data {path} has no train file: add train and valid files, or name one file"
    )


def load_corpus(
    path: Path, tokenizer: str | Tokenizer, cache_dir: Path, encoding: str | None = None
) -> Corpus:
    """`tokenizer` is a ready one, or the kind to learn from the training file."""
    files = find_splits(path)
    if sum(file.stat().st_size for file in files) < CACHE_FROM_BYTES:
        tokenizer = _ready(tokenizer, files[0], encoding)
        parts = [np.concatenate(list(_encode(tokenizer, file, encoding))) for file in files]
    else:
        try:
            tokenizer, parts = _through_cache(files, tokenizer, cache_dir, encoding)
        except OSError as error:
            raise UsageError(
                f"cannot tokenise {path} into --cache-dir {cache_dir}: {first_line(error)}"
            ) from None
    if len(parts) == 1:
        cut = len(parts[0]) - max(2, round(VALIDATION_SHARE * len(parts[0])))
        parts = [parts[0][: max(0, cut)], parts[0][cut:]]
    for file, part in zip((files[0], files[-1]), parts):
        if len(part) < 2:
            raise UsageError(f"--data {file} is empty or too short to train and validate on")
    return Corpus(tokenizer, *parts)


def _blocks(file: Path, encoding: str | None) -> Iterator[str]:
    """The text, ending in one line break, whatever white space the file ends in."""
    held = ""
    for block in filter(None, read_blocks(file, encoding)):
        yield held
        held = block
    yield held.rstrip() + "\n" if held.strip() else ""


def _ready(tokenizer: str | Tokenizer, file: Path, encoding: str | None) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    return Tokenizer.learn(tokenizer, _blocks(file, encoding))


def _encode(tokenizer: Tokenizer, file: Path, encoding: str | None) -> Iterator[np.ndarray]:
    for block in _blocks(file, encoding):
        yield np.array(tokenizer.encode(block), np.int32)


def _through_cache(
    files: Sequence[Path], tokenizer: str | Tokenizer, cache_dir: Path, encoding: str | None
) -> tuple[Tokenizer, list[np.ndarray]]:
    """Tokenise once for each content and tokenizer, and map the result into memory."""
    identity = tokenizer if isinstance(tokenizer, str) else tokenizer.state_dict()
    digest = hashlib.sha256(repr((identity, encoding)).encode())
    for file in files:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    folder = cache_dir / digest.hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.int32" for number in range(len(files))]
    index = folder / "index.json"
    with FileLock(folder / ".lock"):
        try:
            kept = json.loads(index.read_bytes())
            whole = kept["bytes"] == [path.stat().st_size for path in paths]
        except (OSError, ValueError, KeyError):
            whole = False
        if not whole:
            ready = _ready(tokenizer, files[0], encoding)
            for file, path in zip(files, paths):
                with atomic_write(path) as output:
                    output.writelines(part.tobytes() for part in _encode(ready, file, encoding))
            kept = {"bytes": [path.stat().st_size for path in paths]}
            kept["tokenizer"] = ready.state_dict() if ready.kind in OWN_KINDS else None
            write_json(index, kept)
    if isinstance(tokenizer, str):
        tokenizer = restore_tokenizer(kept["tokenizer"])
    return tokenizer, [
        np.memmap(path, np.int32, "r") if size else np.empty(0, np.int32)
        for path, size in zip(paths, kept["bytes"])
    ]


class Windows(Examples):
    """Consecutive windows in which each token but the first is a target exactly once."""

    def __init__(self, tokens: np.ndarray, context: int) -> None:
        self.tokens = tokens
        self.context = context

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.context)

    def load(self, request: Request) -> tuple[Tensor, Tensor]:
        size = self.context
        windows = [self.tokens[index * size : (index + 1) * size + 1] for index in request.indices]
        return pad_sequences(windows, [1] * len(windows))
