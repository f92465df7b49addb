"""The door to Hugging Face's packages, which are an optional extra."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from kfac_train.runtime.errors import UsageError, first_line


def require(package: str, needed_for: str) -> Any:
    try:
        module = importlib.import_module(package)
    except ImportError:
        raise UsageError(
            f"{needed_for} needs Hugging Face's {package}, which is not installed: run "
            '`pip install ".[hf]"` in the kfac_train checkout, or `pip install transformers`'
        ) from None
    if package == "transformers":
        module.utils.logging.disable_progress_bar()
    return module


@contextlib.contextmanager
def loading(flag: str, name: str, alternatives: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The hub's client has many exception types.
        raise UsageError(
            f"{flag} {name!r} is not {alternatives}, and did not load from Hugging Face: "
            f"{first_line(error)}"
        ) from None
