"""The lm recipe's step with the adaptive head and with a full softmax, interleaved."""

import argparse

import torch

from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_jobs
from kfac_train.lm import RECIPE
from kfac_train.runtime.allocator import keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    keep_freed_memory()
    shared = {"data": options.data, "tokenizer": "word", "device": "cpu", "max_steps": 10_000}
    jobs = {
        f"{criterion}, {name}": RECIPE.resolve(
            shared | {"criterion": criterion, "kfac_update_freq": frequency}
        )
        for name, frequency in (("SGD", 0), ("K-FAC", 10))
        for criterion in ("cross_entropy", "adaptive_loss")
    }
    seconds = time_jobs(RECIPE, jobs, options.steps)
    print(describe_machine(torch.device("cpu")))
    full = seconds["cross_entropy, SGD"]
    rows = [[name, f"{1e3 * s:.0f}", f"{s / full:.2f}"] for name, s in seconds.items()]
    print(table(["", "ms per step", "over the first"], rows))


if __name__ == "__main__":
    main()
