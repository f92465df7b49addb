"""Where matrices are stepped: on every replica, or each at one rank among those that shard it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.stacks import MAX_ELEMENTS, group_alike
from kfac_train.optimizer.shards import Parcel, Shards, is_distributed, local
from kfac_train.optimizer.stack import MomentStack, state_shapes
from kfac_train.preconditioner.placement import share_out

States = MutableMapping[Tensor, dict[str, Any]]
Pieces = Mapping[Tensor, Sequence[Layer]]


def state_key(name: str, layer: Layer, pieces: Pieces) -> str:
    own = pieces[layer.weight]
    return name if len(own) == 1 else f"{name}_{own.index(layer)}"


def state_numel(layer: Layer, curvature: bool) -> int:
    return sum(map(math.prod, state_shapes(layer, curvature).values()))


class Replicated:
    """Weights that are whole on every rank. All take the same step, so nothing travels."""

    def __init__(
        self, pieces: Pieces, owned: Sequence[Tensor], groups: Mapping[Tensor, int], curvature: bool
    ) -> None:
        self.pieces = pieces
        layers = [layer for weight in owned for layer in pieces[weight]]
        self.stacks = [
            MomentStack(alike, groups[alike[0].weight], curvature)
            for alike in group_alike(layers, lambda layer: groups[layer.weight])
        ]

    def gradients(self) -> dict[Tensor, Tensor]:
        """Whole, for the weights that this rank steps."""
        return {
            weight: weight.grad.to_dense() if weight.grad.is_sparse else weight.grad
            for weight in self.pieces
            if weight.grad is not None
        }

    def targets(self, gradients: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """What their steps are to be added to."""
        return {weight: weight for weight in gradients}

    def deliver(self, targets: dict[Tensor, Tensor]) -> None:
        """Bring the steps to the weights."""

    def _views(self) -> Iterator[tuple[Tensor, str, Tensor]]:
        for stack in self.stacks:
            for position, layer in enumerate(stack.layers):
                for name, tensor in stack.tensors.items():
                    key = state_key(name, layer, self.pieces)
                    yield layer.weight, key, stack.part(tensor, position)

    def adopt(self, states: States) -> None:
        """Take in the values that fit, and leave views of the stacks in their place."""
        views = list(self._views())
        for weight, key, view in views:
            saved = states[weight].get(key)
            if saved is not None and saved.shape == view.shape:
                view.copy_(saved)
        for weight in self.pieces:
            states[weight] = {"has_rows": states[weight].get("has_rows", False)}
        for weight, key, view in views:
            states[weight][key] = view

    def portable(self, states: States) -> dict[Tensor, dict[str, Any]]:
        """What is to be saved in place of the states, if anything."""
        return {}


class Sharded(Replicated):
    """Weights of one type and mesh, whose gradients and steps travel together."""

    def __init__(
        self,
        pieces: Pieces,
        owners: Mapping[Tensor, int],
        groups: Mapping[Tensor, int],
        curvature: bool,
        shards: Shards,
    ) -> None:
        super().__init__(pieces, [w for w in pieces if owners[w] == shards.rank], groups, curvature)
        self._shards = shards
        self._parcels = [
            Parcel(tuple(weight.shape), weight.placements[-1].dim, owners[weight])  # type: ignore[attr-defined]
            for weight in pieces
        ]
        # State is saved in even shards, as torch's distributed checkpoints expect.
        self._state_parcels = {
            (weight, state_key(name, layer, pieces)): Parcel(
                shape, shape.index(max(shape)), owners[weight]
            )
            for weight, layers in pieces.items()
            for layer in layers
            for name, shape in state_shapes(layer, curvature).items()
        }
        first = next(iter(pieces.values()))[0]
        self._nothing = torch.empty(0, dtype=first.dtype, device=first.weight.device)

    def gradients(self) -> dict[Tensor, Tensor]:
        own = [torch.zeros_like(local(w)) if w.grad is None else local(w.grad) for w in self.pieces]
        wholes = self._shards.collect(self._parcels, own)
        return {weight: whole for weight, whole in zip(self.pieces, wholes) if whole is not None}

    def targets(self, gradients: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        targets = {weight: torch.empty_like(whole) for weight, whole in gradients.items()}
        if targets:
            torch._foreach_zero_(list(targets.values()))
        return targets

    def deliver(self, targets: dict[Tensor, Tensor]) -> None:
        weights = [local(weight) for weight in self.pieces]
        wholes = [targets.get(weight) for weight in self.pieces]
        torch._foreach_add_(weights, self._shards.spread(self._parcels, wholes, weights[0]))

    def adopt(self, states: States) -> None:
        saved = {place: states[place[0]].get(place[1]) for place in self._state_parcels}
        arriving = {
            place: parcel._replace(axis=value.placements[-1].dim)  # type: ignore[union-attr]
            for place, parcel in self._state_parcels.items()
            if is_distributed(value := saved[place]) and value.shape == parcel.shape  # type: ignore[union-attr]
        }
        if arriving:
            own = [local(saved[place]).to(self._nothing) for place in arriving]
            for (weight, key), whole in zip(
                arriving, self._shards.collect([*arriving.values()], own)
            ):
                states[weight][key] = whole
        super().adopt(states)
        for weight, key in self._state_parcels:  # Every rank has every name.
            states[weight].setdefault(key, self._nothing)

    def portable(self, states: States) -> dict[Tensor, dict[str, Any]]:
        parcels, rank = self._state_parcels, self._shards.rank
        wholes = [states[w][key] if p.owner == rank else None for (w, key), p in parcels.items()]
        shards = self._shards.spread([*parcels.values()], wholes, self._nothing)
        result = {weight: dict(states[weight]) for weight in self.pieces}
        for ((weight, key), parcel), shard in zip(parcels.items(), shards):
            result[weight][key] = self._shards.as_distributed(parcel, shard)
        return result


def build_homes(pieces: Pieces, groups: Mapping[Tensor, int], curvature: bool) -> list[Replicated]:
    whole = {weight: layers for weight, layers in pieces.items() if not is_distributed(weight)}
    homes = [Replicated(whole, list(whole), groups, curvature)] if whole else []
    alike: dict[Any, list[Tensor]] = defaultdict(list)
    for weight in pieces:
        if is_distributed(weight):
            alike[weight.device_mesh, weight.dtype].append(weight)  # type: ignore[attr-defined]
    for (mesh, _), weights in alike.items():
        shards = Shards(mesh)
        costs = [sum(state_numel(layer, curvature) for layer in pieces[w]) for w in weights]
        owners = dict(zip(weights, share_out(costs, shards.size)))
        for together in _rounds(owners):
            own = {weight: pieces[weight] for weight in together}
            homes.append(Sharded(own, owners, groups, curvature, shards))
    return homes


def _rounds(owners: Mapping[Tensor, int]) -> list[list[Tensor]]:
    """In each round, every rank gets a bounded amount of its own weights."""
    rounds: dict[int, list[Tensor]] = defaultdict(list)
    progress: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
    for weight in sorted(owners, key=lambda weight: weight.numel(), reverse=True):
        number, filled = progress[owners[weight]]
        if filled and filled + weight.numel() > MAX_ELEMENTS:
            number, filled = number + 1, 0
        rounds[number].append(weight)
        progress[owners[weight]] = number, filled + weight.numel()
    return list(rounds.values())
