"""The timing pass starts each recipe's own callbacks, outside any run."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image

from kfac_train.comparison.command import compare


def words(count):
    return " ".join(random.choices(["red", "green", "blue", "grey", "pink"], k=count))


def lm():
    Path("text.txt").write_text(words(2000))
    return "--data text.txt --layers 1 --width 16 --heads 2 --context 16"


def preference():
    pairs = [{"prompt": f"{n} {words(3)}", "chosen": "yes", "rejected": "no"} for n in range(40)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return "--data pairs.jsonl"


def imagenet():
    for number in range(12):
        folder = Path("train" if number < 8 else "val", str(number % 2))
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (20 * number, 0, 0)).save(folder / f"{number}.png")
    return "--train-dir train --val-dir val --model resnet18 --image-size 32 --workers 0"


@pytest.mark.parametrize("recipe", [lm, preference, imagenet])
def test_each_recipe_is_timed(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random.seed(0)
    shared = "--arms adamw --max-steps 1 --batch-size 2 --timing-steps 1 --log-dir out"
    compare([recipe.__name__, *recipe().split(), *shared.split()])
    assert "seconds per step" in Path("out/results.jsonl").read_text()
