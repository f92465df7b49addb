"""The names, keywords and flags of the release are all still there."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import re
import runpy
import sys

import pytest
from processes import ROOT

import kfac_train
from kfac_train.training.options import TrainingOptions

RELEASED = json.loads((ROOT / "tests/fixtures/released_names.json").read_text())


def test_every_released_call_still_binds():
    for path, released in RELEASED["signatures"].items():
        module, name = path.split(":")
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if module == "kfac_train":
            assert name.split(".")[0] in kfac_train.__all__
        if released is None:
            continue
        now = inspect.signature(found).parameters
        for place, (keyword, kind, required) in enumerate(released):
            assert now[keyword].kind.name == kind, (path, keyword)
            assert required or now[keyword].default is not inspect.Parameter.empty, (path, keyword)
            assert kind != "POSITIONAL_OR_KEYWORD" or list(now)[place] == keyword, (path, keyword)
        for keyword in now.keys() - {entry[0] for entry in released}:
            assert now[keyword].default is not inspect.Parameter.empty, (path, keyword)


def test_trainer_takes_the_released_keywords():
    fields = {field.name for field in dataclasses.fields(TrainingOptions)}
    assert set(RELEASED["trainer_keywords"]) <= fields


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", RELEASED["flags"])
def test_each_command_has_its_released_flags_and_choices(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    with contextlib.suppress(SystemExit):
        runpy.run_module(f"kfac_train.{command}", run_name="__main__")
    entries = re.split(r"\n  (?=-)", capsys.readouterr().out)
    for flag, choices in RELEASED["flags"][command].items():
        [entry] = [e for e in entries if re.match(rf"(\S+, )?{flag}(?![\w-])", e)]
        assert all(choice in entry for choice in choices), flag
