"""What a run stores about itself: settings, and fingerprints of its data and weights."""

import errno
import fcntl
import json
import os
import sys
from pathlib import Path

import pytest
from oracles import assert_same
from processes import DIGITS, ROOT, final_weights
from toys import SignalAt, fit, mlp, points

from kfac_train import Trainer, cifar
from kfac_train.__main__ import main
from kfac_train.runtime.errors import UsageError


def config(folder="run"):
    return json.loads(Path(folder, "config.json").read_text())


def stop(**settings):
    with pytest.raises(SystemExit):
        fit(callbacks=[SignalAt(9)], **settings)


def resolved(*flags):
    return cifar.RECIPE.resolve(cifar.RECIPE.read_flags([str(flag) for flag in flags]))


def test_config_holds_what_was_used():
    fit(epochs=1, batches_per_allreduce=2, base_lr=0.2)
    expected = {"lr": 0.4, "val_batch_size": 8, "lr_schedule": "linear", "kfac_update_freq": 10}
    expected |= {"kfac_relative_damping": 0.3, "kfac_step_size": 0.1, "kfac_strategy": "comm-opt"}
    assert expected.items() <= config().items()


def test_a_resumed_run_takes_what_is_not_given_from_the_stored_one(capsys):
    settings = {"optimizer": "adamw", "lr": 0.02, "seed": 3, "lr_schedule": "cosine"}
    fit("whole", **settings)
    stop(**settings)
    Trainer(mlp, points(), points(20, 1), log_dir="run", device="cpu").fit()
    assert_same(final_weights("run"), final_weights("whole"))
    said = capsys.readouterr()
    assert '--optimizer "adamw", --lr 0.02' in said.out and "changed" not in said.err


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ({"max_steps": 12}, {"epochs": 2}, {"max_steps": None}),
        ({"base_lr": 0.1}, {"batches_per_allreduce": 2}, {"lr": 0.1}),
        ({"base_lr": 0.1}, {"batches_per_allreduce": 2, "base_lr": 0.1}, {"lr": 0.2}),
        ({"base_lr": 0.1, "batches_per_allreduce": 2}, {"lr": 0.3}, {"lr": 0.3}),
        ({"lr_decay": [1]}, {"lr_schedule": "cosine"}, {"lr_decay": []}),
        ({"lr_decay": [1]}, {"lr_schedule": "step"}, {"lr_decay": [1]}),
        ({}, {"lr_decay": [1]}, {"lr_schedule": "step"}),
        ({}, {"kfac_damping": 0.1}, {"kfac_relative_damping": None}),
        ({}, {"kfac_kl_clip": 0.1}, {"kfac_step_control": "kl", "kfac_step_size": None}),
        ({}, {"kfac_update_freq": 3}, {"kfac_factor_update_freq": 3}),
    ],
)
def test_a_given_setting_displaces_the_stored_ones_that_it_contradicts(first, then, expected):
    stop(**first)
    Trainer(mlp, points(), points(20, 1), log_dir="run", device="cpu", **then).fit()
    assert expected.items() <= config().items()


def test_a_run_tuned_on_a_hold_out_is_scored_on_the_validation_set():
    assert fit(holdout=0.5, epochs=1)["val_examples"] != 20
    assert fit(eval_only=True)["val_examples"] == 20


def test_a_checkpoint_never_chooses_code_to_import():
    cifar.RECIPE.run([*DIGITS, "--model", "toys:Viewing", "--max-steps", "1", "--log-dir", "run"])
    with pytest.raises(UsageError, match="--model was 'toys:Viewing' and is now 'resnet20'"):
        cifar.RECIPE.run(["--log-dir", "run"])


def test_changed_data_or_weights_are_named_and_old_scores_are_not_shown_as_new(capsys):
    def other_weights():
        model = mlp()
        model[0].bias.data[3] += 0.01
        return model

    edited = points()
    edited.tensors[1][17] ^= 1
    stop()
    fit(train=edited)
    assert "the training data changed" in capsys.readouterr().err
    fit(train=edited)
    with pytest.raises(UsageError, match="the training data changed.*--eval-only"):
        fit()
    with pytest.raises(UsageError, match="the starting weights changed"):
        fit(model=other_weights, train=edited)
    assert fit(train=edited, val=points(9, 2), eval_only=True)["val_examples"] == 9
    assert "the validation data changed" in capsys.readouterr().err


def test_an_emptied_config_is_named_and_rewritten(capsys):
    stop()
    before = config()
    Path("run/config.json").write_text("")
    assert fit()["resumed_from_step"] == 10
    assert "config.json is empty" in capsys.readouterr().err and config() == before


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_keeps_no_killed_runs_claim(number, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    stop()
    Path("run/.lock").write_text("1234\nanother-node\n")
    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(UserWarning, match="cannot be locked"):
        assert fit()["resumed_from_step"] == 10


def test_a_config_file_means_what_its_flags_do():
    Path("run.toml").write_bytes(
        "\ufeff# A comment\r\nmodel = 'resnet8'\r\nlr = '3e-2'\r\nlr-decay = [1, 2]\r\n"
        "nesterov = false\r\nlabel_smoothing = 0\r\nmax_steps = 5\r\n".encode()
    )
    flags = ["--model", "resnet8", "--lr-decay", 1, 2, "--no-nesterov", "--label-smoothing", 0]
    assert resolved("--config", "run.toml") == resolved(*flags, "--lr", 0.03, "--max-steps", 5)
    overrides = ["--base-lr", 0.5, "--epochs", 2]
    assert resolved(*overrides, "--config", "run.toml") == resolved(*flags, *overrides)


def test_a_runs_config_repeats_it_through_the_console_script(monkeypatch):
    flags = "--model toys:Viewing --max-steps 3 --batches-per-allreduce 2 --optimizer muon"
    cifar.RECIPE.run([*DIGITS, *flags.split(), "--log-dir", "first"])
    command = "kfac-train cifar --config first/config.json --log-dir again"
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("kfac_train.settings.command_line.run_command", lambda f: f(sys.argv[1:]))
    monkeypatch.setattr("kfac_train.recipes.recipe.keep_freed_memory", lambda: None)
    monkeypatch.delitem(sys.modules, "kfac_train.cifar")
    main()
    assert_same(final_weights("again"), final_weights("first"))
    released = resolved(
        "--config", ROOT / "tests/fixtures/format-1/recipes/cifar-muon/stopped/config.json"
    )
    assert released.options.muon_input_layers and released.options.log_dir is None


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"lr: 3", "not valid TOML.*line 1"),
        (b'{"lr": 3', "not valid JSON"),
        (b"[training]\nlr = 3", "training.*table"),
        (b"learning_rate = 3", "'learning_rate' is not a flag"),
        (b"epochs = 'many'", "--epochs"),
        (b"quiet = 'no'", "true or false"),
        (b"lr = [1, 2]", "one value"),
        ("lr = 3".encode("utf-16"), "UTF-8"),
        (b'{"base_lr": "1", "world_size": "1"}', "a number is in quotes"),
        (None, "No such file"),
    ],
)
def test_a_bad_config_file_gives_the_cause(content, words):
    if content is not None:
        Path("run.toml").write_bytes(content)
    with pytest.raises(UsageError, match=f"--config run.toml: .*{words}"):
        resolved("--config", "run.toml")
