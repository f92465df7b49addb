"""The merge of defaults, config files and flags, and what a run records of it."""

import json
from pathlib import Path

import pytest
import torch
from oracles import assert_same
from processes import DIGITS, final_weights
from torch.utils.data import TensorDataset
from toys import SignalAt, fit, points, records

from kfac_train import cifar, imagenet, preference
from kfac_train.arms.registry import ARMS
from kfac_train.runtime.errors import UsageError
from kfac_train.training.options import TrainingOptions

SHORT = [*DIGITS, "--max-steps", "2", "--log-dir", "run"]


def config(folder="run"):
    return json.loads(Path(folder, "config.json").read_text())


def resolved(flags, recipe=cifar.RECIPE):
    return recipe.resolve(recipe.read_flags(flags.split())).options


def test_later_config_files_override_earlier_ones_and_flags_override_all():
    Path("a.toml").write_text("seed = 1\nbatch-size = 2\nmax-steps = 3\nlr = 0.4\nlr-decay = [5]")
    Path("b.json").write_text('{"seed": 6, "epochs": 7, "base_lr": 0.8}')
    flags = "--seed 9 --config a.toml --config b.json --lr-decay 1 --lr-decay 2"
    options = resolved(flags)
    assert (options.seed, options.batch_size, options.lr_decay) == (9, 2, (1, 2))
    assert (options.max_steps, options.epochs, options.lr) == (None, 7, 0.8)


def test_a_flag_keeps_the_files_settings_that_it_does_not_contradict():
    Path("a.toml").write_text("lr-decay = [5]\ncriterion-option = ['a=1', 'b=2']")
    given = cifar.RECIPE.read_flags(["--config", "a.toml", "--criterion-option", "a=3"])
    assert given["criterion_option"] == ("a=3", "b=2")
    Path("a.toml").write_text("lr-decay = [5]")
    assert resolved("--config a.toml --lr-schedule step").lr_decay == (5,)
    assert resolved("--kfac-step-control fixed").kfac_step_size == resolved("").kfac_step_size
    assert resolved("--kfac-step-control graft").kfac_step_size == 1


def test_no_repeated_flag_is_dropped_in_silence(capsys):
    with pytest.raises(UsageError, match="--data-dir was given twice, as a and as b"):
        resolved("--data-dir a --data-dir b")
    assert resolved("--seed 1 --seed 1").seed == 1 and not capsys.readouterr().err
    assert resolved("--seed 1 --seed 2").seed == 2
    assert "--seed was given twice" in capsys.readouterr().err
    assert resolved("--damping-decay 1 --damping-decay 2").kfac_damping_decay == (1, 2)


def test_an_unknown_name_is_refused_with_the_nearest_one():
    with pytest.raises(UsageError, match="did you mean --batch-size"):
        resolved("--batch_size 3")
    Path("a.toml").write_text("learning_rate = 3")
    with pytest.raises(UsageError, match="did you mean lr"):
        resolved("--config a.toml")
    with pytest.raises(TypeError, match="did you mean epochs"):
        fit(epoch=3)


def test_two_rates_are_refused_wherever_they_are_given():
    Path("a.toml").write_text("lr = 0.2\nbase-lr = 0.1")
    for flags in ("--lr 0.2 --base-lr 0.1", "--config a.toml"):
        with pytest.raises(UsageError, match="not both"):
            resolved(flags)
    with pytest.raises(UsageError, match="not both"):
        fit(lr=0.2, base_lr=0.1)


def test_image_loader_processes_do_not_scale_the_rate():
    flags = "--base-lr 0.1 --workers 8 --batches-per-allreduce 2"
    assert resolved(flags, imagenet.RECIPE).lr == 0.2


def test_trainer_gives_each_optimizer_its_own_rate():
    rates = {name: TrainingOptions(optimizer=name).lr for name in ("adamw", "muon", "sgd", "kfac")}
    adamw = torch.optim.AdamW([torch.zeros(1)]).defaults["lr"]
    assert rates == {"adamw": adamw, "muon": 0.02, "sgd": 0.1, "kfac": None}


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd", "kfac", "soap", "no-curvature"])
def test_preference_tuning_is_cautious_on_any_number_of_ranks_and_searched_widely(name):
    recipe = preference.RECIPE
    given = {"data": "pairs", "model": "pretrained", "batches_per_allreduce": 8}
    options = recipe.resolve(given | ARMS[name].flags).options
    low, high = recipe.search_ranges(options)["lr"]
    assert low <= options.lr <= (1e-4 if options.optimizer == "sgd" else 1e-5) and high >= 1e-3


def test_an_automatic_rate_stays_automatic_and_the_logs_show_the_rate_in_use(capsys):
    options = resolved("--optimizer kfac")
    assert (options.lr, options.weight_decay, options.input_lr_scale) == (None, None, 1)
    settings = {"optimizer": "kfac", "log_steps": 1}
    assert fit("whole", **settings, quiet=False)["optimizer"] == "KFACOptimizer"
    assert "Optimizer: KFACOptimizer. Peak learning rate: automatic" in capsys.readouterr().out
    rates = [record["lr"] for record in records("whole") if "lr" in record]
    assert min(rates) > 0 and max(rates) > 2 * 2**-10
    with pytest.raises(SystemExit):
        fit(callbacks=[SignalAt(12)], **settings)
    fit()
    assert_same(final_weights("run"), final_weights("whole"))
    assert config()["lr"] is None and config()["weight_decay"] is None


def test_what_had_no_effect_is_recorded_as_null_and_named_if_it_was_given(capsys):
    cifar.RECIPE.run([*SHORT, "--optimizer", "adamw", "--no-nesterov", "--warmup-epochs", "0"])
    unused = "epochs nesterov warmup_fraction lr_alpha muon_companion_lr kfac_factor_decay"
    assert {config()[name] for name in unused.split()} == {None}
    assert (config()["max_steps"], config()["beta2"]) == (2, 0.99)
    assert capsys.readouterr().err.endswith("other settings: --nesterov\n")
    again = resolved("--config run/config.json")
    assert (again.optimizer, again.max_steps, again.lr) == ("adamw", 2, config()["lr"])


@pytest.mark.parametrize(("flags", "name"), [([], "test"), (["--holdout", "0.2"], "validation")])
def test_the_test_set_is_called_so_and_chooses_no_checkpoint(flags, name, capsys):
    summary = cifar.RECIPE.run([*SHORT, *flags])
    said = capsys.readouterr().out
    assert summary["scored_on"] == name and f"{name} loss" in said
    assert ("validation" in said) == Path("run/checkpoint-best.pt").exists() == bool(flags)
    assert summary["optimizer"] == "SGD with the KFAC preconditioner"


def test_trainer_scores_nothing_that_it_trained_on():
    mixed = [torch.cat(pair) for pair in zip(points(20, 1).tensors, points()[:7])]
    assert fit(val=TensorDataset(*mixed), epochs=1)["val_examples"] == 20
    assert fit("same", val=points(), epochs=1)["scored_on"] == "training"
    assert not Path("same/checkpoint-best.pt").exists()


@pytest.mark.parametrize("then", [{"holdout": 0.4}, {"holdout": 0.4, "eval_only": True}])
@pytest.mark.parametrize("first", [0, 0.2])
def test_a_stored_run_cannot_hold_out_what_it_has_trained_on(first, then):
    fit(holdout=first, epochs=1)
    with pytest.raises(UsageError, match="--holdout was"):
        fit(**then)
