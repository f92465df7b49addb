"""Real gloo ranks made by forking, which saves each of them the import of torch."""

import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch.distributed as dist
from processes import free_port


def on_ranks(ranks, work, *args):
    """Call it only in a process that has run no backward pass. One rank's failure ends all."""
    port = str(free_port())

    def rank(number):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        os.environ.update(RANK=str(number), WORLD_SIZE=str(ranks))
        os.environ.update(LOCAL_RANK=str(number), LOCAL_WORLD_SIZE=str(ranks))
        status = 0
        try:
            dist.init_process_group("gloo", timeout=timedelta(seconds=120))
            work(*args)
            dist.barrier()
        except BaseException:
            status = 1
            traceback.print_exc()
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(status)

    fork = multiprocessing.get_context("fork")
    running = processes = [fork.Process(target=rank, args=(n,)) for n in range(ranks)]
    for process in processes:
        process.start()
    while running and not any(process.exitcode for process in processes):
        wait([process.sentinel for process in running])
        running = [process for process in running if process.is_alive()]
    for process in running:
        process.kill()
    assert not any(process.exitcode for process in processes), f"{work.__name__} failed"
