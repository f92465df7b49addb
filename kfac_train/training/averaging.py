"""A running average of the weights, which stands in for them when they are scored or saved."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from kfac_train.runtime.shards import local_part, split_like
from kfac_train.training.checkpoints.file import model_weights


class WeightAverage:
    """It covers BatchNorm's statistics too, and has no bias towards the first weights."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model = model
        self._decay = decay
        self._averages = {name: weight.clone() for name, weight in self.live().items()}

    def live(self) -> dict[str, Tensor]:
        """The model's own tensors, each under one of its names."""
        weights = model_weights(self._model, keep_vars=True)
        names = {
            weight: name
            for name, weight in weights.items()
            if isinstance(weight, Tensor) and weight.is_floating_point()
            if weight.requires_grad or not isinstance(weight, nn.Parameter)
        }
        return {name: weight.detach() for weight, name in names.items()}

    def update(self, steps: int) -> None:
        share = (1 - self._decay) / (1 - self._decay**steps)
        torch._foreach_lerp_(_parts(self._averages), _parts(self.live()), share)

    def swap(self) -> None:
        for name, weight in self.live().items():
            kept = weight.clone()
            weight.copy_(self._averages[name])
            self._averages[name] = kept

    @contextlib.contextmanager
    def in_place(self) -> Iterator[dict[str, Tensor]]:
        """Put the averages in the model, and give the weights that they stand in for."""
        self.swap()
        try:
            yield dict(self._averages)
        finally:
            self.swap()

    def start_from_model(self) -> None:
        torch._foreach_copy_(_parts(self._averages), _parts(self.live()))


def _parts(weights: Mapping[str, Tensor]) -> list[Tensor]:
    return [local_part(weight) for weight in weights.values()]


def restore_live_weights(model: nn.Module, live: Mapping[str, Tensor]) -> None:
    weights = model_weights(model)
    for name, weight in live.items():
        weights[name].copy_(split_like(weight, weights[name]))
