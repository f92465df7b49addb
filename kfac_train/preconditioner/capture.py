"""The hook that old pickled models refer to.

A model pickled by version 0.1 with `KFAC` attached refers to `_inert_hook` by this module's path.
Unpickling imports that path before any migration can run, so the function has to live here.
"""

from collections.abc import Callable
from typing import Any


def _inert_hook() -> Callable[..., None]:
    return _do_nothing


def _do_nothing(*args: Any) -> None:
    return None
