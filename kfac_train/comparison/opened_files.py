"""Which files a user's loop reads, so that a change to one of them is noticed."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

# A folder of images would otherwise put every one of its names into each record of the ledger.
MAX_FILES = 200
NOT_DATA = ("/proc/", "/sys/", "/dev/", sys.prefix + "/lib", sys.base_prefix + "/lib")

_watchers: list["OpenedFiles"] = []


def stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _watchers and not isinstance(arguments[0], int):
        _watchers[-1].note(os.path.abspath(os.fsdecode(arguments[0])), arguments[2])


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # Python cannot remove an audit hook, so there is only one.


class OpenedFiles:
    """The size and time of each file that Python opened while watching, and did not write."""

    def __init__(self) -> None:
        self._read: dict[str, str] = {}
        self._written: set[str] = set()

    def note(self, path: str, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._written.add(path)
        elif path.startswith(NOT_DATA) or path.endswith((".py", ".pyc")):
            return
        elif len(self._read) < MAX_FILES and os.path.isfile(path):
            self._read.setdefault(path, stamp(path))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        _watchers.append(self)
        try:
            yield
        finally:
            _watchers.remove(self)

    def stamps(self) -> dict[str, str]:
        return {p: found for p, found in self._read.items() if p not in self._written and stamp(p)}
