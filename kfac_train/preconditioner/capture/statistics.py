"""Summing a layer's rows into factor statistics during the backward pass."""

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.preconditioner.layers.kinds import Embedding
from kfac_train.preconditioner.layers.layer import Factors, Layer

# Rows are gathered this many numbers at a time, so that memory does not follow the batch.
CHUNK_ELEMENTS = 1 << 23


class RowSampler:
    """Picks rows with generators of its own, seeded by the step, so it has no state to save."""

    def __init__(self, max_rows: int | None) -> None:
        self.max_rows = max_rows
        self._seed = 0
        self._generators: dict[torch.device, torch.Generator] = {}

    def reseed(self, step: int, rank: int) -> None:
        self._seed = step * 65_537 + rank
        self._generators.clear()

    def pick(self, total: int, device: torch.device) -> Tensor:
        """One row from each of `max_rows` equal stretches, which spreads them over the examples."""
        if self.max_rows is None or total <= self.max_rows:
            return torch.arange(total, device=device)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        offsets = torch.randint(
            total, (self.max_rows,), generator=self._generators[device], device=device
        )
        return (torch.arange(self.max_rows, device=device) * total + offsets) // self.max_rows


class Statistics:
    """Σ a aᵀ and Σ g gᵀ of one layer since the last step, with the number of rows."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.clear()

    def clear(self) -> None:
        self.sums: Factors | None = None
        self.rows = 0
        self.examples = 0

    def sums_or_zeros(self) -> Factors:
        if self.sums is None:
            self.sums = Factors(*(self.layer.empty(s.shape).zero_() for s in self.layer.sides))
        return self.sums

    def add(
        self, inputs: Tensor, output_grad: Tensor, sampler: RowSampler, loss_scale: Tensor | None
    ) -> None:
        """Add one call. A sample is weighted to stand for all of the call's rows."""
        layer, kind = self.layer, self.layer.kind
        total = kind.count_rows(output_grad)
        if total == 0:
            return
        index = sampler.pick(total, output_grad.device)
        weight = total / len(index)
        sums = self.sums_or_zeros()
        groups = layer.input_side.groups
        width = layer.output_side.dim
        if isinstance(kind, Embedding):
            sums.inputs.view(-1).add_(kind.token_counts(inputs, layer.dtype))
        else:
            width = max(width, layer.input_side.dim)
        for chunk in index.split(max(1, CHUNK_ELEMENTS // (groups * width))):
            shape = len(chunk), groups, -1
            rows = kind.output_rows(inputs, output_grad, chunk).reshape(shape).to(layer.dtype)
            if loss_scale is not None:
                rows = rows / loss_scale.to(rows.device)
            sums.outputs.add_(layer.output_side.sum_outer_products(rows), alpha=weight)
            if isinstance(kind, Embedding):
                continue
            rows = kind.input_rows(inputs, output_grad, chunk).reshape(shape).to(layer.dtype)
            if layer.bias is not None:
                rows = F.pad(rows, (0, 1), value=1.0)
            sums.inputs.add_(layer.input_side.sum_outer_products(rows), alpha=weight)
        self.rows += total
        self.examples += len(inputs) if inputs.ndim > 1 or isinstance(kind, Embedding) else 1
