"""Format 2: a folder that all ranks write with `torch.distributed.checkpoint`.

Its tensors are in torch's own files. `rest.pt` holds what else a format-1 file does, and a
checksum of each other file.
"""

import contextlib
import io
import os
import pickle
import shutil
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim import Optimizer

from kfac_train.runtime import distributed
from kfac_train.runtime.errors import DamagedCheckpointError, UsageError, first_line
from kfac_train.runtime.files import PARTIAL_PREFIX
from kfac_train.runtime.shards import is_sharded, split_like
from kfac_train.training.checkpoints.migrations import FORMAT_VERSION

SUFFIX = ".dcp"
REST = "rest.pt"
METADATA = ".metadata"
REPLACED = ".replaced"
# All that torch's metadata is made of, beside dtypes.
METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(n for n, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def is_checkpoint(path: Path) -> bool:
    return os.path.isdir(path) and (path.suffix == SUFFIX or os.path.exists(path / REST))


def staging_folder(path: Path) -> Path:
    return path.with_name(f"{PARTIAL_PREFIX}new-{path.name}")


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in METADATA_CLASSES.get(module, ()):
            return super().find_class(module, name)
        if module.startswith("pathlib") and name.endswith("Path"):  # Where it was first written.
            return lambda *parts: "/".join(parts)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


class _Reader(dcp.FileSystemReader):
    """torch's own would unpickle whatever the metadata names. Only tensors are ever asked for."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            found = _MetadataUnpickler(io.BytesIO((folder / METADATA).read_bytes())).load()
            if any(
                Path(i.relative_path).name != i.relative_path for i in found.storage_data.values()
            ):
                raise ValueError("it refers to a file elsewhere")
        except Exception as error:  # Damaged bytes can raise anything from a decoder.
            raise DamagedCheckpointError(
                f"{folder / METADATA} is damaged, or more than metadata: {first_line(error)}"
            ) from None
        self.metadata: dcp_metadata.Metadata = found
        self.tensors: dict[str, Any] = found.state_dict_metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp_metadata.Metadata:
        return self.metadata

    def empty(self, name: str) -> Tensor:
        return torch.empty(self.tensors[name].size, dtype=self.tensors[name].properties.dtype)

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Each rank reads its own parts, and needs no other rank for it."""
        for name, tensor in tensors.items():
            if name not in self.tensors or self.tensors[name].size != tensor.shape:
                raise UsageError(f"it has no {name} of shape {tuple(tensor.shape)}")
        try:
            with _torchs_errors(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.load(tensors, storage_reader=self, no_dist=True)
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error}") from None


@contextlib.contextmanager
def _torchs_errors() -> Iterator[None]:
    """It gathers every rank's failure into a `BaseException`."""
    try:
        yield
    except dcp.CheckpointException as error:
        [(cause, _), *_] = error.failures.values()
        raise OSError(first_line(cause.__context__ or cause)) from None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def verify(folder: Path, checksums: Mapping[str, int]) -> None:
    for name, expected in checksums.items():
        path = folder / Path(name).name
        if not path.is_file() or _checksum(path) != expected:
            raise DamagedCheckpointError(f"{path} is missing, cut short or damaged")
    _Reader(folder)


def _named(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    return {f"{prefix}.{n}": value for n, value in tensors.items() if isinstance(value, Tensor)}


def _prefixes(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """One for each weight, in the order by which the optimizer numbers them."""
    names = {weight: f"optimizer.{name}" for name, weight in model.named_parameters()}
    return [names[weight] for group in optimizer.param_groups for weight in group["params"]]


def write_parts(
    path: Path, weights: Mapping[str, Mapping[str, Any]], model: nn.Module, optimizer: Optimizer
) -> dict[str, Any]:
    """Every rank writes its tensors to the staging folder. Returns the entries for `REST`."""
    staging, saved = staging_folder(path), optimizer.state_dict()
    prefixes = _prefixes(model, optimizer)
    groups = dict(weights) | {prefixes[number]: state for number, state in saved["state"].items()}
    tensors = {n: t for prefix, group in groups.items() for n, t in _named(prefix, group).items()}
    try:
        with _torchs_errors():
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(staging, overwrite=True))
    except OSError:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    own = [*staging.glob(f"__{distributed.rank()}_*")]
    own += [staging / METADATA] if distributed.rank() == 0 else []
    by_rank = distributed.gather_json({file.name: _checksum(file) for file in own})
    plain = {
        prefix: {name: None if isinstance(v, Tensor) else v for name, v in group.items()}
        for prefix, group in groups.items()
    }
    return {
        "format_version": FORMAT_VERSION,
        "checksums": {name: value for files in by_rank for name, value in files.items()},
        "beside_tensors": plain,
        "model": {},
        "optimizer_groups": saved["param_groups"],
    }


def publish(path: Path, files: Iterable[str], also_as: Path | None) -> None:
    staging = staging_folder(path)
    if not all((staging / name).exists() for name in files):
        raise UsageError("--parallel fsdp needs a --log-dir that all nodes share")
    if also_as:
        shutil.copytree(staging, staging_folder(also_as), copy_function=_link)
        _replace(staging_folder(also_as), also_as)
    _replace(staging, path)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, target)


def _replace(new: Path, path: Path) -> None:
    """One rename cannot replace a folder. If a kill falls between the two, `recover` mends it."""
    old = path.with_name(path.name + REPLACED)
    if path.exists():
        path.rename(old)
    new.rename(path)
    shutil.rmtree(old, ignore_errors=True)


def recover(folder: Path) -> None:
    for old in folder.glob(f"checkpoint-*{SUFFIX}{REPLACED}"):
        if old.with_suffix("").exists():
            shutil.rmtree(old)
        else:
            old.rename(old.with_suffix(""))


def whole_weights(path: Path) -> dict[str, Tensor]:
    reader = _Reader(path)
    tensors = {name: reader.empty(name) for name in reader.tensors if name.startswith("model.")}
    reader.fill(tensors)
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def split_state(saved: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's state dict of whole tensors, with its moments sharded as the weights are."""
    weights = dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))

    def split(value: Any, weight: Tensor | None) -> Any:
        if isinstance(value, Tensor) and weight is not None and value.shape == weight.shape:
            return split_like(value, weight)
        return value

    state = {
        number: {name: split(value, weights.get(number)) for name, value in own.items()}
        for number, own in saved["state"].items()
    }
    return {**saved, "state": state}


