"""`KFACOptimizer`'s state for layers of one shape and one parameter group."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from kfac_train.curvature.capture.statistics import Statistics
from kfac_train.curvature.diagnostics import measure_layer
from kfac_train.curvature.factors import Factors
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.stacks import gather, stacked_sums
from kfac_train.optimizer.roots import inverse_fourth_root, rounds_for
from kfac_train.optimizer.whitening import (
    advance_momentum,
    are_active,
    blend_factors,
)

# Of A and of G, as multiples of the mean eigenvalue. G is the noisier, and helps less.
DAMPINGS = (0.3, 1.0)


def state_shapes(layer: Layer, curvature: bool) -> dict[str, tuple[int, ...]]:
    """The tensors that a layer keeps. An embedding's neurons are its tokens."""
    rows = (1, layer.inputs) if layer.is_embedding else (layer.outputs, 1)
    shapes: dict[str, tuple[int, ...]] = {
        "momentum": (layer.groups, layer.outputs, layer.inputs),
        "row_moments": (layer.groups, *rows),
    }
    for name, side in zip(("input", "output"), layer.sides if curvature else ()):
        shapes[f"{name}_factor"] = shapes[f"{name}_root"] = side.shape
    return shapes


class MomentStack:
    """Allocated once and changed in place. The optimizer's state holds views of it."""

    def __init__(self, layers: list[Layer], group_index: int, curvature: bool) -> None:
        self.layers, self.group_index = layers, group_index
        first = layers[0]
        self.sides, self.groups = first.sides, first.groups
        self.dtype, self.device = first.dtype, first.weight.device
        self.tensors = {
            name: torch.zeros(len(layers) * groups, *rest, dtype=self.dtype, device=self.device)
            for name, (groups, *rest) in state_shapes(first, curvature).items()
        }
        self.factors, self.roots = self._pair("factor"), self._pair("root")
        for root in self.roots or ():
            root.diagonal(dim1=-2, dim2=-1).fill_(1)

    def _pair(self, what: str) -> Factors | None:
        if f"input_{what}" not in self.tensors:
            return None
        return Factors(self.tensors[f"input_{what}"], self.tensors[f"output_{what}"])

    def _product_dtype(self, in_bfloat16: bool) -> torch.dtype:
        is_low = self.layers[0].weight.dtype == torch.bfloat16
        is_low |= in_bfloat16 and self.dtype == torch.float32
        return torch.bfloat16 if is_low else self.dtype

    def part(self, tensor: Tensor, position: int) -> Tensor:
        return tensor[position * self.groups : (position + 1) * self.groups]

    def views(self, by_weight: Mapping[Tensor, Tensor]) -> list[Tensor | None]:
        """Each layer's part of the tensor that is given for its weight, if one is."""
        return [x.view(by_weight[x.weight]) if x.weight in by_weight else None for x in self.layers]

    def read(self, views: Sequence[Tensor | None]) -> Tensor:
        """The layers' gradients as (groups, outputs, inputs)."""
        return gather(views, self.dtype).reshape(self.tensors["momentum"].shape).contiguous()

    def refresh(
        self,
        statistics: Sequence[Statistics],
        gradients: Tensor,
        is_finite: Tensor,
        decay: float,
        in_bfloat16: bool,
    ) -> None:
        assert self.factors and self.roots
        inputs, outputs, _ = stacked_sums(statistics)
        active = are_active(gradients, is_finite)
        sums = Factors(inputs, outputs)
        blend_factors(self.sides, self.factors, sums, gradients, active, decay)
        for side, factor, root, damping in zip(self.sides, self.factors, self.roots, DAMPINGS):
            rounds = rounds_for(side.dim, damping, self.dtype)
            new = inverse_fourth_root(factor, damping, rounds, self._product_dtype(in_bfloat16))
            is_sound = new.sum((1, 2, 3), keepdim=True).isfinite()
            torch.where(active[..., None] & is_sound, new, root, out=root)

    def advance(
        self,
        rule: Callable[..., tuple[Tensor, Tensor]],
        gradients: Tensor,
        betas: Tensor,
        is_finite: Tensor,
        in_bfloat16: bool,
    ) -> Tensor:
        """The step's direction, as (layers, groups, outputs, inputs)."""
        dtype = self._product_dtype(in_bfloat16)
        active, rows = are_active(gradients, is_finite), self.tensors["row_moments"]
        ahead = advance_momentum(self.tensors["momentum"], gradients, active, betas[0])
        is_embedding = self.layers[0].is_embedding
        update, new_rows = rule(ahead, rows, self.roots, active, betas[1], dtype, is_embedding)
        rows.copy_(new_rows)
        return update.unflatten(0, (-1, self.groups))

    def measure(self, gradients: Tensor, update: Tensor, scale: Tensor) -> dict[str, float]:
        measures: dict[str, float] = {}
        shifts = [gradients.new_full((self.groups,), damping) for damping in DAMPINGS]
        for position, layer in enumerate(self.layers):
            factors = [self.part(factor, position) for factor in self.factors or ()]
            gradient = self.part(gradients, position)
            if gradient.isfinite().all():
                measures |= measure_layer(
                    layer.name, gradient, update[position], scale.abs(), factors, shifts
                )
        return measures
