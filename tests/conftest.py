import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    for name in ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def without_earlier_graphs():
    """Models of one class share the compiler's limit of graphs, which other tests would use up."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


@pytest.fixture
def as_on_a_card(monkeypatch):
    """Leave out the shortcuts that are for a CPU alone, because they read values on the host."""
    monkeypatch.setattr("kfac_train.curvature.batching.is_on_host", lambda t: False)
