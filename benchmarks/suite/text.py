"""Problems on text: small language models from scratch, and real pretrained models."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.suite.problem import Problem, mixed_precision, split_examples
from kfac_train.models.llama import Llama

SHAKESPEARE = "tinyshakespeare/input.txt"
WIKITEXT = "wikitext-2-small/train.txt"
PYTHIA = "EleutherAI/pythia-14m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ARTICLES = 20


def shuffled_windows(tokens: Tensor, length: int) -> Tensor:
    """Disjoint stretches of the text, in a fixed random order."""
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def characters(
    path: Path, make_model: Callable[[int], nn.Module], context: int, batch: int, steps: int
) -> Problem:
    symbols, tokens = torch.tensor(list(path.read_bytes())).unique(return_inverse=True)
    windows = shuffled_windows(tokens, context + 1)

    def loss(model: nn.Module, windows: Tensor) -> Tensor:
        return -model(windows[:, :-1], windows[:, 1:])[0].mean()

    batches, held_out = split_examples((windows,), batch, 24_000 // context)
    size = f"{batch * context:,} tokens"
    return Problem(lambda: make_model(len(symbols)), batches, loss, held_out, steps, size)


def llama_small_weights(data: Path) -> Problem:
    """Every matrix starts with a standard deviation of 0.02, as in transformers."""

    def make_model(vocabulary: int) -> nn.Module:
        model = Llama(vocabulary, context=32, layers=2, width=64, heads=2)
        for weight in model.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
        return model

    return characters(data / SHAKESPEARE, make_model, 32, 16, 250)


def llama_default_weights(data: Path) -> Problem:
    """Linear layers start as torch starts them."""

    def make_model(vocabulary: int) -> nn.Module:
        return Llama(vocabulary, context=64, layers=2, width=64, heads=2)

    return characters(data / WIKITEXT, make_model, 64, 32, 120)


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 24), nn.Linear(48, vocabulary)
        self.lstm = nn.LSTM(24, 48, batch_first=True)

    def forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor]:
        """The targets' log-probability, first in a tuple as the Llama gives it."""
        logits = self.head(self.lstm(self.embedding(tokens))[0])
        return (-F.cross_entropy(logits.flatten(0, 1), targets.flatten()),)


def lstm(data: Path) -> Problem:
    return characters(data / SHAKESPEARE, Recurrent, 16, 8, 2000)


def _next_token_loss(model: nn.Module, windows: Tensor) -> Tensor:
    losses = [
        F.cross_entropy(model(part[:, :-1]).logits.flatten(0, 1).float(), part[:, 1:].flatten())
        for part in windows.split(16)
    ]
    return torch.stack(losses).mean()


def pretrained_language_model(data: Path, lora: bool = False) -> Problem:
    """Tuned on Shakespeare. Its "original" split is Wikipedia, the kind of text that it knew."""
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(PYTHIA)
    base = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    new, original = (
        shuffled_windows(torch.tensor(tokenizer.backend_tokenizer.encode(text).ids), 33)
        for text in ((data / path).read_text()[:400_000] for path in (SHAKESPEARE, WIKITEXT))
    )

    def make_model() -> nn.Module:
        model = copy.deepcopy(base)
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        return peft.get_peft_model(model, config) if lora else model

    batches, held_out = split_examples((new,), 8, 96)
    if not lora:
        held_out["original"] = (original[:96],)
    return Problem(
        make_model, batches, _next_token_loss, held_out, 50, "256 tokens", is_pretrained=True
    )


def lora(data: Path) -> Problem:
    return pretrained_language_model(data, lora=True)


class Classifier(nn.Module):
    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens).last_hidden_state.mean(1))


def article_excerpts(data: Path, model: str) -> tuple[Tensor, Tensor]:
    """Twelve tokens each, labelled with the Wikipedia article that they come from."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model).backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    articles = re.split(r"\n = [^=].* = \n", (data / WIKITEXT).read_text())
    longest = sorted(articles, key=len)[-ARTICLES:]
    parts = [
        shuffled_windows(torch.tensor(tokenizer.encode(text).ids), 12)[:300] for text in longest
    ]
    labels = torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.cat(parts)[order], labels[order]


def pretrained_encoder(data: Path) -> Problem:
    from transformers import AutoModel

    base = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

    def make_model() -> nn.Module:
        return Classifier(copy.deepcopy(base), ARTICLES)

    def loss(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
        with mixed_precision():
            return F.cross_entropy(model(tokens), labels)

    batches, held_out = split_examples(article_excerpts(data, MINILM), 32, 600)
    return Problem(make_model, batches, loss, held_out, 50, "32 texts", is_pretrained=True)
