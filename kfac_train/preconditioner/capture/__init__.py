"""Hooks that gather layers' rows during the backward pass."""

from collections.abc import Callable
from typing import Any


def _inert_hook() -> Callable[..., None]:
    """Models pickled with K-FAC attached name this function, so it keeps its name and place."""
    return _do_nothing


def _do_nothing(*args: Any) -> None:
    return None
