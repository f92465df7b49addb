"""The door to Hugging Face's packages, which are an optional extra."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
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
def loading(flag: str, name: str, alternatives: str, may_download: bool = True) -> Iterator[None]:
    """Turn a failure to load `name`, a folder or a repository, into a message with its cause."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The hub's client has many exception types.
        if Path(name).is_dir():
            problem = "is a folder that Hugging Face's library cannot load"
            files = sorted(file for file in Path(name).glob("[!.]*") if file.is_file())
            if empty := [file.name for file in files if not file.stat().st_size]:
                problem += f", and in which these files are empty: {', '.join(empty)}"
        elif may_download:
            problem = f"is not {alternatives}, and did not load from Hugging Face"
        else:
            problem = (
                f"is not {alternatives}, and with --no-download did not load from Hugging Face's "
                "cache"
            )
        raise UsageError(f"{flag} {name!r} {problem}: {first_line(error)}") from None
