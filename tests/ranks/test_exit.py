"""A finished job exits cleanly, though something still holds its process group."""

from processes import python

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


def test_gloos_threads_do_not_abort_the_exit():
    statuses, _ = python("-c", JOBS, OMP_NUM_THREADS="1")
    assert statuses.split() == ["0"] * 16
