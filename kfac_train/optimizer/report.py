"""`KFACOptimizer.report()`: the rate in use, and each layer's rule and cost."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.report import Report, Treatment, describe_layers
from kfac_train.curvature.shards import is_sharded, local, own_region, shape_of
from kfac_train.optimizer.attachment import Attachment
from kfac_train.optimizer.examples import HASHES
from kfac_train.optimizer.guard import SKIPS
from kfac_train.optimizer.job import shard_count
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.matrices import FACTORS, MatrixWeight
from kfac_train.optimizer.plan import Plan, flops_of_weight, root_bytes
from kfac_train.optimizer.state import Entry, States, chosen_rung, entries_of
from kfac_train.optimizer.tensors import row_placements

ADAMW = "AdamW"


@dataclass(frozen=True, kw_only=True)
class OptimizerReport(Report):
    """Print it for a table. `memory_bytes` counts this rank's state, roots and copies."""

    rate: str
    # The number of weights under each rule.
    rules: dict[str, int] = field(default_factory=dict)
    # Floating-point operations in a step, with refreshes averaged in.
    step_flops: float = 0.0
    skipped_steps: int = 0
    notes: tuple[str, ...] = ()
    moment_bytes: int = 0

    @property
    def memory_bytes(self) -> int:
        return self.factor_bytes + self.moment_bytes

    def summary(self) -> str:
        total = max(1, self.trainable_weights)
        shares = ", ".join(f"{count / total:.1%} {rule}" for rule, count in self.rules.items())
        return (
            f"KFACOptimizer: {self.rate}. Curvature covers {self.covered_share:.1%} of "
            f"{self.trainable_weights:,} trainable weights ({shares or 'none'}), with "
            f"{self.memory_bytes / 1e6:,.1f} MB of state and {_flops(self.step_flops)} a step."
        )

    def __str__(self) -> str:
        skipped = f"Skipped {self.skipped_steps} non-finite batches."
        lines = [self.summary(), *self.notes, *[skipped] * bool(self.skipped_steps)]
        return "\n".join([*lines, *self.table(lambda layer: layer.treatment)])


def _flops(count: float) -> str:
    return f"{count / 1e9:,.1f} GFLOP" if count >= 1e9 else f"{count / 1e6:,.2f} MFLOP"


def _has_samples(attachment: Attachment, layer: Layer) -> bool:
    if attachment.has_measured:
        return layer in attachment.seen_by_hooks
    return layer not in attachment.observer.coverage.found_by_use


def build_report(
    attachment: Attachment,
    layout: Layout,
    states: States,
    rate: str,
    max_rows: int | None,
    plan: Plan | None,
) -> OptimizerReport:
    """Until a batch has chosen the rungs, the report shows the most expensive ones.

    `plan` is that of several ranks, which says whose roots are whose.
    """
    top = layout.rungs_of(layout.ladder.choices[0])
    saved = {weight: chosen_rung(states.get(weight, {})) for weight in top}
    matrices = {w: MatrixWeight(layout.layers_of[w], saved[w] or top[w]) for w in top}
    flops = {weight: flops_of_weight(matrix, max_rows or 0) for weight, matrix in matrices.items()}

    def treatment(layer: Layer) -> Treatment:
        piece = matrices[layer.weight].pieces[0]
        text, has_samples = f"{piece.rule.name}, {_flops(flops[layer.weight])}", False
        if piece.rule.factors:
            has_samples = _has_samples(attachment, layer)
            inputs, outputs = map(piece.rule.factor_on, (piece.input_axis, 3 - piece.input_axis))
            source = "its inputs and output gradients" if has_samples else "its own gradient"
            text += f"; factors from {source}; inputs {inputs}, outputs {outputs}"
        return Treatment(True, text, has_samples)

    coverage = attachment.observer.coverage
    layers = describe_layers(attachment.model, coverage, layout.group_of, treatment, f"{ADAMW}: ")
    rules, sizes = Counter[str](), Counter[bool]()
    for parameter in layout.group_of:
        matrix = matrices.get(parameter)
        rules[matrix.pieces[0].rule.name if matrix else ADAMW] += parameter.numel()
        for name, entry in entries_of(layout, parameter, matrix).items():
            sizes[name.startswith(FACTORS)] += _own_numel(parameter, entry) * entry.dtype.itemsize
        if matrix and not plan:  # Until there are owners, each rank is given an even share.
            sizes[True] += root_bytes(matrix) // shard_count(parameter)
    sizes[False] += sum(map(math.prod, HASHES.values())) * torch.float32.itemsize
    if plan:
        sizes[True] += sum(round.owner_bytes(round.own) for round in plan.rounds if round.shares)

    notes = []
    if len(layout.ladder.choices) > 1 and not all(saved.values()):
        notes.append("The first batch will choose the rungs. These are the most expensive.")
    if attachment.has_measured and layout.layers and not attachment.seen_by_hooks:
        notes.append("No statistics were gathered: no forward pass was seen to use these weights.")
    counts = [
        state[SKIPS] for state in states.values() if isinstance(state, dict) and SKIPS in state
    ]
    total = sum(rules.values())
    return OptimizerReport(
        layers=layers,
        covered_weights=total - rules[ADAMW],
        trainable_weights=total,
        factor_bytes=sizes[True],
        moment_bytes=sizes[False],
        rate=rate,
        rules=dict(rules.most_common()),
        step_flops=sum(flops.values()),
        skipped_steps=sum(int(own[0]) for own in counts if not own.is_meta),
        notes=tuple(notes),
    )


def _own_numel(parameter: Any, entry: Entry) -> int:
    if not (entry.follows and is_sharded(parameter)):
        return entry.shape.numel()
    if entry.follows == "parameter":
        return local(parameter).numel()
    placements = row_placements(parameter, entry.shape[0])
    return math.prod(shape_of(own_region(entry.shape, placements, parameter.device_mesh)))
