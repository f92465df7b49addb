"""The rivals' search: one setting at a time, on validation data, with the best rate bracketed."""

import math
from typing import Any

from torch import nn

from benchmarks.suite.runs import AnyRuns

ALTERNATIVES: dict[str, list[dict[str, Any]]] = {
    "adamw": [{"hold": 0.5}, {"momentum": 0.8}, {"beta2": 0.95}, {"weight_decay": 0.1}],
    "muon": [
        {"hidden_only": True},
        {"companion": 0.3},
        {"companion": 3.0},
        {"hold": 0.5},
        {"momentum": 0.8},
        {"weight_decay": 0.1},
        {"weight_decay": 0.5},
        {"embedding": 10.0},
        {"embedding": 30.0},
    ],
    "schedule_free": [],
}
# Where runs are long, only these are tried.
FEW_ALTERNATIVES = {arm: own[: 2 if arm == "muon" else 1] for arm, own in ALTERNATIVES.items()}
MAX_DOUBLINGS = 12


def tuned_settings(
    runs: AnyRuns,
    arm: str,
    alternatives: list[dict[str, Any]] | None = None,
    start: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """At the result, both half the rate and twice the rate are worse."""

    def loss(settings: dict[str, Any]) -> float:
        seeds = range(0, -runs.problem.search_seeds, -1)
        return math.prod(runs.losses(arm, settings, seed)["validation"] for seed in seeds)

    def best_rate(settings: dict[str, Any]) -> dict[str, Any]:
        for factor in (2, 0.5):
            for _ in range(MAX_DOUBLINGS):
                if loss(other := settings | {"lr": settings["lr"] * factor}) >= loss(settings):
                    break
                settings = other
        return settings

    best = best_rate({"lr": runs.problem.first_rate * (2 if arm == "muon" else 1)} | (start or {}))
    if alternatives is None:
        alternatives = (FEW_ALTERNATIVES if runs.problem.is_pretrained else ALTERNATIVES)[arm]
    has_tables = any(isinstance(m, nn.Embedding) for m in runs.problem.make_model().modules())
    for change in [own for own in alternatives if has_tables or "embedding" not in own]:
        best = min(best, best | change, key=loss)
    return best_rate(best)