def read_parts(
    path: Path,
    rest: Mapping[str, Any],
    weights: Mapping[str, Any],
    model: nn.Module,
    optimizer: Optimizer | None,
) -> dict[str, Any]:
    """The entries that format 1 would have, with tensors sharded as this run's are."""
    reader, plain = _Reader(path), rest["beside_tensors"]

    def read(like: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        groups = {prefix: dict(plain[prefix]) for prefix in like}
        for prefix, group in groups.items():
            for name in group:
                if is_sharded(today := like[prefix].get(name)):
                    group[name] = torch.empty_like(today)
                elif f"{prefix}.{name}" in reader.tensors:
                    group[name] = reader.empty(f"{prefix}.{name}")
        reader.fill({n: t for p, group in groups.items() for n, t in _named(p, group).items()})
        return groups

    if optimizer is None:
        return read({"model": weights})
    entries: dict[str, Any] = read({"model": weights, "live_weights": weights})
    get_optimizer_state_dict(model, optimizer)  # It takes an empty step, which lays out a state.
    today = optimizer.state_dict()["state"]
    saved = {n: prefix for n, prefix in enumerate(_prefixes(model, optimizer)) if prefix in plain}
    found = read({prefix: today.get(number, {}) for number, prefix in saved.items()})
    state = {number: found[prefix] for number, prefix in saved.items()}
    return entries | {"optimizer": {"state": state, "param_groups": rest["optimizer_groups"]}}
