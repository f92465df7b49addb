"""Model, criterion, optimizer, preconditioner and scheduler, and the step that they take."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._pytree import tree_map_only

from kfac_train.criteria import CriterionConfig, CriterionsFactory, LossTerm
from kfac_train.data.examples import derive_seed
from kfac_train.optimizers.registry import ARMS
from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.training.checkpoints.file import gather_state
from kfac_train.training.checkpoints.resume import restore_optimizer
from kfac_train.training.guards import all_finite
from kfac_train.training.options import TrainingOptions
from kfac_train.training.plan import Plan
from kfac_train.training.preconditioning import build_preconditioner
from kfac_train.training.records.tally import Tally
from kfac_train.training.schedule import rate_schedule

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StepResult(NamedTuple):
    """The same on every rank."""

    loss: float
    applied: bool
    stop_requested: bool


def _data_parallel(model: nn.Module, may_idle: bool) -> nn.Module:
    if distributed.world_size() == 1 or isinstance(model, DistributedDataParallel):
        return model
    # Buffers are shared before validation and not at every forward pass, so that ranks may
    # validate different numbers of batches.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    # The search also stops DDP from reordering its buckets after the first step. With three
    # ranks or more that reorders sums, and a resumed run would differ in the last bits.
    search = may_idle or distributed.world_size() > 2
    return DistributedDataParallel(model, find_unused_parameters=search, **buffers)


class Learner:
    def __init__(
        self,
        model: nn.Module,
        criterion: CriterionConfig | str,
        options: TrainingOptions,
        plan: Plan,
        device: torch.device,
        *,
        may_idle: bool = True,
    ) -> None:
        self.options = options
        self.device = device
        self.model = _data_parallel(model, may_idle)
        self.criterion = CriterionsFactory.build_criterion(criterion, self.model)
        workers = distributed.world_size() * options.batches_per_allreduce
        self.optimizer = ARMS[options.arm].build(model, options, workers)
        self.scheduler = LambdaLR(self.optimizer, rate_schedule(options, plan, workers))
        self.scaler = torch.amp.GradScaler(device.type, enabled=options.precision == "fp16")
        self.preconditioner = build_preconditioner(
            self.model, self.optimizer, options, plan, self.scaler
        )
        self.tally = Tally(self.criterion)
        self._parameters = [p for group in self.optimizer.param_groups for p in group["params"]]

    def score(self, batch: Any) -> LossTerm:
        batch = tree_map_only(Tensor, lambda t: t.to(self.device, non_blocking=True), batch)
        dtype = AUTOCAST_TYPES.get(self.options.precision)
        try:
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                term = self.criterion(batch)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UsageError("this model's BatchNorm needs a --batch-size of 2 or more") from None
        if not isinstance(term, LossTerm):
            raise UsageError(f"--criterion must return a LossTerm, not {type(term).__name__}")
        return term

    def step(
        self,
        step: int,
        batches: Sequence[Any],
        before_backward: Callable[[Any], None] = lambda loss: None,
        stop_requested: bool = False,
    ) -> StepResult:
        """One optimizer step on the mean loss of these batches and the other ranks'."""
        ranks = distributed.world_size()
        self._seed_dropout(step)
        buffers = {b: b.clone() for b in self.model.buffers() if b.is_floating_point()}
        terms: list[LossTerm] = []
        for number, batch in enumerate(batches, 1):
            with self._gradient_sync(number == len(batches)):
                terms.append(term := self.score(batch))
                before_backward(term.loss)
                if number == 1:
                    count, loss, stops = distributed.sum_over_ranks(
                        [term.count, term.loss.detach().sum(), stop_requested]
                    )
                    # Later batches are taken to count as much as the first, until we know.
                    expected = max(count, 1) * len(batches)
                # DDP averages over ranks, so each contributes `ranks` times its share.
                self.scaler.scale(term.loss.sum() * (ranks / expected)).backward()
        if len(batches) > 1:
            count, loss = distributed.sum_over_ranks(
                [sum(t.count for t in terms), sum(t.loss.detach().sum() for t in terms)]
            )

        self.scaler.unscale_(self.optimizer)
        correction = expected / count if count else 1.0
        if correction != 1:
            torch._foreach_mul_(
                [p.grad for p in self._parameters if p.grad is not None], correction
            )
        if self.options.clip_grad_norm:
            nn.utils.clip_grad_norm_(self._parameters, self.options.clip_grad_norm)
        if self.preconditioner is None:
            applied = all_finite(p.grad for p in self._parameters)
        else:
            # The curvature was gathered before the correction, and is quadratic in the gradient.
            applied = self.preconditioner.step(num_terms=count / ranks * correction**2)

        if applied:
            for term in terms:
                self.tally.add(term)
        else:
            self.optimizer.zero_grad()
            for buffer, before in buffers.items():  # A bad batch also poisons BatchNorm.
                buffer.copy_(before)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scaler.update()
        self.scheduler.step()
        return StepResult(loss / count if count else 0.0, applied, stops > 0)

    def _seed_dropout(self, step: int) -> None:
        seed = derive_seed("dropout", self.options.seed, step, distributed.rank())
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _gradient_sync(self, wanted: bool) -> contextlib.AbstractContextManager[None]:
        if wanted or not isinstance(self.model, DistributedDataParallel):
            return contextlib.nullcontext()
        return self.model.no_sync()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        distributed.broadcast_buffers(self.model)
        tally = Tally(self.criterion)
        for batch in batches:
            tally.add(self.score(batch))
        return tally.read()

    def state_dict(self) -> dict[str, Any]:
        return gather_state(self.optimizer, self.preconditioner, self.scheduler) | {
            "grad_scaler": self.scaler.state_dict(),
            "criterion": self.criterion.state_dict(),
        }

    def load_state_dict(self, checkpoint: dict[str, Any], step: int) -> None:
        restore_optimizer(self.optimizer, self.scheduler, checkpoint["optimizer"], step)
        if self.preconditioner is not None and checkpoint["preconditioner"] is not None:
            self.preconditioner.load_state_dict(checkpoint["preconditioner"])
        if checkpoint.get("grad_scaler"):
            self.scaler.load_state_dict(checkpoint["grad_scaler"])

    def close(self) -> None:
        if self.preconditioner is not None:
            self.preconditioner.close()
