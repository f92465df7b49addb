"""How a job's ranks come together, and how they leave."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from processes import ROOT, free_port, python
from toys import fit

from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError

# Forking saves importing torch for each job. A slow hand-over of the GIL widens the race.
JOBS = """
import os, sys, torch
from kfac_train.runtime import distributed
from processes import free_port

for _ in range(8):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE="2")
    for rank in "01":
        if not os.fork():
            os.environ["RANK"] = rank
            sys.setswitchinterval(0.05)
            with distributed.process_group(torch.device("cpu"), None, 60):
                held = torch.distributed.group.WORLD
                distributed.sum_over_ranks([distributed.from_rank_zero(lambda: 1.0)])
            sys.exit()
    print(os.wait()[1], os.wait()[1], flush=True)
"""
FAILING = """
import os, sys, torch
from kfac_train.runtime import distributed

os.environ["RANK"] = "0" if os.fork() else "1"
if os.environ["RANK"] == "0":
    torch.distributed.destroy_process_group = lambda: sys.exit("waited")
with distributed.process_group(torch.device("cpu"), None, 60):
    1 / distributed.rank()
    distributed.sum_over_ranks([1])
"""


def test_gloos_threads_do_not_abort_the_exit():
    statuses, _ = python("-c", JOBS, OMP_NUM_THREADS="1")
    assert statuses.split() == ["0"] * 16


def test_a_failing_rank_does_not_wait_for_an_orderly_end():
    """nccl's `destroy_process_group` waits for the other ranks. Here it is made to."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    _, errors = python("-c", FAILING, status=1, **job)
    assert "ZeroDivisionError" in errors and "waited" not in errors


@pytest.mark.parametrize(
    ("config", "kind"), [("cpu:gloo,cuda:nccl", "cpu"), ("cuda:nccl", "cuda"), ("cpu:gloo", "cpu")]
)
def test_collectives_use_a_device_that_the_group_has_a_backend_for(config, kind, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: config)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert distributed.collective_device().type == kind


def test_the_tasks_of_srun_are_one_job_or_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"})
    distributed.join_slurm_tasks()  # A batch script's own process.
    assert distributed.planned_world_size() == 1
    os.environ.update(SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="3")
    with pytest.raises(UsageError, match="4 tasks.*MASTER_ADDR.*torchrun"):
        fit()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    distributed.join_slurm_tasks()
    assert (os.environ["RANK"], distributed.planned_world_size()) == ("3", 4)


def test_the_slurm_example_requeues_only_its_own_task_of_an_array(tmp_path):
    commands = {
        "srun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT $*" >> calls; sleep 0.3; kill -USR1 $PPID',
        "scancel": 'echo "scancel $*" >> calls',
        "scontrol": 'echo "scontrol $*" >> calls; echo node',
    }
    commands["srun"] += "; sleep 0.3"
    for name, body in commands.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    job = {"JOB_ID": 70, "ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 3, "NNODES": 2, "JOB_NODELIST": "n"}
    environment = {f"SLURM_{name}": str(v) for name, v in (job | {"CPUS_PER_TASK": 8}).items()}
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    subprocess.run(["bash", ROOT / "examples/slurm.sbatch"], env=environment, timeout=60)
    _, launch, *rest = Path("calls").read_text().splitlines()
    assert launch.startswith("270 --cpus-per-task 8 torchrun")
    assert rest == ["scancel --signal=TERM 70_3", "scontrol requeue 70_3"]
