"""A run: what it is made of, and where it stands."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from kfac_train.criteria import CriterionsFactory
from kfac_train.runtime import distributed
from kfac_train.runtime.files import to_json
from kfac_train.training.checkpoints.migrations import FORMAT_VERSION
from kfac_train.training.guards import Health
from kfac_train.training.learner import Learner
from kfac_train.training.options import TrainingOptions
from kfac_train.training.plan import Plan
from kfac_train.training.records.progress import RunProgress
from kfac_train.training.task import Job, Task


@dataclass
class TrainingRun:
    options: TrainingOptions
    task: Task
    plan: Plan
    learner: Learner
    settings: dict[str, Any]
    fingerprints: dict[str, Any]
    progress: RunProgress = field(default_factory=RunProgress)
    health: Health = field(default_factory=Health)

    def new_best(self) -> float | None:
        """This step's score, if it is the best so far. A test set never chooses a checkpoint."""
        chooses = self.task.scored_on == "validation"
        return self.progress.new_best(self.learner.criterion) if chooses else None


def job_values(job: Job) -> dict[str, Any]:
    """Its options and its criterion's, as JSON holds them."""
    for_criterion = CriterionsFactory.lookup(job.criterion.name).typed_options(job.criterion)
    values = {
        field.name: getattr(job.options, field.name) for field in dataclasses.fields(job.options)
    }
    return dict(json.loads(to_json(values | dataclasses.asdict(for_criterion))))


def settings_to_save(job: Job, task: Task) -> dict[str, Any]:
    """What the run uses, for config.json and for its checkpoints."""
    counts = {"world_size": distributed.world_size(), "examples": task.examples}
    used = job_values(job) | dict.fromkeys(job.options.unused) | dict(task.resolved)
    return {"format_version": FORMAT_VERSION} | used | counts
