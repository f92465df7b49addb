import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torchvision
from oracles import assert_same
from processes import ROOT, checkpoints, final_weights
from toys import SignalAt, fit, mlp, points, records

from kfac_train import KFAC, load_checkpoint, save_checkpoint
from kfac_train.runtime.errors import UsageError
from kfac_train.training import guards
from kfac_train.training.checkpoints import run_folder


def stop(at, folder="run", **settings):
    with pytest.raises(SystemExit):
        fit(folder, callbacks=[at], **settings)


def comparable(folder):
    return [(r["step"], r.get("lr"), r.get("val_loss")) for r in records(folder)]


@pytest.mark.parametrize(
    "settings",
    [
        {"kfac_factor_update_freq": 1, "kfac_max_rows": 5},
        {"kfac_method": "eigen", "lr_decay": [1.5], "warmup_epochs": 0.75, "precision": "fp16"},
        {"optimizer": "adamw", "kfac_update_freq": 5, "base_lr": 0.01},
        {"optimizer": "kfac", "lr": 0.01, "precision": "fp16"},
        {"optimizer": "kfac", "kfac_update_freq": 0},
        {"optimizer": "muon", "batches_per_allreduce": 2, "batch_size": 4},
    ],
)
def test_a_run_stopped_by_signals_ends_bit_equal(settings):
    fit("whole", log_steps=1, **settings)
    stop(SignalAt(2, signal.SIGINT), log_steps=1, **settings)
    stop(SignalAt(8, signal.SIGUSR1, "on_validate_start"), log_steps=1, **settings)
    stop(SignalAt(12), log_steps=1, **settings)
    assert fit(log_steps=1, **settings)["resumed_from_step"] == 13
    assert_same(final_weights("run"), final_weights("whole"))
    assert comparable("run") == comparable("whole")


def test_a_finished_run_is_left_as_it_is():
    first = fit()
    assert fit() == first | {"resumed_from_step": 24}


def test_the_newest_few_and_the_best_are_kept():
    fit(checkpoint_steps=1, val_steps=1, keep_checkpoints=2)
    assert [path.name for path in checkpoints("run")] == [
        f"checkpoint-000000{n}.pt" for n in (23, 24)
    ]
    best = max((r for r in records() if "val_loss" in r), key=lambda r: r["val_accuracy"])
    scored = fit("scoring", resume="run/checkpoint-best.pt", eval_only=True)
    assert (scored["steps"], scored["val_loss"]) == (best["step"], best["val_loss"])
    before = Path("run/summary.json").read_text()
    fit(resume="run/checkpoint-best.pt", eval_only=True)
    assert Path("run/summary.json").read_text() == before


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:900] + b"???" + b[903:]]
)
def test_a_damaged_checkpoint(damage, capsys):
    fit("whole")
    shutil.copytree("whole", "run")
    newest = checkpoints("run")[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.raises(UsageError, match=f"--resume.*{newest.name}"):
        fit("other", resume=newest)
    assert fit()["resumed_from_step"] == 16
    assert newest.name in capsys.readouterr().err
    assert_same(final_weights("run"), final_weights("whole"))
    assert comparable("run") == comparable("whole")


def test_a_full_disk_keeps_the_last_checkpoint():
    stop(SignalAt(3))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9_000, limits[1]))
    try:
        with pytest.raises(UsageError, match="cannot save.*intact"):
            fit(diagnostics_steps=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("run").glob(".partial*"))
    assert fit()["resumed_from_step"] == 4


def test_changed_settings_are_named(capsys):
    stop(SignalAt(7))
    for change in ({"optimizer": "adamw"}, {"kfac_update_freq": 0}):
        with pytest.raises(UsageError, match=next(iter(change)).replace("_", "-")):
            fit(**change)
    # A third of the run is done. The other two epochs now have four steps each.
    assert fit(batch_size=16, base_lr=0.5, warmup_fraction=0, log_steps=1)["steps"] == 16
    assert "--base-lr was 0.1 and is now 0.5" in capsys.readouterr().err
    assert next(r["lr"] for r in records() if r["step"] == 9) == pytest.approx(0.5 * 2 / 3)


def test_resume_file_yields_to_the_runs_own_progress_and_can_turn_back():
    fit("first")
    stop(SignalAt(11), resume="first/checkpoint-00000008.pt")
    assert fit(resume="first/checkpoint-00000008.pt")["resumed_from_step"] == 12
    stop(SignalAt(17), resume="run/checkpoint-00000016.pt")
    assert fit()["resumed_from_step"] == 18
    assert list(Path("run").glob("set-aside-*/checkpoint-00000024.pt"))


