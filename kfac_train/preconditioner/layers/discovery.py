"""Walking a model to decide what is preconditioned, and why the rest is not."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn

from kfac_train.preconditioner.layers.attention import PROJECTIONS, InProjection, has_stock_forward
from kfac_train.preconditioner.layers.kinds import Embedding, LayerKind, find_kind
from kfac_train.preconditioner.layers.layer import Layer
from kfac_train.preconditioner.wrappers import class_names, plain_name, unwrap, wrapper_chain


@dataclass
class Coverage:
    """Where each layer's rows come from, and the reasons for modules that have no layer."""

    layers: list[Layer] = field(default_factory=list)
    called: list[tuple[nn.Module, Layer]] = field(default_factory=list)
    # Query, key, value and output projection, each if it is covered.
    attentions: dict[nn.MultiheadAttention, list[Layer | None]] = field(default_factory=dict)
    reasons: dict[nn.Module, str] = field(default_factory=dict)


def discover(model: nn.Module, skip_layers: Iterable[str], max_factor_dim: int) -> Coverage:
    _refuse_unsupported(model)
    modules = {module: plain_name(name) for name, module in unwrap(model).named_modules()}
    coverage = Coverage(reasons=_skipped(modules, skip_layers))
    owners: dict[Tensor, Layer] = {}
    out_projections: dict[nn.Module, nn.MultiheadAttention] = {}

    def add(name: str, kind: LayerKind) -> Layer:
        if kind.bias is not None and not _bias_can_join(kind, owners):
            kind.bias = None
        layer = Layer(name, kind, max_factor_dim)
        coverage.layers.append(layer)
        return layer

    def own(layers: Iterable[Layer]) -> None:
        owners.update({parameter: layer for layer in layers for parameter in layer.parameters})

    # Embeddings come last, so that a tied head, whose gradient is dense, owns the shared weight.
    for module in sorted(modules, key=lambda module: isinstance(module, nn.Embedding)):
        name = modules[module]
        if module in coverage.reasons:
            continue
        if reason := _obstacle(module):
            coverage.reasons[module] = reason
        elif isinstance(module, nn.MultiheadAttention):
            kinds = [InProjection(module, position) for position in range(len(PROJECTIONS))]
            coverage.attentions[module] = [None] * (len(PROJECTIONS) + 1)
            out_projections[module.out_proj] = module
            if not any(kind.weight in owners for kind in kinds):
                layers = [add(f"{name}.{p}".lstrip("."), k) for p, k in zip(PROJECTIONS, kinds)]
                coverage.attentions[module][: len(layers)] = layers
                own(layers)
        elif found := find_kind(module):
            kind = found[1](module)
            layer = owners.get(kind.weight)
            if layer is None:
                layer = add(name, kind)
                own([layer])
            elif not _can_pool(kind, layer.kind):
                coverage.reasons[module] = f"its weight is preconditioned as {layer.name!r}"
                continue
            if module in out_projections:
                coverage.attentions[out_projections[module]][-1] = layer
            else:
                coverage.called.append((module, layer))
    if not coverage.layers:
        reasons = sorted({why for m, why in coverage.reasons.items() if m._parameters})
        raise ValueError(
            "the model has no supported layer for K-FAC to precondition (linear, convolution, "
            f"embedding or attention). Found: {'; '.join(reasons) or 'no parameters'}"
        )
    return coverage


def _refuse_unsupported(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    sharded = {"FullyShardedDataParallel", "FSDPModule", "DTensor"}
    if any(sharded & set(class_names(part)) for part in (*model.modules(), *model.parameters())):
        raise ValueError("K-FAC does not support FSDP-sharded models: use DistributedDataParallel")
    if any(isinstance(w, nn.DataParallel) and len(w.device_ids) > 1 for w in wrapper_chain(model)):
        raise ValueError("K-FAC does not support nn.DataParallel: use DistributedDataParallel")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("the model has lazy layers: run one forward pass before attaching K-FAC")


def _skipped(modules: dict[nn.Module, str], patterns: Iterable[str]) -> dict[nn.Module, str]:
    """The modules that match a pattern by name or class name, with all that is inside them."""
    reasons = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise ValueError(f"skip_layers {pattern!r} is no regular expression: {error}") from None
        matches = [m for m, name in modules.items() if search(name) or search(type(m).__name__)]
        if not matches:
            warnings.warn(f"skip_layers pattern {pattern!r} matches no layer", stacklevel=4)
        for match in matches:
            reasons.update(dict.fromkeys(match.modules(), f"matches skip_layers {pattern!r}"))
    return reasons


def _obstacle(module: nn.Module) -> str | None:
    """Why this module's own parameters cannot be preconditioned, if so."""
    if isinstance(module, nn.MultiheadAttention):
        if not has_stock_forward(module):
            return "attention with a forward of its own"
        weights = [InProjection(module, position).weight for position in range(len(PROJECTIONS))]
    elif found := find_kind(module):
        base, kind = found
        if type(module).forward is not base.forward:
            return f"overrides the forward of {base.__name__}; see register_layer_kind"
        # A parametrisation can have side effects when its weight is read.
        if hasattr(module, "parametrizations"):
            return "re-parametrised weight"
        weights = [kind(module).weight]
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "recurrent layer"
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


def _bias_can_join(kind: LayerKind, owners: dict[Tensor, Layer]) -> bool:
    if not isinstance(kind.bias, nn.Parameter) or kind.bias in owners:
        return False
    return kind.bias.requires_grad or not kind.weight.requires_grad


def _can_pool(kind: LayerKind, owner: LayerKind) -> bool:
    """Whether a second module on the same weight is just a second call of the first."""
    if type(kind) is not type(owner):
        return False
    if isinstance(kind, Embedding):
        return bool(kind.module.padding_idx == owner.module.padding_idx)
    return bool(kind.module.extra_repr() == owner.module.extra_repr())
