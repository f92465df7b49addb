"""Telling which recipe wrote a checkpoint, and saying why its model cannot be rebuilt."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfac_train.data.class_names import CLASS_NAMES
from kfac_train.runtime.errors import UsageError


def is_image_run(checkpoint: Mapping[str, Any]) -> bool:
    dataset = checkpoint.get("settings", {}).get("dataset")
    return "image_model" in checkpoint or dataset in CLASS_NAMES


def no_recipe_wrote(path: Path) -> UsageError:
    return UsageError(
        f"{path} is not a checkpoint of a recipe (cifar, imagenet, lm or preference), so it does "
        "not describe its model. Build the model yourself, and use kfac_train.load_checkpoint"
    )


def needs_factory(path: Path, name: str | None) -> UsageError:
    return UsageError(
        f"{path} holds a model that only its factory can rebuild, and a checkpoint never chooses "
        "code to import. If you trust that code, give `predict`, `sample` or `export` "
        f"--model {shlex.quote(name or 'package.module:factory')}"
    )
