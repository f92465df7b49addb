"""Typed, checked option dataclasses: each default and help text is written once."""

import dataclasses
import difflib
import functools
import importlib
import math
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from kfac_train.runtime.errors import UsageError, first_line


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str


POSITIVE = Rule(lambda value: value > 0, "positive")
NON_NEGATIVE = Rule(lambda value: value >= 0, "0 or more")
FRACTION = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
OPEN_FRACTION = Rule(lambda value: 0 < value < 1, "between 0 and 1")

# Other programs' names for our settings, which spelling alone would not find.
_SYNONYMS = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "output_dir": "log_dir",
    "gradient_accumulation_steps": "batches_per_allreduce",
    "max_grad_norm": "clip_grad_norm",
}


def option(
    default: Any,
    help: str,
    rule: Rule | None = None,
    *,
    on_resume: Literal["warn", "refuse", "ignore"] = "warn",
    yields_to: tuple[str, ...] = (),
    goes_with: str | None = None,
    follows: str | None = None,
    once: bool = False,
    hidden: bool = False,
) -> Any:
    """Declare a setting: a dataclass field that is also a flag and a key of a config file.

    Args:
        on_resume: What a changed value does to a resumed run. One that is ignored is not inherited
            from the stored run either.
        yields_to: Settings that replace this one. It is dropped when a later layer sets one.
        goes_with: A setting that this one qualifies. It is dropped when a later layer changes that.
        follows: A setting that this one equals by default. While the two are equal, it moves with
            that one.
        once: Whether to refuse a second value on one command line, as a flag that names data does.
        hidden: Whether it has no flag, because only a migration sets it.
    """
    merging = {"yields_to": yields_to, "goes_with": goes_with, "follows": follows}
    metadata = {"help": help, "rule": rule, "on_resume": on_resume, "once": once, "hidden": hidden}
    return dataclasses.field(default=default, metadata=metadata | merging)


def names_of(options_class: type, **declared: Any) -> set[str]:
    """The names of its settings, or of those that were declared with these keywords."""
    fields = dataclasses.fields(options_class)
    return {field.name for field in fields if declared.items() <= field.metadata.items()}


def suggestion(unknown: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name, with the nearest known one if there is one."""
    by_spelling = {name.replace("-", "_").strip("_"): name for name in known}
    wanted = unknown.lower().replace("-", "_").strip("_")
    nearest = difflib.get_close_matches(_SYNONYMS.get(wanted, wanted), by_spelling, n=1)
    return f": did you mean {by_spelling[nearest[0]]}?" if nearest else ""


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
