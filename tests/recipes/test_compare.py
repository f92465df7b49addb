import csv
import dataclasses
import html
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from matplotlib.text import Text
from processes import DIGITS, ROOT, start, wait_for

from kfac_train import cifar
from kfac_train.compare import compare
from kfac_train.comparison import recipe_runs, recipe_study, report, targets
from kfac_train.comparison.outcome import ArmResult, Outcome, RunResult, Trial
from kfac_train.data import digits
from kfac_train.recipes import recipe
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.files import read_json_lines


def arguments(flags):
    return ["cifar", *DIGITS, "--model", "toys:Viewing", "--log-dir", "out", *shlex.split(flags)]


def runs(scores, seed=0):
    return [RunResult(steps, seed, score, 1.0, []) for steps, score in scores.items()]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({100: 0.5, 200: 0.9}, (175, False)),
        ({100: 0.85, 200: 0.9}, (100, True)),
        ({100: 0.5, 200: 0.7}, None),
        ({100: None, 200: 0.9}, (200, True)),
        ({100: 0.81, 200: 0.7, 300: 0.9}, (250, False)),  # A lucky short run does not count.
    ],
)
def test_steps_to_target(scores, expected):
    assert targets.steps_to_target(runs(scores), 0.8, True) == pytest.approx(expected)
    losses = {steps: score and -score for steps, score in scores.items()}
    assert targets.steps_to_target(runs(losses), -0.8, False) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("pace", "final", "words"),
    [
        (1.0, 0.9, "kfac wins, with 0.82 of sgd's"),
        (1.1, 0.9, "inside the noise"),  # The ranges part by 1%, less than timings differ.
        (1.2, 0.9, "inside the noise"),
        (1.35, 0.9, "inside the noise"),  # The same, on the losing side.
        (2.0, 0.9, "kfac loses, with 1.64"),
        (1.0, 0.79, "sgd reaches the target on every seed, and kfac on 1 of 2"),
    ],
)
def test_the_verdict_is_plain(pace, final, words):
    ours = runs({100: 0.5, 200: 0.9}, 1) + runs({100: 0.7, 200: final}, 2)
    theirs = runs({100: 0.6, 200: 0.79}, 1) + runs({100: 0.6, 200: 0.81}, 2)
    assert words in findings(ours, theirs, pace)


@pytest.mark.parametrize(("pace", "side"), [(0.9, "ahead"), (1.02, "level"), (1.1, "behind")])
def test_one_seed_is_level_within_the_noise_of_timing(pace, side):
    scores = {100: 0.6, 200: 0.8}
    assert f"kfac is {side}, with" in findings(runs(scores, 1), runs(scores, 1), pace)


TUNED = [Trial({"lr": 0.1}, 0.8)]


def findings(ours, theirs, pace=1, trials=TUNED):
    arms = [
        ArmResult("kfac", True, 200, runs=ours, seconds_per_step=pace),
        ArmResult("sgd", False, 200, trials=trials, runs=theirs, seconds_per_step=1),
    ]
    return report.findings(Outcome("", "", "", "accuracy", True, ["sgd"], arms))


def test_without_a_search_there_is_no_verdict():
    said = findings(runs({100: 0.8, 200: 0.9}), runs({100: 0.6, 200: 0.8}), trials=[])
    assert "no verdict" in said and "--trials" in said and "- kfac is" not in said


def test_missing_the_target_on_every_seed_is_a_loss():
    worse = [run for seed in (1, 2) for run in runs({100: 0.5, 200: 0.7}, seed)]
    better = [run for seed in (1, 2) for run in runs({100: 0.6, 200: 0.8}, seed)]
    assert "kfac loses to sgd" in findings(worse, better)


def test_the_runs_own_clocks_give_no_verdict():
    idle = [
        RunResult(steps, seed, steps / 250, steps, []) for steps in (100, 200) for seed in (1, 2)
    ]
    loaded = [dataclasses.replace(run, train_seconds=2 * run.steps) for run in idle]
    arms = [ArmResult("kfac", True, 200, runs=idle), ArmResult("sgd", False, 200, runs=loaded)]
    arms[1].trials = TUNED
    said = report.findings(Outcome("", "", "", "accuracy", True, ["sgd"], arms))
    assert "Undecided: kfac takes 0.50 of sgd's seconds by the runs' own clocks" in said


def test_a_baseline_that_levels_off_is_credited_like_any_arm():
    same = [run for seed in (1, 2) for run in runs({50: 0.5, 100: 0.75, 200: 0.75}, seed)]
    assert "kfac takes 1.00 of sgd's seconds, a gap that is inside the noise" in findings(
        same, same
    )


