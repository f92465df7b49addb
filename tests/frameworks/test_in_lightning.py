"""KFACOptimizer in Lightning, which runs both passes inside the step's closure."""

import pytest
import torch
from framework_runs import (
    MAX_NORM,
    RESUME_AT,
    STEPS,
    assert_rows,
    assert_same_weights,
    batches,
    mean_of_batches,
    optimizer_and_schedule,
    plain_loop,
    tiny_llama,
)
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader


class Module(LightningModule):
    """Like many, it has no `forward` of its own."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.model(**batch)

    def configure_optimizers(self):
        optimizer, schedule = optimizer_and_schedule(self)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def new_scaler():
    """Its scale doubles between refreshes."""
    return torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)


def fit(model, accumulation, precision, resume=None):
    # On a CPU, Lightning would take "16-mixed" to mean bfloat16.
    is_scaled = precision == "16-mixed"
    trainer = Trainer(
        accelerator="cpu",
        precision=None if is_scaled else precision,
        plugins=MixedPrecision(precision, "cpu", new_scaler()) if is_scaled else None,
        max_steps=STEPS,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=MAX_NORM,
        val_check_interval=2 * accumulation,
        callbacks=ModelCheckpoint("out", "{step}", every_n_train_steps=RESUME_AT),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Lightning starts a loader again when it resumes within an epoch.
    data, done = batches(accumulation), RESUME_AT * accumulation if resume else 0
    data = data[done:] + data[:done]
    loaders = (DataLoader(each, batch_size=None) for each in (data, batches()[:1]))
    trainer.fit(Module(model), *loaders, ckpt_path=resume, weights_only=True)
    assert trainer.global_step == STEPS
    assert_rows(trainer.optimizers[0])
    return model


@pytest.mark.parametrize(
    ("accumulation", "precision", "dtype", "autocast"),
    [
        (2, "32-true", torch.float32, None),
        (2, "bf16-mixed", torch.float32, torch.bfloat16),
        (2, "16-mixed", torch.float32, torch.float16),
        (1, "bf16-true", torch.bfloat16, None),
    ],
)
def test_it_gives_a_plain_loops_weights_and_resumes_to_them(
    accumulation, precision, dtype, autocast
):
    scaler = new_scaler() if autocast == torch.float16 else None
    expected = plain_loop(
        tiny_llama().to(dtype), batches(accumulation), mean_of_batches, autocast, scaler
    )
    assert_same_weights(fit(tiny_llama(), accumulation, precision), expected)
    resumed = fit(tiny_llama(seed=1), accumulation, precision, f"out/step={RESUME_AT}.ckpt")
    assert_same_weights(resumed, expected)
