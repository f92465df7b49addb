"""Messages to the person at the terminal. Only rank 0 speaks."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from kfac_train.runtime import distributed

# Controls but for tabs and line breaks, marks that reorder text, and a file name's stray bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# While warnings are said only once, this holds the set of those that have been.
_said: list[set[str]] = []


def printable(text: str) -> str:
    """Users' text, with whatever a terminal would obey spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def some(names: Sequence[object], limit: int = 10) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + more


def say(message: str) -> None:
    if not distributed.is_rank_zero():
        return
    try:
        tqdm.write(printable(message), file=sys.stdout)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has gone, as `head` does. The run is still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def warn(message: str) -> None:
    if distributed.is_rank_zero() and not any(message in said for said in _said):
        tqdm.write(f"warning: {printable(message)}", file=sys.stderr)
    for said in _said:
        said.add(message)


@contextlib.contextmanager
def each_warning_once() -> Iterator[None]:
    """For a command that trains many runs on the same data."""
    _said.append(set())
    try:
        yield
    finally:
        _said.pop()
