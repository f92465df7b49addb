"""The suite's problems and arms by name, and the record of finished runs."""

import functools
import json
import math
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import nn
from torch.optim import Optimizer

import kfac_train
from benchmarks.suite import assorted, images, larger, rivals, synthetic, text
from benchmarks.suite.problem import Problem, held_out_loss, train
from kfac_train.optimizer.step_size import RULE_VERSION

HERE = Path(__file__).parent
RESULTS = HERE.parent / "results" / "suite"


class Entry(NamedTuple):
    title: str
    build: Callable[[Path], Problem]


PROBLEMS = {
    "mlp": Entry("MLP", images.mlp),
    "cnn": Entry("CNN without norms", images.plain_cnn),
    "vit": Entry("ViT", images.vit),
    "llama": Entry("Llama, weights of 0.02", text.llama_small_weights),
    "autoencoder": Entry("Autoencoder", images.autoencoder),
    "denoiser": Entry("Denoiser", images.denoiser),
    "lstm": Entry("LSTM", text.lstm),
    "regression": Entry("Regression, large targets", synthetic.large_targets),
    "pinn": Entry("PINN", synthetic.pinn),
    "minilm": Entry("Pretrained MiniLM", text.pretrained_encoder),
    "pythia": Entry("Pretrained Pythia-14M", text.pretrained_language_model),
    "lora": Entry("LoRA on Pythia-14M", text.lora),
    "resnet18": Entry("Pretrained ResNet-18", images.pretrained_resnet),
    "batch-norm-cnn": Entry("CNN with BatchNorm", images.batch_norm_cnn),
    "llama-default": Entry("Llama, torch's weights", text.llama_default_weights),
    "convnext": Entry("ConvNeXt", assorted.convnext),
    "tied": Entry("Transformer, tied head", assorted.tied_transformer),
    "vae": Entry("Variational autoencoder", assorted.variational_autoencoder),
    "coordinates": Entry("Coordinate net", assorted.coordinate_net),
    "pythia-head": Entry("Pythia-14M, new head", assorted.language_model_classifier),
}

LARGER_PROBLEMS = {
    "distilgpt2": Entry("Pretrained distilgpt2", larger.distilgpt2),
    "distilgpt2-lora": Entry("LoRA on distilgpt2", functools.partial(larger.distilgpt2, lora=True)),
    **{
        f"llama-{128 * batch}": Entry("Llama", functools.partial(larger.llama, batch=batch))
        for batch in (4, 16, 64)
    },
    "resnet8": Entry("ResNet-8", larger.resnet8),
}


def untuned(model: nn.Module, steps: int) -> Optimizer:
    return kfac_train.KFACOptimizer(model, total_steps=steps)


def unscheduled(model: nn.Module, steps: int) -> Optimizer:
    return kfac_train.KFACOptimizer(model)


def at_rate(model: nn.Module, steps: int, lr: float, hold: float = 0.0) -> Optimizer:
    return rivals.scheduled(kfac_train.KFACOptimizer(model, lr), steps, hold)


OURS: dict[str, Callable[..., Optimizer]] = {
    arm.__name__: arm for arm in (untuned, unscheduled, at_rate)
}
ARMS = OURS | {name: getattr(rivals, name) for name in rivals.VERSIONS}


def version_of(arm: str) -> int:
    return RULE_VERSION if arm in OURS else rivals.VERSIONS[arm]


@functools.cache
def commit() -> str:
    """It is recorded with each run, and is no part of the run's key."""
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip()


def best_settings(name: str, arm: str) -> dict[str, Any]:
    """The settings of an arm's best stored trial on a problem."""
    rows = map(json.loads, (RESULTS / f"{name}.jsonl").read_text().splitlines())
    trials = [row for row in rows if row["run"][0] == arm and "validation" in row["losses"]]
    return min(trials, key=lambda row: row["losses"]["validation"])["run"][1]  # type: ignore[no-any-return]


class AnyRuns(Protocol):
    """What searches and scores need of a problem's runs."""

    problem: Problem

    def losses(
        self, arm: str, settings: dict[str, Any], seed: int, steps: int | None = None
    ) -> dict[str, float]: ...


class Runs:
    """One problem's runs. A run is reused only for the same problem and version of its arm."""

    def __init__(self, name: str, problem: Problem) -> None:
        self.name, self.problem = name, problem
        self.reused: set[str] = set()
        self._path = RESULTS / f"{name}.jsonl"
        model = train(problem, untuned, 0, seed=0)
        self.first_loss = held_out_loss(problem, model, "test")
        # The untrained losses stand for the model, the data and the size of a batch.
        first_batch = problem.loss(model, *problem.draw_batch()).item()
        self._identity = f"{self.first_loss:.4g} {first_batch:.4g}"
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        self._stored = {json.dumps(row["run"]): row for row in map(json.loads, lines)}
        self._new: set[str] = set()

    def losses(
        self, arm: str, settings: dict[str, Any], seed: int, steps: int | None = None
    ) -> dict[str, float]:
        """Seeds up to 0 are for searches, and are the only ones scored on validation data."""
        steps = steps or self.problem.steps
        run = [arm, dict(sorted(settings.items())), steps, seed, self._identity, version_of(arm)]
        if (key := json.dumps(run)) not in self._stored:
            splits = [s for s in self.problem.held_out if (s == "validation") == (seed <= 0)]
            started = time.process_time()
            try:
                model = train(self.problem, functools.partial(ARMS[arm], **settings), steps, seed)
                losses = {split: held_out_loss(self.problem, model, split) for split in splits}
            except FloatingPointError:
                losses = dict.fromkeys(splits, math.inf)
            self._stored[key] = {"run": run, "losses": losses, "commit": commit()}
            self._new.add(key)
            RESULTS.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(json.dumps(self._stored[key]) + "\n")
            print(self.name, *run[:4], losses, f"{time.process_time() - started:.1f} s", flush=True)
        elif key not in self._new:
            self.reused.add(key)
        return self._stored[key]["losses"]

    def forget_stale(self) -> None:
        """Rewrite the record without the runs of other versions."""
        current = [
            row
            for row in self._stored.values()
            if row["run"][4:] == [self._identity, version_of(row["run"][0])]
        ]
        self._path.write_text("".join(json.dumps(row) + "\n" for row in current))
