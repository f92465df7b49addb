"""Opening text as people save it: with a BOM, as UTF-16, with any line ending."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from kfac_train.runtime.errors import UsageError, first_line

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
BLOCK_CHARACTERS = 1 << 20


def _detect_encoding(head: bytes, given: str | None) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if given:
        return given
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    return "utf-8"


@contextlib.contextmanager
def _open(path: Path, encoding: str | None) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw:
            encoding = _detect_encoding(raw.read(4096), encoding)
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield file
    except LookupError:
        raise UsageError(f"--encoding {encoding!r} is unknown") from None
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--data {path} cannot be read: {first_line(error)}") from None


def read_blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text, with `\\n` line endings, in blocks that never end inside a word."""
    line, carried = 1, ""
    with _open(path, encoding) as file:
        while fresh := file.read(BLOCK_CHARACTERS):
            if bad := _NOT_TEXT.search(fresh):
                raise UsageError(
                    f"--data {path}, line {line + fresh.count(chr(10), 0, bad.start())}: not "
                    f"{file.encoding} text. Save it as UTF-8, or give --encoding (cp1252, say)"
                )
            block = carried + fresh
            cut = len(block)
            if len(fresh) == BLOCK_CHARACTERS:
                cut = block.rfind("\n") + 1 or block.rfind(" ") + 1
                if len(block) - cut > BLOCK_CHARACTERS:
                    raise UsageError(
                        f"--data {path}, line {line}: over {BLOCK_CHARACTERS:,} characters without "
                        "a space or a line break"
                    )
            line += fresh.count("\n")
            carried = block[cut:]
            yield block[:cut]
    yield carried
