"""KFACOptimizer on architectures drawn at random from `transformers` and `timm`.

Each takes 6 steps on one batch with no settings. An architecture is passed over only if
it cannot be built small, or fails without the optimizer. Shares are of all trainable
weights.
"""

import argparse
import logging
import sys
import warnings

import torch
from architectures import Case, build, shuffled_names

from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table

COUNTS = {
    "decoder": 10,
    "mixture of experts": 5,
    "state-space": 3,
    "encoder": 5,
    "encoder-decoder": 5,
    "audio": 3,
    "vision-language": 3,
    "image": 8,
}
STEPS = 6
MAX_ACTIVATIONS = 20_000_000


def working_case(kind: str, name: str) -> Case | None:
    saved = 0

    def weigh(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal saved
        if (saved := saved + tensor.numel()) > MAX_ACTIVATIONS:
            raise ValueError("it is still large")
        return tensor.detach()

    try:
        case = build(kind, name)
        with torch.autograd.graph.saved_tensors_hooks(weigh, lambda tensor: tensor):
            loss = case.loss()
        loss.backward()
    except Exception:  # Each library raises what it likes at a configuration that is too small.
        return None
    grads = [p.grad for p in case.model.parameters() if p.grad is not None]
    return case if loss.isfinite() and all(grad.isfinite().all() for grad in grads) else None


def measure(case: Case) -> list[str]:
    optimizer, losses = KFACOptimizer(case.model), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := case.loss()).backward()
        optimizer.step()
        losses.append(loss.item())
    report = optimizer.report()
    with_samples = sum(layer.weights for layer in report.layers if layer.has_rows)
    return [
        f"{report.covered_share:.1%}",
        f"{with_samples / report.trainable_weights:.1%}",
        f"{losses[0]:.2f} to {losses[-1]:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    rows: list[list[str]] = []
    passed_over = 0
    for kind, count in COUNTS.items():
        wanted = len(rows) + count
        for name in shuffled_names(kind, seed):
            if len(rows) == wanted or any(row[1] == name for row in rows):
                continue
            if (case := working_case(kind, name)) is None:
                passed_over += 1
                continue
            torch.manual_seed(0)
            rows.append([kind, name, *measure(case)])
            print(*rows[-1], file=sys.stderr)
    print(table(["kind", "architecture", "covered", "with samples", "loss"], rows))
    print(f"\n{passed_over} more were drawn and passed over.")


if __name__ == "__main__":
    main()
