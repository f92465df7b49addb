"""Which parameters are trained, and which of them are matrices."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.layers.discovery import RECURRENT
from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer.attachment import Attachment, Groups, OptimizerSettings
from kfac_train.optimizer.ladder import Ladder, Rung, is_table
from kfac_train.optimizer.matrices import MatrixWeight
from kfac_train.optimizer.measures import mean_squares, spectral_sizes
from kfac_train.optimizer.step_size import MAX_PEAK, TRAINED_PEAK, Shapes, StepSize
from kfac_train.optimizer.tensors import is_bfloat16_card, working_dtype

# So many tell whether a model is trained, before a refresh has measured them all.
SAMPLED_MATRICES = 16


def _is_trained(parameter: Tensor) -> bool:
    """As for AdamW, a gradient that was assigned by hand counts too."""
    return parameter.requires_grad or parameter.grad is not None


class Layout:
    """It follows from shapes and from the rungs, and holds none of the state."""

    def __init__(self, attachment: Attachment, groups: Groups, settings: OptimizerSettings) -> None:
        self._attachment = attachment
        self.group_of = {p: i for i, g in enumerate(groups) for p in g["params"] if _is_trained(p)}
        self.layers_of = {p: attachment.layers[p] for p in self.group_of if p in attachment.layers}
        self.layers: list[Layer] = [layer for own in self.layers_of.values() for layer in own]
        self.vectors = [p for p in self.group_of if p not in self.layers_of]
        max_dense = settings.max_factor_dim if settings.curvature else 0
        self.ladder = Ladder(
            list(self.layers_of.values()), max_dense, settings.max_rows, settings.full_rank
        )
        first = next(iter(self.layers_of or self.group_of or attachment.names), torch.empty(0))
        self.device, self.dtype = first.device, working_dtype(first.dtype.to_real())
        self.weight_count = max(1, sum(p.numel() for p in self.group_of))
        self.is_sharded = attachment.is_sharded
        # Matrices come first, and then vectors.
        self.position = {p: index for index, p in enumerate([*self.layers_of, *self.vectors])}
        frozen = sum(p.numel() for p in attachment.model.parameters() if not _is_trained(p))
        self._is_mostly_frozen = frozen > self.weight_count
        self.step_size = self._make_step_size()
        reasons = attachment.observer.coverage.reasons
        recurrent = [
            reasons.get(own[0].kind.module) == RECURRENT for own in self.layers_of.values()
        ]
        self.are_recurrent = to_device(recurrent, self.device, torch.bool)
        self.matrices: dict[Tensor, MatrixWeight] = {}

    def _make_step_size(self) -> StepSize:
        firsts = [layers[0] for layers in self.layers_of.values()]
        fan_ins = [layer.outputs if layer.is_embedding else layer.inputs for layer in firsts]
        shared = sum(layer.weight.numel() for layer in firsts if not is_table(layer))
        largest = max(self._attachment.model.parameters(), key=Tensor.numel, default=torch.ones(1))
        shapes = Shapes(
            fan_ins,
            are_embeddings=[layer.is_embedding for layer in firsts],
            are_narrowing=[layer.inputs > layer.outputs for layer in firsts],
            shared_count=shared or self.weight_count,
            weight_count=self.weight_count,
            is_mostly_frozen=self._is_mostly_frozen,
            usual_fan_in=max(1, largest.shape[1:].numel()),
        )
        return StepSize(shapes, self.device, self.dtype)

    def is_new_on_a_card(self) -> bool:
        """Whether it is an untrained model on a GPU with bfloat16. It waits for that GPU."""
        layers = [own[0] for own in self.layers_of.values() if not is_table(own[0])]
        if self.is_sharded or self._is_mostly_frozen or self.dtype != torch.float32 or not layers:
            return False
        if not all(is_bfloat16_card(layer.weight.device) for layer in layers):
            return False
        peaks = []
        for layer in layers[:: math.ceil(len(layers) / SAMPLED_MATRICES)]:
            matrix = layer.view(layer.weight.data)[:1].flatten(2).float()
            squares = mean_squares(matrix)
            peaks.append((spectral_sizes(matrix, squares) / squares.sqrt()).to(self.device))
        peak = torch.cat(peaks).nan_to_num(1).clamp(1, MAX_PEAK).mean()
        return peak.is_meta or bool(peak < (1 + TRAINED_PEAK) / 2)

    def rungs_of(self, choice: Sequence[Rung]) -> dict[Tensor, Rung]:
        return dict(zip(self.layers_of, choice))

    def set_rungs(self, rungs: Mapping[Tensor, Rung]) -> bool:
        """Return whether any rung has changed. Sums that were taken for the old one are dropped."""
        changed = [
            weight
            for weight, rung in rungs.items()
            if (matrix := self.matrices.get(weight)) is None or matrix.rung != rung
        ]
        for weight in changed:
            self.matrices[weight] = matrix = MatrixWeight(self.layers_of[weight], rungs[weight])
            for piece in matrix.pieces:
                for layer in piece.layers if piece.rule.factors else ():
                    sides = tuple(piece.rule.factor_on(a).side(layer.groups) for a in piece.axes)
                    if sides != layer.sides:
                        layer.input_side, layer.output_side = sides
                        self._attachment.statistics[layer].drop_sums()
        return bool(changed)
