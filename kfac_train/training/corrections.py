"""Wrong results of version 0.1 that are put right, and so reach the runs that it began."""

from torch import nn

from kfac_train.training.task import Task

PADDING = (
    "K-FAC's factors now leave out a sequence's positions that have no gradient, such as padding"
)
SEQUENCE_LAYERS = nn.Embedding | nn.MultiheadAttention | nn.LayerNorm


def corrections_for(task: Task, model: nn.Module, *, with_kfac: bool) -> list[str]:
    padded = task.may_pad and any(isinstance(part, SEQUENCE_LAYERS) for part in model.modules())
    return [*task.corrections, *([PADDING] if padded and with_kfac else [])]
