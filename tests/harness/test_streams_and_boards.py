import json
import os
from pathlib import Path

import pytest
import torch
from oracles import assert_same
from processes import final_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Flowing, SignalAt, fit, points

from kfac_train import Callback, Criterion, CriterionsFactory, LossTerm
from kfac_train.runtime.errors import UsageError


@CriterionsFactory.register("from_columns")
class FromColumns(Criterion):
    def forward(self, batch):
        logits = self.model(batch["x"])
        return LossTerm(torch.nn.functional.cross_entropy(logits, batch["y"], reduction="sum"), 8)


def streamed():
    from datasets import Dataset

    inputs, labels = points(44).tensors
    table = Dataset.from_dict({"x": inputs.tolist(), "y": labels.tolist()})
    return table.to_iterable_dataset(num_shards=3).with_format("torch")


@pytest.mark.parametrize("stop_at", [3, 10])  # The second is where a pass ends.
def test_a_hugging_face_stream_resumes_exactly(stop_at):
    def run(folder, **settings):
        return fit(folder, train=streamed(), val=streamed(), criterion="from_columns", **settings)

    assert run("whole", max_steps=16)["val_examples"] == 44
    with pytest.raises(SystemExit):
        run("run", max_steps=16, callbacks=[SignalAt(stop_at)])
    assert run("run", max_steps=16)["resumed_from_step"] == stop_at + 1
    assert_same(final_weights("run"), final_weights("whole"))


class Shuffled(Flowing):
    def __iter__(self):
        return (self.items[index] for index in torch.randperm(len(self.items)))


def test_a_stream_without_state_skips_what_it_has_seen():
    with pytest.raises(UsageError, match="max_steps"):
        fit(train=Flowing(points()))
    with pytest.raises(UsageError, match="empty"):
        fit(train=Flowing([]), max_steps=1)
    with pytest.raises(SystemExit):  # It stops in its second pass.
        fit(train=Shuffled(points()), max_steps=20, callbacks=[SignalAt(10)])
    assert fit(train=Shuffled(points()), max_steps=20)["resumed_from_step"] == 11
    fit("whole", train=Shuffled(points()), max_steps=20)
    assert_same(final_weights("run"), final_weights("whole"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_training_goes_on_when_tensorboards_disk_is_full(capsys):
    class Fill(Callback):
        def on_train_start(self, trainer):
            if trainer.step == 8:
                with open("/dev/full", "wb") as full:
                    os.dup2(full.fileno(), trainer._records._boards[0]._file.fileno())

    assert fit(callbacks=[Fill()])["steps"] == 24
    assert capsys.readouterr().err.count("No space left") == 1


def test_text_reaches_tensorboard_as_text():
    class Say(Callback):
        def on_step_end(self, trainer):
            trainer.log_text("a\x1b[2Jb", "<script>\r# *x*")

    fit(max_steps=1, callbacks=[Say()])
    [event] = EventAccumulator("run").Reload().Tensors("a\\x1b[2Jb/text_summary")
    assert event.tensor_proto.string_val == [b"    <script>\n    # *x*\n"]


def test_weights_and_biases_offline(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    try:
        summary = fit(epochs=1, wandb="a-project")
    finally:
        wandb.teardown()
    [file] = Path("run/wandb").glob("offline-run-*/*.wandb")
    for text in ("a-project", "kfac_update_freq", "val/loss", json.dumps(summary["val_loss"])):
        assert text.encode() in file.read_bytes()
