"""Noticing loops and wrappers under which a step would not do what the user expects."""

import warnings

import torch

from kfac_train.optimizer import schedule
from kfac_train.optimizer.attachment import Attachment, Groups
from kfac_train.optimizer.binding import Binding
from kfac_train.optimizer.guard import CALLER_OF_STEP


def is_empty_step(binding: Binding, groups: Groups, number: int) -> bool:
    """Whether a step has no gradients, or only serves to build the state.

    `torch.distributed.checkpoint` builds a state by a step with no batch, at a rate of 0.
    """
    attachment, trained = binding.attachment, binding.layout.group_of
    for parameter in trained:
        if parameter.grad is not None:
            return not number and not (
                any(own.samples_offered for own in attachment.statistics.values())
                or any(group["lr"] for group in groups)
            )
    if trained and not number and any(p.grad is not None for p in attachment.model.parameters()):
        warnings.warn(
            "none of KFACOptimizer's parameters is one that the model trains: make the "
            "optimizer after adding adapters or assigning new weights.",
            stacklevel=CALLER_OF_STEP + 1,
        )
    return not (trained and number)


class MisuseChecks:
    def __init__(self) -> None:
        self._had_modules = False
        # The `total_steps` that the run has been said to go past.
        self._end_passed: int | None = None

    def note_parameters(self, attachment: Attachment) -> None:
        self._had_modules |= len(attachment.bare) < len(attachment.names)

    def refuse_unsupported(self, binding: Binding) -> None:
        attachment = binding.attachment
        if binding.ranks or binding.sizes.whole_model or not binding.knows_ranks:
            attachment.observer.refuse_join()
        if binding.layout.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "KFACOptimizer.step() cannot be captured in a CUDA graph, whose replays would "
                "never refresh the curvature. Call it outside your graph. It replays graphs of its "
                "own, which cuda_graph=True turns on for a model of any size."
            )
        if self._had_modules and attachment.has_only_flat_parameters:
            raise ValueError(
                "KFACOptimizer's parameters were swapped for flat ones that belong to no layer, as "
                "DeepSpeed's ZeRO does, so no matrix is left to precondition. DeepSpeed is not "
                "supported. Shard with fully_shard (FSDP2), which saves the same memory."
            )

    def warn_once(self, groups: Groups, number: int, total_steps: int | None) -> None:
        if not number and any(map(schedule.was_assigned, groups)):
            warnings.warn(
                "a group's lr was changed before the first step. KFACOptimizer's rate is "
                "automatic, so that gives only the schedule's shape and the ratios between groups. "
                "To name a rate, give it to the constructor. auto_lr=True turns this message off.",
                stacklevel=CALLER_OF_STEP + 1,
            )
        if total_steps and number >= total_steps and total_steps != self._end_passed:
            self._end_passed = total_steps
            warnings.warn(
                f"KFACOptimizer has taken {number} steps, and goes past total_steps={total_steps}. "
                "Its steps now grow again, and will not decay at the end. Give it the length of "
                "the whole run, with the steps of any state that you load.",
                stacklevel=CALLER_OF_STEP + 1,
            )
