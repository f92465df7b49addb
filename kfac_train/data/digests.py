"""Hashes of whole files. Those of a large data set are remembered, so that it is read once."""

import contextlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kfac_train.data.identity import file_key, key_of
from kfac_train.runtime.files import atomic_write

REMEMBER_FROM_BYTES = 1 << 28
# A file system's clock is coarse, so a file this fresh could change again and keep its times.
SETTLED_NANOSECONDS = 2_000_000_000


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "kfac_train").expanduser()


def whole_file_keys(paths: Sequence[Path], cache_dir: Path) -> list[int]:
    """A key of all the bytes of each file. Raises `OSError` if one cannot be read."""
    stamps, size, settled = [], 0, time.time_ns() - SETTLED_NANOSECONDS
    for path in paths:
        status = path.stat()
        # Programs can set a file's mtime back, but not its ctime.
        facts = path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        stamps.append(key_of(repr(facts)) if status.st_ctime_ns < settled else 0)
        size += status.st_size
    known: dict[int, int] = {}
    store = None
    if paths and size >= REMEMBER_FROM_BYTES:
        store = cache_dir / f"hashes-{key_of(str(paths[0].absolute())):016x}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):
            known = dict(np.load(store).tolist())

    def key(path: Path, stamp: int) -> int:
        return known[stamp] if stamp in known else file_key(path)

    keys: list[int] = []
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(paths), 1024):
            keys += pool.map(key, paths[start : start + 1024], stamps[start : start + 1024])
    now = {stamp: found for stamp, found in zip(stamps, keys) if stamp}
    if store and now != known:
        with contextlib.suppress(OSError):  # The next run then only takes longer to start.
            cache_dir.mkdir(parents=True, exist_ok=True)
            with atomic_write(store) as file:
                np.save(file, np.array(list(now.items()), np.uint64))
    return keys
