"""Walks a model to find its weight matrices, and decides how each one gets its samples."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from kfac_train.curvature.layers import kinds
from kfac_train.curvature.layers.attention import PROJECTIONS, InProjection, has_stock_forward
from kfac_train.curvature.layers.fused import parents_in, piece_sizes
from kfac_train.curvature.layers.kinds import (
    BareWeight,
    Embedding,
    EmbeddingBag,
    LayerKind,
    find_kind,
)
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.wrappers import class_names, plain_name

RECURRENT = "recurrent layer"


@dataclass
class Coverage:
    """A model's layers, and where their samples come from."""

    layers: list[Layer] = field(default_factory=list)
    # These modules' inputs and outputs are the samples. A fused weight has several layers.
    called: dict[nn.Module, list[Layer]] = field(default_factory=dict)
    # The query, key, value and output projections, with `None` for any that is not covered.
    attentions: dict[nn.MultiheadAttention, list[Layer | None]] = field(default_factory=dict)
    # These layers get samples only if a watched function call uses their weight.
    found_by_use: set[Layer] = field(default_factory=set)
    # For each other module, the reason why its calls give no samples.
    reasons: dict[nn.Module, str] = field(default_factory=dict)
    skipped: set[nn.Module] = field(default_factory=set)


def discover(
    model: nn.Module, skip_layers: Iterable[str], *, join_bias: bool, split_fused: bool
) -> Coverage:
    """Find every matrix of an unwrapped model, from shapes and classes alone.

    With `join_bias`, a bias becomes the last column of its layer's matrix. With `split_fused`, a
    fused projection such as query, key and value becomes one layer for each part.
    """
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("The model has lazy layers. Run one forward pass before attaching K-FAC.")
    return _ModelWalk(model, skip_layers, join_bias, split_fused).coverage


class _ModelWalk:
    def __init__(
        self, model: nn.Module, skip_layers: Iterable[str], join_bias: bool, split_fused: bool
    ) -> None:
        self.names = {module: plain_name(name) for name, module in model.named_modules()}
        self.parents = parents_in(model)
        self.join_bias, self.split_fused = join_bias, split_fused
        reasons = _skipped(self.names, skip_layers)
        self.coverage = Coverage(reasons=reasons, skipped=set(reasons))
        self.owners: dict[Tensor, list[Layer]] = {}
        self.out_projections: dict[nn.Module, nn.MultiheadAttention] = {}
        # Embeddings come last, so that a tied head, whose gradient is dense, owns the weight.
        modules = [module for module in self.names if module not in self.coverage.skipped]
        modules.sort(key=lambda module: isinstance(module, nn.Embedding | nn.EmbeddingBag))
        for module in modules:
            if reason := _why_unsupported(module):
                reasons[module] = reason
            elif isinstance(module, nn.MultiheadAttention):
                self._add_attention(module)
            else:
                self._add_called(module)
        for module in modules:
            self._add_remaining(module)

    def _add(self, name: str, kind: LayerKind, weight_name: str | None = None) -> list[Layer]:
        if kind.bias is not None and not (self.join_bias and self._bias_can_join(kind)):
            kind.bias = None
        layers = [whole := Layer(name, kind)]
        if self.split_fused and weight_name and not whole.is_embedding:
            owner = self.parents.get(kind.module, kind.module)
            sizes = piece_sizes(weight_name, kind.module, owner, whole.outputs, whole.inputs)
            if len(sizes) > 1:
                ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
                layers = [Layer(f"{name}[{i}]", kind, slice(*pair)) for i, pair in enumerate(ends)]
        self.coverage.layers += layers
        return layers

    def _own(self, layers: list[Layer]) -> None:
        self.owners.update(dict.fromkeys(layers[0].parameters, layers))

    def _bias_can_join(self, kind: LayerKind) -> bool:
        if not isinstance(kind.bias, nn.Parameter) or kind.bias in self.owners:
            return False
        return kind.bias.requires_grad or not kind.weight.requires_grad

    def _add_attention(self, module: nn.MultiheadAttention) -> None:
        projections = [InProjection(module, position) for position in range(len(PROJECTIONS))]
        slots: list[Layer | None] = [None] * (len(PROJECTIONS) + 1)
        self.coverage.attentions[module] = slots
        self.out_projections[module.out_proj] = module
        if not any(kind.weight in self.owners for kind in projections):
            slots[:-1] = self._add_projections(module, projections)

    def _add_projections(self, module: nn.Module, projections: list[InProjection]) -> list[Layer]:
        names = [f"{self.names[module]}.{projection}".lstrip(".") for projection in PROJECTIONS]
        layers = [self._add(name, kind)[0] for name, kind in zip(names, projections)]
        for layer in layers:
            self._own([layer])
        return layers

    def _add_called(self, module: nn.Module) -> None:
        found = find_kind(module)
        assert found is not None
        name, kind = self.names[module], found[1](module)
        layers = self.owners.get(kind.weight)
        if layers is None:
            layers = self._add(name, kind, f"{name}.weight")
            self._own(layers)
        elif not _can_pool(kind, layers[0].kind):
            self.coverage.reasons[module] = f"its weight is preconditioned as {layers[0].name!r}"
            return
        if module in self.out_projections:
            self.coverage.attentions[self.out_projections[module]][-1] = layers[0]
        else:
            self.coverage.called[module] = layers

    def _add_remaining(self, module: nn.Module) -> None:
        prefix = self.names[module]
        for name, kind in _matrices(module):
            if kind.weight not in self.owners:
                name = f"{prefix}.{name}".lstrip(".")
                layers = self._add(name.removesuffix(".weight"), kind, name)
                self._own(layers)
                self.coverage.found_by_use.update(layers)


