"""Rows of a JSON, JSONL, CSV or parquet file, each with its place in the file."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kfac_train.data.text.text_files import read_blocks
from kfac_train.runtime.errors import UsageError, first_line

MAX_ROW_CHARACTERS = 1_000_000
MAX_NESTING = 32
MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"
_SPACE = re.compile(r"[\s\ufeff]*")


class Row(NamedTuple):
    place: str  # Such as "line 7".
    fields: dict[str, Any]  # Names are in lower case.


def bad_row(path: Path, place: str, problem: str) -> UsageError:
    return UsageError(f"--data {path}, {place}: {problem}")


def normal_name(name: object) -> str:
    return str(name).strip().lower()


def read_rows(path: Path, columns: Collection[str], encoding: str | None = None) -> Iterator[Row]:
    """The format is told from the content. `columns` identify a CSV file's header."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet":
            return _parquet_rows(path)
    text = "".join(read_blocks(path, encoding))
    if text.lstrip()[:1] in ("[", "{") or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, text)
    return _csv_rows(path, text, set(columns))


def _row(path: Path, place: str, pairs: Any) -> Row:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if normal_name(name) in fields and normal_name(name):
            raise bad_row(path, place, f"the field {normal_name(name)!r} appears twice")
        fields[normal_name(name)] = value
    return Row(place, fields)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UsageError(f"--data {path} is not whole parquet: {first_line(error)}") from None
    for number, record in enumerate(records, 1):
        yield _row(path, f"row {number}", record.items())


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        nested = (v.values() if isinstance(v, dict) else v for v in level)
        level = [v for v in itertools.chain(*nested) if isinstance(v, dict | list)]
        if not level:
            return False
    return True


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, or in one array: decoded singly, so that each has a line."""
    decoder = json.JSONDecoder()
    position, line = 0, 1

    def move_to(start: int) -> str:
        """Go past white space, and return the next character."""
        nonlocal position, line
        space = _SPACE.match(text, start)
        end = space.end() if space else start
        position, line = end, line + text.count("\n", position, end)
        return text[end : end + 1]

    in_array = move_to(0) == "["
    while move_to(position + in_array) not in (("]", "") if in_array else ("",)):
        place = f"line {line}"
        try:
            value, end = decoder.raw_decode(text, position)
        except RecursionError:
            raise bad_row(path, place, f"it is nested over {MAX_NESTING} deep") from None
        except ValueError as error:
            raise bad_row(path, place, f"this row is not valid JSON: {first_line(error)}") from None
        if end - position > MAX_ROW_CHARACTERS:
            raise bad_row(path, place, f"the row is over {MAX_ROW_CHARACTERS:,} characters long")
        if not isinstance(value, dict):
            raise bad_row(path, place, f"expected an object, but found {type(value).__name__}")
        if _too_deep(value):
            raise bad_row(path, place, f"it is nested over {MAX_NESTING} deep")
        yield _row(path, place, value.items())
        if move_to(end) != "," and in_array:
            break
    if in_array and (move_to(position) != "]" or move_to(position + 1)):
        raise bad_row(path, f"line {line}", "the array is cut short, lacks a comma, or has a tail")


def _csv_rows(path: Path, text: str, columns: set[str]) -> Iterator[Row]:
    lines = io.StringIO(text)
    for header_line, raw in enumerate(itertools.islice(lines, MAX_TITLE_ROWS + 1), 1):
        for separator in SEPARATORS if len(raw) < 10_000 else "":
            header = next(csv.reader([raw], delimiter=separator, skipinitialspace=True), [])
            if columns <= set(map(normal_name, header)):
                return _csv_body(path, lines, separator, raw, header, header_line)
    raise UsageError(
        f"--data {path} is not JSON or parquet, and its first {MAX_TITLE_ROWS} lines have no CSV "
        f"header with the columns {' and '.join(sorted(columns))}"
    )


def _csv_body(
    path: Path, lines: io.StringIO, separator: str, raw: str, header: list[str], header_line: int
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    # A space that starts a cell is part of the text, unless the header has such spaces too.
    spaced = f"{separator} " in raw
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    named = len(header) - next(i for i, name in enumerate(reversed(header)) if name.strip())
    while True:
        place = f"line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise bad_row(path, place, f"this row is not valid CSV: {error}") from None
        if cells is None:
            return
        names = list(map(normal_name, cells))
        if not any(names) or names == list(map(normal_name, header)):
            continue
        if len(cells) < named or any(names[len(header) :]):
            raise bad_row(path, place, f"it has {len(cells)} cells, and the header has {named}")
        yield _row(path, place, zip(header, cells))
