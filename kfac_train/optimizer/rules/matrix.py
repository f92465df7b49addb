"""What every rule for matrices has: factors on one or both axes, and a scale for each neuron."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.optimizer.factors import Factor, Shapes, Tensors, Whiten

# A neuron this far below the matrix's usual size is not raised any further.
NEURON_FLOOR = 1e-3


def squares_along(x: Tensor, axis: int) -> Tensor:
    """The sum of squares of each row (axis 1) or of each column (axis 2), ready to broadcast."""
    if axis == 1:
        return torch.linalg.vector_norm(x, dim=2, keepdim=True).square_()
    return x.square().sum(1, keepdim=True)  # A norm over an outer axis is far slower on a CPU.


def to_unit_norm(x: Tensor) -> Tensor:
    """In place, so that no scale of the loss can overflow the products that follow."""
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return x.div_(norms.clamp_min_(torch.finfo(x.dtype).tiny))


class Live(NamedTuple):
    """1 for each neuron, and for each index of the other axis, whose gradient is not all zero."""

    neurons: Tensor
    others: Tensor | None


@dataclass(frozen=True)
class MatrixRule(ABC):
    """A rule for a batch of B matrices of one shape, as they lie in memory.

    A rule has two kinds of state. Its factors change at refreshes, and reach `direction` as
    `roots[axis]`. Its moments change at every step.
    """

    shape: tuple[int, int]
    # The axis that counts a layer's outputs, or an embedding's tokens: 1 or 2.
    neuron_axis: int
    # The factors of the rows and of the columns, if the rule uses curvature.
    factors: tuple[Factor, Factor] | None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def step_flops(self) -> int:
        """For one matrix."""

    @abstractmethod
    def direction(
        self,
        momentum: Tensor,
        live: Live,
        roots: dict[int, Tensors],
        moments: Tensors,
        beta2: Tensor,
    ) -> tuple[Tensor, Tensors]:
        """A direction with entries of about 1, and the new moments. It may overwrite `momentum`."""

    def moment_shapes(self) -> Shapes:
        rows, columns = self.shape
        return {"neurons": (rows, 1) if self.neuron_axis == 1 else (1, columns)}

    def factor_on(self, axis: int) -> Factor:
        assert self.factors is not None
        return self.factors[axis - 1]

    def whitening_flops(self) -> int:
        return self.shape[0] * self.shape[1] * sum(f.step_flops() for f in self.factors or ())

    def live(self, gradient: Tensor) -> Live:
        axis = self.neuron_axis
        return Live(
            squares_along(gradient, axis).sign_(), squares_along(gradient, 3 - axis).sign_()
        )

    def whitener(self, roots: dict[int, Tensors], dtype: torch.dtype) -> Whiten:
        """x → L · x · R, where L and R are the roots of the factors of x's rows and columns."""
        left, right = (self.factor_on(a).whitener(roots[a], a, dtype) for a in (1, 2))
        return lambda x: right(left(x))

    def normalise_neurons(
        self, x: Tensor, live: Live, moments: Tensor, beta2: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Divide each neuron by its running root mean square, as NorMuon does (arXiv 2510.05491).

        A row or column whose gradient is zero takes no step. Otherwise whitening would go on mixing
        its neighbours' steps into it.
        """
        axis, tiny = self.neuron_axis, torch.finfo(moments.dtype).tiny
        if live.others is not None:
            x = x.mul_(live.others)
        squares = squares_along(x, axis).to(moments.dtype).mul_(live.neurons)
        mean = squares.mean((1, 2), keepdim=True).clamp_min_(tiny)
        moments = moments.lerp(squares.div_(mean), 1 - beta2)
        # Each step adds moments with a mean of 1, so their mean is Adam's bias correction.
        corrected = moments / moments.mean((1, 2), keepdim=True).clamp_min_(tiny)
        mean_squares = corrected.add_(NEURON_FLOOR**2).mul_(mean / x.shape[3 - axis])
        scales = mean_squares.clamp_min_(tiny).rsqrt_().mul_(live.neurons)
        return x.mul_(scales.to(x.dtype)), moments
