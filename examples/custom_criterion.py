"""A criterion of your own, here the focal loss, with `Trainer`.

A recipe can use it too, from the checkout's root:

    python -m kfac_train.cifar --dataset digits --criterion examples.custom_criterion:Focal \
        --criterion-option gamma=1
"""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from kfac_train import Criterion, CriterionConfig, CriterionsFactory, LossTerm, Trainer


@CriterionsFactory.register("focal")
class Focal(Criterion):
    @dataclass
    class Options:
        gamma: float = 2.0

    def forward(self, batch: tuple[Tensor, Tensor]) -> LossTerm:
        inputs, targets = batch
        logits = self.model(inputs)
        nll = nn.functional.cross_entropy(logits, targets, reduction="none")
        losses = (1 - torch.exp(-nll)) ** self.options.gamma * nll
        correct = (logits.argmax(1) == targets).sum()
        return LossTerm(losses.sum(), count=len(targets), summands={"accuracy": correct})


if __name__ == "__main__":
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    summary = Trainer(
        lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
        TensorDataset(pixels.float() / 16, labels),
        criterion=CriterionConfig("focal", {"gamma": 1.5}),
        optimizer="kfac",  # KFACOptimizer, which chooses its own rate.
        holdout=0.2,
        epochs=8,
    ).fit()
    print(f"held-out accuracy: {summary['val_accuracy']:.3f}")
