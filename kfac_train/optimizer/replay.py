"""Replaying the plain step as a CUDA graph, which costs the host one launch."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor

from kfac_train.optimizer.guard import Screening
from kfac_train.optimizer.step import Inputs

Result = TypeVar("Result")


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(function: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Record the function's operations without running them. Each call of the result runs them."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a data loader's that pins memory, may go on using CUDA meanwhile.
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def _tensors_in(inputs: Inputs) -> list[Tensor]:
    return [tensor for tensor in (*inputs.gradients, *inputs[1:]) if tensor is not None]


class Replay:
    """A graph reads fixed addresses, so each step's inputs are copied into tensors of its own."""

    def __init__(self) -> None:
        self._key: object = None
        self._graph: Callable[[], Screening] | None = None
        self._inputs: list[Tensor] = []

    def run(self, step: Callable[[Inputs], Screening], inputs: Inputs, key: Hashable) -> Screening:
        """`key` stands for all else that the step's operations and their addresses depend on.

        A new kind of step runs eagerly once, which loads its kernels, and is captured if it comes
        again at once. So a model that leaves out other gradients in each step is never captured.
        """
        key = key, *(tensor is None for tensor in (*inputs.gradients, *inputs[1:]))
        if key != self._key:
            self._key, self._graph, self._inputs = key, None, []
            return step(inputs)
        if self._graph is None:
            own = [None if t is None else t.clone() for t in (*inputs.gradients, *inputs[1:])]
            count = len(inputs.gradients)
            static = Inputs(own[:count], *own[count:])  # type: ignore[arg-type]
            self._inputs = _tensors_in(static)
            self._graph = capture(lambda: step(static), inputs.controls.device)
        else:
            count = len(self._inputs) - sum(tensor is not None for tensor in inputs[1:])
            sources = _tensors_in(inputs)
            torch._foreach_copy_(self._inputs[:count], sources[:count])
            for target, source in zip(self._inputs[count:], sources[count:]):
                target.copy_(source)
        return self._graph()
