"""`compare` reuses a score only on request and under the same code, and says when it does."""

import shutil
import sys
from pathlib import Path

import pytest
from processes import DIGITS, ROOT

from kfac_train.compare import compare
from kfac_train.comparison import ledger
from kfac_train.comparison.outcome import Outcome
from kfac_train.runtime.errors import UsageError

PARTS = """
import os, torch

def model(num_classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(num_classes))

def optimizer(model, lr, weight_decay):
    return torch.optim.SGD(model.parameters(), float(os.environ["SCALE"]) * lr)
"""


def test_runs_are_reused_only_with_resume_and_the_same_code(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "my_parts", raising=False)
    Path("my_parts.py").write_text(PARTS)

    def run(*more):
        flags = "--model my_parts:model --optimizer my_parts:optimizer --arms --max-steps 2"
        compare(
            ["cifar", *DIGITS, *flags.split(), "--curve-points", "1", "--log-dir", "out", *more]
        )
        return Outcome.read(Path("out")).arms[0].runs[0].curve, "".join(capsys.readouterr())

    monkeypatch.setenv("SCALE", "1")
    first, _ = run()
    monkeypatch.setenv("SCALE", "0.1")
    second, said = run()
    assert second != first and "reused" not in said and "out/earlier-1" in said
    assert Outcome.read(Path("out/earlier-1")).arms[0].runs[0].curve == first

    curve, said = run("--resume")
    assert curve == second and "1 of the 1 runs were reused" in said and "pass was reused" in said
    assert "reused" in Path("out/report.md").read_text()

    upgraded = ledger.library_code() | {"the code of kfac_train": "other"}
    monkeypatch.setattr(ledger, "library_code", lambda: upgraded)
    said = run("--resume")[1]
    assert said.count("the code of kfac_train changed") == 1 and "reused" not in said


def test_a_factory_that_shares_one_model_among_the_runs_is_refused(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    source = "from toys import Viewing\nONE = Viewing(10)\ndef model(num_classes): return ONE"
    Path("one_model.py").write_text(source)
    with pytest.raises(UsageError, match="same model in every call"):
        compare(["cifar", *DIGITS, "--model", "one_model:model", "--max-steps", "1"])


def test_every_source_file_of_ours_counts(monkeypatch):
    shutil.copytree(ROOT / "kfac_train/arms", "copy/arms")
    monkeypatch.setattr(ledger.kfac_train, "__file__", "copy/__init__.py")
    before = ledger.library_code.__wrapped__()
    with open("copy/arms/muon.py", "a") as file:
        file.write("RATE = 1\n")
    assert ledger.library_code.__wrapped__() != before


@pytest.mark.parametrize("stored", ["format-1/recipes/compare/finished", "format-2/comparison"])
def test_a_releases_comparison_prints_but_its_scores_are_not_reused(stored, capsys):
    shutil.copytree(ROOT / "tests/fixtures" / stored, "out")
    compare(["cifar", "--redraw", "--log-dir", "out"])
    assert "| kfac " in capsys.readouterr().out
    assert "kfac is SGD with the KFAC preconditioner" in Path("out/report.md").read_text()
    before, stored = Path("out/results.jsonl").read_text(), Outcome.read(Path("out"))
    flags = "--model toys:Viewing --arms sgd --max-steps 2 --curve-points 1 --timing-steps 0"
    compare(["cifar", *DIGITS, *flags.split(), "--log-dir", "out", "--resume"])
    assert Outcome.read(Path("out/earlier-1")) == stored
    assert "are not reused" in capsys.readouterr().err
    assert Path("out/results.jsonl").read_text().startswith(before)
