"""The files of text, rows or tokens that a flag's files, folders and patterns stand for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from kfac_train.data.splits import LeftOut, SplitName, read_name
from kfac_train.data.text.tables import TABLE_SUFFIXES
from kfac_train.data.text.text_files import COMPRESSED_SUFFIXES, format_suffix
from kfac_train.runtime.errors import UsageError, first_line

DATA_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".text", ".md", ".tokens", ".raw", ".bin", "")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\.\w+)?|requirements\.txt|(make|docker)file"
    r"|(md5|sha\d+)sums(\.txt)?|config\.json",
    re.IGNORECASE,
)
# A folder that holds one of these is a run, a comparison, a token cache or a model.
_OUTPUT = re.compile(
    r"(metrics|results)\.jsonl|checkpoint-(\d+|best)\.(pt|dcp)|.*\.safetensors"
    r"|overlap-[0-9a-f]{16}\.json"
)
OTHER_KIND = "they are not named as text, rows or tokens (a pattern such as '*.py' selects them)"


class Found(NamedTuple):
    path: Path
    names: tuple[SplitName, ...]  # Those of its folders below the one given, and last its own.
    is_explicit: bool  # Whether the user named this very file.
    source: Path  # The file, folder or pattern that the user gave.


def _is_output(names: list[str]) -> bool:
    if {"index.json", ".lock"} <= {*names}:
        return True
    # A data set may have a results.jsonl too, but not beside a run's settings or a report.
    marks = {name for name in names if _OUTPUT.fullmatch(name)}
    beside = {"comparison.json", "in-progress", "report.md"} & {*names}
    return bool(marks - {"results.jsonl"} or (marks and beside))


def _walk(folder: Path, flag: str, left_out: LeftOut) -> Iterator[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise UsageError(f"{flag} {error.filename} cannot be read: {first_line(error)}")

    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        here = Path(parent)
        if here != folder and _is_output(folders + names):
            left_out.add("they hold a run, a model or a token cache", here)
            folders.clear()
            continue
        hidden = {name for name in folders if name.startswith((".", "__"))}
        hidden |= {name for name in names if name.startswith((".", "~$"))}
        left_out.add("they are hidden or system files", *(here / name for name in sorted(hidden)))
        above = {place.resolve() for place in (here, *here.parents)}
        loops = {name for name in folders if (here / name).resolve() in above}
        left_out.add("they link back to a folder above them", *(here / name for name in loops))
        folders[:] = sorted({*folders} - hidden - loops)
        yield from (here / name for name in names if name not in hidden)


def _has_data_suffix(path: Path) -> bool:
    suffix = format_suffix(path)
    # In wiki.train, the suffix names the split.
    is_part = suffix[1:].isdigit() or bool(read_name(suffix).splits)
    return suffix in DATA_SUFFIXES or is_part or path.suffix.lower() in COMPRESSED_SUFFIXES


def _found(path: Path, root: Path, source: Path) -> Found:
    stem = path.name.rsplit(".", path.suffix.lower() in COMPRESSED_SUFFIXES)[0]
    if not read_name(Path(stem).suffix).splits:
        stem = Path(stem).stem
    parts = *path.relative_to(root).parts[:-1], stem
    return Found(path, tuple(map(read_name, parts)), path == source, source)


def _data_under(given: Path, flag: str, left_out: LeftOut, root: Path | None) -> list[Found]:
    if given.exists() and not given.is_dir():
        return [_found(given, given.parent, given)]
    matches = [given] if given.exists() else map(Path, glob.glob(str(given), recursive=True))
    paths = sorted(
        {
            p
            for match in matches
            for p in (_walk(match, flag, left_out) if match.is_dir() else [match])
        }
    )
    if not paths:
        missing = "matches no file" if glob.has_magic(str(given)) else "does not exist"
        raise UsageError(f"{flag} {given} {'holds no file' if given.exists() else missing}")
    if root is None:
        root = given if given.is_dir() else Path(os.path.commonpath([p.parent for p in paths]))
    about = [path for path in paths if _ABOUT_THE_DATA.fullmatch(path.name)]
    if given.is_dir() or len(about) < len(paths):
        left_out.add("they describe the data", *about)
        paths = [path for path in paths if not _ABOUT_THE_DATA.fullmatch(path.name)]
    files = [_found(path, root, given) for path in paths]
    data = [file for file in files if _has_data_suffix(file.path)]
    in_splits = [f for f in files if any(n.splits and not n.other_words for n in f.names[:-1])]
    # Other kinds of file are the data only where nothing else is, as in a folder of source code.
    if not data or (in_splits and not any(_has_data_suffix(file.path) for file in in_splits)):
        others = in_splits if data else files
        kinds = sorted({format_suffix(file.path) for file in others})
        if not kinds or (len(kinds) > 1 and given.is_dir()):
            example = given / "**" / f"*{kinds[0] if kinds else '.md'}"
            held = f", only {', '.join(kinds)} files" if kinds else ""
            raise UsageError(
                f"{flag} {given} holds no file that is named as text, rows or tokens{held}. "
                f"Select files with a pattern, as in {flag} '{example}'"
            )
        data = sorted(data + others, key=lambda file: file.path)
    used = {file.path for file in data}
    left_out.add(OTHER_KIND, *(path for path in paths if path not in used))
    return data


def data_files(given: Sequence[Path], flag: str, left_out: LeftOut) -> list[Found]:
    """Each file once, in the order given."""
    files: dict[Path, Found] = {}
    for place in given:
        # Among several, a folder's own name counts, as when a shell expands data/*.
        root = place.parent if len(given) > 1 and place.is_dir() and place.name else None
        for file in _data_under(place, flag, left_out, root):
            first = files.setdefault(real := file.path.resolve(), file)
            if file.is_explicit:
                files[real] = first._replace(is_explicit=True)
            elif first.path != file.path:
                left_out.add("they link to a file that is used already", file.path)
    return list(files.values())
