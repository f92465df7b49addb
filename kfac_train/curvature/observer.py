"""A model's layers and the capture of their samples, for both `KFAC` and `KFACOptimizer`."""

import weakref
from collections.abc import Hashable, Iterable

import torch
from torch import nn

from kfac_train.curvature.capture.hooks import Capture
from kfac_train.curvature.capture.kept_samples import ShardRecorder
from kfac_train.curvature.capture.model_hooks import NO_DATA_PARALLEL
from kfac_train.curvature.capture.recorder import Recorder
from kfac_train.curvature.diagnostics import PhaseTimer
from kfac_train.curvature.layers.discovery import discover
from kfac_train.curvature.wrappers import unwrap, wrapper_chain

NO_JOIN = (
    "K-FAC does not support DistributedDataParallel.join(), because every rank must take every "
    "step. Give all ranks the same number of batches, as DistributedSampler does, or pass "
    "throw_on_early_termination=True."
)


def _close(capture: "weakref.ref[Capture]") -> None:
    """The reference is weak, or a model that refers to its optimizer would never be freed."""
    if (alive := capture()) is not None:
        alive.close()


class Observer:
    """It stays attached to a model until it is closed or dropped."""

    def __init__(
        self,
        model: nn.Module,
        skip_layers: Iterable[str] | None,
        max_rows: int | None,
        *,
        join_bias: bool = False,
        split_fused: bool = False,
        is_sharded: bool = False,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if any(
            isinstance(w, nn.DataParallel) and len(w.device_ids) > 1 for w in wrapper_chain(model)
        ):
            raise ValueError(NO_DATA_PARALLEL)
        self.model = unwrap(model)
        self.timer = PhaseTimer()
        self._skip_layers = (
            [skip_layers] if isinstance(skip_layers, str) else [*(skip_layers or ())]
        )
        self._form = {"join_bias": join_bias, "split_fused": split_fused}
        self._recording = max_rows, self.timer, grad_scaler
        self._recorder_type = ShardRecorder if is_sharded else Recorder
        self._wrappers = [w for w in wrapper_chain(model) if w is not self.model]
        self._attach()

    def _attach(self) -> None:
        self.coverage = discover(self.model, self._skip_layers, **self._form)
        self.layers = self.coverage.layers
        self.recorder = self._recorder_type(self.layers, *self._recording)
        self.capture = Capture(self.model, self.coverage, self.recorder)
        self._detach = weakref.finalize(self, _close, weakref.ref(self.capture))
        self._parameters = {id(p): p for p in self.model.parameters()}

    def follow_model(self, optimized: Iterable[torch.Tensor]) -> bool:
        """Attach anew if a weight was resized, or the optimizer has a new one of the model's."""
        if all(layer.weight.shape == layer.weight_shape for layer in self.layers):
            unknown = {id(p) for p in optimized} - self._parameters.keys()
            if not unknown or unknown.isdisjoint(map(id, self.model.parameters())):
                return False
        self._detach()
        self._attach()
        return True

    def refuse_join(self) -> None:
        """Call it before a step's collectives, which a rank that has joined would never answer."""
        for wrapper in (*self._wrappers, *self.capture.parallel_wrappers):
            join = vars(wrapper).get("_join_config")
            waits = join and join.enable and not join.throw_on_early_termination
            if waits and wrapper.process_group.size() > 1:  # type: ignore[operator, union-attr]
                raise ValueError(NO_JOIN)

    def placement(self) -> Hashable:
        """It changes when a weight is moved, cast, frozen or thawed."""
        weights = (layer.weight for layer in self.layers)
        return tuple((id(w), w.dtype, w.device, w.requires_grad) for w in weights)

    @property
    def is_attached(self) -> bool:
        return self._detach.alive

    def close(self) -> None:
        self._detach()
