"""Continue a prompt with a run of the lm or the preference recipe."""

import math
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
import torch

from kfac_train.data.text.tokenizers import Tokenizer
from kfac_train.models.language import next_log_probs
from kfac_train.recipes.language_state import SavedModel, open_language_model
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.settings import command_line


@torch.no_grad()
def generate(
    saved: SavedModel,
    prompt: list[int],
    count: int,
    *,
    temperature: float,
    seed: int,
    device: torch.device,
    stop_at: Container[int] = (),
) -> list[int]:
    """Up to `count` tokens that follow the prompt. A token in `stop_at` ends them sooner."""
    model, tokens = saved.model.to(device).eval(), list(prompt)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        window = torch.tensor([tokens[-saved.context :]], device=device)
        # A model may have more embeddings than its tokenizer has tokens.
        log_probs = next_log_probs(model, window)[0, : len(saved.tokenizer)].cpu()
        if not log_probs.max().isfinite():
            raise UsageError("the model's output is not finite: try an earlier checkpoint")
        if temperature:
            weights = ((log_probs - log_probs.max()).double() / temperature).softmax(-1)
            token = int(torch.multinomial(weights.float(), 1, generator=generator))
        else:
            token = int(log_probs.argmax())
        if token in stop_at:
            break
        tokens.append(token)
    return tokens[len(prompt) :]


def _chat_prompt(tokenizer: Tokenizer, message: str) -> list[int]:
    """The tokens that the preference recipe gives a chat of this one message."""
    try:
        text = tokenizer.render_chat([{"role": "user", "content": message}], {}, answered=False)
    except ValueError as error:
        raise UsageError(f"--chat: {error}") from None
    return tokenizer.encode(text) if tokenizer.has_template else tokenizer.encode_prompt(text)


def _end_tokens(saved: SavedModel) -> list[int]:
    """A chat model's generation config often names an end of turn beside the end of text."""
    configs = (getattr(part, "generation_config", None) for part in saved.model.modules())
    ends = [saved.tokenizer.end_token, *(config.eos_token_id for config in configs if config)]
    return [token for end in ends if end is not None for token in np.ravel(end).tolist()]


def _parser() -> command_line.Parser:
    parser = command_line.Parser("kfac_train.sample", __doc__, usage="%(prog)s RUN [flags]")
    add = parser.add_argument
    add("run", metavar="RUN", help="a checkpoint, or a run's folder for its newest checkpoint")
    add("--prompt", default="", metavar="TEXT", help="the text to continue")
    add(
        "--chat",
        action="store_true",
        default=False,
        help="send the prompt as a user's message, and print only the answer",
    )
    add(
        "--tokens", type=int, default=200, metavar="N", help="how many tokens to add (default: 200)"
    )
    add(
        "--temperature",
        type=float,
        default=0.8,
        metavar="X",
        help="divides the logits; 0 always takes the likeliest token (default: 0.8)",
    )
    add("--seed", type=int, default=0, metavar="N", help="seeds the draws (default: 0)")
    add("--model", default=None, help="package.module:factory, if the run was trained with one")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    return parser


def sample(arguments: Sequence[str]) -> None:
    flags = _parser().parse_args(arguments)
    if flags.tokens < 1:
        raise UsageError(f"--tokens must be positive, not {flags.tokens}")
    if not 0 <= flags.temperature < math.inf:
        raise UsageError(f"--temperature must be finite and 0 or more, not {flags.temperature}")
    device = distributed.choose_device(flags.device)
    saved = open_language_model(Path(flags.run).expanduser(), flags.model)
    tokenizer = saved.tokenizer
    prompt = (
        _chat_prompt(tokenizer, flags.prompt)
        if flags.chat
        else tokenizer.encode_prompt(flags.prompt)
    )
    added = generate(
        saved,
        prompt,
        flags.tokens,
        temperature=flags.temperature,
        seed=flags.seed % 2**64,
        device=device,
        stop_at=_end_tokens(saved) if flags.chat else (),
    )
    console.say(tokenizer.decode(added if flags.chat else prompt + added))
