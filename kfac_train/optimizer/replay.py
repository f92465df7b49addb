"""Replaying the plain step as a CUDA graph, which costs the host one launch."""

import gc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from kfac_train.optimizer.guard import Screening
from kfac_train.optimizer.step import Inputs

Result = TypeVar("Result")
STEPS_BEFORE_REPLACING = 20


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(function: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Record the function's operations without running them. Each call of the result runs them."""
    gc.collect()  # Freeing a dropped optimizer's graph during the capture would spoil it.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    # Other threads, such as a data loader's that pins memory, may go on using CUDA meanwhile.
    capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with torch.cuda.device(device), capturing:
        result = function()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def _copy(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    pairs = [(t, s) for t, s in zip(targets, sources) if t is not None and s is not None]
    torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _clones(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else tensor.clone() for tensor in tensors]


class Replay:
    """A graph reads fixed addresses, so each step's inputs are copied into tensors of its own."""

    def __init__(self) -> None:
        # What the graph is for, and what the latest steps in a row have been, and how many.
        self._key: object = None
        self._streak: tuple[object, int] = None, 0
        self._graph: tuple[Callable[[], Screening], Inputs] | None = None

    def run(self, step: Callable[[Inputs], Screening], inputs: Inputs, key: Hashable) -> Screening:
        """`key` stands for all else that the step's operations and their addresses depend on.

        A step of another kind than the graph's runs eagerly, which also loads its kernels. A
        capture waits for the GPU, so that kind takes the graph's place only after many in a row.
        """
        gradients, *numbers = inputs
        key = key, *(tensor is None for tensor in (*gradients, *numbers))
        self._streak = key, self._streak[1] + 1 if key == self._streak[0] else 1
        if self._graph and key == self._key:
            replay, static = self._graph
            _copy(static.gradients, gradients)
            _copy(static[1:], numbers)
            return replay()
        if self._streak[1] <= (STEPS_BEFORE_REPLACING if self._graph else 1):
            return step(inputs)
        self._graph = None  # Its memory is freed first.
        static = Inputs(_clones(gradients), *_clones(numbers))
        replay = capture(lambda: step(static), inputs.controls.device)
        self._key, self._graph = key, (replay, static)
        return replay()
