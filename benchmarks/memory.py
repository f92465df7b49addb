"""Peak resident memory, each case in a fresh process (Linux).

python benchmarks/memory.py [steps] [images] [pairs] [corpora]
"""

import importlib
import io
import json
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from step_cases import Case, Step
from torch import nn

from kfac_train.comparison.report import table
from kfac_train.models.resnet import CifarResNet
from kfac_train.runtime.allocator import keep_freed_memory

Cases = Iterator[tuple[str, str]]  # A title, and a recipe's command for data that now exists.
WORDS = np.array([f"w{number:x}" for number in range(20_000)])


def peak_megabytes() -> float:
    """Not ru_maxrss, which starts at the peak of the parent process."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def steps_of(wide: bool, batch: int, steps: int) -> float:
    model = nn.Linear(32, 60_000) if wide else CifarResNet(8)
    inputs = torch.randn(batch, 32) if wide else torch.randn(batch, 3, 16, 16)
    step = Step(Case(model, lambda m: m(inputs).square().mean(), "sgd"), "kfac")
    before = peak_megabytes()
    for _ in range(steps):
        step()
    return peak_megabytes() - before


def run_recipe(command: str) -> list[str]:
    name, *flags = command.split()
    recipe = importlib.import_module(f"kfac_train.{name}").RECIPE
    keep_freed_memory()
    started = sum(os.times()[:4])
    with tempfile.TemporaryDirectory() as folder:
        recipe.run([*flags, "--log-dir", folder, "--device", "cpu", "--quiet"])
    worker = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    seconds = sum(os.times()[:4]) - started  # Its own and its workers'.
    return [
        f"{peak_megabytes():.0f}",
        f"{worker:.0f}" if "--cache-dir" in flags else "",
        f"{seconds:.1f}",
    ]


def images(scratch: Path) -> Cases:
    small, large = (64, 64), (8000, 6000)
    for title, count, classes, size, suffix, seen in (
        ("500 small images", 500, 2, small, "jpeg", 16),
        ("5,000 small images", 5000, 2, small, "jpeg", 16),
        ("1,000 classes of 2 images", 2000, 1000, small, "jpeg", 16),
        ("10,000 classes of 2 images", 20_000, 10_000, small, "jpeg", 16),
        ("16 JPEG photos of 48 megapixels", 16, 2, large, "jpeg", 224),
        ("160 JPEG photos of 48 megapixels", 160, 2, large, "jpeg", 224),
        ("16 PNG photos of 48 megapixels", 16, 2, large, "png", 224),
    ):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        Image.radial_gradient("L").resize(size).convert("RGB").save(saved := io.BytesIO(), suffix)
        for number in range(count):
            path = folder / str(number % classes) / f"{number}.{suffix}"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(saved.getvalue() + number.to_bytes(4))  # No two are copies.
        flags = f"--model resnet8 --image-size {seen} --batch-size {4 if seen > 16 else 32}"
        yield title, f"imagenet --train-dir {folder} {flags} --epochs 1 --workers 0"


def texts(count: int, words: int) -> Iterator[str]:
    random = np.random.default_rng(0)
    return (" ".join(WORDS[random.zipf(1.2, words) % len(WORDS)]) for _ in range(count))


def tiny_model(scratch: Path) -> Path:
    """A Hugging Face folder with a byte-level BPE tokenizer of 2,000 tokens."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    learned, folder = ByteLevelBPETokenizer(), scratch / "model"
    learned.train_from_iterator(texts(100, 1000), 2000, show_progress=False, special_tokens=["<e>"])
    learned.save(file := str(scratch / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<e>").save_pretrained(folder)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=2000, **shape)).save_pretrained(folder)
    return folder


def write_rows(path: Path, rows: Iterator[dict[str, str]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def pairs(scratch: Path) -> Cases:
    model = tiny_model(scratch)
    for count in (10_000, 100_000):
        parts = texts(3 * count, 30)
        rows = (dict(zip(("prompt", "chosen", "rejected"), parts)) for _ in range(count))
        data = write_rows(scratch / "pairs.jsonl", rows)
        flags = f"--model {model} --max-steps 3 --val-share {100 / count}"
        yield f"{count:,} pairs of 90 words", f"preference --data {data} {flags}"


def corpora(scratch: Path) -> Cases:
    flags = "--layers 1 --width 16 --context 1024 --batch-size 2 --max-steps 10 --val-tokens 20000"
    tokenizer = f"--tokenizer {tiny_model(scratch)} --cache-dir {scratch / 'cache'}"
    for count in (1_500, 15_000):
        data = write_rows(scratch / "text.jsonl", ({"text": text} for text in texts(count, 1000)))
        yield (
            f"{data.stat().st_size / 1e6:.0f} MB of JSONL",
            f"lm --data {data} {tokenizer} {flags}",
        )
    shard = np.random.default_rng(0).integers(2000, size=10**7, dtype=np.uint16)
    shard.tofile(scratch / "val.bin")
    for count in (10, 100):
        for number in range(count):
            if not (path := scratch / f"train{number}.bin").exists():
                path.hardlink_to(scratch / "val.bin")
        command = f"lm --data {scratch}/*.bin --vocab-size 2000 {flags}"
        yield f"{count * len(shard):,} tokens in .bin files", command


def in_fresh_process(case: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(case).result()


def main() -> None:
    groups = {"images": images, "pairs": pairs, "corpora": corpora}
    wanted = sys.argv[1:] or ["steps", *groups]
    if not set(wanted) <= {"steps", *groups}:
        sys.exit(__doc__)
    if "steps" in wanted:
        cases = {
            "Linear(32, 60000), batch 64": partial(steps_of, True, 64, 3),
            "ResNet-8, batch 16, 100 steps": partial(steps_of, False, 16, 100),
            "ResNet-8, batch 16, 1,000 steps": partial(steps_of, False, 16, 1000),
            "ResNet-8, batch 128": partial(steps_of, False, 128, 2),
            "ResNet-8, batch 1,280": partial(steps_of, False, 1280, 2),
        }
        rows = [[name, f"{in_fresh_process(case):.0f}"] for name, case in cases.items()]
        print(table(["Steps with K-FAC", "Growth, MB"], rows))
    for name in filter(groups.__contains__, wanted):
        with tempfile.TemporaryDirectory() as scratch:
            rows = [
                [title, *in_fresh_process(partial(run_recipe, command))]
                for title, command in groups[name](Path(scratch))
            ]
        print(
            table(["A whole run", "Peak, MB", "Largest worker, MB", "CPU seconds"], rows),
            flush=True,
        )


if __name__ == "__main__":
    main()
