"""A run's folder: its name, its lock and its checkpoints. Only rank 0 touches it."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from kfac_train import console
from kfac_train.errors import UsageError, first_line
from kfac_train.files import PARTIAL_PREFIX, atomic_write, to_json
from kfac_train.training.checkpoint import (
    DamagedCheckpointError,
    parse_checkpoint,
    read_bytes,
    read_checkpoint,
    write_checkpoint,
)

RUNS = Path("runs")
BEST = "checkpoint-best.pt"
# The loader workers of a killed run keep its lock until they notice, which takes up to 5 seconds.
LOCK_WAIT_SECONDS = 6


def _job_identity() -> str | None:
    """What stays the same when a Slurm job is requeued, or torchrun restarts its workers."""
    if "SLURM_JOB_ID" in os.environ:
        return f"slurm{os.environ['SLURM_JOB_ID']}"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # The run id is often just "none". The agent's own folder is new at every launch.
        agent_folder = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
        return os.environ["TORCHELASTIC_RUN_ID"] + (agent_folder or str(os.getppid()))
    return None


def default_folder(name: str, settings: dict[str, Any]) -> Path:
    """A new folder under runs/, or the one that an earlier attempt of this job made."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-"
    if job := _job_identity():
        key = hashlib.sha256((job + to_json(settings)).encode()).hexdigest()[:8]
        return min(RUNS.glob(f"{name}-*-{key}"), default=RUNS / f"{stem}{key}")
    return RUNS / f"{stem}{os.urandom(2).hex()}"


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failure to write into a message that names the flag."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write to --log-dir {folder}: {first_line(error)}. Choose a writable folder "
            "with free space"
        ) from None


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    """Make a folder and claim it, until the lock is released or the process dies."""
    lock = filelock.FileLock(folder / ".lock")
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        try:
            lock.acquire(timeout=LOCK_WAIT_SECONDS)
        except filelock.Timeout:
            raise UsageError(
                f"--log-dir {folder} is in use by another run: stop that one, or choose another"
            ) from None
        for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
            leftover.unlink()
    return lock


class Checkpoints:
    """The files `checkpoint-<step>.pt` and `checkpoint-best.pt` of one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path_for(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step:08d}.pt"

    def by_step(self) -> dict[int, Path]:
        """Oldest first."""
        matches = (re.fullmatch(r"checkpoint-(\d+)\.pt", p.name) for p in self.folder.iterdir())
        return dict(sorted((int(m[1]), self.folder / m[0]) for m in matches if m))

    def newest(self) -> tuple[Path, bytes, dict[str, Any]] | None:
        """The newest whole checkpoint: its path, its bytes and its content."""
        paths = [*self.folder.glob(BEST), *self.by_step().values()]
        for path in reversed(paths):
            try:
                content = read_bytes(path)
                return path, content, parse_checkpoint(content, path)
            except DamagedCheckpointError as error:
                console.warn(f"{error}; looking for an older checkpoint")
        if paths:
            raise UsageError(
                f"every checkpoint in --log-dir {self.folder} is damaged: move them away to start "
                "again, or give --resume FILE"
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Move away checkpoints from a future that the run has turned back from."""
        later = [path for number, path in self.by_step().items() if number > step]
        if later:
            aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=self.folder))
            for path in later:
                path.rename(aside / path.name)
            console.warn(f"checkpoints after step {step} were moved to {aside}")

    def save(self, checkpoint: dict[str, Any], step: int, *, is_best: bool, keep: int) -> None:
        path = self.path_for(step)
        try:
            # The best goes first, so that no checkpoint claims a best score that was not saved.
            write_checkpoint(checkpoint, self.folder / BEST if is_best else path)
            if is_best:
                with (self.folder / BEST).open("rb") as source, atomic_write(path) as copy:
                    shutil.copyfileobj(source, copy)
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError.
            raise UsageError(
                f"cannot save {path}: {first_line(error.__context__ or error)}. Earlier checkpoints "
                "are intact: free some space in --log-dir and run the same command again"
            ) from None
        for old in list(self.by_step().values())[:-keep]:
            old.unlink()


def open_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint file, or the newest whole one in a run's folder."""
    if not path.is_dir():
        return read_checkpoint(path)
    if newest := Checkpoints(path).newest():
        return newest[2]
    raise UsageError(f"{path} holds no checkpoint")
