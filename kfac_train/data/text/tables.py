"""Rows of a JSON, JSONL, CSV or parquet file, read as they are needed, each with its place."""

import contextlib
import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow.parquet

from kfac_train.data.text.text_files import DataFile, format_suffix
from kfac_train.runtime.errors import UsageError, first_line

MAX_ROW_CHARACTERS = 1_000_000
MAX_NESTING = 32
MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".parquet", ".csv", ".tsv")
_SPACE = re.compile(r"[\s\ufeff]*")


class Row(NamedTuple):
    place: str  # Such as "line 7".
    fields: dict[str, Any]  # Names are in lower case.


def normal_name(name: object) -> str:
    return str(name).strip().lower()


def is_missing(value: Any) -> bool:
    """pandas writes an empty cell as NaN, which alone differs from itself."""
    return value is None or value != value


def is_blank(value: Any) -> bool:
    return is_missing(value) or value in ([], {}) or (isinstance(value, str) and not value.strip())


def clean_text(value: Any) -> str | None:
    """A field that holds text or a number, as text."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").encode(errors="replace").decode()
    return str(value) if type(value) in (int, float) and not is_missing(value) else None


def read_rows(
    file: DataFile, columns: Collection[str], limit: int = MAX_ROW_CHARACTERS
) -> Iterator[Row]:
    """The format is told from the content. `columns` identify a CSV file's header."""
    if file.is_parquet():
        return _parquet_rows(file)
    start = next(filter(None, map(str.lstrip, file.chunks())), "")
    if not start:
        raise UsageError(f"{file} is empty")
    # A title above a table may start with a bracket too.
    titled = format_suffix(file.path) in (".csv", ".tsv") and not re.match(r'\[?\s*\{\s*"', start)
    if format_suffix(file.path) in JSON_SUFFIXES or (start[0] in "[{" and not titled):
        return _json_rows(file, limit)
    return _csv_rows(file, set(columns), limit)


def _row(file: DataFile, place: str, pairs: Iterable[tuple[str, Any]]) -> Row:
    fields: dict[str, Any] = {}
    for given, value in pairs:
        name = normal_name(given)
        if name in fields and name:
            raise file.error(place, f"the field {name!r} appears twice")
        if name or is_blank(fields.get(name)):
            fields[name] = value
    return Row(place, fields)


