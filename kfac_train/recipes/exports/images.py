"""An image classifier as a `torch.export` program, with its class names and its transform."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms import v2

from kfac_train.recipes.exports import program
from kfac_train.recipes.saved_classifier import SavedClassifier
from kfac_train.runtime.files import write_json

DESCRIPTION = "model.json"


def _description(saved: SavedClassifier) -> dict[str, Any]:
    [resize] = [step for step in saved.transform.transforms if isinstance(step, v2.Resize)]
    return {
        "classes": saved.classes,
        "grey": saved.is_grey,
        "resize": resize.size,
        "interpolation": v2.InterpolationMode(resize.interpolation).value,
        **{key: saved.seen_as[key] for key in ("size", "mean", "std")},
        "grey_ranges": saved.seen_as.get("grey_ranges"),
    }


def prepare(saved: SavedClassifier) -> tuple[Callable[[Path], None], str]:
    """A function that writes the export into a folder, and the call that opens it."""
    size = saved.seen_as["size"]
    # torch.export would take a batch of one for a constant.
    traced = program.trace(saved.model, torch.zeros(2, 3, size, size), free_axes=[0])

    def write(folder: Path) -> None:
        torch.export.save(traced, folder / program.FILE)
        write_json(folder / DESCRIPTION, _description(saved))

    return write, "torch.export.load({program!r}).module()"
