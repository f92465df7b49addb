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
from torch import nn
from torch.utils.data import DataLoader
from toys import points

PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
EXAMPLES = {
    section.splitlines()[0]: code
    for section in PAGE.split("\n## ")[1:]
    if (code := "".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)))
}
LOOPS = ["Plain PyTorch", "Hugging Face Trainer", "TRL", "Lightning", "accelerate"]
OTHER_FIELDS = AGENT, GAN, RECOMMENDER = (
    "stable-baselines3",
    "GANs",
    "Recommenders and sparse gradients",
)
CONFIG = "A config that names the class"


def test_every_example_is_run():
    """tests/release/test_stored_optimizer.py runs the last."""
    assert list(EXAMPLES) == [*LOOPS, "skorch", *OTHER_FIELDS, CONFIG, "Older checkpoints"]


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


def test_the_agent_learns_to_balance_the_pole():
    exec(EXAMPLES[AGENT], names := {})
    agent = names["agent"]
    assert "chosen automatically" in agent.policy.optimizer.report().summary()
    lengths = [episode["l"] for episode in agent.ep_info_buffer]
    assert sum(lengths[-5:]) / 5 > 60  # A random agent lasts about 22 steps.


def test_the_generator_comes_near_the_data():
    """A GAN circles its goal, so this takes the median of 15 runs. They start 2.2 away from it."""
    centre, distances = torch.tensor([2.0, -1.0]), []
    for batches in centre + 0.5 * torch.randn(15, 200, 64, 2):
        generator, critic = (
            nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))
            for inputs, outputs in ((8, 2), (2, 1))
        )
        exec(EXAMPLES[GAN], {"generator": generator, "critic": critic, "batches": batches})
        distances.append((generator(torch.randn(2000, 8)).mean(0) - centre).norm())
    assert torch.stack(distances).median() < 1.3


def test_the_recommender_learns_from_sparse_gradients():
    ratings = torch.randn(50, 3) @ torch.randn(3, 40)
    pairs = zip(torch.randint(50, (150, 128)), torch.randint(40, (150, 128)))
    names = {"batches": [(users, items, ratings[users, items]) for users, items in pairs]}
    exec(EXAMPLES[RECOMMENDER], names)
    users, items = (table.weight for table in names["tables"])
    assert users.grad.is_sparse and (users @ items.T - ratings).var() < 0.05 * ratings.var()
