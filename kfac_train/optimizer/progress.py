"""`KFACOptimizer`'s options, and the few plain numbers of its state."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from torch import Tensor


class Options(NamedTuple):
    """What holds for all parameter groups."""

    update_freq: int | None
    curvature: bool
    max_rows: int | None
    max_factor_dim: int
    skip_layers: list[str]
    compile: bool
    # False also where a period is given, or there is no curvature to save on.
    adam_for_few_rows: bool = False


@dataclass
class Progress:
    """Kept beside every matrix's tensors, since frameworks save state only by parameter."""

    step: int = 0
    period: int = 0  # Until the first batch has set it.
    in_bfloat16: bool = False

    @classmethod
    def saved_in(cls, states: Mapping[Tensor, dict[str, Any]]) -> "Progress":
        saved = [state for state in states.values() if "period" in state]
        # A weight that was frozen on the way has stopped counting.
        latest = max(saved, key=lambda state: state["step"], default=None)
        return cls(**{field.name: latest[field.name] for field in fields(cls)}) if latest else cls()

    def save(self, states: Mapping[Tensor, dict[str, Any]], weights: Iterable[Tensor]) -> None:
        numbers = asdict(self)
        for weight in weights:
            states[weight].update(numbers)
