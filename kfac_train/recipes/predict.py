"""Name the class of each image with a run of the cifar or the imagenet recipe."""

import csv
import io
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor

from kfac_train.data.image_files import UnreadableImageError
from kfac_train.data.image_folders import JUNK, SUFFIXES
from kfac_train.recipes.saved_classifier import SavedClassifier, restore_classifier
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.runtime.plain_text import for_spreadsheet, one_line
from kfac_train.settings import command_line
from kfac_train.training.checkpoints.run_folder import open_checkpoint

AnyPath = str | os.PathLike[str]
BATCH_SIZE = 32
COLUMNS = ("file", "class", "probability")


@dataclass(frozen=True)
class Prediction:
    """One file's classes, likeliest first. If it has an `error`, it has none."""

    file: str
    probabilities: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def label(self) -> str | None:
        return next(iter(self.probabilities), None)

    @property
    def probability(self) -> float | None:
        return next(iter(self.probabilities.values()), None)


def _images_under(folder: str, left_out: list[str], above: tuple[str, ...] = ()) -> list[str]:
    """Sorted by name. A folder that cannot be listed stands for itself, and fails when read."""
    if (real := os.path.realpath(folder)) in above:  # A link leads back up.
        return []
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return [folder]
    found = []
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith(".") or name.lower() in JUNK:
            continue
        if os.path.isdir(path):
            found += _images_under(path, left_out, (*above, real))
        else:
            (found if name.lower().endswith(SUFFIXES) else left_out).append(path)
    return found


def _files(given: Iterable[AnyPath]) -> Iterator[str]:
    for entry in given:
        path = os.fspath(entry) if os.path.lexists(entry) else os.path.expanduser(entry)
        left_out: list[str] = []
        found = _images_under(path, left_out) if os.path.isdir(path) else []
        if left_out:
            warnings.warn(
                f"files that are not named as images are left out ({len(left_out):,}): "
                + console.some(left_out),
                stacklevel=1,
            )
        yield from found or [path]


def _read(saved: SavedClassifier, file: str) -> Tensor | str:
    """The model's input, or the reason why there is none."""
    if os.path.isdir(file):
        return f"{file} is a folder with no images, or cannot be listed"
    try:
        return saved.read(Path(file))
    except (UnreadableImageError, UsageError) as error:
        return str(error)


@torch.no_grad()
def _probabilities(saved: SavedClassifier, images: list[Tensor], device: torch.device) -> Tensor:
    try:
        return saved.model(torch.stack(images).to(device)).double().softmax(-1).cpu()
    except torch.OutOfMemoryError as error:
        raise UsageError(f"{first_line(error)}. Lower --batch-size") from None


def _predictions(
    run: AnyPath,
    files: Iterable[AnyPath],
    top: int | None,
    model: str | None,
    device: str,
    batch_size: int,
) -> Iterator[Prediction]:
    for flag, count in (("--top", top), ("--batch-size", batch_size)):
        if count is not None and count < 1:
            raise UsageError(f"{flag} must be positive, not {count}")
    path, place = Path(run).expanduser(), distributed.choose_device(device)
    saved = restore_classifier(open_checkpoint(path), path, model)
    saved.model.to(place)
    remaining = _files(files)
    while batch := [(file, _read(saved, file)) for file in islice(remaining, batch_size)]:
        images = [image for _, image in batch if isinstance(image, Tensor)]
        rows = iter(_probabilities(saved, images, place) if images else ())
        for file, image in batch:
            if isinstance(image, str):
                yield Prediction(file, error=image)
            elif (row := next(rows)).isfinite().all():
                order = row.argsort(descending=True, stable=True)[:top]
                names = [saved.classes[number] for number in order.tolist()]
                yield Prediction(file, dict(zip(names, row[order].tolist())))
            else:
                cause = "the model's output is not finite, so its training may have diverged"
                yield Prediction(file, error=f"{file} has no class: {cause}")


def predict_images(
    run: AnyPath,
    files: AnyPath | Iterable[AnyPath],
    *,
    top: int | None = None,
    model: str | None = None,
    device: str = "auto",
    batch_size: int = BATCH_SIZE,
) -> list[Prediction]:
    """Classify image files with a run's own model, transform and class names.

    Args:
        run: A checkpoint, or a run's folder, which stands for its newest checkpoint.
        files: Image files, or folders to search for them.
        top: How many of the likeliest classes to keep for each file. By default, all.
        model: `package.module:factory`, if the run was trained with one.

    Returns:
        One `Prediction` for each file, in order. That of an unreadable file has an `error`.
    """
    given = [files] if isinstance(files, str | os.PathLike) else files
    return list(_predictions(run, given, top, model, device, batch_size))


def _csv_line(cells: Sequence[object]) -> str:
    line = io.StringIO()
    # Quotes keep a name in one cell even where a spreadsheet splits at semicolons too.
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(cells)
    return line.getvalue()


def _parser() -> command_line.Parser:
    parser = command_line.Parser(
        "kfac_train.predict",
        __doc__,
        usage="%(prog)s RUN FILES... [flags]",
        epilog="The exit status is 1 if any file could not be predicted.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a checkpoint, or a run's folder for its newest checkpoint")
    add("files", metavar="FILES", nargs="+", help="image files, or folders to search for them")
    add("--csv", action="store_true", default=False, help="print CSV instead of a table")
    add("--top", type=int, default=1, metavar="N", help="classes to show per file (default: 1)")
    add("--model", default=None, help="package.module:factory, if the run was trained with one")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add(
        "--batch-size",
        type=int,
        default=BATCH_SIZE,
        metavar="N",
        help="images in each forward pass (default: %(default)s)",
    )
    return parser


def predict(arguments: Sequence[str]) -> None:
    flags = _parser().parse_intermixed_args(arguments)
    found = _predictions(
        flags.run, flags.files, flags.top, flags.model, flags.device, flags.batch_size
    )
    table, total, failed = [], 0, 0
    for total, prediction in enumerate(found, 1):
        if flags.csv and total == 1:  # A run that does not open should print nothing.
            console.say(",".join(COLUMNS))
        if prediction.error:
            failed += 1
            print(f"error: {one_line(prediction.error)}", file=sys.stderr)
        for name, probability in prediction.probabilities.items():
            texts = (prediction.file, name)
            if flags.csv:
                console.say(_csv_line([*map(for_spreadsheet, texts), round(probability, 6)]))
            else:
                table.append([*map(one_line, texts), f"{probability:.1%}"])
    if table:
        sides = ("left", "left", "right")
        console.say(tabulate(table, COLUMNS, "plain", disable_numparse=True, colalign=sides))
    if failed:
        print(f"error: {failed:,} of {total:,} files could not be predicted", file=sys.stderr)
        sys.exit(1)
