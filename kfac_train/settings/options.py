"""Typed, checked option dataclasses: each default and help text is written once."""

import dataclasses
import functools
import importlib
import math
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from kfac_train.runtime.errors import UsageError, first_line


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str


POSITIVE = Rule(lambda value: value > 0, "positive")
NON_NEGATIVE = Rule(lambda value: value >= 0, "0 or more")
FRACTION = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
OPEN_FRACTION = Rule(lambda value: 0 < value < 1, "between 0 and 1")


def option(
    default: Any,
    help: str,
    rule: Rule | None = None,
    *,
    on_resume: str = "warn",
    released: Any = dataclasses.MISSING,
    hidden: bool = False,
) -> Any:
    """A dataclass field that is also a flag, unless it is `hidden`.

    `on_resume` says what a changed value does to a resumed run: "warn", "refuse" or "ignore".
    `released` is the value that version 0.1 behaved as, where that is not the default. Its runs
    and comparisons keep it.
    """
    metadata = {"help": help, "rule": rule, "on_resume": on_resume, "hidden": hidden}
    if released is not dataclasses.MISSING:
        metadata["released"] = released
    return dataclasses.field(default=default, metadata=metadata)


def released_values(options_class: type) -> dict[str, Any]:
    fields = dataclasses.fields(options_class)
    return {f.name: f.metadata["released"] for f in fields if "released" in f.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class OptionType(NamedTuple):
    scalar: type
    choices: tuple[Any, ...]
    many: bool
    optional: bool


def option_types(options_class: type) -> dict[str, OptionType]:
    """Reads annotations of the forms T, Literal[...] and tuple[T, ...], each perhaps `| None`."""
    hints = typing.get_type_hints(options_class)
    result = {}
    for field in dataclasses.fields(options_class):
        hint = hints[field.name]
        optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
        if optional:
            hint = typing.get_args(hint)[0]
        many = typing.get_origin(hint) is tuple
        if many:
            hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        scalar = type(choices[0]) if choices else typing.get_origin(hint) or hint
        result[field.name] = OptionType(scalar, choices, many, optional)
    return result


def check_options(options: Any) -> None:
    """Raise `UsageError` for the first field that breaks its type or its rule."""
    kinds = option_types(type(options))
    for field in dataclasses.fields(options):
        kind = kinds[field.name]
        value, rule = getattr(options, field.name), field.metadata.get("rule")
        if value is None and kind.optional:
            continue
        for item in value if kind.many and isinstance(value, list | tuple) else [value]:
            if kind.choices and item not in kind.choices:
                wanted = "one of " + ", ".join(map(str, kind.choices))
            elif not isinstance(item, (int, float) if kind.scalar is float else kind.scalar):
                wanted = f"of type {kind.scalar.__name__}"
            elif isinstance(item, float) and not math.isfinite(item):
                wanted = "finite"
            elif rule and not rule.holds(item):
                wanted = rule.wanted
            else:
                continue
            raise UsageError(f"{flag(field.name)} must be {wanted}, not {item!r}")


def import_object(path: str, flag_name: str) -> Any:
    """The object that `package.module:name` names."""
    module, _, name = path.partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise UsageError(
            f"{flag_name} {path}: {first_line(error)}. Give package.module:name, importable "
            "from the current folder or PYTHONPATH"
        ) from None
