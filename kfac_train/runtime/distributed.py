"""The process group, and the harness's few collectives. All work without a group too."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from kfac_train.runtime.errors import DivergedError, Interrupted, UsageError

_Result = TypeVar("_Result")


def is_active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_active() else 0


def is_rank_zero() -> bool:
    """Whether this is rank 0, or will be once the process group is up."""
    return (rank() if is_active() else int(os.environ.get("RANK", 0))) == 0


def world_size() -> int:
    return dist.get_world_size() if is_active() else 1


def planned_world_size() -> int:
    """The same, or what it will be once the process group is up."""
    return world_size() if is_active() else int(os.environ.get("WORLD_SIZE", 1))


def choose_device(name: str) -> torch.device:
    """The device that `--device` names; plain "cuda" is this process's card."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name.partition(":")[0] == "mps":
        raise UsageError("Apple's MPS is not supported, as it has no float64; use --device cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(f"--device {name} is not available here; try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def tensor_float_32(wanted: bool) -> Iterator[None]:
    """For CUDA's float32 products. Convolutions use it by default, and keep their own switch."""
    matmul = torch.backends.cuda.matmul
    # `allow_tf32` sets torch's old switch and its new one, but cannot be read if they disagree.
    before = matmul.fp32_precision
    if (before == "tf32") == wanted:
        yield
        return
    matmul.allow_tf32 = wanted
    try:
        yield
    finally:
        matmul.allow_tf32 = not wanted
        matmul.fp32_precision = before


def join_slurm_tasks() -> None:
    """Make the tasks of `srun -n N` one job, by setting what torchrun would have."""
    env = os.environ
    # A batch script has SLURM_NTASKS too, but is no step, and is task 0.
    in_step = "SLURM_STEP_ID" in env or env.get("SLURM_PROCID", "0") != "0"
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1) if in_step else 1))
    if tasks == 1 or "WORLD_SIZE" in env or is_active():
        return
    if not {"MASTER_ADDR", "MASTER_PORT", "SLURM_PROCID"} <= env.keys():
        raise UsageError(
            f"srun started {tasks} tasks that would each train alone. To make them one job, export "
            "MASTER_ADDR and MASTER_PORT, or use torchrun. For separate runs, export WORLD_SIZE=1"
        )
    card = int(env.get("SLURM_LOCALID", 0)) % max(1, torch.cuda.device_count())
    env.update(WORLD_SIZE=str(tasks), RANK=env["SLURM_PROCID"], LOCAL_RANK=str(card))


@contextlib.contextmanager
def process_group(
    device: torch.device, backend: str | None, timeout_seconds: float
) -> Iterator[None]:
    """Join torchrun's other processes, unless there are none or the caller already has."""
    if is_active() or planned_world_size() == 1:
        yield
        return
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    if not dist.is_backend_available(backend) or (backend == "nccl" and device.type != "cuda"):
        raise UsageError(f"--dist-backend {backend} cannot run on {device} here; try gloo")
    timeout = timedelta(seconds=timeout_seconds)
    store, own_rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(_agree_on_prefix(store, own_rank, size, timeout_seconds), store)
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=size, timeout=timeout)
    try:
        yield
    except BaseException as error:
        # nccl's orderly end waits for the other ranks, which may be waiting for this one.
        orderly = isinstance(error, Interrupted)
        (dist.destroy_process_group if orderly else dist.distributed_c10d._abort_process_group)()
        raise
    else:
        dist.destroy_process_group()
    finally:
        # gloo's threads live while DDP holds the group, and need the GIL to free the last
        # collective's tensors. If Python is already exiting by then, they abort the process.
        time.sleep(0.2)


@contextlib.contextmanager
def at_least_one_rank(device: torch.device) -> Iterator[None]:
    """FSDP2 needs a process group even to run alone."""
    if is_active():
        yield
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _agree_on_prefix(store: dist.Store, own_rank: int, size: int, timeout_seconds: float) -> str:
    """A name that no earlier attempt of this job has used.

    torchrun keeps its store over restarts, with the dead workers' addresses in it. Its restart
    count cannot serve as the name, because nodes count separately.
    """
    token = uuid.uuid4().hex
    if own_rank > 0:
        store.set(f"hello/{own_rank}", token)
        prefix = store.get(f"answer/{token}").decode()
        store.add(f"joined/{prefix}", 1)
        return str(prefix)
    deadline = time.monotonic() + timeout_seconds
    while store.add(f"joined/{token}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise UsageError("not every rank started within --dist-timeout")
        for other in range(1, size):
            store.set(f"answer/{store.get(f'hello/{other}').decode()}", token)
        time.sleep(0.02)
    return token


def collective_device() -> torch.device:
    """The CPU, if the group has a backend for it. Its config reads like "cpu:gloo,cuda:nccl"."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """In place over all ranks, with no wait for the device."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


class HostVote:
    """Lets the ranks' hosts agree on something without waiting for their cards."""

    def __init__(self, timeout_seconds: float) -> None:
        self._group: Any = None
        if world_size() > 1 and collective_device().type != "cpu":
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))

    def any(self, wish: bool) -> bool:
        votes = np.array([wish], dtype=np.int32)
        if world_size() > 1:
            dist.all_reduce(torch.from_numpy(votes), group=self._group)
        return bool(votes[0])


def sum_over_ranks(numbers: Sequence[float | torch.Tensor]) -> list[float]:
    if world_size() == 1:
        return [float(number) for number in numbers]
    device = collective_device()
    vector = torch.stack([torch.as_tensor(n, dtype=torch.float64).to(device) for n in numbers])
    dist.all_reduce(vector)
    return vector.tolist()


def gather_json(value: Any, capacity: int = 4096) -> list[Any]:
    """Every rank's value, in one collective unless one of them outgrows `capacity` bytes."""
    if world_size() == 1:
        return [value]
    text = json.dumps(value).encode()
    message = len(text).to_bytes(8, "big") + text[:capacity].ljust(capacity)
    own = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(collective_device())
    everyone = [torch.empty_like(own) for _ in range(world_size())]
    dist.all_gather(everyone, own)
    messages = [tensor.cpu().numpy().tobytes() for tensor in everyone]
    longest = max(int.from_bytes(message[:8], "big") for message in messages)
    if longest > capacity:
        return gather_json(value, longest)
    return [json.loads(message[8:]) for message in messages]


def from_rank_zero(work: Callable[[], _Result]) -> _Result:
    """Run `work` on rank 0 alone, and give every rank its result or its complaint."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (UsageError, DivergedError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def as_on_rank_zero(tensor: torch.Tensor) -> torch.Tensor:
    """In place."""
    if world_size() > 1:
        dist.broadcast(tensor, src=0)
    return tensor


def broadcast_buffers(model: torch.nn.Module) -> None:
    """Give every rank the buffers of rank 0, which are the ones that get saved."""
    for buffer in model.buffers():
        as_on_rank_zero(buffer)
