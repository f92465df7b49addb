"""The ladders at sizes that need a GPU: Llamas up to width 1,024, and a ResNet-18.

    python -m benchmarks.drawn.gpu_ladders DATA

The Llamas' text is the source of torch and of two packages that it needs. The passes are compiled,
and run under bfloat16 autocast.
"""

import importlib.util
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.suite.command_line import parser_for
from benchmarks.suite.images import cifar
from benchmarks.suite.problem import Problem, on_device, save_cache
from benchmarks.suite.problems import Entry
from benchmarks.suite.races import Races, Record, WarmStart
from benchmarks.suite.tables import loss_table, ratio_table, show
from benchmarks.suite.text import shuffled_windows
from kfac_train.models.llama import Llama

DEVICE = torch.device("cuda")
PACKAGES = "torch", "sympy", "networkx"
CACHE = Path("runs/python-tokens.pt")
VOCABULARY, CONTEXT, HELD_OUT_WINDOWS = 8192, 256, 512
# One file in this many is held out for validation, and another for the test.
HELD_OUT_ONE_IN = 40
HELD_OUT_IMAGES, IMAGE_BATCH, EPOCHS, MAX_SHIFT = 3000, 500, 20, 4
# Trials are dear, so each search starts near what the smaller ladders found.
STARTS_FOR_TEXT = {
    "muon": WarmStart({"lr": 0.006, "embedding_lr": 0.06}, 16),
    "adamw": WarmStart({"lr": 0.002, "weight_decay": 0.1}, 10),
}
STARTS_FOR_IMAGES = {
    "muon": WarmStart({"lr": 0.012, "adamw_lr": 0.012, "weight_decay": 0.24}, 16),
    "adamw": WarmStart({"lr": 0.006, "weight_decay": 0.24}, 10),
}


def _source_files() -> dict[str, list[str]]:
    files: dict[str, list[str]] = {"validation": [], "test": [], "train": []}
    for package in PACKAGES:
        spec: Any = importlib.util.find_spec(package)
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*.py")):
            draw = zlib.crc32(path.relative_to(root).as_posix().encode()) % HELD_OUT_ONE_IN
            files[list(files)[min(draw, 2)]].append(path.read_text(encoding="utf-8"))
    return files


def windows() -> dict[str, Tensor]:
    """For each split, disjoint stretches of its text in a fixed random order."""
    from tokenizers import ByteLevelBPETokenizer

    if not CACHE.exists():
        files, tokenizer, splits = _source_files(), ByteLevelBPETokenizer(), {}
        tokenizer.train_from_iterator(files["train"][::8], VOCABULARY, show_progress=False)
        for name, texts in files.items():
            parts = [
                torch.tensor(own.ids, dtype=torch.int16) for own in tokenizer.encode_batch(texts)
            ]
            splits[name] = shuffled_windows(torch.cat(parts), CONTEXT + 1)
        save_cache(splits, CACHE)
    return {name: own.long() for name, own in torch.load(CACHE).items()}


def _shuffled_batches(examples: Tensor, batch: int) -> Iterator[Tensor]:
    while True:
        order = torch.randperm(len(examples))[: len(examples) // batch * batch]
        yield from order.to(examples.device).split(batch)


def _compiled_between_refreshes(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A refresh has hooks, which would have to be compiled anew for every run's model."""
    compiled = torch.compile(loss, dynamic=False)
    return lambda model, *batch: (loss if model._forward_hooks else compiled)(model, *batch)


def _text_loss(model: nn.Module, rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, torch.bfloat16):
        return -model(rows[:, :-1], rows[:, 1:])[0].mean()  # type: ignore[no-any-return]


def llama(
    data: Path, width: int = 256, layers: int = 4, rows: int = 32, steps: int = 600
) -> Problem:
    splits = windows()
    make_model = partial(Llama, VOCABULARY, context=CONTEXT, layers=layers, width=width)
    train = splits.pop("train").to(DEVICE)

    def score(model: nn.Module, rows: Tensor) -> Tensor:
        return torch.stack([_text_loss(model, part) for part in rows.split(64)]).mean()

    return Problem(
        partial(make_model, heads=width // 64),
        lambda: ((train[index],) for index in _shuffled_batches(train, rows)),
        _compiled_between_refreshes(_text_loss),
        {name: (own[:HELD_OUT_WINDOWS],) for name, own in splits.items()},
        steps,
        f"{rows * CONTEXT:,} tokens",
        score,
    )


def _resnet18() -> nn.Module:
    """Its first convolution is one for small images."""
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    return model.to(memory_format=torch.channels_last)  # type: ignore[no-any-return]


def _image_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16):
        return F.cross_entropy(model(images), labels)


def resnet(data: Path) -> Problem:
    """Every image is shifted and flipped on its own, on the GPU."""
    pixels, labels = (part.to(DEVICE) for part in cifar(data, 32))
    count, side = len(labels) - 2 * HELD_OUT_IMAGES, pixels.shape[-1]
    padded = F.pad(pixels[:count], [MAX_SHIFT] * 4).permute(0, 2, 3, 1).contiguous()
    places = torch.arange(side, device=DEVICE)

    def augmented(index: Tensor) -> tuple[Tensor, Tensor]:
        shifts = torch.randint(2 * MAX_SHIFT + 1, (2, IMAGE_BATCH, 1), device=DEVICE)
        rows, columns = places + shifts
        columns = columns.where(torch.rand(IMAGE_BATCH, 1, device=DEVICE) < 0.5, columns.flip(1))
        images = padded[index[:, None, None], rows[:, :, None], columns[:, None]]
        return images.permute(0, 3, 1, 2), labels[index]

    held_out = zip(pixels[count:].chunk(2), labels[count:].chunk(2))
    return Problem(
        _resnet18,
        lambda: map(augmented, _shuffled_batches(padded, IMAGE_BATCH)),
        _compiled_between_refreshes(_image_loss),
        dict(zip(("validation", "test"), held_out)),
        count // IMAGE_BATCH * EPOCHS,
        f"{IMAGE_BATCH} images",
        _image_loss,
    )


RUNGS = {f"width-{n}": Entry(f"Width {n:,}", partial(llama, width=n)) for n in (256, 1024)} | {
    "large-batch": Entry("Width 256, a large batch", partial(llama, rows=128, steps=300)),
    "resnet-18": Entry("ResNet-18, for 20 augmented epochs", resnet),
}


AGAINST_ADAMW = "width-256", "resnet-18"


def races_of(name: str, data: Path, record: Record) -> Races:
    problem = on_device(RUNGS[name].build(data), DEVICE)
    starts = STARTS_FOR_IMAGES if RUNGS[name].build is resnet else STARTS_FOR_TEXT
    return Races(name, problem, record, seeds=1, trials=0, warm_starts=starts)


def main() -> None:
    parser = parser_for(__doc__, RUNGS)
    parser.add_argument("--no-timing", action="store_true")
    options, record = parser.parse_args(), Record("gpu-ladders")
    torch._dynamo.config.recompile_limit = 4 * len(RUNGS)
    rungs = {RUNGS[name].title: races_of(name, options.data, record) for name in options.problems}
    tables = []
    for rival, names in (("muon", RUNGS), ("adamw", AGAINST_ADAMW)):
        if own := {title: races for title, races in rungs.items() if races.name in names}:
            tables += [ratio_table(own, [rival], not options.no_timing)]
            tables += [loss_table(own, ["ours", rival])]
    show(tables, DEVICE)


if __name__ == "__main__":
    main()
