"""`--parallel fsdp`, and its checkpoints."""

import json
import os
import pickle
import resource
import shutil
from pathlib import Path

import pytest
import torch
from oracles import assert_same
from processes import DIGITS, ROOT, final_weights, python
from sharded_worker import OPTIMIZERS, Net, text, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close
from toys import fit, mlp

from kfac_train import cifar, lm, preference
from kfac_train.export import export
from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.sample import sample
from kfac_train.training.checkpoints import sharded
from kfac_train.training.checkpoints.run_folder import open_checkpoint
from kfac_train.training.meta_init import initial_values, weights_on_meta

STORED = ROOT / "tests/fixtures/format-2"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sharded"))
        python(ROOT / "tests/ranks/sharded_worker.py")
    return folder


def weights(folder):
    return open_checkpoint(Path(folder))["model"]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_number_of_ranks_gives_the_unsharded_runs_weights(runs, name, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    expected = train("plain", name, parallel="ddp")
    for run in (f"{name}{how}-{ranks}" for how in ("", "-resumed") for ranks in (1, 2, 3)):
        assert_close(weights(runs / run), final_weights("plain"), rtol=0, atol=1e-4)
        assert summary(runs / run)["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
        assert summary(runs / run)["resumed_from_step"] == (11 if "resumed" in run else 0)
    assert_same(weights(runs / f"{name}-resumed-2"), weights(runs / f"{name}-2"))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_scoring_again_gives_the_same_figure(runs, ranks):
    scored = json.loads((runs / f"adamw-{ranks}/evaluation.json").read_text())
    assert scored["val_loss"] == pytest.approx(summary(runs / f"adamw-{ranks}")["val_loss"])


def test_a_full_disk_keeps_the_last_one():
    shutil.copytree(STORED / "stopped", "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UsageError, match="cannot save.*too large.*intact"):
            train("run", "adamw")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("run").glob("*checkpoint*")] == ["checkpoint-00000011.dcp"]


def test_ten_kills_change_nothing(runs):
    assert summary(runs / "killed")["resumed_from_step"] > 5
    assert_same(weights(runs / "killed"), weights(runs / "spared"))
    names = sorted(path.name for path in (runs / "killed").glob("*checkpoint*"))
    assert names == ["checkpoint-00000010.dcp", "checkpoint-best.dcp"]


def test_meta_builds_streams_and_bad_batches_do_not_depend_on_the_ranks(runs):
    for name, others in (("meta", (2, 3)), ("stream", (2, 3)), ("bad", (3,))):
        for ranks in others:
            one, many = (weights(runs / f"{name}-{n}") for n in (1, ranks))
            assert_close(many, one, rtol=0, atol=1e-4)
    assert summary(runs / "bad-3")["skipped_steps"] == 2
    built = weights(runs / "meta-3")
    assert torch.equal(built["head.weight"], built["tokens.weight"])
    assert built["blocks.0.out.weight"].std() < 0.05 < built["blocks.0.qkv.weight"].std()


def test_a_meta_build_holds_one_block_at_a_time_and_names_what_nothing_sets():
    with weights_on_meta():
        model = Net()
    model.blocks[0].reset_parameters = model.positions.zero_
    found = {}
    for name, value in initial_values(model):
        found[name] = value.clone()
        real = {n.split(".")[1] for n, weight in model.named_parameters() if not weight.is_meta}
        assert len(real) <= 1
    assert torch.equal(found["positions"], Net().positions)
    with weights_on_meta():
        model = Net()
        model.scale = nn.Parameter(torch.ones(3))
    with pytest.raises(UsageError, match="reset_parameters.*scale"):
        list(initial_values(model))


def test_the_stored_format_opens_and_goes_on():
    """`train("stopped", "adamw")` on two ranks, stopped by a signal, and its unbroken summary."""
    shutil.copytree(STORED / "stopped", "run")
    resumed = train("run", "adamw")
    assert resumed["resumed_from_step"] == 11
    assert resumed["val_loss"] == pytest.approx(summary(STORED)["val_loss"], rel=1e-6)


@pytest.mark.parametrize("file", ["__1_0.distcp", ".metadata", "rest.pt"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 900)])
def test_a_damaged_one_gives_way_to_an_older_one(runs, file, damage, capsys):
    shutil.copytree(runs / "adamw-2", "run")
    damage(f"run/checkpoint-00000020.dcp/{file}")
    assert open_checkpoint(Path("run"))["progress"]["step"] == 16
    assert "checkpoint-00000020.dcp" in capsys.readouterr().err


def test_metadata_runs_no_code():
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    shutil.copytree(STORED / "stopped/checkpoint-00000011.dcp", "saved.dcp")
    Path("saved.dcp/.metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(UsageError, match="more than metadata.*mkdir"):
        sharded.whole_weights(Path("saved.dcp"))
    assert not Path("made").exists()


def test_one_process_scores_samples_and_exports(capsys):
    shutil.copytree(ROOT / "tests/fixtures/format-1/recipes", ".", dirs_exist_ok=True)
    shared = "--parallel fsdp --max-steps 2 --batch-size 4 --device cpu --quiet"
    llama = "--data text --model llama --layers 2 --width 8 --heads 2 --context 8 --meta-init"
    trained = lm.RECIPE.run(f"{llama} {shared} --optimizer muon --log-dir own".split())
    scored = lm.RECIPE.run(["--eval-only", "--resume", f"own/{trained['checkpoint']}"])
    assert scored["val_loss"] == pytest.approx(trained["val_loss"])
    capsys.readouterr()
    sample(["own", "--prompt", "the cat", "--tokens", "5"])
    assert capsys.readouterr().out.startswith("the cat")
    flags = f"--data pairs.jsonl --model gpt2-tiny {shared} --optimizer adamw --log-dir tuned"
    preference.RECIPE.run([*flags.split(), "--activation-checkpointing"])
    export(["tuned/checkpoint-best.dcp", "exported"])
    assert Path("exported/model.safetensors").exists()


def test_recomputing_blocks_changes_no_weight_or_statistic():
    flags = [*DIGITS, "--max-steps", "2", "--quiet", "--val-batch-size", "512", "--log-dir"]
    cifar.RECIPE.run([*flags, "plain"])
    cifar.RECIPE.run([*flags, "recomputed", "--activation-checkpointing"])
    assert_close(final_weights("recomputed"), final_weights("plain"))


def test_models_that_arrive_sharded_or_cannot_be_built_empty():
    with pytest.raises(UsageError, match="--meta-init cannot build"):
        cifar.RECIPE.run([*DIGITS, "--parallel", "fsdp", "--optimizer", "adamw", "--meta-init"])
    with distributed.at_least_one_rank(torch.device("cpu")):
        mesh, model = init_device_mesh("cpu", (1,)), mlp()
        parallelize_module(model[0], mesh, ColwiseParallel())
        with pytest.raises(UsageError, match="tensor parallelism.*plain model"):
            fit(model=model)
        model = fully_shard(mlp(), mesh=mesh)
        with pytest.raises(UsageError, match="needs --parallel fsdp"):
            fit(model=model, optimizer="adamw")
        assert fit(model=model, optimizer="adamw", parallel="fsdp", lr=0.03)["val_loss"] < 0.69


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"parallel": "fsdp"}, "--optimizer kfac, adamw or muon"),
        ({"parallel": "fsdp", "optimizer": "adamw", "kfac_update_freq": 5}, "no KFAC"),
        ({"meta_init": True}, "--parallel fsdp"),
        ({"activation_checkpointing": True}, "ModuleList"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(UsageError, match=words):
        fit(train=text(8), **settings)
