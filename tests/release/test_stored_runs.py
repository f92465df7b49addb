"""Runs that the releases stored open whole, and keep their own split, model and optimizer."""

import importlib
import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from processes import ROOT, checkpoints, final_weights
from torch.testing import assert_close

from kfac_train import Callback
from kfac_train.compare import compare
from kfac_train.export import export
from kfac_train.recipes.recipe import RecipeTrainer
from kfac_train.sample import sample
from kfac_train.training.checkpoints.migrations import FORMAT_VERSION, migrate_settings

FOLDERS = {version: ROOT / f"tests/fixtures/format-{version}/recipes" for version in (1, 2, 3)}
# One stored command has a flag that is gone, and the upgrade step is to drop it.
COMMANDS = {
    (version, name): shlex.split(command.replace(" --adam-for-few-rows", ""))
    for version, folder in FOLDERS.items()
    for name, command in json.loads((folder / "commands.json").read_text()).items()
}
KEPT = ("model", "optimizer", "momentum", "weight_decay", "kfac_update_freq", "holdout", "examples")


@pytest.fixture(autouse=True)
def beside_the_stored_inputs():
    for name in ("text", "photos", "gpt2-tiny"):
        shutil.copytree(FOLDERS[1] / name, name)
    shutil.copy(FOLDERS[1] / "pairs.jsonl", ".")


def copy(version, name):
    shutil.copytree(FOLDERS[version] / name, name)


def read(path):
    return json.loads(Path(path).read_text())


def run(version, name, *more, callbacks=()):
    module, *flags = COMMANDS[version, name]
    recipe = importlib.import_module(f"kfac_train.{module}").RECIPE
    return RecipeTrainer(recipe, recipe.read_flags([*flags, *more]), callbacks).fit()


class AsLoaded(Callback):
    """Copies the weights and the optimizer's state before the first step of a resumed run."""

    weights = state = None

    def on_train_start(self, trainer):
        if self.weights is None:
            self.weights = {name: v.clone() for name, v in trainer.model.state_dict().items()}
            self.state = torch.utils._pytree.tree_map_only(
                torch.Tensor, torch.clone, trainer.optimizer.state_dict()["state"]
            )


@pytest.mark.parametrize(("version", "name"), COMMANDS)
def test_a_stopped_run_goes_on_from_its_whole_state_with_its_own_settings(version, name, capsys):
    copy(version, name)
    folder, loaded = f"{name}/stopped", AsLoaded()
    before = read(f"{folder}/config.json")
    stored = torch.load(checkpoints(folder)[-1], weights_only=True)
    summary = run(version, name, "--log-dir", folder, callbacks=[loaded])
    assert summary["resumed_from_step"] == stored["progress"]["step"] and summary["steps"] == 14
    assert summary["skipped_steps"] == 0 and math.isfinite(summary["val_loss"])
    assert "changed" not in capsys.readouterr().err
    assert_close(loaded.weights, stored["model"], rtol=0, atol=0)
    if before["optimizer"] != "kfac":  # It converts its own state, and has tests of that.
        assert_close(loaded.state, stored["optimizer"]["state"], rtol=0, atol=0)
    elif version > 2:
        for number, own in stored["optimizer"]["state"].items():
            for key in ("exp_avg", "step"):
                assert_close(loaded.state[number][key], own[key], rtol=0, atol=0)

    after = read(f"{folder}/config.json")
    assert {key: after[key] for key in KEPT} == {key: before[key] for key in KEPT}
    rate = before["lr"] if "lr" in before else before["base_lr"] * before["batches_per_allreduce"]
    assert after["lr"] == rate
    assert after["input_lr_scale"] == before.get("input_lr_scale", 1)
    assert after["split"] == before.get("split", "shuffled")
    assert after["format_version"] == FORMAT_VERSION and migrate_settings(after) == after
    scored = f"{folder}/evaluation.json" if version > 1 else f"{name}/finished/summary.json"
    assert summary["val_examples"] == read(scored)["val_examples"] or before["holdout"]


@pytest.mark.parametrize(("version", "name"), COMMANDS)
def test_a_stored_checkpoint_scores_as_it_did(version, name):
    copy(version, name)
    path = Path(name, "finished/summary.json" if version == 1 else "stopped/evaluation.json")
    expected = read(path)
    scored = run(version, name, "--log-dir", str(path.parent), "--eval-only")
    assert scored["val_examples"] == expected["val_examples"]
    assert scored["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["cifar", "imagenet", "lm-muon", "dpo"])
def test_a_finished_run_is_left_alone(name):
    copy(1, name)
    expected = read(f"{name}/finished/summary.json")
    again = run(1, name, "--log-dir", f"{name}/finished")
    assert {key: again[key] for key in expected} == expected | {"resumed_from_step": 14}


@pytest.mark.parametrize(("version", "name"), [(1, "lm"), (2, "lm"), (2, "lm-kfac")])
def test_a_stored_config_starts_a_run_like_it(version, name):
    path = FOLDERS[version] / name / "stopped/config.json"
    recipe, before = importlib.import_module("kfac_train.lm").RECIPE, read(path)
    options = recipe.resolve(recipe.read_flags(["--config", str(path)])).options
    assert (options.model, options.optimizer) == (before["model"], before["optimizer"])
    assert options.lr == before["base_lr"] and options.log_dir is None


@pytest.mark.parametrize("name", ["lm", "lm-adaptive", "dpo"])
def test_a_language_model_samples(name, capsys):
    sample([str(FOLDERS[1] / name / "finished"), "--prompt", "the cat", "--tokens", "5"])
    text = capsys.readouterr().out
    assert text.startswith("the cat") and len(text) > len("the cat\n")


def test_a_tuned_model_exports():
    from safetensors.torch import load_file

    copy(1, "dpo")
    export(["dpo/finished", "tuned"])
    name = "transformer.wpe.weight"
    assert_close(
        load_file("tuned/model.safetensors")[name], final_weights("dpo/finished")[f"model.{name}"]
    )


def test_a_comparison_is_redrawn():
    copy(1, "compare")
    Path("compare/finished/report.md").unlink()
    compare(["cifar", "--redraw", "--log-dir", "compare/finished"])
    assert "| muon " in Path("compare/finished/report.md").read_text()
