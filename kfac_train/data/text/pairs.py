"""Preference pairs: a prompt with a chosen and a rejected answer."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from kfac_train.data.examples import Examples, Request
from kfac_train.data.text.batches import pad_sequences
from kfac_train.data.text.tables import bad_row, normal_name, read_rows
from kfac_train.data.text.tokenizers import Messages, Tokenizer
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError

ANSWERS = ("chosen", "rejected")
PLACES_SHOWN = 10


class Pair(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]


def _content(value: Any, name: str) -> str | Messages:
    """A field as text or as chat messages. In a CSV cell, messages are JSON."""
    if isinstance(value, str) and value.startswith("[{") and '"role"' in value.lower():
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{name!r} looks like chat messages, but is not valid JSON") from None
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, str):
        return value.replace("\r\n", "\n").encode(errors="replace").decode()
    messages = []
    for message in value if isinstance(value, list) else [value]:
        fields = (
            {normal_name(k): v for k, v in message.items()} if isinstance(message, dict) else {}
        )
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise ValueError(f"{name!r} must be text, or messages with a role and a content")
        messages.append({"role": normal_name(fields["role"]), "content": fields["content"]})
    return messages


def _texts(fields: dict[str, Any], tokenizer: Tokenizer) -> tuple[str, str, str]:
    """The prompt, the chosen answer and the rejected one. Raises `ValueError` for a bad row."""
    answers, histories = [], []
    for name in ANSWERS:
        if fields.get(name) is None:
            raise ValueError(f"the field {name!r} is missing")
        answer = _content(fields[name], name)
        if isinstance(answer, list):
            if answer and answer[-1]["role"] != "assistant":
                raise ValueError(f"the last message of {name!r} must be the assistant's")
            histories.append(answer[:-1])
            answer = answer[-1]["content"] if answer else ""
        answers.append(answer)
    history = histories[0] if histories else []
    if any(other != history for other in histories):
        raise ValueError("'chosen' and 'rejected' differ before their last message")

    prompt: str | Messages
    if fields.get("prompt") is not None:
        prompt = _content(fields["prompt"], "prompt")
    elif fields.get("instruction") is not None:
        parts = [_content(fields.get(name) or "", name) for name in ("instruction", "input")]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError("'instruction' and 'input' must be text")
        prompt = "\n\n".join(str(part) for part in parts if str(part).strip())
    elif history:
        prompt = history
    else:
        raise ValueError("the field 'prompt' (or 'instruction') is missing")

    if isinstance(prompt, list):  # The answers' messages may or may not repeat the prompt's.
        prompt = tokenizer.render_chat(
            history if history[: len(prompt)] == prompt else prompt + history
        )
    elif histories:
        prompt = tokenizer.render_chat(history or [{"role": "user", "content": prompt}])
    elif not (prompt[-1:].isspace() or answers[0][:1].isspace()):
        prompt += "\n"
    return prompt, answers[0], answers[1]


def read_pairs(
    path: Path, tokenizer: Tokenizer, context: int, encoding: str | None = None
) -> list[Pair]:
    """A malformed row is refused. A pair that teaches nothing is skipped and reported."""
    pairs = []
    notes: dict[str, list[str]] = defaultdict(list)
    end = [] if tokenizer.end_token is None else [tokenizer.end_token]
    for place, fields in read_rows(path, ANSWERS, encoding):
        try:
            prompt_text, *answer_texts = _texts(fields, tokenizer)
        except ValueError as error:
            raise bad_row(path, place, str(error)) from None
        prompt = tokenizer.encode_prompt(prompt_text)
        room = context + 1 - len(prompt)
        answers = [tokenizer.encode(text) + end for text in answer_texts]
        if not all(text.strip() for text in answer_texts):
            notes["skipped, as an answer is empty"].append(place)
        elif room < 1:
            notes[f"skipped, as the prompt is longer than --context {context}"].append(place)
        elif answers[0][:room] == answers[1][:room]:
            notes["skipped, as the answers are the same within the context"].append(place)
        else:
            pairs.append(Pair(prompt, answers[0][:room], answers[1][:room]))
            if max(map(len, answers)) > room:
                notes[f"cut short to fit --context {context}"].append(place)
    for what, places in notes.items():
        more = ", ..." if len(places) > PLACES_SHOWN else ""
        count = f"{len(places)} pair{'s' * (len(places) > 1)}"
        console.warn(f"{path}: {count} {what}: {', '.join(places[:PLACES_SHOWN])}{more}")
    if not pairs:
        raise UsageError(f"--data {path} has no usable pair")
    return pairs


class Pairs(Examples):
    """A batch is (inputs, targets): the chosen sequences, then the rejected ones.

    Only answers' tokens are targets.
    """

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def load(self, request: Request) -> tuple[Tensor, Tensor]:
        pairs = [self.pairs[index] for index in request.indices]
        sequences = [p.prompt + p.chosen for p in pairs] + [p.prompt + p.rejected for p in pairs]
        return pad_sequences(sequences, [len(pair.prompt) for pair in pairs] * 2)
