"""The examples of docs/frameworks.md, run as they are printed."""

import re
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from framework_runs import (
    assert_rows,
    collate,
    sequences,
    tiny_llama,
    tiny_tokenizer,
)
from torch.utils.data import DataLoader

PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
EXAMPLES = {
    section.splitlines()[0]: code
    for section in PAGE.split("\n## ")[1:]
    if (code := "".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)))
}
LOOPS = ["Plain PyTorch", "Hugging Face Trainer", "TRL", "Lightning", "accelerate"]


def test_every_example_is_run():
    assert list(EXAMPLES) == LOOPS


@pytest.mark.parametrize("loop", LOOPS)
def test_an_example_lowers_the_loss(loop, monkeypatch):
    # The examples leave the choice of a device to the framework.
    monkeypatch.setattr(
        "lightning.pytorch.accelerators.CUDAAccelerator.is_available", lambda: False
    )
    model, rows = tiny_llama(tied=True), [{"input_ids": ids} for ids in sequences(16)]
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
    optimizer = names["trainer"].optimizers[0] if loop == "Lightning" else names["optimizer"]
    assert_rows(getattr(optimizer, "optimizer", optimizer))
    with torch.no_grad():
        assert model.cpu()(**batch).loss < before - 0.001
