"""With the automatic rate, whatever a framework writes to `lr` gives only the schedule's shape."""

import lightning
import pytest
import torch
from framework_runs import QUIET_ON_CPU, collate, examples, forget_accelerator, tiny_llama
from stable_baselines3 import PPO
from timm.scheduler import CosineLRScheduler, StepLRScheduler
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from kfac_train import KFACOptimizer

STEPS = 40


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def assert_same_movement(start, one, other, tolerance=0.02):
    assert (one - other).norm() < tolerance * (other - start).norm()


def in_trainer(keywords, **arguments):
    forget_accelerator()
    model, rows = tiny_llama(), examples()
    arguments = TrainingArguments(
        "out", max_steps=6, save_strategy="no", **QUIET_ON_CPU | arguments
    )
    optimizer = KFACOptimizer, keywords
    Trainer(model, arguments, collate, rows, optimizer_cls_and_kwargs=optimizer).train()
    return flat(model)


def test_trainer_takes_the_same_steps_however_the_automatic_rate_is_asked_for():
    start, schedule = flat(tiny_llama()), {"warmup_steps": 2, "lr_scheduler_type": "cosine"}
    plain = in_trainer({}, **schedule)
    for keywords in ({"lr": 1.0}, {"lr": 2e-6, "auto_lr": True}):
        assert_same_movement(start, in_trainer(keywords, **schedule), plain)
    gentle = in_trainer({"step_scale": 0.1}, **schedule)
    assert 0.05 < (gentle - start).norm() / (plain - start).norm() < 0.2


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()


def batches():
    inputs = torch.randn(STEPS, 32, 4, generator=torch.Generator().manual_seed(1)).double()
    return [(x, x.flip(1).sin()) for x in inputs]


def in_a_loop(make_stepper, **keywords):
    """The weights at the end, and the `lr` of each step."""
    model, rates = net(), []
    optimizer = KFACOptimizer(model, **keywords)
    after_step = make_stepper(optimizer)
    for step, (x, y) in enumerate(batches()):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        after_step(step + 1)
    return flat(model), rates


def under_lambda_lr(shape):
    def stepper(optimizer):
        scheduler = LambdaLR(optimizer, lambda step: shape[min(step, STEPS - 1)])
        return lambda _: scheduler.step()

    return in_a_loop(stepper)[0]


TIMM = {
    "cosine": lambda optimizer: CosineLRScheduler(
        optimizer, STEPS, lr_min=1e-6, warmup_t=15, warmup_lr_init=1e-6, t_in_epochs=False
    ),
    "step": lambda optimizer: StepLRScheduler(optimizer, 15, 0.3, t_in_epochs=False),
}


@pytest.mark.parametrize("keywords", [{}, {"lr": 1.0}, {"lr": 5e-5, "auto_lr": True}])
@pytest.mark.parametrize("name", TIMM)
def test_timms_schedulers_give_the_steps_that_torchs_would(name, keywords):
    first = KFACOptimizer(net(), **keywords).param_groups[0]["lr"]
    weights, rates = in_a_loop(lambda optimizer: TIMM[name](optimizer).step_update, **keywords)
    assert_same_movement(flat(net()), weights, under_lambda_lr([rate / first for rate in rates]))


def test_a_schedule_that_lightning_writes_by_hand_is_only_a_shape():
    """Lightning's manual warms up by assigning to `lr` in `optimizer_step`."""
    shape = [min(1.0, (step + 1) / 5) * (1 - step / STEPS) for step in range(STEPS)]

    class Module(lightning.LightningModule):
        def __init__(self, peak):
            super().__init__()
            self.net, self.peak = net(), peak

        def training_step(self, batch):
            return F.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return KFACOptimizer(self.parameters(), self.peak, auto_lr=True)

        def optimizer_step(self, epoch, index, optimizer, closure):
            for group in optimizer.param_groups:
                group["lr"] = self.peak * shape[self.global_step]
            optimizer.step(closure)

    def fit(peak):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
        trainer.fit(module := Module(peak), torch.utils.data.DataLoader(batches(), None))
        return flat(module)

    def loss(weights):
        nn.utils.vector_to_parameters(weights, (model := net()).parameters())
        return sum(F.mse_loss(model(x), y).item() for x, y in batches())

    weights = fit(1e-7)
    assert_same_movement(flat(net()), weights, fit(10.0))
    assert loss(weights) < 1.3 * loss(under_lambda_lr(shape)) < 0.5 * loss(flat(net()))


def test_stable_baselines3_gets_the_automatic_rate_whatever_its_own():
    def agent(rate):
        keywords = {"optimizer_class": KFACOptimizer, "optimizer_kwargs": {"auto_lr": True}}
        keywords["net_arch"] = [8]
        settings = {"n_steps": 64, "n_epochs": 3, "seed": 0, "device": "cpu"}
        return PPO("MlpPolicy", "CartPole-v1", rate, policy_kwargs=keywords, **settings)

    start = flat(agent(1.0).policy)
    low, high = (agent(rate).learn(128) for rate in (1e-7, 3e-2))
    assert_same_movement(start, flat(low.policy), flat(high.policy))
    low.save("agent")
    loaded = PPO.load("agent", device="cpu").policy.optimizer
    assert_close(loaded.rate_in_use(), low.policy.optimizer.rate_in_use())
