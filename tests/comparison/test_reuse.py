"""`compare` reuses a score only under the same code, and says when it does."""

import shutil
import sys
from pathlib import Path

import pytest
from processes import DIGITS, ROOT

from kfac_train.compare import compare
from kfac_train.comparison import conditions
from kfac_train.comparison.outcome import Outcome

PARTS = """
import torch

def model(num_classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(num_classes))

def optimizer(model, lr, weight_decay):
    from my_constants import SCALE
    return torch.optim.SGD(model.parameters(), SCALE * lr)
"""


def test_a_change_to_any_code_runs_the_arms_again(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my_parts.py").write_text(PARTS)
    Path("my_constants.py").write_text("SCALE = 1")

    def run():
        flags = "--model my_parts:model --optimizer my_parts:optimizer --arms --max-steps 2"
        compare(["cifar", *DIGITS, *flags.split(), "--curve-points", "1", "--log-dir", "out"])
        del sys.modules["my_parts"]
        sys.modules.pop("my_constants", None)
        return Outcome.read(Path("out")).arms[0].runs[0].curve, "".join(capsys.readouterr())

    first, said = run()
    assert "reused" not in said
    curve, said = run()
    assert curve == first and "1 of the 1 runs were reused" in said and "pass was reused" in said
    assert "reused" in Path("out/report.md").read_text()

    Path("my_constants.py").write_text("SCALE = 0.1")
    curve, said = run()
    assert curve != first and "my_constants changed" in said and "reused" not in said

    upgraded = conditions.library_code() | {"the code of kfac_train": "other"}
    monkeypatch.setattr(conditions, "library_code", lambda: upgraded)
    said = run()[1]
    assert "the code of kfac_train changed" in said and "reused" not in said


def test_every_source_file_of_ours_counts(monkeypatch):
    shutil.copytree(ROOT / "kfac_train/arms", "copy/arms")
    monkeypatch.setattr(conditions.kfac_train, "__file__", "copy/__init__.py")
    before = conditions.library_code.__wrapped__()
    with open("copy/arms/muon.py", "a") as file:
        file.write("RATE = 1\n")
    assert conditions.library_code.__wrapped__() != before


@pytest.mark.parametrize("stored", ["format-1/recipes/compare/finished", "format-2/comparison"])
def test_a_releases_comparison_prints_but_its_scores_are_not_reused(stored, capsys):
    shutil.copytree(ROOT / "tests/fixtures" / stored, "out")
    compare(["cifar", "--redraw", "--log-dir", "out"])
    assert "| kfac " in capsys.readouterr().out
    assert "kfac is SGD with the KFAC preconditioner" in Path("out/report.md").read_text()
    before = Path("out/results.jsonl").read_text()
    flags = "--model toys:Viewing --arms sgd --max-steps 2 --curve-points 1 --timing-steps 0"
    compare(["cifar", *DIGITS, *flags.split(), "--log-dir", "out"])
    assert "are not reused" in capsys.readouterr().err
    assert Path("out/results.jsonl").read_text().startswith(before)