def _matrices(module: nn.Module) -> Iterator[tuple[str, LayerKind]]:
    """Yield the module's own matrices, and the originals of a parametrised weight, by name."""
    found = find_kind(module)
    parameters = dict(module.named_parameters(recurse=False))
    if found and "weight" in (parametrisations := getattr(module, "parametrizations", ())):
        originals = parametrisations["weight"].named_parameters(recurse=False)  # type: ignore[call-overload]
        parameters |= {f"weight_{name}": parameter for name, parameter in originals}
    for name, weight in parameters.items():
        is_weight = bool(found) and name.split("_")[0] == "weight" and _fits(module, weight)
        if not weight.is_floating_point() or weight.numel() == 0:
            continue
        if sum(size > 1 for size in weight.shape) < 2 and not (is_weight and name == "weight"):
            continue
        kind: LayerKind = BareWeight(module, weight)
        if found and is_weight and found[1].__module__ == kinds.__name__:
            # The constructor would read the parametrised weight, which can have side effects.
            kind.__class__ = found[1]
        yield name, kind


def _fits(module: nn.Module, weight: Tensor) -> bool:
    """Whether the parameter has the shape that the module's kind expects of a weight."""
    if isinstance(module, nn.modules.conv._ConvNd):
        return weight.shape[2:] == tuple(module.kernel_size) and len(weight) % module.groups == 0
    return weight.ndim == 2


def _skipped(modules: dict[nn.Module, str], patterns: Iterable[str]) -> dict[nn.Module, str]:
    """The modules whose name or class name matches a pattern, and their submodules."""
    reasons = {}
    for pattern in patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            message = f"The skip_layers pattern {pattern!r} is not a regular expression: {error}"
            raise ValueError(message) from None
        matches = [m for m, name in modules.items() if search(name) or search(type(m).__name__)]
        if not matches:
            warnings.warn(f"The skip_layers pattern {pattern!r} matches no layer.", stacklevel=2)
        for match in matches:
            reasons.update(dict.fromkeys(match.modules(), f"matches skip_layers {pattern!r}"))
    return reasons


def _why_unsupported(module: nn.Module) -> str | None:
    """The reason why this module's calls cannot give samples for its weight, if there is one."""
    if isinstance(module, nn.MultiheadAttention):
        if not has_stock_forward(module):
            return "attention with a forward of its own"
        weights = [InProjection(module, position).weight for position in range(len(PROJECTIONS))]
    elif found := find_kind(module):
        base, kind = found
        if type(module).forward is not base.forward:
            return f"overrides the forward of {base.__name__}"
        # A parametrisation can have side effects when its weight is read.
        if hasattr(module, "parametrizations"):
            return "re-parametrised weight"
        weights = [kind(module).weight]
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return RECURRENT
    elif any("Norm" in name for name in class_names(module)):
        return "normalisation layer"
    elif "ParametrizationList" in class_names(module):
        return "re-parametrised weight"
    else:
        return f"no layer kind for {type(module).__name__}"
    for weight in weights:
        if not isinstance(weight, nn.Parameter):
            return "re-parametrised weight"
        if not weight.is_floating_point() or weight.numel() == 0:
            return "empty, complex or quantised weight"
    return None


def _can_pool(kind: LayerKind, owner: LayerKind) -> bool:
    """Whether two modules that share a weight apply it alike, so their samples can be pooled."""
    if type(kind) is not type(owner):
        return False
    if isinstance(kind, Embedding):  # A bag's lookups carry its own mode and padding.
        return isinstance(kind, EmbeddingBag) or kind.module.padding_idx == owner.module.padding_idx
    return bool(kind.module.extra_repr() == owner.module.extra_repr())
