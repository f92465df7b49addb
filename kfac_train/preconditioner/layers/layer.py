"""One preconditioned weight matrix: its shape, its gradient and its state."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.preconditioner.curvature.sides import Side
from kfac_train.preconditioner.layers.kinds import Embedding, LayerKind
from kfac_train.preconditioner.settings import Damping


class Factors(NamedTuple):
    """A and G. They are replaced and never changed in place, so holding one is a snapshot."""

    inputs: Tensor
    outputs: Tensor


class Layer:
    """A weight, with its bias as a last column, seen as (groups, outputs, inputs)."""

    def __init__(self, name: str, kind: LayerKind, max_factor_dim: int) -> None:
        self.name = name
        self.kind = kind
        self.weight = kind.weight
        self.bias = kind.bias
        view = kind.weight_view(self.weight.detach())
        groups, outputs, inputs = *view.shape[:2], view.shape[2:].numel()
        self.shorter_side = min(groups * outputs, inputs)
        self.output_side = Side.fitting(groups, outputs, max_factor_dim)
        if isinstance(kind, Embedding):
            self.input_side = Side(groups, inputs, block_size=1)
        else:
            self.input_side = Side.fitting(
                groups, inputs, max_factor_dim, bias=self.bias is not None
            )

        self.factors: Factors | None = None
        # Known on every rank, so that any of them can save what the decomposition was made from.
        self.solved_factors: Factors | None = None
        self.solved_damping: Damping | None = None
        self.failures_in_a_row = 0
        # Held only by the ranks that precondition this layer.
        self.decomposition: list[Tensor] | None = None

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.input_side, self.output_side

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.weight.dtype, torch.float32)

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.weight.device)

    def _weight_grad(self) -> Tensor:
        grad = self.weight.grad
        assert grad is not None
        if grad.is_sparse and not grad.is_coalesced():
            grad = self.weight.grad = grad.coalesce()
        return grad

    def sparse_columns(self) -> Tensor | None:
        """The columns that `read_gradient` returns, if the gradient is sparse."""
        grad = self._weight_grad()
        return grad.indices()[0] if grad.is_sparse else None

    def _weight_grad_view(self) -> Tensor:
        grad = self._weight_grad()
        return self.kind.weight_view(grad.values() if grad.is_sparse else grad)

    def read_gradient(self) -> Tensor:
        """The gradient as a matrix. It may share memory with `.grad`."""
        matrix = self._weight_grad_view().flatten(2).to(self.dtype)
        if self.bias is None:
            return matrix
        if self.bias.grad is None:
            column = matrix.new_zeros(*matrix.shape[:2], 1)
        else:
            column = self.kind.bias_view(self.bias.grad).reshape(*matrix.shape[:2], 1)
        return torch.cat([matrix, column.to(self.dtype)], dim=2)

    def write_gradient(self, matrix: Tensor, scale: Tensor) -> None:
        """Put their product into `.grad`, which keeps its strides and any place in a DDP bucket."""
        if self.bias is not None:
            matrix, column = matrix[:, :, :-1], matrix[:, :, -1]
            if self.bias.grad is not None:
                bias = self.kind.bias_view(self.bias.grad)
                torch.mul(column.reshape(bias.shape), scale, out=bias)
        view = self._weight_grad_view()
        torch.mul(matrix.reshape(view.shape), scale, out=view)

    def blend_factors(self, fresh: Factors, decay: float) -> None:
        """Fold one batch into the running average, which starts from the first."""
        if self.factors is not None:
            fresh = Factors(*(new.lerp_(old, decay) for new, old in zip(fresh, self.factors)))
        self.factors = fresh

    def state_dict(self) -> dict[str, Any]:
        damping = self.solved_damping
        return {
            "factors": self.factors and list(self.factors),
            "solved_factors": self.solved_factors and list(self.solved_factors),
            "solved_damping": damping and [damping.value, damping.relative],
            "failures_in_a_row": self.failures_in_a_row,
        }

    def check_state(self, state: dict[str, Any]) -> None:
        for factor, side in zip(state["factors"] or (), self.sides):
            if factor.shape != side.shape:
                raise ValueError(
                    f"layer {self.name!r} has a saved factor of shape {tuple(factor.shape)} but "
                    f"needs {side.shape}: the model or max_factor_dim differs"
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def restore(pair: list[Tensor] | None) -> Factors | None:
            return Factors(*(self.empty(t.shape).copy_(t) for t in pair)) if pair else None

        self.factors = restore(state["factors"])
        self.solved_factors = restore(state["solved_factors"])
        self.solved_damping = state["solved_damping"] and Damping(*state["solved_damping"])
        self.failures_in_a_row = state["failures_in_a_row"]
        self.decomposition = None
