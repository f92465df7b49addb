"""Finding CIFAR-10 or CIFAR-100 in a folder, in whichever layout it has."""

import contextlib
import functools
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch

from kfac_train.data import cifar_formats
from kfac_train.data.download import download
from kfac_train.data.tensor_images import LabelledImages, Normalisation
from kfac_train.runtime.errors import UsageError, first_line

Splits = tuple[LabelledImages, LabelledImages]
MAX_MEMBER_BYTES = 200_000_000


@dataclass(frozen=True)
class Cifar:
    title: str
    classes: int
    stem: str  # The start of the official archives' names.
    folders: tuple[str, str]  # What the Python and the binary archive unpack to.
    train_files: tuple[str, ...]
    test_file: str
    normalisation: Normalisation


CIFARS = {
    "cifar10": Cifar(
        "CIFAR-10",
        10,
        "cifar-10",
        ("cifar-10-batches-py", "cifar-10-batches-bin"),
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        "test_batch",
        Normalisation((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    ),
    "cifar100": Cifar(
        "CIFAR-100",
        100,
        "cifar-100",
        ("cifar-100-python", "cifar-100-binary"),
        ("train",),
        "test",
        Normalisation((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    ),
}


@functools.lru_cache(maxsize=1)  # A comparison asks for the same data many times.
def load_cifar(name: str, location: Path, may_download: bool) -> Splits:
    cifar = CIFARS[name]
    if splits := _find(cifar, name, location):
        return splits
    if not may_download or location.is_file():
        raise UsageError(
            f"--data-dir {location} holds no {cifar.title}: expected {cifar.folders[0]}/, an "
            "official archive, or train-*.parquet and test-*.parquet. Point it at one, drop "
            "--no-download, or use --dataset digits"
        )
    from torchvision import datasets

    source = datasets.CIFAR10 if cifar.classes == 10 else datasets.CIFAR100
    download(source.url, source.tgz_md5, location / source.filename)
    return _read_archive(cifar, location / source.filename)


def _find(cifar: Cifar, name: str, location: Path) -> Splits | None:
    if location.is_file():
        return _read_archive(cifar, location)
    batch_files = [f"{file}{suffix}" for file in cifar.train_files for suffix in ("", ".bin")]
    for root in (location / name, location):
        for folder in (*(root / folder for folder in cifar.folders), root):
            if any((folder / file).is_file() for file in batch_files):
                return _read_folder(cifar, folder)
        for layout in ("python", "binary"):
            if (archive := root / f"{cifar.stem}-{layout}.tar.gz").is_file():
                return _read_archive(cifar, archive)
        for folder in (root, root / "plain_text", root / "data"):
            if any(folder.glob("train*.parquet")):
                return _read_parquet(cifar, folder, "train"), _read_parquet(cifar, folder, "test")
    return None


@contextlib.contextmanager
def _blaming(place: object, cifar: Cifar) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Damaged bytes can raise anything from a decoder.
        raise UsageError(
            f"{place} cannot be read as {cifar.title}: {first_line(error)}. Replace or delete it, "
            "or change --data-dir or --dataset"
        ) from None


def _joined(parts: list[LabelledImages]) -> LabelledImages:
    return LabelledImages(*(torch.cat(tensors) for tensors in zip(*parts)))


def _read_batches(cifar: Cifar, place: Path, binary: bool, read: Callable[[str], bytes]) -> Splits:
    parse = cifar_formats.parse_binary if binary else cifar_formats.parse_pickle
    parts = []
    for file in (*cifar.train_files, cifar.test_file):
        name = file + ".bin" * binary
        with _blaming(place / name, cifar):
            parts.append(parse(read(name), cifar.classes))
    return _joined(parts[:-1]), parts[-1]


def _read_folder(cifar: Cifar, folder: Path) -> Splits:
    binary = any((folder / f"{file}.bin").exists() for file in cifar.train_files)
    return _read_batches(cifar, folder, binary, lambda name: (folder / name).read_bytes())


def _read_archive(cifar: Cifar, path: Path) -> Splits:
    """Read members into memory: nothing is unpacked, so their paths do not matter."""
    members = {}
    with _blaming(path, cifar), tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            wanted = name.removesuffix(".bin") in (*cifar.train_files, cifar.test_file)
            if wanted and member.isfile() and (file := archive.extractfile(member)):
                if member.size > MAX_MEMBER_BYTES:
                    raise ValueError(f"{name} is over {MAX_MEMBER_BYTES:,} bytes")
                members[name] = file.read()

    def read(name: str) -> bytes:
        if name not in members:
            raise ValueError("the archive lacks it")
        return members[name]

    return _read_batches(cifar, path, any(name.endswith(".bin") for name in members), read)


def _read_parquet(cifar: Cifar, folder: Path, split: str) -> LabelledImages:
    parts = []
    for path in sorted(folder.glob(f"{split}*.parquet")):
        with _blaming(path, cifar):
            parts.append(cifar_formats.parse_parquet(path, cifar.classes))
    if not parts:
        raise UsageError(f"{folder} has no {split}-*.parquet: add it, or change --data-dir")
    return _joined(parts)
