"""Problems with less usual layers, heads and losses."""

import copy
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.suite import images, text
from benchmarks.suite.problem import Problem, split_examples


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        mlp = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        self.mlp = nn.Sequential(nn.LayerNorm(width), *mlp)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext(data: Path) -> Problem:
    def make_model() -> nn.Module:
        blocks = [ConvNeXtBlock(32) for _ in range(3)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, 10)]
        return nn.Sequential(nn.Conv2d(3, 32, 4, 4), *blocks, *head)

    return images.classify(data, make_model, 32, 400)


class TiedTransformer(nn.Module):
    """Norms after the blocks, learned positions, and a head that shares the embedding's weight."""

    def __init__(self, vocabulary: int, width: int = 48, context: int = 16) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, "gelu", batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor]:
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return (-F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten()),)


def tied_transformer(data: Path) -> Problem:
    return text.characters(data / text.WIKITEXT, TiedTransformer, 16, 8, 700)


class VariationalAutoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 32))
        self.decoder = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 256))

    def forward(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """The negative evidence lower bound of an image, less a constant."""
        mean, log_variance = self.encoder(pixels).chunk(2, 1)
        decoded = self.decoder(mean + (log_variance / 2).exp() * noise)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return (2 * (decoded - pixels).square().sum(1) + divergence).mean()


def variational_autoencoder(data: Path) -> Problem:
    def loss(model: nn.Module, pixels: Tensor, noise: Tensor) -> Tensor:
        return model(pixels, noise)

    pixels = images.cifar(data, 16)[0].mean(1).flatten(1)
    noise = torch.randn(len(pixels), 16, generator=torch.Generator().manual_seed(0))
    batches, held_out = split_examples((pixels, noise), 64, 3000)
    return Problem(VariationalAutoencoder, batches, loss, held_out, 800, "64 images")


def coordinate_net(data: Path) -> Problem:
    """From the Fourier features of a pixel's place in a mosaic of 16 images, to its colour."""
    mosaic = images.cifar(data, 32)[0][:16].view(4, 4, 3, 32, 32).permute(0, 3, 1, 4, 2)
    generator = torch.Generator().manual_seed(0)
    places = torch.cartesian_prod(*[torch.linspace(0, 1, 128)] * 2)
    angles = places @ (12 * math.pi * torch.randn(2, 32, generator=generator))
    order = torch.randperm(len(places), generator=generator)
    examples = torch.cat([angles.sin(), angles.cos()], 1)[order], mosaic.reshape(-1, 3)[order]

    def make_model() -> nn.Module:
        hidden = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
        return nn.Sequential(*hidden, nn.Linear(64, 3))

    def loss(model: nn.Module, features: Tensor, colours: Tensor) -> Tensor:
        return F.mse_loss(model(features), colours)

    batches, held_out = split_examples(examples, 512, 2000)
    return Problem(make_model, batches, loss, held_out, 200, "512 pixels")


def language_model_classifier(data: Path) -> Problem:
    """Pythia under a new head, on the task of the pretrained encoder."""
    from transformers import AutoModel

    base = AutoModel.from_pretrained(text.PYTHIA, dtype=torch.float32)

    def make_model() -> nn.Module:
        return text.Classifier(copy.deepcopy(base), text.ARTICLES)

    def loss(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(tokens), labels)

    batches, held_out = split_examples(text.article_excerpts(data, text.PYTHIA), 16, 600)
    return Problem(make_model, batches, loss, held_out, 100, "16 texts", is_pretrained=True)
