"""A corpus's files as pieces of text, each of a size that one core tokenises in a moment."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kfac_train.data.text import text_files
from kfac_train.data.text.tables import (
    TABLE_SUFFIXES,
    clean_text,
    is_blank,
    normal_name,
    read_rows,
)
from kfac_train.data.text.text_files import DataFile, format_suffix
from kfac_train.runtime.errors import UsageError

MAX_DOCUMENT_CHARACTERS = 16_000_000


class TextPiece(NamedTuple):
    """Whole documents, or else one block of a file's running text."""

    texts: list[str]
    whole: bool
    opens: bool = True
    closes: bool = True


@dataclass
class Notes:
    """What was noticed in the rows, to be reported before training."""

    unused_fields: set[str] = field(default_factory=set)
    empty_rows: int = 0
    first_empty: str = ""
    unseen_in: str = ""  # The first file with characters that a reader would not notice.


def holds_rows(file: DataFile, text_field: str) -> bool:
    """By its name, or else by a first line that is a JSON object with the field."""
    if file.is_parquet():
        return True
    if not text_field or format_suffix(file.path) in TABLE_SUFFIXES:
        return bool(text_field)
    line = next(file.chunks(), "").lstrip().partition("\n")[0]
    try:
        return line[:1] == "{" and normal_name(text_field) in map(normal_name, json.loads(line))
    except (ValueError, RecursionError):
        return False


def running_text(file: DataFile) -> Iterator[TextPiece]:
    """The text, ending in one line break, whatever white space the file ends in."""
    held, opens = "", True
    for block in filter(None, file.blocks()):
        if held and block.strip():
            yield TextPiece([held], False, opens, False)
            held, opens = "", False
        held += block
    if held.strip():
        yield TextPiece([held.rstrip() + "\n"], False, opens, True)


def documents(file: DataFile, text_field: str, notes: Notes) -> Iterator[TextPiece]:
    name, texts, size = normal_name(text_field), [], 0
    way_out = "Name its field with --text-field, or give --text-field '' to read it as plain text"
    try:
        rows = read_rows(file, [name], MAX_DOCUMENT_CHARACTERS)
    except UsageError as error:
        raise UsageError(f"{error}. {way_out}" if "header" in str(error) else error) from None
    for place, fields in rows:
        if name not in fields:
            found = ", ".join(map(repr, fields)) or "none"
            raise file.error(
                place, f"the field {name!r} is missing; the row has {found}. {way_out}"
            )
        value = fields.pop(name)
        if len(notes.unused_fields) < 100 and not fields.keys() <= notes.unused_fields:
            notes.unused_fields |= {key for key, other in fields.items() if not is_blank(other)}
        if is_blank(value):
            notes.empty_rows += 1
            notes.first_empty = notes.first_empty or f"{file.path}, {place}"
            continue
        if (text := clean_text(value)) is None:
            raise file.error(place, f"{name!r} must be text, and is a {type(value).__name__}")
        texts.append(text)
        if (size := size + len(text) + 32) >= text_files.BLOCK_CHARACTERS:
            yield TextPiece(texts, True)
            texts, size = [], 0
    if texts:
        yield TextPiece(texts, True)
