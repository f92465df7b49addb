"""What the trainer's step asks of a card, counted on any machine."""

import contextlib
import math

import pytest
import torch
from budget import count
from oracles import assert_same
from processes import final_weights
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close
from toys import fit, points, records

from kfac_train import Callback
from kfac_train.training.records import usage

ARMS = {
    "sgd": {"kfac_update_freq": 0},
    "adamw": {"optimizer": "adamw", "lr": 0.01},
    "muon": {"optimizer": "muon", "lr": 0.01},
    "kfac": {"kfac_update_freq": 4},
    "kfac-optimizer": {"optimizer": "kfac", "lr": 0.01, "kfac_update_freq": 4},
}


def deep(layers=2):
    blocks = [(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(layers)]
    return nn.Sequential(nn.Linear(4, 8), *(m for block in blocks for m in block), nn.Linear(8, 2))


class Count(Callback):
    """Steps 12 to 19, which lie between two logs."""

    def __init__(self):
        self.stack = contextlib.ExitStack()

    def on_step_end(self, trainer):
        if trainer.step == 11:
            self.budget = self.stack.enter_context(count())
        if trainer.step == 19:
            self.stack.close()


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize(
    "more",
    [{}, {"precision": "fp16", "batches_per_allreduce": 2, "clip_grad_norm": 1, "ema_decay": 0.9}],
)
@pytest.mark.usefixtures("as_on_a_card")
def test_host_reads_between_logs(arm, more):
    counter = Count()
    fit(model=deep, train=points(400), max_steps=20, callbacks=[counter], **ARMS[arm], **more)
    assert counter.budget.host_reads == (8 if arm == "kfac" else 0)


@pytest.mark.parametrize("arm", ARMS)
def test_a_bad_first_batch_changes_neither_weights_nor_statistics(arm):
    class Spoil(Callback):
        def on_train_start(self, trainer):
            self.hook = trainer.model.register_forward_pre_hook(lambda _, x: x[0] * math.nan)
            self.before = {n: w.clone() for n, w in trainer.model.state_dict().items()}

        def on_step_end(self, trainer):
            if trainer.step == 1:
                self.hook.remove()
                for name, weight in trainer.model.state_dict().items():
                    assert torch.equal(weight, self.before[name]) or "tracked" in name

    summary = fit(model=deep, max_steps=8, callbacks=[Spoil()], weight_decay=0.1, **ARMS[arm])
    assert summary["skipped_steps"] == 1 and summary["val_loss"] < 1
    assert all(math.isfinite(record.get("train_loss", 0)) for record in records())


@pytest.mark.parametrize("arm", ["sgd", "adamw", "muon"])
def test_a_weight_with_gaps_in_memory_trains_like_any_other(arm):
    def with_gaps():
        model = deep()
        model[-1].bias = nn.Parameter(model[-1].bias.detach().repeat_interleave(2)[::2])
        return model

    fit("dense", deep, max_steps=4, **ARMS[arm])
    fit("run", with_gaps, max_steps=4, **ARMS[arm])
    assert_close(
        final_weights("run")["7.bias"], final_weights("dense")["7.bias"], atol=1e-4, rtol=0
    )


def test_sparse_gradients_still_train_under_sgd():
    data = torch.utils.data.TensorDataset(torch.arange(16) % 4, torch.arange(16) % 2)
    model = nn.Embedding(4, 2, sparse=True)
    summary = fit("run", model, data, data, kfac_update_freq=0, weight_decay=0, lr=1, epochs=8)
    assert summary["val_accuracy"] == 1


@pytest.mark.parametrize("arm", ["adamw", "muon", "kfac", "kfac-optimizer"])
def test_compiling_covers_the_update_and_a_new_rate_compiles_nothing(arm, monkeypatch):
    compile, compiled, graphs = torch.compile, [], []

    def quickly(target, **keywords):
        compiled.append(target)
        return compile(
            target, backend="aot_eager", fullgraph=arm == "muon", dynamic=keywords.get("dynamic")
        )

    class Graphs(Callback):
        def on_step_end(self, trainer):
            graphs.append(counters["stats"]["unique_graphs"])

    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", quickly)
    settings = {"model": model, "max_steps": 12, "val_freq": 0, **ARMS[arm]}
    fit("eager", **settings)
    fit(compile=True, log_steps=1, callbacks=[Graphs()], **settings)
    assert len({record.get("lr") for record in records()}) > 6
    assert len(set(graphs[4:])) == 1
    # AdamW's update is one fused kernel as it is, and KFACOptimizer's gains nothing by compiling.
    assert (len(compiled) > 1) == (arm not in ("adamw", "kfac-optimizer"))
    assert_close(final_weights("run"), final_weights("eager"), atol=1e-3, rtol=0)


def test_cuda_graphs_and_tf32_are_asked_for(monkeypatch):
    modes, tf32 = [], []
    monkeypatch.setattr(torch, "compile", lambda target, mode=None: modes.append(mode) or target)

    class Watch(Callback):
        def on_step_end(self, trainer):
            tf32.append(torch.backends.cuda.matmul.allow_tf32)

    fit(max_steps=1, cuda_graphs=True, callbacks=[Watch()], **ARMS["sgd"])
    fit("exact", max_steps=1, tf32=False, callbacks=[Watch()], **ARMS["sgd"])
    assert (modes, tf32) == (["reduce-overhead"], [True, False])
    assert not torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        fit("by the newer switch", max_steps=1, **ARMS["sgd"])
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


def test_logs_give_the_optimizers_share_memory_and_utilisation(monkeypatch):
    fit("plain", model=deep, max_steps=10)
    monkeypatch.setattr(usage, "peak_flops", lambda device: 1e9)
    fit(model=deep, max_steps=10)
    assert_same(final_weights("run"), final_weights("plain"))
    [record] = [record for record in records() if "lr" in record]
    assert 0 < record["train_optimizer_share"] < 1 and record["train_peak_memory_bytes"] > 1e7
    flops = 6 * (4 * 8 + 2 * 8 * 8 + 8 * 2)
    pace = record["train_num_target_elements_per_second"]
    assert record["train_mfu"] == pytest.approx(flops * pace / 1e9)
