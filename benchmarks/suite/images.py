"""Problems on CIFAR-10's training images, most of them at half size."""

import functools
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pyarrow import parquet
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.suite.problem import Problem, mixed_precision, save_cache, split_examples

CACHE = Path("runs/suite-cifar10.pt")


@functools.cache
def cifar(data: Path, side: int) -> tuple[Tensor, Tensor]:
    if not CACHE.exists():
        table = parquet.read_table(next((data / "cifar10").rglob("train*.parquet"))).to_pydict()
        files = (io.BytesIO(image["bytes"]) for image in table["img"])
        pixels = np.stack([np.asarray(Image.open(file)) for file in files])
        save_cache((torch.from_numpy(pixels), torch.tensor(table["label"])), CACHE)
    images, labels = torch.load(CACHE)
    return (F.avg_pool2d(images.permute(0, 3, 1, 2).float(), 32 // side) - 120) / 62, labels


def classification_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


def classify(data: Path, make_model: Callable[[], nn.Module], batch: int, steps: int) -> Problem:
    batches, held_out = split_examples(cifar(data, 16), batch, 3000)
    return Problem(make_model, batches, classification_loss, held_out, steps, f"{batch} images")


def mlp(data: Path) -> Problem:
    def make_model() -> nn.Module:
        hidden = [nn.Linear(768, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))

    return classify(data, make_model, 256, 300)


def plain_cnn(data: Path) -> Problem:
    def make_model() -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 16), (16, 32), (32, 32)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))

    return classify(data, make_model, 16, 1000)


def batch_norm_cnn(data: Path) -> Problem:
    def make_model() -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))

    return classify(data, make_model, 64, 250)


class ViT(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        blocks = [
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        ]
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(images).flatten(2).mT + self.positions).mean(1))


def vit(data: Path) -> Problem:
    return classify(data, ViT, 48, 250)


def autoencoder(data: Path) -> Problem:
    def make_model() -> nn.Module:
        encoder = [nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 32)]
        return nn.Sequential(*encoder, nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 256))

    def loss(model: nn.Module, pixels: Tensor) -> Tensor:
        return F.mse_loss(model(pixels), pixels)

    batches, held_out = split_examples((cifar(data, 16)[0].mean(1).flatten(1),), 128, 3000)
    return Problem(make_model, batches, loss, held_out, 300, "128 images")


def denoiser(data: Path) -> Problem:
    """It predicts the noise that was added to an image, as a diffusion model does."""

    def make_model() -> nn.Module:
        down = [nn.Conv2d(3, 16, 3, 1, 1), nn.SiLU(), nn.Conv2d(16, 32, 3, 2, 1)]
        up = [nn.GroupNorm(4, 32), nn.SiLU(), nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.SiLU()]
        return nn.Sequential(*down, *up, nn.Conv2d(16, 3, 3, 1, 1))

    def loss(model: nn.Module, images: Tensor, noise: Tensor) -> Tensor:
        return F.mse_loss(model(images + 0.5 * noise), noise)

    images = cifar(data, 16)[0]
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    batches, held_out = split_examples((images, noise), 16, 500)
    return Problem(make_model, batches, loss, held_out, 400, "16 images")


def pretrained_resnet(data: Path) -> Problem:
    import timm

    def make_model() -> nn.Module:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
        return model.to(memory_format=torch.channels_last)

    def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        with mixed_precision():
            return classification_loss(model, F.interpolate(images, scale_factor=2), labels)

    examples = tuple(part[:12_000].clone() for part in cifar(data, 32))
    batches, held_out = split_examples(examples, 32, 500)
    return Problem(make_model, batches, loss, held_out, 50, "32 images", is_pretrained=True)
