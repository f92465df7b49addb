"""A model as a `torch.export` program, which needs only torch to run."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from kfac_train.runtime.errors import UsageError, first_line

FILE = "model.pt2"


def trace(model: nn.Module, example: Tensor, free_axes: Sequence[int]) -> ExportedProgram:
    """The program takes inputs like `example`, but of any size along `free_axes`."""
    shapes = (dict.fromkeys(free_axes, Dim.DYNAMIC),)
    problems = []
    # Plain tracing takes the most models, but only the strict kind can follow `len(x)`.
    for strict in (False, True):
        try:
            program = torch.export.export(model, (example,), dynamic_shapes=shapes, strict=strict)
            break
        except Exception as error:  # Tracing runs the user's model, which can raise anything.
            problems.append(first_line(error).rstrip("."))
    else:
        raise UsageError(
            f"torch.export cannot trace this model: {problems[0]}. Its forward pass must not "
            "branch on a tensor's values, or fix the size of the batch"
        )
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds this computer's paths and source lines.
    return program
