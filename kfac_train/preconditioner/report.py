"""What K-FAC does with each part of a model, and the memory that takes."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor, nn

from kfac_train.preconditioner.curvature.solver import decomposition_shapes
from kfac_train.preconditioner.layers.discovery import Coverage
from kfac_train.preconditioner.layers.layer import Layer
from kfac_train.preconditioner.settings import Method
from kfac_train.preconditioner.wrappers import plain_name

NEVER_CALLED = "has a gradient, but its forward was never seen"


@dataclass(frozen=True)
class LayerReport:
    name: str
    class_name: str
    weights: int
    preconditioned: bool
    treatment: str  # The factors' structure, or the reason it is left to the optimizer.


@dataclass(frozen=True)
class Report:
    """Print it for a table. Memory is this rank's, worked out from shapes before it is taken."""

    layers: list[LayerReport]
    covered_weights: int
    trainable_weights: int
    factor_bytes: int
    decomposition_bytes: int
    solver_retries: int
    solver_failures: int

    @property
    def covered_share(self) -> float:
        return self.covered_weights / max(1, self.trainable_weights)

    @property
    def memory_bytes(self) -> int:
        return self.factor_bytes + self.decomposition_bytes

    def summary(self) -> str:
        return (
            f"K-FAC covers {self.covered_share:.1%} of {self.trainable_weights:,} trainable "
            f"weights, with {self.memory_bytes / 1e6:,.1f} MB of memory"
        )

    def __str__(self) -> str:
        names = max(len(layer.name) for layer in self.layers)
        classes = max(len(layer.class_name) for layer in self.layers)
        lines = [
            f"{layer.name:{names}}  {layer.class_name:{classes}}  {layer.weights:>11,}  "
            f"{'K-FAC' if layer.preconditioned else 'left to the optimizer'}: {layer.treatment}"
            for layer in self.layers
        ]
        solver = f"Solver: {self.solver_retries} retries, {self.solver_failures} failures"
        return "\n".join([*lines, self.summary(), solver])


def memory_bytes(layer: Layer, method: Method) -> tuple[int, int]:
    """Bytes of a layer's factors, and of its decomposition."""
    factors = sum(math.prod(side.shape) for side in layer.sides)
    decomposition = sum(math.prod(shape) for shape in decomposition_shapes(layer, method))
    return factors * layer.dtype.itemsize, decomposition * layer.dtype.itemsize


def describe_layers(
    model: nn.Module, coverage: Coverage, optimized: Collection[Tensor], unseen: Collection[Layer]
) -> list[LayerReport]:
    """A row for each module's parameters that are treated alike. Each parameter counts once."""
    layer_of = {p: layer for layer in coverage.layers for p in layer.parameters}
    listed: set[Tensor] = set()
    rows = []
    for name, module in model.named_modules():
        weights: dict[tuple[bool, str], int] = defaultdict(int)
        for parameter in module.parameters(recurse=False):
            layer = layer_of.get(parameter)
            if not parameter.requires_grad:
                treatment = False, "frozen"
            elif parameter not in optimized:
                treatment = False, "not in the optimizer"
            elif layer is None or not (layer.weight.requires_grad and layer.weight in optimized):
                treatment = False, coverage.reasons.get(module, "not part of a covered matrix")
            elif layer in unseen:
                treatment = False, NEVER_CALLED
            else:
                treatment = True, _structure(layer, module)
            weights[treatment] += 0 if parameter in listed else parameter.numel()
            listed.add(parameter)
        rows += [
            LayerReport(plain_name(name), type(module).__name__, count, *treatment)
            for treatment, count in weights.items()
        ]
    return rows


def _structure(layer: Layer, module: nn.Module) -> str:
    text = f"inputs {layer.input_side}, outputs {layer.output_side}"
    if layer.input_side.groups > 1:
        text += f", in each of {layer.input_side.groups} groups"
    if layer.kind.module is not module:
        return f"shared with {layer.name}; {text}"
    if isinstance(module, nn.MultiheadAttention):
        return f"query, key and value apart; {text}"
    return text
