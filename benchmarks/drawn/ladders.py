"""Our steps to a tuned Muon's loss, as a model grows wider or deeper and a run larger or longer.

python -m benchmarks.drawn.ladders DATA
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.drawn.tasks import shifted_and_flipped
from benchmarks.suite import images, text
from benchmarks.suite.command_line import parser_for, use_one_thread
from benchmarks.suite.problem import Batch, Problem, indices
from benchmarks.suite.problems import Entry
from benchmarks.suite.races import Races, Record
from benchmarks.suite.tables import loss_table, ratio_table, show
from kfac_train.models.llama import Llama
from kfac_train.models.resnet import CifarResNet

RESNET_IMAGES, RESNET_EPOCHS, RESNET_BATCH = 4000, 20, 100
CONTEXT, TRIALS = 32, 20
AT_A_LOW_RANK = "width-384", "width-512"


def llama(
    data: Path, width: int = 48, heads: int = 2, layers: int = 2, rows: int = 16, steps: int = 200
) -> Problem:
    make_model = partial(Llama, context=CONTEXT, layers=layers, width=width, heads=heads)
    return text.characters(data / text.SHAKESPEARE, make_model, CONTEXT, rows, steps)


def resnet(data: Path) -> Problem:
    steps = RESNET_IMAGES * RESNET_EPOCHS // RESNET_BATCH
    problem = images.classify(data, partial(CifarResNet, 8), RESNET_BATCH, steps)
    pixels, labels = images.cifar(data, 16)

    def batches() -> Iterator[Batch]:
        for index in indices(RESNET_IMAGES, RESNET_BATCH):
            yield shifted_and_flipped(pixels[index]), labels[index]

    return dataclasses.replace(problem, batches=batches)


WIDTHS = {
    f"width-{n}": Entry(f"Width {n}", partial(llama, width=n, heads=heads))
    for n, heads in ((48, 2), (96, 2), (192, 4), (384, 8), (512, 8))
}
RUNGS = WIDTHS | {
    "depth-8": Entry("Eight layers of width 32", partial(llama, width=32, layers=8)),
    "batch-4096": Entry("A large batch", partial(llama, rows=128)),
    "steps-10000": Entry("A long run", partial(llama, rows=8, steps=10_000)),
    "resnet-20-epochs": Entry("ResNet-8, for 20 augmented epochs", resnet),
}


def main() -> None:
    parser = parser_for(__doc__, RUNGS)
    parser.add_argument("--no-timing", action="store_true")
    options, record = parser.parse_args(), Record("ladders")
    use_one_thread()
    rungs = {
        RUNGS[name].title: Races(name, RUNGS[name].build(options.data), record, 1, TRIALS)
        for name in options.problems
    }
    ratios = ratio_table(rungs, ["muon"], not options.no_timing)
    widths = {title: races for title, races in rungs.items() if races.name in AT_A_LOW_RANK}
    at_full_rank = [loss_table(widths, ["ours", "full-rank", "muon"])] if widths else []
    show([ratios, loss_table(rungs, ["ours", "muon"]), *at_full_rank])


if __name__ == "__main__":
    main()
