"""Replaying functions of tensors as CUDA graphs, each of which costs the host one launch."""

import contextlib
import gc
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
Arguments = Sequence[Any]
CALLS_BEFORE_REPLACING = 20
# Unless graphs are asked for, what they keep may take this share of the GPU's memory.
MEMORY_SHARE = 1 / 32

_one_capture_at_a_time = threading.Lock()
# For each stream that replays graphs: the stream that captures them, and the first graph of all.
_capturers: dict[Any, tuple[Any, Any]] = {}


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def suits_graphs(device: torch.device, kept_bytes: int) -> bool:
    """Whether they are used without being asked for.

    A wait for the GPU spoils a capture. ROCm's solvers and MAGMA wait, and so may one of several
    training threads. An optimizer that steps in autograd's thread is there to keep no gradients.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    is_magma = torch.backends.cuda.preferred_linalg_library() == torch._C._LinalgBackend.Magma
    if device.type != "cuda" or torch.version.hip or is_magma:
        return False
    return bool(kept_bytes <= MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)


class Graph(NamedTuple):
    # Each call runs the operations, and returns the same tensors with new values.
    play: Callable[[], Any]
    # The memory of its temporaries, which graphs that never run at once may share.
    pool: Any


@contextlib.contextmanager
def _capturing(pool: Any) -> Iterator[Any]:
    """Unlike `torch.cuda.graph`, it neither waits for the GPU nor empties the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    # Older torch lets no other thread draw from a generator that a capture has begun with, nor any
    # thread after a capture has failed. We draw nothing, so the capture is given a copy.
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    users_state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        # Other threads, such as a data loader's that pins memory, may go on using CUDA meanwhile.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    finally:
        generator.graphsafe_set_state(users_state)
    try:
        yield graph
    finally:
        graph.capture_end()


def capture(function: Callable[[], object], device: torch.device, pool: Any) -> Graph:
    """Record the function's operations without running them.

    cuBLAS keeps a workspace for each stream, which every graph of that stream points to. torch
    frees it when any of them is dropped, or when it compiles graphs of its own (pytorch#193402). So
    a small product comes first, which puts the workspace in a pool that is never given back.
    """
    current = torch.cuda.current_stream(device)
    with _one_capture_at_a_time, torch.cuda.device(device), contextlib.ExitStack() as cleanup:
        if gc.isenabled():  # It could drop another graph meanwhile.
            gc.disable()
            cleanup.callback(gc.enable)
        # Other code seldom takes the streams of this priority.
        stream, first = _capturers.get(current) or (torch.cuda.Stream(priority=-1), None)
        small = torch.ones(2, 8, 8, dtype=torch.float32, device=device)
        small.bmm(small)
        stream.wait_stream(current)
        cleanup.callback(current.wait_stream, stream)
        with torch.cuda.stream(stream):
            with _capturing(first and first.pool()) as with_workspace:
                small.bmm(small)
            _capturers.setdefault(current, (stream, with_workspace))
            with _capturing(pool) as graph:
                result = function()

    def play() -> object:
        graph.replay()
        return result

    return Graph(play, graph.pool())


class _Recording(NamedTuple):
    key: Hashable
    graph: Graph
    # For each type, the places of its tensors among the arguments, and the graph's copies of them.
    copies: list[tuple[list[int], list[Tensor]]]


class Replay:
    """One graph for each kind of call. A result is valid only until the next call of any kind.

    A graph reads fixed addresses, so each call's tensors are copied. The kinds share the copies of
    arguments that stand in the same place, such as the gradients.
    """

    def __init__(self) -> None:
        self._recordings: dict[str, _Recording] = {}
        # For each kind, the key of the latest calls in a row, and how many they have been.
        self._streaks: dict[str, tuple[Hashable, int]] = {}
        self._copies: dict[int, Tensor] = {}
        self._has_failed = False

    def run(
        self,
        kind: str,
        function: Callable[[Arguments], Result],
        arguments: Arguments,
        key: Hashable,
        device: torch.device,
    ) -> Result:
        """`key` stands for all else that the function's operations and their addresses depend on.

        A first call runs eagerly, which also loads its kernels. A capture costs as much as a few
        eager calls, so another key takes a graph's place only after many calls in a row.
        """
        if self._has_failed or torch.is_inference_mode_enabled():
            return function(arguments)
        forms = [(own.dtype, own.shape) if isinstance(own, Tensor) else own for own in arguments]
        key = key, device.type == "cuda" and torch.cuda.current_stream(device), *forms
        last, count = self._streaks.get(kind, (None, 0))
        self._streaks[kind] = key, (count := count + 1 if key == last else 1)
        if kind not in self._recordings or self._recordings[kind].key != key:
            if count <= (CALLS_BEFORE_REPLACING if kind in self._recordings else 1):
                return function(arguments)
            self._recordings.pop(kind, None)  # Its memory is freed first.
            if not self._record(kind, function, arguments, key, device):
                return function(arguments)
        recording = self._recordings[kind]
        for places, copies in recording.copies:
            torch._foreach_copy_(copies, [arguments[place] for place in places])
        return recording.graph.play()  # type: ignore[no-any-return]

    def _record(
        self,
        kind: str,
        function: Callable[[Arguments], object],
        arguments: Arguments,
        key: Hashable,
        device: torch.device,
    ) -> bool:
        """A capture runs nothing, so one that fails has changed nothing."""
        pool = next((own.graph.pool for own in self._recordings.values()), None)
        try:
            fixed = [self._copy_of(place, own, device) for place, own in enumerate(arguments)]
            graph = capture(lambda: function(fixed), device, pool)
        except RuntimeError as error:
            self._has_failed, self._recordings, self._copies = True, {}, {}
            warnings.warn(
                "KFACOptimizer could not capture a CUDA graph, so it takes the same steps without "
                f"one. cuda_graph=False turns this message off. The cause was: {error}",
                stacklevel=1,
            )
            return False
        by_type = defaultdict(list)
        for place, own in enumerate(fixed):
            if isinstance(own, Tensor):
                by_type[own.dtype].append(place)
        copies = [(places, [fixed[place] for place in places]) for places in by_type.values()]
        self._recordings[kind] = _Recording(key, graph, copies)
        return True

    def _copy_of(self, place: int, argument: Any, device: torch.device) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        known = self._copies.get(place)
        if known is None or (known.dtype, known.shape) != (argument.dtype, argument.shape):
            self._copies[place] = torch.empty_like(argument, device=device)
        return self._copies[place]
