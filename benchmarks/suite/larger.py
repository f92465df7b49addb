"""The larger problems, on which optimizers race by the clock."""

import dataclasses
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.suite import images, text
from benchmarks.suite.problem import Problem, mixed_precision, split_examples
from kfac_train.models.llama import Llama
from kfac_train.models.resnet import CifarResNet


def _in_mixed_precision(problem: Problem) -> Problem:
    return dataclasses.replace(problem, loss=mixed_precision()(problem.loss))


def distilgpt2(data: Path, lora: bool = False) -> Problem:
    problem = text.pretrained_language_model(data, "distilbert/distilgpt2", 16, lora)
    held_out = {name: (windows[:64],) for name, (windows,) in problem.held_out.items()}
    rate = 4e-3 if lora else 2.5e-4
    return _in_mixed_precision(
        dataclasses.replace(problem, steps=30, held_out=held_out, first_rate=rate)
    )


def llama(data: Path, batch: int) -> Problem:
    def make_model(vocabulary: int) -> nn.Module:
        return Llama(vocabulary, context=128, layers=2, width=96, heads=3)

    return _in_mixed_precision(
        text.characters(data / text.SHAKESPEARE, make_model, 128, batch, 200)
    )


def resnet8(data: Path) -> Problem:
    def make_model() -> nn.Module:
        return CifarResNet(8).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss(model: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return images.classification_loss(model, pixels, labels)

    draw_batch, held_out = split_examples(images.cifar(data, 32), 256, 2000)
    return _in_mixed_precision(
        Problem(make_model, draw_batch, loss, held_out, 160, "256 images", 3.2e-2)
    )
