"""Continue a prompt with a checkpoint of the lm or the preference recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from kfac_train.models.language import next_log_probs
from kfac_train.recipes.language_state import SavedModel, open_language_model
from kfac_train.runtime import console, distributed
from kfac_train.settings import command_line
from kfac_train.settings.options import NON_NEGATIVE, POSITIVE, check_options, option


@dataclass(kw_only=True)
class SampleOptions:
    """sampling"""

    prompt: str = option("", "the text to continue")
    tokens: int = option(200, "how many to add", POSITIVE)
    temperature: float = option(0.8, "0 always takes the likeliest token", NON_NEGATIVE)
    seed: int = option(0, "seeds the draws")
    device: str = option("auto", "auto, cpu, cuda or cuda:N")
    model: str | None = option(None, "package.module:factory, if the run used one")


@torch.no_grad()
def generate(saved: SavedModel, options: SampleOptions) -> str:
    device = distributed.choose_device(options.device)
    model, tokenizer = saved.model.to(device).eval(), saved.tokenizer
    generator = torch.Generator().manual_seed(options.seed)
    tokens = tokenizer.encode_prompt(options.prompt)
    for _ in range(options.tokens):
        window = torch.tensor([tokens[-saved.context :]], device=device)
        # A model may have more embeddings than its tokenizer has tokens.
        log_probs = next_log_probs(model, window)[0, : len(tokenizer)].cpu()
        if options.temperature:
            weights = (log_probs / options.temperature).softmax(-1)
            tokens.append(int(torch.multinomial(weights, 1, generator=generator)))
        else:
            tokens.append(int(log_probs.argmax()))
    return tokenizer.decode(tokens)


def sample(arguments: Sequence[str]) -> None:
    parser = command_line.Parser("kfac_train.sample", __doc__, usage="%(prog)s CHECKPOINT [flags]")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder")
    command_line.add_options(parser, SampleOptions)
    values = command_line.parsed(parser, arguments)
    path = values.pop("checkpoint")
    options = SampleOptions(**values)
    check_options(options)
    print(console.printable(generate(open_language_model(path, options.model), options)))
