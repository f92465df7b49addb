"""Each page's commands and Python, run in order at a tiny size, as a reader would follow them."""

import contextlib
import importlib
import re
import shlex
import sys
from pathlib import Path

import pytest
import scratch_folder
import yaml
from pages import PAGES, code_blocks
from processes import ROOT, torchrun

import kfac_train
from kfac_train.__main__ import COMMANDS

# tests/frameworks runs the first page. The others are for measuring and changing the project.
NOT_RUN_HERE = ("docs/frameworks.md", "docs/benchmarks.md", "CONTRIBUTING.md")
NOT_CODE = ("text", "json", "toml")
# A later flag overrides an earlier one, so these shrink a run whatever the page has given.
SHORT = "--max-steps 2 --batch-size 4 --val-batch-size 512 --device cpu --no-download"
TINY = {
    "cifar": SHORT,
    "imagenet": f"{SHORT} --image-size 16 --workers 0",
    "lm": f"{SHORT} --val-tokens 256",
    "preference": SHORT,
    "sample": "--tokens 4",
}
TINY_COMPARISON = "--trials 0 --seeds 1 --curve-points 1 --timing-steps 2"
# What a page tells its reader to have done already.
BEFORE = {
    "docs/using-a-run.md": """
        kfac-train imagenet --train-dir photos --model resnet8 --log-dir runs/photos
        kfac-train lm --data book.txt --layers 1 --width 16 --log-dir runs/lm
        kfac-train preference --data pairs.jsonl --model runs/lm --log-dir runs/tuned
    """
}


def commands_in(script):
    lines = script.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def split_command(words):
    """The number of processes, the name of our command, and its arguments."""
    match words:
        case ["kfac-train", name, *arguments]:
            return 1, name, arguments
        case ["python", "-m", module, *arguments] if module.startswith("kfac_train."):
            return 1, module.removeprefix("kfac_train."), arguments
        case ["torchrun", "--nproc-per-node", ranks, *rest]:
            return int(ranks), *split_command(["python", *rest])[1:]
    return None


def run_in_this_process(name, arguments):
    if name == "compare":
        importlib.import_module("kfac_train.comparison.command").compare(arguments)
        return
    module = importlib.import_module(f"kfac_train.recipes.{name}")
    (module.RECIPE.run if hasattr(module, "RECIPE") else getattr(module, name))(arguments)


def run_command(words):
    if ">" in words:
        with open(words[-1], "w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            return run_command(words[:-2])
    assert (command := split_command(words)), f"{words} is not ours: mark its block"
    ranks, name, arguments = command
    tiny = f"{TINY[arguments[0]]} {TINY_COMPARISON}" if name == "compare" else TINY.get(name, "")
    if ranks > 1:
        return torchrun(ranks, "-m", f"kfac_train.{name}", *arguments, *tiny.split())
    return run_in_this_process(name, [*arguments, *tiny.split()])


def run_python(block, page, names):
    """A block whose first line is a comment such as `# lora.py` is to be saved as that file."""
    if file := re.match(r"# (\w+\.py)\n", block.code):
        Path(file[1]).write_text(block.code)
        importlib.invalidate_caches()
    else:
        exec(compile("\n" * block.line + block.code, ROOT / page, "exec"), names)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    scratch_folder.make_files(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.fixture
def as_a_reader(files, monkeypatch):
    race = kfac_train.race

    def short_race(train, steps, **keywords):
        return race(train, 3, **keywords | {"trials": 0, "seeds": 1})

    scratch_folder.copy_here(files)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(vars(kfac_train), "race", short_race)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    yield
    for file in Path.cwd().glob("*.py"):
        sys.modules.pop(file.stem, None)


def blocks_of(page, *, marked):
    blocks = [block for block in code_blocks(ROOT / page) if block.language not in NOT_CODE]
    return [block for block in blocks if block.is_marked == marked]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in NOT_RUN_HERE and blocks_of(page, marked=False)]
)
def test_a_page_can_be_followed(page, as_a_reader):
    names = scratch_folder.assumed_names()
    for words in commands_in(BEFORE.get(page, "")):
        run_command(words)
    for block in blocks_of(page, marked=False):
        assert block.language in ("python", "sh"), f"line {block.line} has no known language"
        if block.language == "python":
            run_python(block, page, names)
        else:
            for words in commands_in(block.code):
                run_command(words)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, marked=True)])
def test_a_block_that_cannot_run_here_has_valid_syntax_and_flags(page, monkeypatch):
    for block in blocks_of(page, marked=True):
        if block.language == "python":
            compile(block.code, page, "exec")
            continue
        if block.language == "yaml":
            assert isinstance(yaml.safe_load(block.code), dict)
            continue
        processes = re.search(r"--nproc-per-node (\d+)", block.code)
        monkeypatch.setenv("WORLD_SIZE", processes[1] if processes else "1")
        for _, name, arguments in filter(None, map(split_command, commands_in(block.code))):
            assert name in COMMANDS
            if recipe := getattr(importlib.import_module(f"kfac_train.{name}"), "RECIPE", None):
                recipe.resolve(recipe.read_flags(arguments))


def test_the_config_file_of_the_manual_is_read():
    [block] = [block for block in code_blocks(ROOT / "docs/usage.md") if block.language == "toml"]
    Path("flags.toml").write_text(block.code)
    recipe = importlib.import_module("kfac_train.cifar").RECIPE
    options = recipe.resolve(recipe.read_flags(["--config", "flags.toml"])).options
    assert (options.optimizer, options.lr_decay, options.download) == ("adamw", (2, 3), False)
