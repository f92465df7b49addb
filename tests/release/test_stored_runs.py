"""What the release stored opens, and goes on to the release's own result."""

import importlib
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from processes import ROOT, final_weights
from torch.testing import assert_close

from kfac_train import lm
from kfac_train.arms import kfac_options
from kfac_train.arms.registry import ARMS
from kfac_train.compare import compare
from kfac_train.curvature.capture import statistics
from kfac_train.export import export
from kfac_train.sample import sample

STORED = ROOT / "tests/fixtures/format-1/recipes"
COMMANDS = json.loads((STORED / "commands.json").read_text())


@pytest.fixture(autouse=True)
def beside_the_stored_runs(monkeypatch):
    # Muon rounds to bfloat16 on a CPU that has it, and the stored runs' CPU had not.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def run(name, *more):
    recipe, *flags = shlex.split(COMMANDS[name])
    return importlib.import_module(f"kfac_train.{recipe}").RECIPE.run([*flags, *more])


def stored(path):
    return json.loads((STORED / path).read_text())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_run_goes_on_to_the_releases_result(name, capsys, monkeypatch):
    if name == "dpo":  # Only this correction reaches it: the release kept padding in its factors.
        monkeypatch.setattr(statistics, "have_gradient", lambda rows: rows.new_ones(rows.shape[:2]))
    summary = run(name, "--log-dir", f"{name}/stopped")
    expected = stored(f"{name}/finished/summary.json")
    assert summary["resumed_from_step"] in (6, 7) and summary["steps"] == 14
    said = capsys.readouterr().err
    assert "changed" not in said
    assert name.startswith("lm") or ("such as padding" in said) == (name == "dpo")
    assert summary["val_examples"] == expected["val_examples"]
    tolerance = 5e-4
    assert summary["val_loss"] == pytest.approx(expected["val_loss"], rel=tolerance)
    ours, theirs = final_weights(f"{name}/stopped"), final_weights(f"{name}/finished")
    if name == "cifar-muon":
        # A bias before BatchNorm has only rounding for a gradient, which AdamW makes a full step.
        for weights in (ours, theirs):
            del weights["0.bias"], weights["1.running_mean"]
    assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["lm", "lm-adamw", "lm-muon"])
def test_new_defaults_do_not_reach_a_stopped_run(name, monkeypatch):
    for arm in ARMS.values():
        monkeypatch.setitem(arm.defaults, "lm", {"base_lr": 9.0, "momentum": 0.1})
    monkeypatch.setattr(kfac_options, "RELATIVE_DAMPING", 9.0)
    lm.RECIPE.run(["--log-dir", f"{name}/stopped", "--device", "cpu"])
    ours, theirs = final_weights(f"{name}/stopped"), final_weights(f"{name}/finished")
    assert_close(ours, theirs, rtol=0, atol=5e-4)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_run_scores_as_it_did_and_is_left_alone(name):
    expected, folder = stored(f"{name}/finished/summary.json"), f"{name}/finished"
    scored = run(name, "--log-dir", folder, "--eval-only")
    assert scored["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    again = run(name, "--log-dir", folder)
    assert {key: again[key] for key in expected} == expected | {"resumed_from_step": 14}


@pytest.mark.parametrize("name", ["lm", "lm-adaptive", "dpo"])
def test_a_language_model_samples(name, capsys):
    sample([f"{name}/finished", "--prompt", "the cat", "--tokens", "5"])
    text = capsys.readouterr().out
    assert text.startswith("the cat") and len(text) > len("the cat\n")


def test_a_tuned_model_exports():
    from safetensors.torch import load_file

    export(["dpo/finished", "tuned"])
    name = "transformer.wpe.weight"
    assert_close(
        load_file("tuned/model.safetensors")[name], final_weights("dpo/finished")[f"model.{name}"]
    )


def scores(comparison):
    return {
        arm["name"]: [point["loss"] for run in arm["runs"] for point in run["curve"]]
        for arm in comparison["arms"]
    }


@pytest.mark.parametrize("state", ["stopped", "finished"])
def test_a_comparison_goes_on_without_repeating_a_run(state):
    def trained():
        records = map(json.loads, Path(f"compare/{state}/results.jsonl").read_text().splitlines())
        return [record for record in records if "score" in record["value"]]

    before, expected = trained(), scores(stored("compare/finished/comparison.json"))
    compare([*Path("compare/command.txt").read_text().split(), "--log-dir", f"compare/{state}"])
    found = scores(json.loads(Path(f"compare/{state}/comparison.json").read_text()))
    assert [record for record in trained() if record["label"].split(",")[0] in expected][
        : len(before)
    ] == before
    assert sum(record["label"].split(",")[0] in expected for record in trained()) == 3 * 4
    for name in expected:
        assert found[name] == pytest.approx(expected[name], rel=5e-3)


def test_a_comparison_is_redrawn():
    Path("compare/finished/report.md").unlink()
    compare(["cifar", "--redraw", "--log-dir", "compare/finished"])
    assert "| muon " in Path("compare/finished/report.md").read_text()
