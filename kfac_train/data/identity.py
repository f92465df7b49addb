"""Hashes of examples and data sets, which depend on their content alone."""

import hashlib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

SAMPLES = 16


def _as_bytes(value: Any) -> bytes | memoryview:
    if isinstance(value, Mapping):  # One that torch does not open, such as a tokenizer's output.
        return key_of(dict(value)).to_bytes(8)
    if isinstance(value, Tensor):
        flat = value.detach().cpu().to_dense().flatten()
        # A lone element counts as contiguous whatever its stride, but cannot be viewed as bytes.
        flat = flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)
        value = flat.view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    return value if isinstance(value, bytes) else ascii(value).encode()


def key_of(*values: Any) -> int:
    """64 bits that depend on these tensors, arrays, bytes and plain values, however nested."""
    digest = hashlib.sha256()
    for content in map(_as_bytes, tree_leaves(values)):
        digest.update(len(content).to_bytes(8))
        digest.update(content)
    return int.from_bytes(digest.digest()[:8])


def text_key(text: str) -> int:
    """Equal for copies that differ in white space, or in how Unicode spells a letter."""
    return key_of(" ".join(unicodedata.normalize("NFKC", text).split()).encode())


def file_key(path: Path, budget: int | None = None) -> int:
    """The key of a file's bytes. Past `budget` bytes, that of its size and of even samples."""
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        if budget is None or size <= budget:
            return key_of(hashlib.file_digest(file, "sha256").digest())
        length, samples = budget // SAMPLES, []
        for number in range(SAMPLES):
            file.seek((size - length) * number // (SAMPLES - 1))
            samples.append(key_of(file.read(length)))
    return key_of(size, samples)


def scrambled(keys: np.ndarray) -> np.ndarray:
    """New keys that are statistically independent of these, by one step of SplitMix64."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def is_held_out(key: Any, share: float) -> Any:
    """For a key or an array of them. A larger share holds out all that a smaller one does."""
    return key < int(share * 2**64)


def fingerprint(count: int, unit: str, *content: Any) -> str:
    return f"{count:,} {unit}, {key_of(*content):016x}"


def extended(sampled: str, *content: Any) -> str:
    """A fingerprint of samples, followed by a hash of all the content.

    Stored runs hold only the first part, so they are compared by that.
    """
    return f"{sampled}{key_of(*content):016x}"
