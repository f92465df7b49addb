"""The process group, and the harness's few collectives. All work without a group too."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kfac_train.runtime.errors import DivergedError, UsageError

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


def choose_device(name: str) -> torch.device:
    """The device that `--device` names; plain "cuda" is this process's card."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(f"--device {name} is not available here; try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def process_group(
    device: torch.device, backend: str | None, timeout_seconds: float
) -> Iterator[None]:
    """Join torchrun's other processes, unless there are none or the caller already has."""
    if is_active() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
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
    finally:
        dist.destroy_process_group()
        # gloo's threads live while DDP holds the group, and need the GIL to free the last
        # collective's tensors. If Python is already exiting by then, they abort the process.
        time.sleep(0.2)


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
    if is_active() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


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


def broadcast_buffers(model: torch.nn.Module) -> None:
    """Give every rank the buffers of rank 0, which are the ones that get saved."""
    for buffer in model.buffers() if world_size() > 1 else ():
        dist.broadcast(buffer, src=0)
