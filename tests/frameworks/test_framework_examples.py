"""The examples of docs/frameworks.md, run as they are printed."""

import copy
import re
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from framework_runs import (
    assert_rows,
    assert_same_weights,
    collate,
    sequences,
    tiny_llama,
    tiny_tokenizer,
)
from torch.utils.data import DataLoader
from toys import points

PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
EXAMPLES = {
    section.splitlines()[0]: code
    for section in PAGE.split("\n## ")[1:]
    if (code := "".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)))
}
LOOPS = ["Plain PyTorch", "Hugging Face Trainer", "TRL", "Lightning", "accelerate"]
CONFIG = "A config that names the class"


def test_every_example_is_run():
    """tests/release/test_stored_optimizer.py runs the last."""
    assert list(EXAMPLES) == [*LOOPS, "skorch", CONFIG, "Older checkpoints"]


def optimizer_in(names):
    trainer = names.get("trainer")
    optimizer = names.get("optimizer") or getattr(trainer, "optimizer", None)
    optimizer = optimizer or trainer.optimizers[0]
    return getattr(optimizer, "optimizer", optimizer)


@pytest.mark.parametrize("loop", [*LOOPS, CONFIG])
def test_an_example_lowers_the_loss_at_the_automatic_rate(loop, monkeypatch):
    # The examples leave the choice of a device to the framework.
    monkeypatch.setattr(
        "lightning.pytorch.accelerators.CUDAAccelerator.is_available", lambda: False
    )
    model, rows = tiny_llama(tied=True), [{"input_ids": ids} for ids in sequences(16) * 2]
    batch = collate(rows)
    before = model(**batch).loss.item()
    names = {
        "model": model,
        "tokenizer": tiny_tokenizer(),
        "dataset": Dataset.from_list(rows),
        "collate": collate,
        "loader": DataLoader(rows, batch_size=2, collate_fn=collate),
    }
    exec(EXAMPLES[loop], names)
    assert_rows(optimizer_in(names))
    assert "chosen automatically" in optimizer_in(names).report().summary()
    with torch.no_grad():
        assert model.cpu()(**batch).loss < before - 1e-4


@pytest.mark.parametrize("lr", [None, 0.02])
def test_the_skorch_example_learns_and_resumes(lr):
    features, labels = points(512).tensors
    names = {"features": features, "labels": labels}
    exec(EXAMPLES["skorch"].replace("lr=None", f"lr={lr}"), names)
    net = names["net"]
    assert net.history[-1, "valid_acc"] > 0.8
    assert ("automatically" in net.optimizer_.report().summary()) == (lr is None)
    files = {"f_params": "weights.pt", "f_optimizer": "optimizer.pt"}
    net.save_params(**files)
    unbroken = copy.deepcopy(net.partial_fit(features, labels, epochs=1).module_)
    net.initialize().load_params(**files)
    assert_same_weights(net.partial_fit(features, labels, epochs=1).module_, unbroken)
