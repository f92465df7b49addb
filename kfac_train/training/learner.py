"""Model, criterion, optimizer, preconditioner and scheduler, and the step that they take."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from kfac_train.criteria import CriterionConfig, CriterionsFactory, LossTerm
from kfac_train.curvature.batching import sent_to
from kfac_train.curvature.wrappers import unwrap
from kfac_train.data.examples import derive_seed
from kfac_train.optimizer import KFACOptimizer
from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.shards import local_part
from kfac_train.training import parallel, tensor_parallel
from kfac_train.training.averaging import WeightAverage, restore_live_weights
from kfac_train.training.blocks import recompute_activations
from kfac_train.training.checkpoints.file import gather_state
from kfac_train.training.checkpoints.resume import restore_optimizer
from kfac_train.training.options import TrainingOptions
from kfac_train.training.plan import Plan
from kfac_train.training.preconditioning import build_preconditioner
from kfac_train.training.records.tally import Tally, as_vector
from kfac_train.training.records.usage import Stopwatch
from kfac_train.training.schedule import length_for_optimizer, rate_schedule
from kfac_train.training.skipping import BufferSnapshot, leaving_buffers_alone, step_if_finite

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StepResult(NamedTuple):
    """The same on every rank."""

    loss: float
    applied: bool
    overflow_expected: bool  # A loss scale that is still on its way down.


class Learner:
    """A step reads nothing back from the device, apart from `KFAC.step()`'s answer."""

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
        self._cleanup = contextlib.ExitStack()
        parallel.check_layout(model, options.parallel)
        self.model = model if options.sharded else parallel.replicate(model, may_idle)
        # Before sharding, since a criterion may copy the model for a reference.
        self.criterion = CriterionsFactory.build_criterion(criterion, self.model)
        if options.sharded:
            parallel.shard(unwrap(model), device, may_idle, options)
            for reference in self._reference_models():
                reference.to(device)
        if options.activation_checkpointing:
            recompute_activations(unwrap(model), self._cleanup)
        self.optimizer = options.arm.build(self.model, options)
        self.scheduler = LambdaLR(self.optimizer, rate_schedule(options, plan))
        self._plan = plan
        self._give_length_of_run()
        self.scaler = torch.amp.GradScaler(device.type, enabled=options.precision == "fp16")
        self.preconditioner = build_preconditioner(
            self.model, self.optimizer, options, plan, self.scaler
        )
        self.average = WeightAverage(model, options.ema_decay) if options.ema_decay else None
        self.tally = Tally(self.criterion, device)
        self.update_clock = Stopwatch(device)
        self._parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._unread: list[Tensor] = []
        # Of the ranks that share a batch, one reports it.
        self._reports = distributed.rank() % options.tensor_parallel == 0

    @property
    def curvature(self) -> Any:
        """Whichever of the preconditioner and the optimizer has a report and diagnostics."""
        return self.preconditioner or (self.optimizer if self.options.uses_curvature else None)

    def _give_length_of_run(self) -> None:
        if isinstance(self.optimizer, KFACOptimizer):
            self.optimizer.total_steps = length_for_optimizer(self.options, self._plan)

    def _reference_models(self) -> list[nn.Module]:
        parts = vars(self.criterion).values()
        return [part for part in parts if isinstance(part, nn.Module) and part is not self.model]

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda" and tensor.is_cpu and not tensor.is_sparse:
            tensor = tensor.pin_memory()  # Or else the copy waits for the card.
        return sent_to(tensor, self.device)

    def score(self, batch: Any) -> LossTerm:
        batch = tree_map_only(Tensor, self._to_device, batch)
        dtype = AUTOCAST_TYPES.get(self.options.precision)
        if self.options.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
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
    ) -> None:
        """One optimizer step on the mean loss of these batches and the other ranks'."""
        ranks = distributed.world_size()
        self._seed_dropout(step)
        buffers = BufferSnapshot(self.model)
        terms: list[LossTerm] = []
        for number, batch in enumerate(batches, 1):
            with parallel.gradient_sync(self.model, wanted=number == len(batches)):
                terms.append(term := self.score(batch))
                before_backward(term.loss)
                if number == 1:
                    count, loss = self._totals(terms)
                    # Later batches are taken to count as much as the first, until we know.
                    expected = count.clamp_min(1) * len(batches)
                # Gradients are averaged over ranks, so each contributes `ranks` times its share.
                self.scaler.scale(term.loss.sum() * (ranks / expected)).backward()

        with self.update_clock.running():
            self.scaler.unscale_(self.optimizer)
            if is_split := self.options.tensor_parallel > 1:
                tensor_parallel.settle_gradients(self._parameters)
            terms_per_rank = count / ranks
            if len(batches) > 1:
                count, loss = self._totals(terms)
                correction = torch.where(count > 0, expected / count, 1.0)
                self._scale_gradients(correction)
                # Curvature was gathered before the correction, and is quadratic in the gradient.
                terms_per_rank = count / ranks * correction**2
            if self.options.clip_grad_norm:
                clip = tensor_parallel.clip_gradients if is_split else nn.utils.clip_grad_norm_
                clip(self._parameters, self.options.clip_grad_norm)
            if self.scaler.is_enabled() and isinstance(self.optimizer, KFACOptimizer):
                self.optimizer._backward_scale = self.scaler._get_scale_async()
            if self.preconditioner is None:
                applied = step_if_finite(self.optimizer, self.device)
            else:
                finite = self.preconditioner.step(num_terms=terms_per_rank)
                applied = torch.full((), finite, device=self.device)
                self.optimizer.step()
            self.optimizer.zero_grad()
            self.scaler.update()
            self.scheduler.step()

        buffers.restore_unless(applied)  # A bad batch also poisons BatchNorm.
        if self.average:
            self.average.update(step + 1)
        for term in terms if self._reports else ():
            self.tally.add(term, applied)
        mean_loss = torch.where(count > 0, loss / count, 0.0)
        loss_scale = self.scaler.scale(torch.ones((), device=self.device))
        self._unread.append(as_vector([mean_loss, applied, loss_scale], self.device))

    def coming_rate(self) -> float:
        """The learning rate of the next step. It may wait for the device."""
        rate_in_use = getattr(self.optimizer, "rate_in_use", None)
        return float(rate_in_use() if rate_in_use else self.optimizer.param_groups[0]["lr"])

    def read_results(self) -> list[StepResult]:
        """Of each step since the last reading."""
        unread, self._unread = self._unread, []
        rows = torch.stack(unread).tolist() if unread else []
        return [StepResult(loss, bool(ok), not ok and scale > 1) for loss, ok, scale in rows]

    def _totals(self, terms: Sequence[LossTerm]) -> Tensor:
        """The count and the summed loss, over these terms and the other ranks'."""
        numbers = [number for term in terms for number in (term.count, term.loss.detach().sum())]
        return distributed.summed(as_vector(numbers, self.device).view(-1, 2).sum(0))

    def _scale_gradients(self, factor: Tensor) -> None:
        if grads := [local_part(p.grad) for p in self._parameters if p.grad is not None]:
            torch._foreach_mul_(grads, factor.to(torch.promote_types(grads[0].dtype, torch.float)))

    def _seed_dropout(self, step: int) -> None:
        part = distributed.rank() // self.options.tensor_parallel
        seed = derive_seed("dropout", self.options.seed, step, part)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    @torch.no_grad()
    def flops_per_element(self, batch: Any) -> float | None:
        """Three times the forward pass's, for each unit of the criterion's throughput.

        `None` where that rule would flatter: with frozen weights, or a reference model. And under
        tensor parallelism, where the counter sees some operations whole and some in part.
        """
        if self.options.tensor_parallel > 1:
            return None
        if self._reference_models() or not all(p.requires_grad for p in self.model.parameters()):
            return None
        with (
            leaving_buffers_alone(self.model),
            torch.compiler.set_stance("force_eager"),
            FlopCounterMode(display=False) as counter,
        ):
            term = self.score(batch)
        parallel.free_gathered_weights(self.model)
        elements = float(term.counters.get(self.criterion.throughput_metric_name, term.count))
        return 3 * counter.get_total_flops() / elements if elements else None

    def averaged(self) -> contextlib.AbstractContextManager[dict[str, Tensor] | None]:
        """While it lasts the model holds the weights to score or save, and it gives the others."""
        return self.average.in_place() if self.average else contextlib.nullcontext()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[tuple[Any, bool]]) -> dict[str, float]:
        """Each batch comes with whether it counts."""
        distributed.broadcast_buffers(self.model)
        tally = Tally(self.criterion, self.device)
        try:
            for batch, counts in batches:
                term = self.score(batch)
                if counts and self._reports:
                    tally.add(term)
        finally:
            parallel.free_gathered_weights(self.model)
        return tally.read()

    def state_dict(self) -> dict[str, Any]:
        """A sharded optimizer's is left out, since all ranks must gather it together."""
        optimizer = None if self.options.sharded else self.optimizer
        return gather_state(optimizer, self.preconditioner, self.scheduler) | {
            "grad_scaler": self.scaler.state_dict(),
            "criterion": self.criterion.state_dict(),
        }

    def load_state_dict(self, checkpoint: dict[str, Any], step: int) -> None:
        """The model holds the checkpoint's weights already."""
        self._give_length_of_run()  # A resume at another batch size changes it.
        restore_optimizer(
            self.optimizer,
            self.scheduler,
            checkpoint["optimizer"],
            step,
            keep_own_settings=self.options.arm.keeps_own_settings,
        )
        restore_live_weights(self.model, checkpoint.get("live_weights") or {})
        if self.preconditioner is not None and checkpoint["preconditioner"] is not None:
            self.preconditioner.load_state_dict(checkpoint["preconditioner"])
        if checkpoint.get("grad_scaler"):
            self.scaler.load_state_dict(checkpoint["grad_scaler"])

    def close(self) -> None:
        self._cleanup.close()
        for part in (self.preconditioner, self.optimizer):
            if hasattr(part, "close"):
                part.close()  # type: ignore[union-attr]
