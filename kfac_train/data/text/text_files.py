"""Opening text as people save it: compressed, with a BOM, as UTF-16, with any line ending."""

import contextlib
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow

from kfac_train.runtime.errors import UsageError, first_line

BLOCK_CHARACTERS = 1 << 20
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2")
_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh\d1AY": "bz2"}
# Without these, the message would blame the encoding.
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": (
        "an Excel workbook, an office document or a zip archive. Save it as UTF-8 CSV or text, or "
        "unpack it"
    ),
    rb"\xfd7zXZ|7z\xbc\xaf|.{257}ustar *\0": "an xz, 7z or tar archive. Unpack it",
    rb"%PDF-\d": "a PDF. Save its text as UTF-8",
    rb"ARROW1\0|\xff{4}": "an Arrow file. Save it as parquet",
    rb"version https://git-lfs": "only a Git LFS pointer. Run `git lfs pull`",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_UNSEEN = re.compile("[\0-\x08\x0e-\x1f\x7f-\xa0\u200b\u202f\ufeff]")
UNSEEN_CHARACTERS = (
    "no-break or zero-width spaces, control codes or decomposed accents, which the model sees as "
    "they are"
)


def has_unseen_characters(text: str) -> bool:
    """Whether a tokenizer would find it different from the plain text that it looks like."""
    return bool(_UNSEEN.search(text)) or not unicodedata.is_normalized("NFC", text)


def format_suffix(path: Path) -> str:
    """In lower case, and past that of any compression."""
    compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    return Path(path.stem if compressed else path).suffix.lower()


def _by_signature(head: bytes, table: dict[bytes, str]) -> str | None:
    return next((name for mark, name in table.items() if re.match(mark, head, re.DOTALL)), None)


def _encoding_of(head: bytes, given: str | None) -> str:
    """--encoding is for the files that have no byte order mark."""
    found = json.detect_encoding(head)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else given or found


class DataFile:
    """A file of the user's, and the flag that named it."""

    def __init__(self, path: Path, encoding: str | None = None, flag: str = "--data") -> None:
        self.path = path
        self.encoding = encoding
        self.flag = flag
        self._raw: BinaryIO | None = None

    def __str__(self) -> str:
        return f"{self.flag} {self.path}"

    def error(self, place: str, problem: str) -> UsageError:
        return UsageError(f"{self}, {place}: {problem}")

    def bytes_read(self) -> int:
        """How far the latest reading has come, in the file as it is stored."""
        if self._raw is None:
            return 0
        return self.path.stat().st_size if self._raw.closed else self._raw.tell()

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Its bytes, decompressed."""
        try:
            with self.path.open("rb") as raw:
                self._raw = raw
                if compression := _by_signature(raw.peek(), _COMPRESSIONS):
                    yield io.BufferedReader(pyarrow.CompressedInputStream(raw, compression))
                else:
                    yield raw
        except (OSError, UnicodeError) as error:
            raise UsageError(f"{self} cannot be read: {first_line(error)}") from None

    def is_parquet(self) -> bool:
        with self.open() as file:
            head = file.read(5)
        # The format's first bytes could also start a line of text.
        return format_suffix(self.path) == ".parquet" or head in (b"PAR1\x15", b"PAR1\x19")

    def chunks(self) -> Iterator[str]:
        """The text, with `\\n` line endings, in pieces of `BLOCK_CHARACTERS`."""
        line = 1
        with self.open() as file:
            head = file.peek()[:4096]
            if other := _by_signature(head, _OTHER_FORMATS):
                raise UsageError(f"{self} is {other}")
            try:
                text = io.TextIOWrapper(file, _encoding_of(head, self.encoding), "surrogateescape")
            except LookupError:
                raise UsageError(f"--encoding {self.encoding!r} is unknown") from None
            while chunk := text.read(BLOCK_CHARACTERS):
                if bad := _NOT_TEXT.search(chunk):
                    place = f"line {line + chunk.count(chr(10), 0, bad.start())}"
                    cause = "it holds a NUL, so it is" if bad[0] == "\0" else "it is"
                    raise self.error(
                        place,
                        f"{cause} not {text.encoding} text. Save the file as UTF-8, or name its "
                        "encoding, as in --encoding cp1252",
                    )
                line += chunk.count("\n")
                yield chunk

    def blocks(self) -> Iterator[str]:
        """The text, in blocks that never end inside a word."""
        line, carried = 1, ""
        for chunk in self.chunks():
            block = carried + chunk
            cut = len(block)
            if len(chunk) == BLOCK_CHARACTERS:
                cut = block.rfind("\n") + 1 or block.rfind(" ") + 1
                if len(block) - cut > BLOCK_CHARACTERS:
                    raise self.error(
                        f"line {line}",
                        f"over {BLOCK_CHARACTERS:,} characters without a space or a line break",
                    )
            line += chunk.count("\n")
            carried = block[cut:]
            yield block[:cut]
        yield carried

    def lines(self, limit: int) -> Iterator[str]:
        line, carried = 1, ""
        for chunk in self.chunks():
            *whole, carried = (carried + chunk).split("\n")
            yield from (text + "\n" for text in whole)
            line += len(whole)
            if len(carried) > limit:
                raise self.error(f"line {line}", f"the row is over {limit:,} characters long")
        if carried:
            yield carried
