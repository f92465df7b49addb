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
    try:
        program = torch.export.export(model.eval(), (example,), dynamic_shapes=shapes)
    except Exception as error:  # Tracing runs the user's model, which can raise anything.
        raise UsageError(
            f"torch.export cannot trace this model: {first_line(error)}. Its forward pass must "
            "not branch on a tensor's values, or fix the size of the batch"
        ) from None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds this computer's paths and source lines.
    return program
