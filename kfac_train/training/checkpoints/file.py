"""The checkpoint file: one dict of tensors and plain values, written atomically."""

import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kfac_train.curvature.wrappers import plain_name, unwrap
from kfac_train.runtime.errors import DamagedCheckpointError, UsageError, first_line
from kfac_train.runtime.files import atomic_write
from kfac_train.runtime.shards import split_like
from kfac_train.training.checkpoints import migrations, sharded


def model_weights(model: nn.Module, keep_vars: bool = False) -> dict[str, Tensor]:
    """The state dict, under the names it would have with no DDP or compile wrapper."""
    state = unwrap(model).state_dict(keep_vars=keep_vars)
    return {plain_name(name): value for name, value in state.items()}


def load_weights(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    *,
    strict: bool = True,
    leave: tuple[str, ...] = (),
) -> None:
    """Load weights whose keys may carry a `model.` or `module.` prefix.

    Keys that start with one of `leave` are passed over. A load that does not fit changes nothing.
    """
    model = unwrap(model)
    own = model.state_dict()
    names = {plain_name(name): name for name in own}
    weights = max(
        (
            {plain_name(name).removeprefix(prefix): value for name, value in weights.items()}
            for prefix in ("", "model.", "module.")
        ),
        key=lambda candidate: len(candidate.keys() & names.keys()),
    )
    weights = {name: value for name, value in weights.items() if not name.startswith(leave)}
    names = {name: key for name, key in names.items() if not name.startswith(leave)}
    shared = [name for name in names if name in weights]
    problems = {
        "of another shape": [
            name
            for name in shared
            if isinstance(weights[name], Tensor) and weights[name].shape != own[names[name]].shape
        ]
    }
    if strict or not shared:
        problems["missing"] = [
            name
            for name in names
            if name not in weights and not name.endswith("num_batches_tracked")  # As in torch.
        ]
        problems["unexpected"] = [name for name in weights if name not in names]
    if any(problems.values()):
        found = [
            f"{len(keys)} {what} (such as {keys[0]})" for what, keys in problems.items() if keys
        ]
        raise UsageError(f"the weights do not fit the model: {', '.join(found)}")
    for name in shared:  # In place: it carries versions.
        own[names[name]] = split_like(weights[name], own[names[name]])
    model.load_state_dict(own)


def gather_state(
    optimizer: Optimizer | None, preconditioner: Any, lr_scheduler: Any, extra: Any = None
) -> dict[str, Any]:
    """A checkpoint, but for its `model`."""
    return {
        "format_version": migrations.FORMAT_VERSION,
        "optimizer": None if optimizer is None else optimizer.state_dict(),
        "preconditioner": None if preconditioner is None else preconditioner.state_dict(),
        "lr_scheduler": None if lr_scheduler is None else lr_scheduler.state_dict(),
        "extra": extra,
    }


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        torch.save(checkpoint, file)
        file.flush()
        # Found out now, while the last good file is still in place, and not when it is needed.
        if refused := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise UsageError(
                f"a checkpoint may hold only tensors and plain values, not {', '.join(refused)}"
            )


def read_bytes(path: Path) -> bytes:
    """A checkpoint's content, with its checksums verified: torch.load does not look at them.

    Of a sharded checkpoint it is all but the tensors.
    """
    if sharded.is_checkpoint(path):
        if not (path / sharded.REST).is_file():
            raise DamagedCheckpointError(f"{path} is damaged: it has no {sharded.REST}")
        content = read_bytes(path / sharded.REST)
        sharded.verify(path, parse_checkpoint(content, path).get("checksums", {}))
        return content
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read checkpoint {path}: {first_line(error)}") from None
    try:
        whole = zipfile.ZipFile(io.BytesIO(content)).testzip() is None
    except Exception:  # Damaged bytes can raise anything from a decoder.
        whole = False
    if not whole:
        raise DamagedCheckpointError(f"{path} is cut short, damaged or not a checkpoint")
    return content


def parse_checkpoint(content: bytes, path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:
        raise DamagedCheckpointError(
            f"{path} is damaged, or holds more than tensors and plain values"
        ) from None
    version = checkpoint.get("format_version", 0) if isinstance(checkpoint, dict) else 0
    migrations.check_format(version, path)
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("model"), dict):
        raise DamagedCheckpointError(f"{path} is not a checkpoint: it has no 'model' weights")
    return migrations.migrate_checkpoint(checkpoint)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Of a sharded one it gathers the weights, and leaves out the optimizer."""
    checkpoint = parse_checkpoint(read_bytes(path), path)
    return checkpoint | {"model": sharded.whole_weights(path)} if path.is_dir() else checkpoint


def peek_settings(path: Path) -> dict[str, Any] | None:
    """A checkpoint's settings, with no tensor read. `None` if the file does not open."""
    try:
        path = path / sharded.REST if path.is_dir() else path
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return dict(migrations.migrate_checkpoint(checkpoint).get("settings", {}))
    except Exception:  # Damaged bytes can raise anything from a decoder.
        return None


def save_checkpoint(
    model: nn.Module,
    optimizer: Optimizer,
    preconditioner: Any,
    lr_scheduler: Any,
    filepath: str | os.PathLike[str],
    *,
    extra: Any = None,
) -> None:
    """Write all four, and `extra`, to one file atomically. It never communicates.

    `preconditioner` and `lr_scheduler` may be `None`. `extra` holds tensors and plain values.
    """
    state = gather_state(optimizer, preconditioner, lr_scheduler, extra)
    write_checkpoint({"model": model_weights(model), **state}, Path(filepath))


def load_checkpoint(
    model: nn.Module,
    optimizer: Optimizer | None,
    preconditioner: Any,
    lr_scheduler: Any,
    filepath: str | os.PathLike[str],
) -> Any:
    """Restore what `save_checkpoint` wrote, and return its `extra`. Pass `None` to skip a part."""
    checkpoint = read_checkpoint(Path(filepath))
    parts = {"optimizer": optimizer, "preconditioner": preconditioner, "lr_scheduler": lr_scheduler}
    wanted = {name: part for name, part in parts.items() if part is not None}
    for name in wanted:
        if checkpoint.get(name) is None:
            raise UsageError(f"{filepath} holds no {name} state: pass None for it")
    load_weights(model, checkpoint["model"])
    for name, part in wanted.items():
        part.load_state_dict(checkpoint[name])
    return checkpoint.get("extra")
