"""`--config FILE`: flags written down as TOML or JSON."""

import argparse
import json
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import flag, suggestion


def read_config(path: Path) -> dict[str, Any]:
    """The file's values, under names with underscores."""
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text: save it as UTF-8") from None
    if not text.strip():
        raise UsageError("it is empty")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        content = json.loads(text, object_pairs_hook=_by_name) if is_json else tomllib.loads(text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"it is not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    if not isinstance(content, dict):
        raise UsageError('it must hold one JSON object, such as {"epochs": 3}')
    return _by_name(content.items())


def _by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        name = key.removeprefix("--").replace("-", "_")
        if name in values:
            raise UsageError(f"it sets {key} twice: keep one")
        values[name] = value
    return values


def as_words(values: Mapping[str, Any], parser: argparse.ArgumentParser) -> list[str]:
    """The same values as a command line, so that one parser checks both files and flags."""
    actions = parser._option_string_actions
    return [word for name, value in values.items() for word in _words_for(name, value, actions)]


def _words_for(name: str, value: Any, actions: Mapping[str, argparse.Action]) -> list[str]:
    if name == "config":
        raise UsageError("one file cannot name another: repeat --config on the command line")
    if isinstance(value, dict):
        raise UsageError(
            f"[{name}] is a table: write each flag as `name = value`, under no heading"
        )
    action = actions.get(flag(name))
    if action is None:
        known = [option.removeprefix("--") for option in actions]
        raise UsageError(f"{name!r} is not a flag of this recipe{suggestion(name, known)}")
    if value is None:
        return []
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be true or false, without quotes, not {value!r}")
        opposites = [option for option in action.option_strings if option != flag(name)]
        return [flag(name)] if value else opposites[:1]
    if isinstance(value, list) and action.nargs is None:
        raise UsageError(f"{name} takes one value, not a list")
    items = value if isinstance(value, list) else [value]
    if any(item is None or isinstance(item, bool | list | dict) for item in items):
        raise UsageError(f"{name} takes numbers or text, not {json.dumps(value, default=str)}")
    return [f"{flag(name)}={item}" for item in items] or [flag(name)]
