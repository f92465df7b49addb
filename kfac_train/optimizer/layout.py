"""Which parameters take which step, and the stacks behind the optimizer's state."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer import adam, effort
from kfac_train.optimizer.homes import Replicated, States, build_homes, state_key
from kfac_train.optimizer.shards import local
from kfac_train.optimizer.stack import state_shapes

# Marks the state of a matrix that takes AdamW's step because its first batch had few rows.
FEW_ROWS = "few_rows"


class Layout:
    """Worked out from shapes. It takes no memory until it is bound to a state."""

    def __init__(
        self,
        layers: Sequence[Layer],
        groups: Sequence[dict[str, Any]],
        states: States,
        curvature: bool,
        max_factor_dim: int,
    ) -> None:
        self.curvature = curvature
        self.group_of = {p: i for i, g in enumerate(groups) for p in g["params"] if p.requires_grad}
        layers = [layer for layer in layers if layer.weight in self.group_of]
        effort.fit_sides(layers, max_factor_dim)
        self._all_pieces: dict[Tensor, list[Layer]] = defaultdict(list)
        for layer in layers:
            self._all_pieces[layer.weight].append(layer)
        self.few_rows = {w for w in self._all_pieces if states.get(w, {}).get(FEW_ROWS)}
        self.layers = [layer for layer in layers if layer.weight not in self.few_rows]
        self.pieces = {w: own for w, own in self._all_pieces.items() if w not in self.few_rows}
        self.matrices: list[list[Tensor]] = [[] for _ in groups]
        self.vectors: list[list[Tensor]] = [[] for _ in groups]
        for parameter, index in self.group_of.items():
            (self.matrices if parameter in self.pieces else self.vectors)[index].append(parameter)
        self.homes: list[Replicated] = []
        self._witnesses: list[tuple[Tensor, str, Tensor]] | None = None

    def bind(self, states: States) -> None:
        """Allocate the stacks, with whatever the states hold that fits."""
        self.homes = build_homes(self.pieces, self.group_of, self.curvature)
        for home in self.homes:
            home.adopt(states)
        for parameter in (p for vectors in self.vectors for p in vectors):
            adam.prepare_state(parameter, states[parameter])
            if parameter in self.few_rows:
                states[parameter][FEW_ROWS] = True
        self._witnesses = [
            next((p, key, t) for key, t in states[p].items() if isinstance(t, Tensor))
            for p in self.group_of
        ]

    def is_bound(self, states: States) -> bool:
        """False once a framework has replaced the state's tensors, as when it moves them."""
        return self._witnesses is not None and all(
            states.get(parameter, {}).get(key) is tensor
            for parameter, key, tensor in self._witnesses
        )

    def portable(self, states: States) -> dict[Tensor, dict[str, Any]]:
        """Sharded weights' states, spread evenly over the ranks. It is a collective."""
        return {w: state for home in self.homes for w, state in home.portable(states).items()}

    def misfit(self, parameter: Tensor, state: dict[str, Any]) -> str | None:
        """Why a saved state cannot be this parameter's, if so."""
        wanted = {name: tuple(parameter.shape) for name in adam.MOMENTS}
        if parameter in self._all_pieces and not state.get(FEW_ROWS):
            wanted = {
                state_key("momentum", x, self._all_pieces): state_shapes(x, False)["momentum"]
                for x in self._all_pieces[parameter]
            }
        for key, shape in wanted.items():
            if key not in state:
                return f"it has no {key!r}"
            if state[key].shape != shape:
                return f"its {key!r} has the shape {tuple(state[key].shape)}, not {shape}"
        return None

    def memory_bytes(self) -> dict[str, int]:
        """This rank's, by kind: "factor", "root" and "moment"."""
        owned = [layer for home in self.homes for stack in home.stacks for layer in stack.layers]
        sizes = dict.fromkeys(("factor", "root", "moment"), 0)
        for layer in owned if self.homes else self.layers:
            for name, shape in state_shapes(layer, self.curvature).items():
                kind = name.split("_")[-1]
                sizes[kind if kind in sizes else "moment"] += (
                    math.prod(shape) * layer.dtype.itemsize
                )
        sizes["moment"] += sum(2 * local(p).nbytes for vectors in self.vectors for p in vectors)
        return sizes
