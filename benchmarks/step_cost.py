"""The cost of a step under each optimizer, interleaved, and where its time goes.

On a card the defaults are a Llama of 134M weights at 4 x 1,024 tokens and ResNet-50 at batch 256,
in bfloat16 and compiled. Add `--models llama --batch 16 --accumulate 8` for 128k tokens a step. On
a CPU the default is ResNet-20 at batch 128, in float32. Times are means over whole periods of 20
steps, after the frequent refreshes of the first 10, and on a card after the first 70.
"""

import argparse
import gc
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from step_cases import (
    OURS,
    PERIOD,
    TEXT_MODELS,
    WARM_UP_STEPS,
    WARM_UP_STEPS_ON_A_CARD,
    WITHOUT_GRAPHS,
    Step,
    build_case,
)

from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved
from kfac_train.runtime import distributed
from kfac_train.runtime.allocator import keep_freed_memory

ARMS = ("kfac", OURS, "muon")
BATCHES = {"resnet20": 128, "resnet50": 256, "gpt2": 16, "llama": 4, "minilm": 32, "mlp": 256}
# The first is a part of backward, and the rest of the update.
CURVATURE_PHASES = ("statistics", "factors", "decomposition", "preconditioning")


def profile(step: Step) -> list[str]:
    """Milliseconds per step of one batch, in one period.

    Each phase waits for a card, and none is replayed as a graph.
    """
    seconds: Counter[str] = Counter()
    measured: Any = step.preconditioner or step.optimizer
    attached = measured._binding.attachment if hasattr(measured, "_binding") else None
    observer = attached.observer if attached else getattr(measured, "_observer", None)
    timer = observer and observer.timer
    for _ in range(PERIOD):
        if timer:
            timer.start(with_layers=False)
        for name, phase in step.phases.items():
            seconds.update(time_interleaved({name: phase}, 1))
        seconds.update(timer.seconds if timer else {})
    names = (*step.phases, *CURVATURE_PHASES)
    return [f"{1e3 * seconds[name] / PERIOD:.1f}" if name in seconds else "" for name in names]


def measure(name: str, options: argparse.Namespace, device: torch.device) -> str:
    batch = options.batch or BATCHES.get(name, 8)

    def build(arm: str | None) -> tuple[str, Step]:
        case = build_case(name, batch, options.context, device)
        arm = arm or options.baseline or case.baseline
        return arm, Step(
            case, arm, bfloat16=options.bf16, compile=options.compile, accumulate=options.accumulate
        )

    steps = dict(map(build, (None, *options.arms)))
    time_interleaved(steps, WARM_UP_STEPS_ON_A_CARD if device.type == "cuda" else WARM_UP_STEPS)
    seconds = time_interleaved(steps, options.periods * PERIOD)
    baseline = next(iter(steps))
    batches = f"{options.accumulate} batches of" if options.accumulate > 1 else "batch"
    header = [f"{name}, {batches} {batch}", "ms per step", f"over {baseline}"]
    rows = [[arm, f"{1e3 * s:.1f}", f"{s / seconds[baseline]:.2f}"] for arm, s in seconds.items()]
    if options.profile:
        header += [*steps[baseline].phases, *CURVATURE_PHASES]
        rows = [row + profile(steps[row[0]]) for row in rows]
    return table(header, rows)


def parse(arguments: Sequence[str] | None = None) -> tuple[argparse.Namespace, torch.device]:
    parser = argparse.ArgumentParser(description=__doc__)
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--device", default="auto")
    device = distributed.choose_device(parser.parse_known_args(arguments)[0].device)
    on_card = device.type == "cuda"
    models = ["llama", "resnet50"] if on_card else ["resnet20"]
    parser.add_argument(
        "--models",
        nargs="+",
        default=models,
        help=f"{', '.join(TEXT_MODELS)}, mlp, or torchvision's",
    )
    parser.add_argument("--arms", nargs="+", default=ARMS, choices=(*ARMS, WITHOUT_GRAPHS))
    parser.add_argument("--baseline", choices=("sgd", "adamw"))
    parser.add_argument("--batch", type=int)
    parser.add_argument("--accumulate", type=int, default=1, help="batches in a step")
    parser.add_argument("--context", type=int, default=1024 if on_card else 64)
    parser.add_argument("--periods", type=int, default=2)
    parser.add_argument("--bf16", action=switch, default=on_card)
    parser.add_argument("--compile", action=switch, default=on_card)
    parser.add_argument("--profile", action=switch, default=True)
    return parser.parse_args(arguments), device


def main() -> None:
    options, device = parse()
    keep_freed_memory()
    # Every arm's model is compiled from the same code, and K-FAC's twice.
    torch._dynamo.config.recompile_limit = 32
    print(describe_machine(device))
    with distributed.tensor_float_32(True):
        for name in options.models:
            print(f"\n{measure(name, options, device)}", flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
