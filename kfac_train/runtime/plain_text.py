"""Names that users chose, written so that no reader of the file takes them for anything else."""

import re

from kfac_train.runtime.console import printable


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def for_markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def for_spreadsheet(text: str) -> str:
    """A leading apostrophe keeps a cell from being run as a formula."""
    text = one_line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
