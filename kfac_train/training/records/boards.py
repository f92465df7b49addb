"""Dashboards that a run's figures are copied to. Training never stops for one of them."""

import contextlib
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError, first_line


class Board:
    def write_scalars(self, values: Mapping[str, float], step: int) -> None:
        raise NotImplementedError

    def write_text(self, tag: str, text: str, step: int) -> None:
        pass

    def close(self) -> None:
        pass


class TensorBoard(Board):
    """It writes in the caller's thread: `SummaryWriter`'s own would die of a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # Slow to import.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        self._event, self._summary = Event, summary
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._file = (folder / name).open("ab")
        self._writer = RecordWriter(self._file)
        self._write(0, [{"file_version": "brain.Event:2"}])
        # This tells TensorBoard to drop what an earlier attempt wrote from here on.
        self._write(first_step + 1, [{"session_log": SessionLog(status=SessionLog.START)}])

    def _write(self, step: int, events: list[dict[str, Any]]) -> None:
        if self._file.closed:
            return
        try:
            for content in events:
                event = self._event(wall_time=time.time(), step=step, **content)
                self._writer.write(event.SerializeToString())
            self._file.flush()
        except OSError as error:
            console.warn(f"TensorBoard's file ends at step {step}: {first_line(error)}")
            self.close()

    def write_scalars(self, values: Mapping[str, float], step: int) -> None:
        scalars = [self._summary.scalar(console.printable(tag), v) for tag, v in values.items()]
        self._write(step, [{"summary": scalar} for scalar in scalars])

    def write_text(self, tag: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown and HTML, except in an indented block.
        block = "".join(f"    {console.printable(line)}\n" for line in text.splitlines())
        self._write(step, [{"summary": self._summary.text(console.printable(tag), block)}])

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class WeightsAndBiases(Board):
    """Each attempt is a run there, in a group named after the folder."""

    def __init__(self, folder: Path, project: str, settings: Mapping[str, Any]) -> None:
        try:
            import wandb
        except ImportError:
            raise UsageError("--wandb needs wandb: run `pip install wandb`") from None
        name = folder.resolve().name
        try:
            self._run = wandb.init(
                project=project,
                name=name,
                group=name,
                dir=folder,
                config=dict(settings),
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            raise UsageError(
                f"--wandb: {first_line(error)}. WANDB_MODE=offline needs no account"
            ) from None

    def write_scalars(self, values: Mapping[str, float], step: int) -> None:
        self._run.log(dict(values), step=step)

    def close(self) -> None:
        self._run.finish()