def test_default_folders_are_new_except_for_a_requeued_job(monkeypatch):
    assert [fit(None, epochs=1)["resumed_from_step"] for _ in range(2)] == [0, 0]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    stop(SignalAt(3), None)
    assert fit(None, seed=1)["resumed_from_step"] == 0
    assert fit(None)["resumed_from_step"] == 4


def four_parts(wrap=lambda model: model):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    return model, optimizer, KFAC(model, optimizer), scheduler


def test_save_and_load_in_a_loop_of_ones_own():
    saved, loaded = four_parts(lambda m: torch.compile(m, backend="eager")), four_parts()
    saved[0](torch.randn(8, 4)).square().mean().backward()
    for part in (saved[2], saved[1], saved[3]):
        part.step()
    save_checkpoint(*saved, "deep/file.pt", extra={"epoch": 3})
    with pytest.raises(ValueError, match="plain values"):
        save_checkpoint(*saved, "deep/file.pt", extra=json.JSONDecoder)
    assert load_checkpoint(*loaded, "deep/file.pt") == {"epoch": 3}
    assert_same(loaded[0].state_dict(), saved[0]._orig_mod.state_dict())
    assert_same([p.state_dict() for p in loaded[1:]], [p.state_dict() for p in saved[1:]])

    save_checkpoint(*saved[:2], None, None, "bare.pt")
    assert load_checkpoint(*loaded[:2], None, None, "bare.pt") is None
    with pytest.raises(ValueError, match="no preconditioner"):
        load_checkpoint(*loaded, "bare.pt")


def test_a_newer_format_is_refused_by_name():
    fit()
    path = checkpoints("run")[-1]
    torch.save(torch.load(path, weights_only=True) | {"format_version": 99}, path)
    with pytest.raises(UsageError, match="format 99"):
        fit()


def test_a_run_folder_of_format_1_opens_and_goes_on():
    """The folder holds `toys.fit()`, stopped at step 13 and then, as `finished`, run to its end."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", "old")
    load_checkpoint(*four_parts()[:1], None, None, None, "old/stopped/checkpoint-best.pt")
    expected = json.loads(Path("old/finished/summary.json").read_text())
    assert fit("scoring", resume="old/finished/checkpoint-00000024.pt", eval_only=True)[
        "val_loss"
    ] == pytest.approx(expected["val_loss"], rel=1e-4)
    settings = json.loads(Path("old/stopped/config.json").read_text())
    same = {name: settings[name] for name in settings if name.startswith(("kfac_", "warmup_"))}
    resumed = fit("old/stopped", **same)
    assert (resumed["resumed_from_step"], resumed["steps"]) == (13, expected["steps"])


def test_a_job_may_fit_twice_with_the_same_settings(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    folds = [fit(None, train=points(seed=seed), epochs=1) for seed in (1, 2)]
    assert [fold["resumed_from_step"] for fold in folds] == [0, 0]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(run_folder, "_handed_out", set())
    for seed, fold in zip((1, 2), folds):
        assert fit(None, train=points(seed=seed), epochs=1) == fold | {"resumed_from_step": 8}


def test_other_peoples_files_in_the_folder_are_never_lost():
    fit("other", seed=1)
    fit(epochs=1)
    before = {path.name: path.read_bytes() for path in Path("run").glob("c*")}
    fit(resume="other/checkpoint-00000016.pt", keep_checkpoints=1)
    assert {path.name: path.read_bytes() for path in Path("run").glob("set-aside-*/c*")} == before
    assert fit(resume="other/checkpoint-00000016.pt", eval_only=True)["steps"] == 16
    Path("config.json").write_text("{}")
    with pytest.raises(UsageError, match="config.json"):
        fit(".")


def test_trouble_in_validation_loses_no_training(capsys):
    with pytest.raises(RuntimeError):
        fit(val=[(torch.zeros(5), 0)])
    poisoned = points()
    poisoned.tensors[0][0] = torch.nan
    summary = fit(val=poisoned)
    assert (summary["resumed_from_step"], summary["steps"]) == (8, 24)
    assert "validation data" in capsys.readouterr().err


def test_a_model_with_versioned_state_loads():
    model = torchvision.models.mnasnet0_5(num_classes=2)
    save_checkpoint(model, torch.optim.SGD(model.parameters()), None, None, "file.pt", extra=1)
    assert load_checkpoint(model, None, None, None, "file.pt") == 1


def test_a_later_ctrl_c_insists(monkeypatch):
    monkeypatch.setattr(guards, "INSIST_AFTER_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[SignalAt(2, signal.SIGINT), SignalAt(2, signal.SIGINT)])
