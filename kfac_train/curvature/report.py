"""What K-FAC does with each part of a model, and the memory that takes."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from kfac_train.curvature.layers.attention import InProjection
from kfac_train.curvature.layers.discovery import Coverage
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.wrappers import plain_name


@dataclass(frozen=True)
class LayerReport:
    name: str
    class_name: str
    weights: int
    preconditioned: bool
    treatment: str  # The factors' structure, or the reason it is left to the optimizer.
    has_rows: bool = False  # Whether its factors come from samples that hooks gathered.


@dataclass(frozen=True, kw_only=True)
class Report:
    """Print it for a table. Memory is this rank's, and is known from shapes before it is taken."""

    layers: list[LayerReport]
    covered_weights: int
    trainable_weights: int
    factor_bytes: int
    decomposition_bytes: int = 0
    solver_retries: int = 0
    solver_failures: int = 0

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

    def table(self, describe: Callable[[LayerReport], str]) -> list[str]:
        names = max((len(layer.name) for layer in self.layers), default=0)
        classes = max((len(layer.class_name) for layer in self.layers), default=0)
        return [
            f"{x.name:{names}}  {x.class_name:{classes}}  {x.weights:>11,}  {describe(x)}"
            for x in self.layers
        ]

    def __str__(self) -> str:
        lines = self.table(
            lambda x: f"{'K-FAC' if x.preconditioned else 'left to the optimizer'}: {x.treatment}"
        )
        solver = f"Solver: {self.solver_retries} retries, {self.solver_failures} failures"
        return "\n".join([*lines, self.summary(), solver])


class Treatment(NamedTuple):
    preconditioned: bool
    text: str
    has_rows: bool = False


def describe_layers(
    model: nn.Module,
    coverage: Coverage,
    optimized: Collection[Tensor],
    treatment_of: Callable[[Layer], Treatment],
    other_rule: str = "",
) -> list[LayerReport]:
    """Give a line to each module's parameters that are treated alike. Each counts once."""
    layer_of = {p: layer for layer in reversed(coverage.layers) for p in layer.parameters}
    listed: set[Tensor] = set()
    lines = []
    for name, module in model.named_modules():
        weights: dict[Treatment, int] = defaultdict(int)
        for parameter in module.parameters(recurse=False):
            layer = layer_of.get(parameter)
            if not parameter.requires_grad:
                treatment = Treatment(False, "frozen")
            elif parameter not in optimized:
                treatment = Treatment(False, "not in the optimizer")
            elif layer is None or not (layer.weight.requires_grad and layer.weight in optimized):
                reason = coverage.reasons.get(module, "not part of a covered matrix")
                treatment = Treatment(False, other_rule + reason)
            else:
                treatment = treatment_of(layer)
                if treatment.preconditioned:
                    treatment = treatment._replace(text=_role(layer, module) + treatment.text)
            weights[treatment] += 0 if parameter in listed else parameter.numel()
            listed.add(parameter)
        lines += [
            LayerReport(plain_name(name), type(module).__name__, count, *treatment)
            for treatment, count in weights.items()
        ]
    return lines


def _role(layer: Layer, module: nn.Module) -> str:
    if module not in layer.kind.module.modules():
        return f"shared with {layer.name}; "
    if isinstance(layer.kind, InProjection):
        return "query, key and value apart; "
    return "piece by piece; " if layer.piece else ""
