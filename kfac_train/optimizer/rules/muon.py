"""The rule without curvature, U = polar(M), which is Muon with NorMuon's scale for each neuron."""

from dataclasses import dataclass

from torch import Tensor

from kfac_train.optimizer.factors import Tensors
from kfac_train.optimizer.polar import polar, polar_flops
from kfac_train.optimizer.rules.matrix import Live, MatrixRule, to_unit_norm

ROUNDS = 5


@dataclass(frozen=True)
class MuonRule(MatrixRule):
    @property
    def name(self) -> str:
        return "Muon"

    def step_flops(self) -> int:
        return polar_flops(min(self.shape), max(self.shape), ROUNDS)

    def direction(
        self,
        momentum: Tensor,  # (B, rows, columns)
        live: Live,
        roots: dict[int, Tensors],  # Empty.
        moments: Tensors,
        beta2: Tensor,  # ()
    ) -> tuple[Tensor, Tensors]:
        x = polar(to_unit_norm(momentum), ROUNDS)
        x, neurons = self.normalise_neurons(x, live, moments["neurons"], beta2)
        return x, {"neurons": neurons}
