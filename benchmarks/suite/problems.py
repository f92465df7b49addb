"""The suite's problems by name."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.suite import assorted, images, synthetic, text
from benchmarks.suite.problem import Problem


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
