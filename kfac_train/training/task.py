"""What a run is made of, whether a recipe or a user of `Trainer` supplies it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from kfac_train.criteria import CriterionConfig
from kfac_train.data.examples import Examples, without_copies
from kfac_train.runtime import console
from kfac_train.training.callbacks import Callback, ModelCallback
from kfac_train.training.stream import Stream


class Job(NamedTuple):
    """Resolved settings."""

    options: Any
    criterion: CriterionConfig


@dataclass
class Task:
    """The model and the data that those settings lead to.

    Attributes:
        scored_on: What `val_data` is: a "validation", "test" or "training" set. Only a validation
            set chooses the best checkpoint.
        may_idle: Whether a parameter can go unused in a batch, which DDP must then search for.
        fingerprints: For each flag that names content, a short text that depends on that alone.
        resolved: Values that were chosen here for options left unset, to be saved with them.
            `None` marks an option that has no effect on this task.
    """

    description: str
    make_model: Callable[[], nn.Module] | ModelCallback
    train_data: Examples | Stream
    val_data: Examples | Stream | None
    callbacks: Sequence[Callback] = ()
    scored_on: str = "validation"
    may_idle: bool = True
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    resolved: Mapping[str, Any] = field(default_factory=dict)

    @property
    def examples(self) -> int | None:
        """`None` for a stream."""
        return None if isinstance(self.train_data, Stream) else len(self.train_data)

    def without_leaks(self, options: Any) -> "Task":
        """Leave out of the score each example that is trained on. A stored run keeps its split."""
        train, valid = self.train_data, self.val_data
        if (
            options.split_version < 2
            or isinstance(train, Stream)
            or not isinstance(valid, Examples)
        ):
            return self
        if (unseen := without_copies(valid, train)) is not None:
            return dataclasses.replace(self, val_data=unseen)
        console.warn(
            "every validation example is in the training data, so the score is a training score, "
            "and chooses no best checkpoint"
        )
        return dataclasses.replace(self, scored_on="training")

    def model_callback(self, options: Any) -> ModelCallback:
        model = self.make_model
        callback = model if isinstance(model, ModelCallback) else ModelCallback(model)
        callback.follow(options)
        return callback
