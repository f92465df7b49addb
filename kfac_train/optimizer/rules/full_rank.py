"""The top rung: whiten the momentum, orthogonalise it, and whiten it again.

    U = L · polar(L · M · R) · R,  with L = (G + 0.1)^(-1/4), and R the same of A

G and A are K-FAC's factors (Martens and Grosse, arXiv 1503.05671), and M is Nesterov momentum.
"""

from dataclasses import dataclass

from torch import Tensor

from kfac_train.optimizer.factors import Tensors
from kfac_train.optimizer.polar import polar, polar_flops
from kfac_train.optimizer.rules.matrix import Live, MatrixRule, to_unit_norm

# Whitening has flattened the spectrum already, so this many rounds do as well as Muon's five.
ROUNDS = 3


@dataclass(frozen=True)
class FullRankRule(MatrixRule):
    @property
    def name(self) -> str:
        return "full rank"

    def step_flops(self) -> int:
        return 2 * self.whitening_flops() + polar_flops(min(self.shape), max(self.shape), ROUNDS)

    def direction(
        self,
        momentum: Tensor,  # (B, rows, columns)
        live: Live,
        roots: dict[int, Tensors],  # L is under 1, and R is under 2.
        moments: Tensors,  # "neurons": (B, rows, 1), or (B, 1, columns) for a transposed weight.
        beta2: Tensor,  # ()
    ) -> tuple[Tensor, Tensors]:
        whiten = self.whitener(roots, momentum.dtype)
        x = whiten(to_unit_norm(momentum))
        x = whiten(polar(x, ROUNDS))
        x, neurons = self.normalise_neurons(x, live, moments["neurons"], beta2)
        return x, {"neurons": neurons}
