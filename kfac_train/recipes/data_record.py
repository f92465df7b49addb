"""The file in a run's folder that says which of the user's files the run used."""

from typing import Any

from kfac_train.data.splits import LeftOut
from kfac_train.runtime import distributed
from kfac_train.runtime.files import write_json
from kfac_train.training import Callback, Trainer
from kfac_train.training.checkpoints.run_folder import writing_to


class DataRecord(Callback):
    """Writes data.json: what is `used`, and each file that is left out, under its reason."""

    def __init__(self, left_out: LeftOut, **used: Any) -> None:
        self._record: dict[str, Any] | None = used | {"left_out": dict(left_out)}

    def on_train_start(self, trainer: Trainer) -> None:
        if self._record and distributed.is_rank_zero():
            with writing_to(trainer.log_dir):
                write_json(trainer.log_dir / "data.json", self._record)
        self._record = None
