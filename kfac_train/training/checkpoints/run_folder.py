"""A run's folder: its name, its lock and its checkpoints. Rank 0 keeps it."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock

from kfac_train.runtime import console
from kfac_train.runtime.errors import DamagedCheckpointError, UsageError, first_line
from kfac_train.runtime.files import PARTIAL_PREFIX, atomic_write, to_json
from kfac_train.training.checkpoints import sharded
from kfac_train.training.checkpoints.file import (
    parse_checkpoint,
    read_bytes,
    read_checkpoint,
    write_checkpoint,
)

RUNS = Path("runs")
BEST = "checkpoint-best"
# The loader workers of a killed run keep its lock until they notice, which takes up to 5 seconds.
LOCK_WAIT_SECONDS = 6
RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")

_handed_out: set[Path] = set()


def _job_identity() -> str | None:
    """What stays the same when a Slurm job is requeued, or torchrun restarts its workers."""
    if "SLURM_JOB_ID" in os.environ:
        return f"slurm{os.environ['SLURM_JOB_ID']}"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # The run id is often just "none". The agent's own folder is new at every launch.
        agent_folder = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
        return os.environ["TORCHELASTIC_RUN_ID"] + (agent_folder or str(os.getppid()))
    return None


def _job_key(job: str, settings: Mapping[str, Any]) -> str:
    return hashlib.sha256((job + to_json(dict(settings))).encode()).hexdigest()[:8]


def default_folder(name: str, given: Mapping[str, Any]) -> Path:
    """A new folder under runs/, or the one that an earlier attempt of this job made."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    if not (job := _job_identity()):
        return RUNS / f"{stem}-{os.urandom(2).hex()}"
    key = _job_key(job, given)
    restarted = any(os.environ.get(count, "0") != "0" for count in RESTART_COUNTS)
    # A job may fit several models with the same settings. A restart meets them in the same order.
    for folder in sorted(RUNS.glob(f"{name}-*-{key}")):
        finished = (folder / "summary.json").exists()
        if not finished or (restarted and folder.absolute() not in _handed_out):
            break
    else:
        folder = RUNS / f"{stem}-{key}"
    _handed_out.add(folder.absolute())
    return folder


def check_config(folder: Path) -> None:
    """A Hugging Face model's folder, say, has a config.json that we must not replace."""
    config = folder / "config.json"
    content = config.read_bytes() if config.is_file() else None
    if content is None or b'"batches_per_allreduce"' in content:
        return
    if content.strip(b"\0 \t\r\n"):
        raise UsageError(
            f"--log-dir {folder} has a config.json that is not a run's, or is damaged: choose "
            "another folder, or delete that file. A run's checkpoints hold its settings too"
        )
    console.warn(f"{config} is empty; a run's settings are read from its checkpoints")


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


@contextlib.contextmanager
def holding_lock(folder: Path, wait_seconds: float = -1) -> Iterator[None]:
    """Until the process dies, at the latest: a marker file in its place would outlive a kill."""
    lock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait_seconds)
    except filelock.Timeout:
        raise UsageError(
            f"--log-dir {folder} is in use by another run: stop that one, or choose another"
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
        warnings.warn(f"{folder} cannot be locked, so keep other runs out of it", stacklevel=1)
    try:
        yield
    finally:
        lock.release()


def claim_folder(folder: Path, cleanup: contextlib.ExitStack) -> None:
    """Make a folder and keep it until `cleanup`."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        check_config(folder)
        tempfile.TemporaryFile(dir=folder).close()
        cleanup.enter_context(holding_lock(folder, LOCK_WAIT_SECONDS))
        for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
            remove(leftover)
        sharded.recover(folder)


def remove(path: Path) -> None:
    """A folder loses its name first, so that half of one is never taken for a checkpoint."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(path.with_name(PARTIAL_PREFIX + path.name)))
    else:
        path.unlink()


class Checkpoints:
    """One folder's `checkpoint-<step>` and `checkpoint-best`: .pt files, or .dcp folders."""

    def __init__(self, folder: Path, *, in_shards: bool = False) -> None:
        self.folder = folder
        self._suffix = sharded.SUFFIX if in_shards else ".pt"
        self.best = folder / (BEST + self._suffix)

    def path_for(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step:08d}{self._suffix}"

    def by_step(self) -> dict[int, Path]:
        """Oldest first."""
        matches = (
            re.fullmatch(r"checkpoint-(\d+)\.(pt|dcp)", p.name) for p in self.folder.iterdir()
        )
        return dict(sorted((int(m[1]), self.folder / m[0]) for m in matches if m))

    def newest_first(self) -> list[Path]:
        return [*self.bests(), *self.by_step().values()][::-1]

    def bests(self) -> list[Path]:
        return [*self.folder.glob(f"{BEST}.pt"), *self.folder.glob(BEST + sharded.SUFFIX)]

    def newest(self) -> tuple[Path, bytes, dict[str, Any]] | None:
        """The newest whole checkpoint: its path, its bytes and its content."""
        paths = self.newest_first()
        for path in paths:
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

    def make_way_for(self, origin: Path | None, step: int, *, named: bool) -> None:
        """Move aside what a run that goes on from `origin` would replace or be confused by.

        That is the future it has turned back from, or, if it comes from elsewhere, the whole of
        the run that was here.
        """
        ours = self.by_step()
        if origin and origin.resolve().parent != self.folder.resolve():
            names = ("metrics.jsonl", "summary.json", "config.json")
            records = [self.folder / name for name in names]
            displaced = [*ours.values(), *self.bests(), *records] if ours else []
        else:
            displaced = [path for number, path in ours.items() if number > step]
            if displaced and named and origin and origin.stem != BEST:
                displaced += self.bests()
        if displaced:
            aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=self.folder))
            for path in filter(Path.exists, displaced):
                path.rename(aside / path.name)
            console.warn(f"checkpoints that this run does not follow from were moved to {aside}")

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError.
            cause = error.__context__ if isinstance(error, RuntimeError) else None
            raise UsageError(
                f"cannot save {self.path_for(step)}: {first_line(cause or error)}. "
                "Earlier ones are intact: free some space in --log-dir and run the same command "
                "again"
            ) from None

    def save(self, checkpoint: dict[str, Any], step: int, *, is_best: bool, keep: int) -> None:
        """A sharded run's tensors are in `sharded.staging_folder` already."""
        path = self.path_for(step)
        # The best goes first, so that no checkpoint claims a best score that was not saved.
        with self.saving(step):
            if self._suffix == sharded.SUFFIX:
                write_checkpoint(checkpoint, sharded.staging_folder(path) / sharded.REST)
                sharded.publish(path, checkpoint["checksums"], self.best if is_best else None)
            else:
                write_checkpoint(checkpoint, self.best if is_best else path)
                if is_best:
                    with self.best.open("rb") as source, atomic_write(path) as copy:
                        shutil.copyfileobj(source, copy)
        for old in set(self.bests()) - {self.best} if is_best else ():  # Of another layout.
            remove(old)
        for old in list(self.by_step().values())[:-keep]:
            remove(old)


def open_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint file, or the newest whole one in a run's folder."""
    if not path.is_dir() or sharded.is_checkpoint(path):
        return read_checkpoint(path)
    if newest := Checkpoints(path).newest():
        found, _, checkpoint = newest
        return (
            checkpoint | {"model": sharded.whole_weights(found)} if found.is_dir() else checkpoint
        )
    raise UsageError(f"{path} holds no checkpoint")
