"""Option dataclasses as a command line, and errors as short messages."""

import argparse
import dataclasses
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from kfac_train.runtime import console
from kfac_train.runtime.errors import DivergedError, UsageError
from kfac_train.settings.options import OptionType, flag, option_types, suggestion


class Parser(argparse.ArgumentParser):
    """Leaves out of its result whatever was not given, and raises `UsageError` on a mistake."""

    def __init__(self, prog: str, description: str | None, **keywords: Any) -> None:
        super().__init__(
            prog=f"python -m {prog}",
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            **{"usage": "%(prog)s [flags]", **keywords},
        )

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        values, unknown = self.parse_known_args(args, namespace)
        if unknown:
            name = next((word for word in unknown if word.startswith("-")), "").partition("=")[0]
            hint = suggestion(name, self._option_string_actions)
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return values

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _OneValue(argparse.Action):
    """argparse would drop the first of two values in silence."""

    def __init__(self, *args: Any, once: bool, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.once = once

    def __call__(self, parser: Any, namespace: Any, value: Any, name: str | None = None) -> None:
        before = getattr(namespace, self.dest, value)
        if str(before) != str(value):
            twice = f"{name} was given twice, as {before} and as {value}"
            if self.once:
                parser.error(f"{twice}, and takes one value")
            console.warn(f"{twice}. The last one applies")
        setattr(namespace, self.dest, value)


def show(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return " ".join(map(show, value)) if isinstance(value, list | tuple) else str(value)


def add_flag(group: Any, kind: OptionType, field: dataclasses.Field[Any], default: str) -> None:
    text = field.metadata.get("help", "") + (f" (default: {default})" if default else "")
    keywords: dict[str, Any] = {"help": text.replace("%", "%%"), "default": argparse.SUPPRESS}
    if kind.scalar is bool:
        keywords["action"] = argparse.BooleanOptionalAction
    elif kind.choices:
        keywords["choices"] = kind.choices
    else:
        keywords |= {
            "type": kind.scalar,
            "metavar": {int: "N", float: "X"}.get(kind.scalar, "TEXT"),
        }
    if kind.many:
        keywords |= {"nargs": "*", "action": "extend"}
    elif kind.scalar is not bool:
        keywords |= {"action": _OneValue, "once": field.metadata.get("once", False)}
    group.add_argument(flag(field.name), **keywords)


def plain_default(field: dataclasses.Field[Any]) -> str:
    return "" if field.default in (None, dataclasses.MISSING) else show(field.default)


def add_options(
    parser: argparse.ArgumentParser,
    options_class: type,
    describe_default: Callable[[dataclasses.Field[Any]], str] = plain_default,
    shared_class: type = object,
) -> None:
    """A group of flags for each class that declares fields. Its docstring gives the heading."""
    fields = {field.name: field for field in dataclasses.fields(options_class)}
    kinds = option_types(options_class)
    bases = [base for base in options_class.__mro__ if getattr(base, "__annotations__", None)]
    # A recipe's own flags come first; the shared groups are inherited in reverse.
    shared = [base for base in reversed(bases) if base in shared_class.__mro__]
    for base in [base for base in bases if base not in shared] + shared:
        title, _, description = (base.__doc__ or "").partition("\n")
        group = parser.add_argument_group(title, description or None)
        for name in base.__annotations__:
            if (field := fields.pop(name, None)) and not field.metadata.get("hidden"):
                add_flag(group, kinds[name], field, describe_default(field))


def as_values(namespace: argparse.Namespace) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in vars(namespace).items()}


def parsed(parser: argparse.ArgumentParser, arguments: Iterable[str]) -> dict[str, Any]:
    return as_values(parser.parse_args(list(arguments)))


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """The command line that gives these values."""
    arguments = []
    for name, value in values.items():
        if isinstance(value, bool):
            arguments.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            items = value if isinstance(value, list | tuple) else [value]
            arguments += [flag(name), *map(str, items)]
    return arguments


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.say(record.getMessage())


def run_command(command: Callable[[list[str]], object]) -> None:
    """Run a command's body on `sys.argv`, with no traceback for what the user can put right."""
    warnings.showwarning = lambda message, *_, **__: console.warn(str(message))
    logger = logging.getLogger("kfac_train")
    logger.addHandler(_ConsoleHandler())
    logger.setLevel(logging.INFO)
    try:
        command(sys.argv[1:])
    except (UsageError, DivergedError) as error:
        if int(os.environ.get("LOCAL_RANK", 0)) > 0:
            # Rank 0 usually has the same error, and torchrun ends the rest once it has said so.
            time.sleep(3)
        print(console.printable(f"error: {error}"), file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
