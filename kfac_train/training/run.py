"""A run: what it is made of, and where it stands."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from kfac_train.criteria import CriterionsFactory
from kfac_train.runtime import distributed
from kfac_train.runtime.files import to_json
from kfac_train.training.guards import Health
from kfac_train.training.learner import Learner
from kfac_train.training.options import TrainingOptions
from kfac_train.training.plan import Plan
from kfac_train.training.records.progress import Progress
from kfac_train.training.task import Job, Task


@dataclass
class Run:
    options: TrainingOptions
    task: Task
    plan: Plan
    learner: Learner
    settings: dict[str, Any]
    fingerprints: dict[str, Any]
    progress: Progress = field(default_factory=Progress)
    health: Health = field(default_factory=Health)


def job_values(job: Job) -> dict[str, Any]:
    """Its options and its criterion's, as JSON holds them."""
    for_criterion = CriterionsFactory.lookup(job.criterion.name).typed_options(job.criterion)
    values = {
        field.name: getattr(job.options, field.name) for field in dataclasses.fields(job.options)
    }
    return dict(json.loads(to_json(values | dataclasses.asdict(for_criterion))))


def settings_to_save(job: Job, task: Task) -> dict[str, Any]:
    counts = {"world_size": distributed.world_size(), "examples": task.examples}
    return job_values(job) | dict(task.resolved) | counts
