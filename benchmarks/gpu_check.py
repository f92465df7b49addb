"""Run the CUDA tests, time the step on this GPU, and write both to one page that you can send us.

    make gpu-check

It downloads nothing, and ends within ten minutes. Each part runs in a process of its own with a
limit on its time, so a part that fails or hangs is reported and spoils no other. The models are
not compiled, and their passes run under bfloat16 autocast.
"""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGE = Path("gpu-check.md")
TOTAL_SECONDS = 570
LINES_KEPT = 60
_TIMING = [str(ROOT / "benchmarks/step_cost.py"), "--no-compile", "--baseline", "adamw"]
_TIMING += ["--periods", "3"]
_TESTS = "tests/engine/test_cuda.py", "tests/engine/test_cuda_findings.py"
_ARMS = ["--arms", "muon", "kfac-optimizer"]


class Part(NamedTuple):
    title: str
    # What Python is started with.
    arguments: Sequence[str]
    most_seconds: float


PARTS = [
    Part("CUDA tests", ["-m", "pytest", "-q", "--tb=line", "-n4", *_TESTS], 300),
    Part("A small MLP", [*_TIMING, *_ARMS, "kfac-optimizer-without-graphs", "--models", "mlp"], 60),
    Part("A Llama of 134M weights, 4,096 tokens", [*_TIMING, *_ARMS, "--models", "llama"], 120),
    Part("ResNet-50", [*_TIMING, *_ARMS, "--models", "resnet50", "--batch", "64"], 120),
    Part(
        "That Llama, 16,384 tokens",
        [*_TIMING, *_ARMS, "--models", "llama", "--batch", "16", "--no-profile"],
        TOTAL_SECONDS,
    ),
]


def run(part: Part, seconds: float) -> tuple[bool, str]:
    """Whether the part succeeded, and its section of the page."""
    command = [sys.executable, *part.arguments]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=seconds)
        failure = f"It failed with exit code {done.returncode}.\n\n" if done.returncode else ""
        printed = done.stdout + done.stderr * bool(failure)
    except subprocess.TimeoutExpired as late:
        failure = f"It did not end in the {seconds:.0f} s that it had.\n\n"
        printed = late.stdout or b""
    lines = printed.decode(errors="replace").strip().splitlines()[-LINES_KEPT:]
    output = "".join(f"    {line}\n" for line in lines)
    return not failure, f"## {part.title}\n\n{failure}{output}"


def write_page(parts: Sequence[Part], page: Path, total_seconds: float) -> bool:
    """The page is rewritten after each part. Returns whether all of them succeeded."""
    deadline, sections, are_all_well = time.monotonic() + total_seconds, ["# GPU check\n"], True
    for part in parts:
        is_well, section = run(part, max(0.0, min(part.most_seconds, deadline - time.monotonic())))
        print(section, flush=True)
        sections.append(section)
        page.write_text("\n".join(sections), encoding="utf-8")
        are_all_well &= is_well
    return are_all_well


def main() -> None:
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device, so there is nothing to check.")
    are_all_well = write_page(PARTS, PAGE, TOTAL_SECONDS)
    print(f"Wrote {PAGE}.")
    sys.exit(not are_all_well)


if __name__ == "__main__":
    main()
