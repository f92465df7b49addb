"""Summing a layer's samples into factor statistics during the backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.curvature.layers.layer import Layer

# A gradient this many roundings below its neighbours' is zero but for rounding.
ROUNDINGS = 100
MIN_GROUP_SAMPLES = 128
_ALL = slice(None)


class Sampler:
    """Picks samples with generators of its own, seeded by the step, so it has no state to save."""

    def __init__(self, max_rows: int | None) -> None:
        self.max_rows = max_rows
        self._seed = 0
        self._generators: dict[torch.device, torch.Generator] = {}

    def reseed(self, step: int, rank: int) -> None:
        self._seed = step * 65_537 + rank
        self._generators.clear()

    def takes_all(self, total: int) -> bool:
        return self.max_rows is None or total <= self.max_rows

    def pick(self, total: int, device: torch.device) -> Tensor:
        """Pick one sample from each of `max_rows` equal stretches, to cover all the examples."""
        if self.max_rows is None or self.takes_all(total):
            return torch.arange(total, device=device)
        if device not in self._generators and device.type != "meta":
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        offsets = torch.randint(
            total, (self.max_rows,), generator=self._generators.get(device), device=device
        )
        return (torch.arange(self.max_rows, device=device) * total + offsets) // self.max_rows

    def pick_in_groups(self, ends: Tensor, total: int) -> tuple[Tensor, Tensor]:
        """Pick evenly spaced samples of each group, with weights that are 0 past its end.

        The groups' sizes stay on the device, so all get room for a few times the mean size.
        """
        room = total
        if self.max_rows is not None:
            room = min(total, self.max_rows, max(MIN_GROUP_SAMPLES, 2 * total // len(ends)))
        ends = ends.long()[:, None]
        sizes = ends.diff(dim=0, prepend=ends.new_zeros(1, 1))
        places = torch.arange(room, device=ends.device)
        index = (ends - sizes + places * sizes.clamp_min(room) // room).clamp_max(total - 1)
        return index, ((places < sizes) * (sizes / room).clamp_min(1))[:, :, None]


class Place(NamedTuple):
    """Where in a layer one call's matrix lies."""

    groups: slice = _ALL
    # The call multiplies by the transpose, so its inputs belong to the layer's output side.
    transposed: bool = False


def have_gradient(samples: Tensor) -> Tensor:
    """Which of (groups, samples, features) the loss reaches. It does not reach padding."""
    dtype = torch.promote_types(samples.dtype, torch.float32)
    norms = torch.linalg.vector_norm(samples, dim=2, dtype=dtype)
    return ~(norms <= norms.mean(1, keepdim=True) * (ROUNDINGS * torch.finfo(dtype).eps))


def packed_sizes(layer: Layer) -> list[int]:
    """The sizes of the input sums, the gradient sums and the counts, which share one tensor."""
    return [layer.input_side.numel, layer.output_side.numel, layer.groups]


class Statistics:
    """Σ a aᵀ and Σ g gᵀ of one layer since the last step, with each group's count of samples."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        # For each side that is sketched, the vectors to multiply it with: (groups, dim, probes).
        self.probes: list[Tensor | None] = [None, None]
        self.clear()

    def clear(self) -> None:
        self.packed: Tensor | None = None
        self.source = 0  # Where the samples came from. A lower number is a better source.
        self.backward_pass = -1
        self.samples_offered = 0.0  # It includes padding, so the host knows it without a wait.
        self.examples = 0
        self.batches: dict[int, Tensor] = {}
        # Of the examples of each pass whose gradient reached this layer first.
        self.hashes: list[Sequence[Tensor]] = []
        self.saw_bfloat16 = False

    def drop_sums(self) -> None:
        """Forget sums whose shapes no longer fit, but not how large the batch was."""
        self.packed, self.probes = None, [None, None]

    def accepts(self, source: int) -> bool:
        """Samples of a better source replace those held, and those of a worse one are refused."""
        if self.packed is not None and source > self.source:
            return False
        if source != self.source:
            self.clear()
        self.source = source
        return True

    def packed_or_zeros(self, device: torch.device) -> Tensor:
        if self.packed is None:
            layer = self.layer
            self.packed = torch.zeros(sum(packed_sizes(layer)), dtype=layer.dtype, device=device)
        return self.packed

    def _sums(self, device: torch.device) -> list[Tensor]:
        layer = self.layer
        inputs, outputs, count = self.packed_or_zeros(device).split_with_sizes(packed_sizes(layer))
        return [inputs.view(layer.input_side.shape), outputs.view(layer.output_side.shape), count]

    def add_samples(
        self, inputs: Tensor, gradients: Tensor, weight: float, in_sequence: bool, place: Place
    ) -> None:
        """Add tensors shaped (groups, samples, features). Each sample counts `weight` times."""
        layer = self.layer
        parts, probes = self._sums(gradients.device), self.probes
        if place.groups != _ALL:
            parts = [part[place.groups] for part in parts]
            probes = [None if probe is None else probe[place.groups] for probe in probes]
        *sums, count = parts
        inputs, gradients = inputs.to(layer.dtype), gradients.to(layer.dtype)
        if layer.bias is not None and not place.transposed:
            inputs = F.pad(inputs, (0, 1), value=1.0)
        elif layer.bias is not None:
            gradients = F.pad(gradients, (0, 1))
        if in_sequence:
            kept = have_gradient(gradients)
            inputs = inputs * kept[:, :, None]
            count.add_(kept.sum(1), alpha=weight)
        else:
            count.add_(weight * inputs.shape[1])
        samples = (gradients, inputs) if place.transposed else (inputs, gradients)
        for side, side_sums, vectors, probe in zip(layer.sides, sums, samples, probes):
            side.add_outer_products(side_sums, vectors, weight, probe)

    def add_lookup(
        self,
        tokens: Tensor,
        gradients: Tensor,
        index: Tensor,
        padding_idx: int | None,
        transposed: bool,
        bags: Sequence[Tensor] = (),
    ) -> None:
        """Add flat tokens and their gradients. Only the gradients at `index` are summed.

        With `bags`, which are each token's bag and its share of it, the gradients are the bags'.
        """
        layer = self.layer
        *sums, count = self._sums(gradients.device)
        token_side, width_side = layer.sides[transposed], layer.sides[not transposed]
        token_sums, width_sums = sums[transposed], sums[not transposed]
        kept = have_gradient(gradients[None])[0].to(layer.dtype)
        if bags:
            owners, shares = bags
            kept = kept.index_select(0, owners) * (shares != 0)
            picked = gradients.index_select(0, owners[index]).to(layer.dtype) * shares[index, None]
        else:
            picked = gradients.index_select(0, index).to(layer.dtype)
        count.add_(kept.sum())
        if padding_idx is not None:
            is_token = tokens != padding_idx
            kept, picked = kept * is_token, picked * is_token[index, None]
        counts = kept.new_zeros(token_side.dim).index_add_(0, tokens, kept)
        token_side.add_to_diagonal(token_sums, counts, self.probes[transposed])
        # A tied head may have a bias.
        picked = F.pad(picked, (0, width_side.dim - picked.shape[1]))
        weight, probe = len(tokens) / len(index), self.probes[not transposed]
        width_side.add_outer_products(width_sums, picked[None], weight, probe)
