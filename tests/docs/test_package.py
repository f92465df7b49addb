"""What the package needs, against what it declares."""

import ast
import configparser
import re
import sys
from importlib.metadata import packages_distributions

from processes import ROOT, python

SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
# kfac-pytorch cannot be declared, because its name on PyPI belongs to another package.
UNDECLARED = {"kfac"}

USES_THE_OPTIMIZER = """
import sys, torch

def packages():
    return {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names

def train(make_optimizer):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    optimizer = make_optimizer(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer

before = packages()
import kfac_train
assert packages() - before == {"kfac_train"}, packages() - before

train(torch.optim.AdamW)  # Any optimizer makes torch import more of its own dependencies.
before = packages()
str(train(kfac_train.KFACOptimizer).report())
assert packages() == before, packages() - before
assert "kfac_train.training" not in sys.modules
"""


def test_the_package_and_the_optimizer_load_nothing_but_torch():
    python("-c", USES_THE_OPTIMIZER)


def imported_packages():
    for file in ROOT.glob("kfac_train/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def normalised(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def test_every_imported_package_is_declared():
    extras = SETUP["options.extras_require"]
    lists = [SETUP["options"]["install_requires"], extras["hf"], extras["soap"], extras["wandb"]]
    declared = {normalised(re.match(r"[\w.-]+", line)[0]) for line in " ".join(lists).split()}
    providers = packages_distributions()
    others = set(imported_packages()) - sys.stdlib_module_names - UNDECLARED - {"kfac_train"}
    assert {
        name for name in others if declared.isdisjoint(map(normalised, providers.get(name, ())))
    } == set()


def test_the_changelog_starts_with_this_version():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert newest[1] == SETUP["metadata"]["version"]
