"""The lm recipe's `--tensor-parallel`. One run goes from four ranks to two, and ends on one."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from optimizer_worker import let_batches_pay_for
from torch.testing import assert_close
from transformers import Qwen3Config, Qwen3ForCausalLM

from kfac_train import lm
from kfac_train.runtime.errors import UsageError
from kfac_train.training.checkpoints.run_folder import open_checkpoint
from kfac_train.training.loop import Loop

SHARED = "--data words.txt --context 8 --max-steps 6 --val-tokens 64 --device cpu --quiet"
LLAMA = "--layers 1 --width 16 --heads 2"
QWEN = "--model split_recipe_checks:qwen"


def qwen(vocab_size):
    """Its plan has norms of each head, and its head is tied."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return Qwen3ForCausalLM(Qwen3Config(vocab_size=vocab_size, **sizes, **heads))


def run(folder, flags, until=None):
    """Each step has eight examples. With `until`, the run saves and stops after that step."""
    let_batches_pay_for("top")
    width = int(flags.partition("--tensor-parallel ")[2][:1] or 1)
    batch = 8 * width // dist.get_world_size()
    arguments = f"{SHARED} {flags} --batch-size {batch} --log-dir {folder}".split()
    if until is None:
        return lm.RECIPE.run(arguments)
    stopping = mock.patch.object(Loop, "_must_stop", lambda loop: loop._step + 1 == until)
    with stopping, pytest.raises(SystemExit):
        lm.RECIPE.run(arguments)
    return None


def begin():
    if dist.get_rank() == 0:
        Path("words.txt").write_text(" ".join(str(n * n % 97) + "abcde"[n % 5] for n in range(900)))
    dist.barrier()
    run("moved", f"{LLAMA} --tensor-parallel 2 --parallel fsdp", until=2)


def go_on():
    run("moved", f"{LLAMA} --tensor-parallel 2 --parallel ddp", until=4)
    # Some batches leave a tail of the head idle on one rank.
    run("tails", f"{LLAMA} --parallel fsdp --criterion adaptive_loss")
    run("qwen-split", f"{QWEN} --tensor-parallel 2")
    run("adamw", f"{LLAMA} --optimizer adamw", until=3)
    run("adamw", f"{LLAMA} --optimizer adamw --tensor-parallel 2")
    with pytest.raises(UsageError, match="does not divide the model's 1 attention heads"):
        run("refused", "--layers 1 --width 16 --heads 1 --tensor-parallel 2")
    with pytest.raises(UsageError, match="needs --model llama, or a model with a tp_plan"):
        run("refused", f"{LLAMA} --model transformer --tensor-parallel 2")


def finish():
    with pytest.raises(UsageError, match="needs a multiple of that many processes, not 1"):
        run("moved", LLAMA)
    assert run("moved", f"{LLAMA} --tensor-parallel 1")["resumed_from_step"] == 4
    for split, flags in {
        "moved": LLAMA,
        "qwen-split": QWEN,
        "adamw": f"{LLAMA} --optimizer adamw",
    }.items():
        run("whole", flags)
        found, expected = (open_checkpoint(Path(own))["model"] for own in (split, "whole"))
        assert_close(found, expected, rtol=0, atol=1e-4)
        found, expected = (Path(own, "metrics.jsonl").read_text() for own in (split, "whole"))
        found, expected = (json.loads(own.splitlines()[-1]) for own in (found, expected))
        for name in ("val_loss", "val_num_target_elements"):
            assert found[name] == pytest.approx(expected[name], rel=1e-4)
        shutil.rmtree("whole")
