import re

import torch
from torch import nn


class KFACPreconditioner:
    def __init__(
        self,
        model,
        *,
        factor_update_steps=1,
        inv_update_steps=1,
        damping=0.001,
        factor_decay=0.95,
        kl_clip=0.001,
        lr=0.1,
        accumulation_steps=1,
        compute_method="eigen",
        grad_worker_fraction=1.0,
        grad_scaler=None,
        skip_layers=(),
        update_factors_in_hook=True,
    ):
        self.steps, self.inv_update_steps = 0, inv_update_steps
        self._damping, self._decay, self._loss_scale = damping, factor_decay, grad_scaler
        self._layers = {
            module: name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | nn.Conv2d)
            and not any(re.search(pattern, name) for pattern in skip_layers)
        }
        self._factors = {name: {"G": None} for name in self._layers.values()}
        self._inverses, self._batch = {}, {}
        for module in self._layers:
            module.register_full_backward_hook(self._collect)

    def _collect(self, module, _, grads):
        if module.training:
            grad = grads[0].float() / (self._loss_scale() if self._loss_scale else 1)
            self._batch[self._layers[module]] = grad.view(*grad.shape[:2], -1).square().sum((0, 2))

    def reset_batch(self):
        self._batch.clear()

    def _invert(self):
        for name, factors in self._factors.items():
            self._inverses[name] = self._damping / (factors["G"] + self._damping)

    @torch.no_grad()
    def step(self):
        for name, new in self._batch.items():
            old = self._factors[name]["G"]
            self._factors[name] = {"G": new if old is None else new.lerp(old, self._decay)}
        self.reset_batch()
        if self.steps % self.inv_update_steps == 0:
            self._invert()
        for module, name in self._layers.items():
            module.weight.grad.view(len(module.weight), -1).mul_(self._inverses[name][:, None])
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps, "layers": dict(self._factors)}

    def load_state_dict(self, state, compute_inverses=True):
        self.steps, self._factors = state["steps"], dict(state["layers"])
        if compute_inverses:
            self._invert()