def _parquet_rows(file: DataFile) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        source: BinaryIO = stack.enter_context(file.open())
        if not source.seekable():  # Compressed as a whole, and the format is read from its end.
            shutil.copyfileobj(source, source := stack.enter_context(tempfile.TemporaryFile()))
        try:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(256, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield _row(file, f"row {number}", record.items())
        except (OSError, UnicodeError, pyarrow.ArrowException) as error:
            raise UsageError(
                f"{file} is cut short, damaged or not whole parquet: {first_line(error)}"
            ) from None


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        nested = (v.values() if isinstance(v, dict) else v for v in level)
        level = [v for v in itertools.chain(*nested) if isinstance(v, dict | list)]
        if not level:
            return False
    return True


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's decoder would keep the last value of a repeated name, and drop the others."""
    fields = dict(pairs)
    for name, value in pairs if len(fields) < len(pairs) else ():
        if value != fields[name]:
            raise KeyError(name)
    return fields


def _json_rows(file: DataFile, limit: int) -> Iterator[Row]:
    """Objects one after another, or in one array: decoded singly, so that each has a line."""
    decoder, chunks = json.JSONDecoder(object_pairs_hook=_unique), file.chunks()
    text, position, line = "", 0, 1

    def read_more() -> bool:
        nonlocal text, position
        if chunk := next(chunks, ""):
            text, position = text[position:] + chunk, 0
        return bool(chunk)

    def move_to(start: int) -> str:
        """Go past white space, and return the next character."""
        nonlocal position, line
        while True:
            space = _SPACE.match(text, start)
            end = space.end() if space else start
            position, line = end, line + text.count("\n", position, end)
            if position < len(text) or not read_more():
                return text[position : position + 1]
            start = 0

    def decode(place: str) -> tuple[Any, int]:
        while True:
            try:
                return decoder.raw_decode(text, position)
            except RecursionError:
                raise file.error(place, f"it is nested over {MAX_NESTING} deep") from None
            except KeyError as error:
                raise file.error(place, f"the field {error} appears twice") from None
            except ValueError as error:
                # No JSON token spans lines, so only a fault in the last line may be a cut chunk.
                if text.find("\n", getattr(error, "pos", 0)) < 0:
                    if len(text) - position > limit:
                        return None, len(text)
                    if read_more():
                        continue
                problem = getattr(error, "msg", first_line(error)).removesuffix(" at")
                fault = getattr(error, "pos", position)
                near = text[max(position, fault - 10) : fault + 20]
                problem = f"this row is not valid JSON: {problem}, near {near!r}"
                raise file.error(place, problem) from None

    in_array = move_to(0) == "["
    while move_to(position + in_array) not in (("]", "") if in_array else ("",)):
        place = f"line {line}"
        value, end = decode(place)
        if end - position > limit:
            raise file.error(place, f"the row is over {limit:,} characters long")
        if not isinstance(value, dict):
            raise file.error(place, f"expected an object, but found {type(value).__name__}")
        if too_deep(value):
            raise file.error(place, f"it is nested over {MAX_NESTING} deep")
        yield _row(file, place, value.items())
        if move_to(end) != "," and in_array:
            break
    if in_array and (move_to(position) != "]" or move_to(position + 1)):
        raise file.error(
            f"line {line}", "the JSON array is cut short, lacks a comma, or has text after its end"
        )


def _csv_rows(file: DataFile, columns: set[str], limit: int) -> Iterator[Row]:
    """The header is the first line that some separator splits into `columns`."""
    lines = file.lines(limit)
    for header_line, raw in enumerate(itertools.islice(lines, MAX_TITLE_ROWS + 1), 1):
        for separator in SEPARATORS if len(raw) < 10_000 else "":
            header = next(csv.reader([raw], delimiter=separator, skipinitialspace=True), [])
            if columns <= set(map(normal_name, header)):
                csv.field_size_limit(max(csv.field_size_limit(), limit))
                return _csv_body(file, lines, separator, raw, header, header_line)
    raise UsageError(
        f"{file} is not JSON or parquet, and its first {MAX_TITLE_ROWS} lines have no CSV header "
        f"with the column{'s' * (len(columns) > 1)} {' and '.join(sorted(columns))}"
    )


def _csv_body(
    file: DataFile, lines: Iterator[str], separator: str, raw: str, header: list[str], line: int
) -> Iterator[Row]:
    # A space that starts a cell is part of the text, unless the header has such spaces too.
    spaced = f"{separator} " in raw
    lines, seen = itertools.tee(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    named = len(header) - next(i for i, name in enumerate(reversed(header)) if name.strip())
    titles = list(map(normal_name, header))
    while True:
        before = reader.line_num
        place = f"line {line + before + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"this row is not valid CSV: {error}. Look for a stray quote"
            raise file.error(place, problem) from None
        if cells is None:
            break
        spanned = [
            text for text in itertools.islice(seen, reader.line_num - before) if text.strip()
        ]
        names = list(map(normal_name, cells))
        if not any(names) or names == titles:
            continue
        if len(spanned) > 1 and _joins_rows(cells, separator, spaced):
            raise file.error(
                place,
                f"a stray quote here joins {len(spanned)} lines that each look like a whole row. "
                "Put that cell in quotes and double its own, or save the file as JSONL",
            )
        if len(cells) < named or any(names[len(header) :]):
            problem = f"the header has {named} columns, and this row has {len(cells)}"
            raise file.error(place, f"{problem}: {spanned[0].rstrip()[:40]!r}")
        yield _row(file, place, zip(header, cells))


def _joins_rows(cells: list[str], separator: str, spaced: bool) -> bool:
    """Whether a cell is the rest of one row, any whole rows, and the start of another."""
    # Prose has a space after its commas. So do the rows of some tables, where that proves nothing.
    spaced = (
        spaced or separator == "\t" or sum(c[:1] == " " for c in cells) >= max(2, len(cells) - 1)
    )
    for column, cell in enumerate(cells):
        lines = cell.split("\n")
        # A quote inside the cell was doubled, which shows that its writer meant to quote it.
        if len(lines) < 2 or '"' in cell or separator not in cell:
            continue
        is_prose = not spaced and cell.count(separator) == cell.count(f"{separator} ")
        first, *whole, last = (line.count(separator) for line in lines)
        whole = [count for count, line in zip(whole, lines[1:]) if line.strip()]
        fits = (first, last) == (len(cells) - 1 - column, column)
        if fits and set(whole) <= {len(cells) - 1} and not is_prose:
            return True
    return False
