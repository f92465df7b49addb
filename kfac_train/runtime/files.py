"""Writing files so that a crash or a full disk never leaves half of one."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL_PREFIX = ".partial-"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole and on disk."""
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder whose files appear in `path`, which is new or empty, once they are all whole."""
    # One that exists may be a mount point or the current folder, and cannot be replaced.
    exists = path.exists()
    partial = (path if exists else path.parent) / f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}"
    try:
        partial.mkdir(parents=True)
        yield partial
        if not exists:
            partial.rename(path)
        for file in list(partial.iterdir()) if exists else ():
            file.rename(path / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a non-finite number is null."""

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [clean(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(clean(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a log that we append to. A line that a kill cut short is passed over."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


def write_json_lines(path: Path, records: list[dict[str, Any]]) -> None:
    write_text(path, "".join(to_json(record) + "\n" for record in records))
