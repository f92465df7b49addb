"""An embedding's rule: whiten along the width, and give each token a step of its own size.

    U = M · L²,  with L the root of G

It has no polar step, with which embeddings learn more slowly than under AdamW. The factor of the
tokens is not applied either, since the scale of each token would undo it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kfac_train.optimizer.factors import Tensors
from kfac_train.optimizer.rules.matrix import Live, MatrixRule


@dataclass(frozen=True)
class EmbeddingRule(MatrixRule):
    @property
    def name(self) -> str:
        return "embedding"

    def step_flops(self) -> int:
        width = self.factor_on(3 - self.neuron_axis).step_flops() if self.factors else 0
        return width * self.shape[0] * self.shape[1]

    def live(self, gradient: Tensor) -> Live:
        """Tokens are all live or all idle, because a token keeps moving between its occurrences."""
        return Live(torch.linalg.vector_norm(gradient, dim=(1, 2), keepdim=True).sign_(), None)

    def direction(
        self,
        momentum: Tensor,  # (B, tokens, width)
        live: Live,
        roots: dict[int, Tensors],
        moments: Tensors,  # "neurons": (B, tokens, 1)
        beta2: Tensor,  # ()
    ) -> tuple[Tensor, Tensors]:
        x, width_axis = momentum, 3 - self.neuron_axis
        if roots:
            x = self.factor_on(width_axis).whitener(
                roots[width_axis], width_axis, x.dtype, twice=True
            )(x)
        x, neurons = self.normalise_neurons(x, live, moments["neurons"], beta2)
        return x, {"neurons": neurons}
