"""`--config FILE`: flags written down as TOML, or the config.json of a run."""

import argparse
import dataclasses
import json
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.settings.options import flag
from kfac_train.training.checkpoints.settings import COUNTS, is_released, upgraded

# A run's config.json starts a new run with the same settings, and not that run again.
OF_THAT_RUN = ("log_dir", "resume", "eval_only", *COUNTS)
RATE_PARTS = ("base_lr", "world_size", "batches_per_allreduce")


def read_config(
    name: str,
    options_class: type,
    parser: argparse.ArgumentParser,
    read_flags: Callable[[Sequence[str]], dict[str, Any]],
) -> dict[str, Any]:
    """Its values go through the command line's own parser, and so are checked alike."""
    try:
        content = {key.replace("-", "_"): value for key, value in _parse(Path(name)).items()}
        if "world_size" in content:
            if is_released(content) and not all(
                isinstance(content.get(key), int | float) for key in RATE_PARTS
            ):
                raise UsageError(f"{', '.join(RATE_PARTS)} must be numbers, without quotes")
            content = upgraded(content, options_class)
            content = {key: value for key, value in content.items() if key not in OF_THAT_RUN}
            if ":" in content.get("criterion", ""):  # Its options are in criterion_option too.
                own = {field.name for field in dataclasses.fields(options_class)}
                content = {key: value for key, value in content.items() if key in own}
        hidden = {f.name for f in dataclasses.fields(options_class) if f.metadata.get("hidden")}
        values = {key: content.pop(key) for key in hidden & content.keys()}
        if "config" in content:
            raise UsageError("one file cannot name another")
        words = [word for pair in content.items() for word in _as_words(*pair, parser)]
        return values | read_flags(words)
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"--config {name}: {first_line(error)}") from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text: save it as that") from None
    if not text.strip():
        raise UsageError("it is empty")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        return dict(json.loads(text) if is_json else tomllib.loads(text))
    except ValueError as error:
        raise UsageError(f"it is not valid {'JSON' if is_json else 'TOML'}: {error}") from None


def _as_words(key: str, value: Any, parser: argparse.ArgumentParser) -> list[str]:
    if isinstance(value, dict):
        raise UsageError(f"[{key}] is a table: write each flag as `name = value`, under no heading")
    action = parser._option_string_actions.get(flag(key))
    if action is None:
        raise UsageError(f"{key!r} is not a flag of this recipe")
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise UsageError(f"{key} must be true or false, not {value!r}")
        negation = flag(f"no_{key}")
        return [flag(key)] if value else [negation] * (negation in action.option_strings)
    if isinstance(value, list):
        if action.nargs is None:
            raise UsageError(f"{key} takes one value, not a list")
        return [flag(key), *map(str, value)]
    return [] if value is None else [f"{flag(key)}={value}"]