def test_the_quick_comparison_its_files_and_redrawing(monkeypatch, capsys):
    compare(
        arguments(
            "--max-steps 12 --kfac-update-freq 5 --kfac-method eigen "
            '--arm "wild: --kfac-update-freq 0 --base-lr 1e9"'
        )
    )
    outcome = Outcome.read(Path("out"))
    assert [arm.name for arm in outcome.arms if arm.uses_kfac] == ["kfac", "kfac-optimizer"]
    said = capsys.readouterr().out
    assert (
        "diverged on 1 of 1" in said and "test accuracy" in said and "covers 100.0% in kfac" in said
    )
    assert "kfac is SGD with the KFAC preconditioner" in said
    assert "kfac-optimizer is KFACOptimizer, run with no search" in said
    with open("out/results.csv") as file:
        rows = {row["arm"]: row for row in csv.DictReader(file)}
    alone = cifar.RECIPE.run(
        arguments("--max-steps 12 --optimizer muon --seed 1 --log-dir alone")[1:]
    )
    assert float(rows["muon"]["accuracy"]) == alone["val_accuracy"]

    monkeypatch.setattr(recipe.Recipe, "train", None)
    files = [Path("out", name) for name in ("report.md", "curves.png", "curves.pdf")]
    before = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    compare(["cifar", "--redraw", "--log-dir", "out"])
    assert [file.read_bytes() for file in files] == before


def test_a_killed_search_resumes_and_never_sees_the_test_set(monkeypatch):
    flags = arguments(
        "--arms kfac sgd --max-steps 16 --trials 3 --search-flags '--max-steps 4' --refine "
        "--refine-flags '--max-steps 6' "
        "--budgets 0.25 0.5 --seeds 2 --curve-points 2 --confirm"
    )
    process = start("-m", "kfac_train.compare", *flags)
    wait_for(lambda: len(read_json_lines(Path("out/results.jsonl"))) >= 4, process)
    process.kill()
    process.communicate()
    done = [r for r in read_json_lines(Path("out/results.jsonl")) if "score" in r["value"]]

    train, trained = recipe.Recipe.train, []

    def watched(self, job, callbacks):
        trained.append(job.options)
        return train(self, job, callbacks)

    monkeypatch.setattr(recipe.Recipe, "train", watched)
    compare([*flags, "--resume"])
    assert not {r["key"] for r in done} & {Path(options.log_dir).name for options in trained}
    assert all((options.holdout > 0) == (options.seed == 0) for options in trained)
    outcome = Outcome.read(Path("out"))
    assert all({t.stage for t in arm.trials} == {"search", "check"} for arm in outcome.arms)
    assert {run.seed for arm in outcome.arms for run in arm.runs} == {1, 2}
    assert Path("out/budgets.pdf").exists() and not Path("out/in-progress").exists()


def test_an_arm_that_sizes_its_own_steps_is_not_searched(capsys):
    flags = "--arms kfac-optimizer adamw --max-steps 4 --curve-points 1 --trials 2"
    compare(arguments(f"{flags} --timing-steps 2"))
    ours, rival = (len(arm.trials) for arm in Outcome.read(Path("out")).arms)
    assert not ours and rival >= 3
    said = capsys.readouterr().out
    assert "KFACOptimizer, run with no search" in said and f"AdamW, tuned in {rival} tr" in said


def test_a_rate_at_the_edge_of_its_range_is_searched_further(monkeypatch):
    monkeypatch.setattr(recipe.Recipe, "search_ranges", lambda *_: {"lr": (1e-3, 0.1)})

    def best_at_one_half(self, job, label):
        return RunResult(4, job.options.seed, -abs(job.options.lr - 0.5), 1.0, [])

    monkeypatch.setattr(recipe_runs.RecipeRunner, "_train", best_at_one_half)
    compare(arguments("--arms adamw --max-steps 4 --trials 1 --timing-steps 0"))
    arm = Outcome.read(Path("out")).arm("adamw")
    assert 0.35 < arm.settings["lr"] < 0.7 and not arm.at_edge


def test_a_rivals_schedule_is_searched_unless_a_flag_sets_it(monkeypatch):
    def best_with_a_hold(self, job, label):
        options = job.options
        holds = options.lr_schedule == "wsd" and options.cooldown_fraction < 0.5
        return RunResult(4, options.seed, holds + min(options.lr, 0.01), 1.0, [])

    monkeypatch.setattr(recipe_runs.RecipeRunner, "_train", best_with_a_hold)
    flags = "--arms adamw --arm 'set: --optimizer adamw --lr-schedule linear' --trials 14"
    compare(arguments(f"{flags} --max-steps 4 --timing-steps 0"))
    assert [arm.runs[0].score for arm in Outcome.read(Path("out")).arms] == [1.01, 0.01]


