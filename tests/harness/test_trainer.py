import json
import logging
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from oracles import assert_same
from processes import checkpoints, final_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from toys import bigram, fit, mlp, points, records

from kfac_train import Callback, ModelCallback
from kfac_train.runtime.errors import DivergedError


def test_a_run_learns_and_leaves_its_records():
    summary = fit(train=points(256), val=points(100, 1), epochs=4, batch_size=16)
    assert summary["val_accuracy"] > 0.85
    assert json.loads(Path("run/summary.json").read_text()) == summary
    assert (summary["steps"], summary["resumed_from_step"], summary["val_examples"]) == (64, 0, 100)
    assert Path("run", summary["checkpoint"]) == checkpoints("run")[-1]
    assert [r["step"] for r in records() if "val_loss" in r] == [16, 32, 48, 64]
    tags = EventAccumulator("run").Reload().Tags()["scalars"]
    assert {"train/loss", "train/lr", "val/accuracy", "kfac_angle_degrees/0"} <= set(tags)


@pytest.mark.parametrize(
    "kfac", [{"kfac_update_freq": 0}, {"kfac_damping": 0.1, "kfac_step_control": "none"}]
)
def test_accumulating_unequal_token_counts_gives_the_mean_over_tokens(kfac):
    tokens = torch.randint(6, (24, 5))
    targets = tokens.roll(1, 1).masked_fill(torch.arange(5) > torch.randint(5, (24, 1)), -100)
    data = TensorDataset(tokens, targets)
    for parts in (1, 3):
        fit(
            f"run{parts}",
            lambda: bigram(6).double(),
            data,
            data,
            criterion="token_cross_entropy",
            batch_size=12 // parts,
            batches_per_allreduce=parts,
            base_lr=0.3 / parts,
            kfac_max_rows=0,
            **kfac,
        )
    assert_close(final_weights("run3"), final_weights("run1"))


@pytest.mark.parametrize("examples", [1, 3, 9])
def test_few_examples_still_train_with_batch_norm(examples):
    assert fit(train=points(examples), batch_size=4, epochs=2)["steps"] == 2 * max(1, examples // 4)


@pytest.mark.parametrize("kfac_update_freq", [0, 10])
def test_a_bad_batch_is_skipped_and_spoils_nothing(kfac_update_freq):
    data = points()
    data.tensors[0][5] = math.nan
    assert fit(train=data, kfac_update_freq=kfac_update_freq)["skipped_steps"] == 3
    assert all(tensor.isfinite().all() for tensor in final_weights("run").values())


@pytest.mark.parametrize("factor", [math.nan, 1e6])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(factor):
    class Explode(Callback):
        def on_step_end(self, trainer):
            if trainer.step == 10:
                trainer.model[-1].weight.data.mul_(factor)

    with pytest.raises(DivergedError, match="diverged at step 20.*checkpoint-00000009"):
        fit(callbacks=[Explode()], checkpoint_steps=3, epochs=9)
    assert checkpoints("run")[-1].name == "checkpoint-00000009.pt"


def test_schedules_of_damping_and_frequency_apply_once():
    seen = []

    class Watch(Callback):
        def on_save_checkpoint(self, trainer, checkpoint):
            layer = checkpoint["preconditioner"]["layers"]["0"]
            seen.append((layer["solved_damping"][0], layer["solved_factors"][0].clone()))

    schedule = {
        "kfac_damping_decay": [1],
        "kfac_update_freq_decay": [2],
        "kfac_update_freq_alpha": 4,
    }
    fit(callbacks=[Watch()], checkpoint_steps=1, kfac_update_freq=1, kfac_damping=0.4, **schedule)
    assert [damping for damping, _ in seen] == [0.4] * 8 + [0.2] * 16
    refreshed = [step for step in range(1, 24) if not torch.equal(seen[step][1], seen[step - 1][1])]
    assert refreshed == [*range(1, 17), 20]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_to_full(precision):
    full, half = (fit(name, train=points(256), precision=name) for name in ("fp32", precision))
    assert 0 < abs(half["val_loss"] - full["val_loss"]) < 0.1


def test_model_callback(caplog):
    with pytest.raises(ValueError, match="str"):
        ModelCallback("resnet")
    source, trainer = mlp(), SimpleNamespace(device=torch.device("cpu"))
    source.mup_base_width = 8
    with caplog.at_level(logging.INFO, "kfac_train"):
        ModelCallback(source).setup(trainer)
    assert "mup_base_width=8" in caplog.text

    callback = ModelCallback(mlp, compile=True)
    callback.setup(trainer)
    callback.on_validate_start(trainer)
    assert not trainer.model.training
    callback.on_train_start(trainer)
    assert trainer.model.training
    for loss, words in ((None, "NoneType"), (torch.ones(3), r"\(3,\)")):
        with pytest.raises(ValueError, match=words):
            callback.on_before_backward(trainer, loss)

    weights = {f"model.{name}": value for name, value in source.state_dict().items()}
    callback.on_load_checkpoint(trainer, {"model": weights})
    callback.on_save_checkpoint(trainer, saved := {})
    assert_same(saved["model"], source.state_dict())
    del weights["model.0.bias"]
    for checkpoint in ({}, {"model": weights}):
        with pytest.raises(ValueError, match="no 'model'|missing"):
            callback.on_load_checkpoint(trainer, checkpoint)
    ModelCallback(nn.Identity, strict=False).on_load_checkpoint(trainer, {"model": weights})
