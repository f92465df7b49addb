"""CIFAR's three file formats. None of them can run code, and each raises on damage."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from kfac_train.data.tensor_images import LabelledImages

SIDE = 32
PIXEL_BYTES = 3 * SIDE * SIDE

# All that a pickled numpy array refers to, under numpy's old and new module names.
_ARRAY_GLOBALS = {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")} | {
    (f"numpy.{core}.{module}", name)
    for core in ("core", "_core")
    for module, name in (
        ("multiarray", "_reconstruct"),
        ("multiarray", "scalar"),
        ("numeric", "_frombuffer"),
    )
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
        return super().find_class(module, name)


def _checked(pixels: np.ndarray, labels: Any, classes: int) -> LabelledImages:
    numbers = np.array(labels, dtype=np.int64)
    if pixels.dtype != np.uint8 or not len(pixels) or numbers.shape != (len(pixels),):
        raise ValueError(f"it has {len(pixels)} {pixels.dtype} images and {numbers.size} labels")
    for row in np.flatnonzero((numbers < 0) | (numbers >= classes))[:1]:
        raise ValueError(f"row {row + 1} has label {numbers[row]}, outside 0 to {classes - 1}")
    return LabelledImages(torch.from_numpy(pixels.copy(order="C")), torch.from_numpy(numbers))


def _from_planes(planes: np.ndarray) -> np.ndarray:
    return planes.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)


def parse_pickle(content: bytes, classes: int) -> LabelledImages:
    batch = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
    labels = batch["labels" if classes == 10 else "fine_labels"]
    return _checked(_from_planes(np.asarray(batch["data"])), labels, classes)


def parse_binary(content: bytes, classes: int) -> LabelledImages:
    label_bytes = 1 if classes == 10 else 2  # CIFAR-100 has a coarse label before the fine one.
    if len(content) % (label_bytes + PIXEL_BYTES):
        raise ValueError("it ends in the middle of an image")
    records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + PIXEL_BYTES)
    return _checked(_from_planes(records[:, label_bytes:]), records[:, label_bytes - 1], classes)


def parse_parquet(path: Path, classes: int) -> LabelledImages:
    """The Hugging Face layout: encoded images in `img`, and `label` or `fine_label`."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(path).read()
    image_column = "image" if "image" in table.column_names else "img"
    label_column = "label" if classes == 10 else "fine_label"
    for column in {image_column, label_column} - set(table.column_names):
        raise ValueError(f"it has no column {column!r}")
    pixels = np.empty((table.num_rows, SIDE, SIDE, 3), np.uint8)
    labels = table[label_column].to_pylist()
    for row, cell in enumerate(table[image_column].to_pylist()):
        try:
            image = Image.open(io.BytesIO(cell["bytes"]), formats=("PNG", "JPEG", "BMP", "WEBP"))
            if image.size != (SIDE, SIDE) or labels[row] is None:
                raise ValueError
            pixels[row] = image if image.mode == "RGB" else image.convert("RGB")
        except (OSError, ValueError, TypeError):
            raise ValueError(f"row {row + 1} is not a labelled {SIDE}x{SIDE} image") from None
    return _checked(pixels, labels, classes)