def test_an_arm_under_kl_has_its_clip_searched_and_a_warning_comes_once(monkeypatch, capsys):
    def best_at_a_low_clip(self, job, label):
        console.warn("the data has a flaw")
        return RunResult(4, job.options.seed, -job.options.kfac_kl_clip, 1.0, [])

    monkeypatch.setattr(recipe_runs.RecipeRunner, "_train", best_at_a_low_clip)
    flags = "--arms --arm 'classic: --kfac-step-control kl' --max-steps 4 --trials 20"
    compare(arguments(f"{flags} --timing-steps 0"))
    trials = Outcome.read(Path("out")).arm("classic").trials
    assert len({trial.settings["kfac_kl_clip"] for trial in trials}) > 2
    assert capsys.readouterr().err.count("the data has a flaw") == 1


def test_another_machine_keeps_the_scores_and_takes_its_own_times(monkeypatch):
    outcomes = []
    for machine in ("the first box", "the second box"):
        for module in (recipe_runs, recipe_study):
            monkeypatch.setattr(module, "describe_machine", lambda device, name=machine: name)
        compare(arguments("--arms sgd --max-steps 8 --curve-points 1 --confirm --resume"))
        outcomes.append(Outcome.read(Path("out")).arm("sgd"))
        assert outcomes[-1].confirmation.machine == machine
    assert outcomes[0].runs == outcomes[1].runs
    assert outcomes[0].seconds_per_step != outcomes[1].seconds_per_step
    said = "runs from the first box. Seconds are from the second box"
    assert said in Path("out/report.md").read_text()


def test_changed_data_or_weights_are_named_and_scored_afresh(monkeypatch, capsys):
    def losses():
        compare(arguments("--arms sgd --max-steps 4 --curve-points 1 --timing-steps 0 --resume"))
        return Outcome.read(Path("out")).arm("sgd").runs[0].curve

    first, (train, test) = losses(), digits.load_digits()
    with monkeypatch.context() as patch:
        relabelled = test._replace(labels=test.labels.roll(1))
        patch.setattr(digits, "load_digits", lambda: (train, relabelled))
        assert losses() != first
    assert "the test images changed" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.init, "kaiming_uniform_", lambda weight, a: weight.data.fill_(0.01))
        losses()
    assert "the starting weights changed" in capsys.readouterr().err
    monkeypatch.setattr(recipe.Recipe, "train", None)
    assert losses() == first


def test_a_searched_rate_is_not_multiplied_by_accumulation_and_a_factory_is_an_arm(monkeypatch):
    train, rates = recipe.Recipe.train, {}

    def watched(self, job, callbacks):
        if job.options.seed:
            rates.setdefault(job.options.optimizer, job.options.lr)
        return train(self, job, callbacks)

    monkeypatch.setattr(recipe.Recipe, "train", watched)
    flags = "--arms sgd adamw --optimizer toys:counting_sgd --batches-per-allreduce 2 --trials 1"
    compare(arguments(f"{flags} --max-steps 2 --curve-points 1 --timing-steps 0"))
    arms = Outcome.read(Path("out")).arms
    assert rates == {arm.name: arm.settings["lr"] for arm in arms}
    assert Path("out/report.md").read_text().count("`--lr ") == 3


def test_users_names_stay_text_and_a_test_set_is_called_one(monkeypatch):
    names = ["=1+1", "_a|b $x^$ <script>", "\x1b[2J[c](d)"]
    arms = [ArmResult(name, False, 8, runs=[RunResult(8, 1, 0.5, 1.0, [])]) for name in names]
    for arm in arms:
        arm.runs[0].curve.append({"step": 8, "loss": 1.0, "accuracy": 0.5})
    drawn, save = [], Figure.savefig

    def watched(figure, *args, **keywords):
        save(figure, *args, **keywords)
        drawn.extend(text.get_text() for text in figure.findobj(Text))

    monkeypatch.setattr(Figure, "savefig", watched)
    outcome = Outcome("$_$ *x*", "", "", "accuracy", True, names[:1], arms, "test")
    report.write_files(outcome, Path())
    assert {*names[:2], "test accuracy"} <= set(drawn)
    page = MarkdownIt().enable("table").render(Path("report.md").read_text())
    shown = [*names[:2], r"\x1b[2J[c](d)"]
    assert [html.unescape(cell) for cell in re.findall("<tr>\n<td>(.*)</td>", page)] == shown
    assert "<script>" not in page and "<h1>$_$ *x*</h1>" in page
    with open("results.csv") as file:
        assert [row["arm"] for row in csv.DictReader(file)] == ["'=1+1", *shown[1:]]
    assert "\x1b" not in report.for_terminal(outcome)


def test_a_comparison_stored_without_machines_opens():
    shutil.copy(
        ROOT / "tests/fixtures/format-1/comparison-without-machines.json", "comparison.json"
    )
    stored = Outcome.read(Path())
    assert stored.other_machines() == []
    assert "kfac" in report.findings(stored)


@pytest.mark.parametrize(
    "flags",
    ["--arms lion", "--arm nothing", "--arm 'x: --nope'", "--baselines x", "--redraw", "--seeds 0"],
)
def test_mistakes(flags):
    with pytest.raises(UsageError, match=flags.split()[0]):
        compare(arguments(flags))
