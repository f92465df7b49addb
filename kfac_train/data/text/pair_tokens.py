"""A prompt and two answers as the tokens that the model's tokenizer gives each whole text."""

import os
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from kfac_train.data.text.layouts import Preference
from kfac_train.data.text.tokenizers import Messages, Tokenizer


class Pair(NamedTuple):
    prompt: Sequence[int]
    chosen: Sequence[int]
    rejected: Sequence[int]


def tokenise(found: Preference, tokenizer: Tokenizer) -> Pair:
    """Raises `ValueError` if the chat template refuses the messages."""
    prompt, answers = found.prompt, found.answers
    if isinstance(prompt, list) and tokenizer.has_template:
        arguments = found.template_arguments
        texts = [tokenizer.render_chat(prompt, arguments, answered=False)]
        texts += [_render_once_ended(tokenizer, prompt + answer, arguments) for answer in answers]
        sequences = [tokenizer.encode(text) for text in texts]
    else:
        if isinstance(prompt, list):
            answers = [_plain_answer(answer) for answer in answers]
            prompt = tokenizer.render_chat(prompt, {}, answered=False)
        sequences = [tokenizer.encode_start(prompt)]
        sequences += [tokenizer.encode_whole(prompt + answer) for answer in answers]
    # A token that spans the prompt's end and the answer's start belongs to the answer.
    shared: Any = os.path.commonprefix(sequences)
    chosen, rejected = (array("i", tokens[len(shared) :]) for tokens in sequences[1:])
    return Pair(array("i", shared or tokenizer.encode_prompt("")), chosen, rejected)


def _plain_answer(messages: Messages) -> str:
    rest = (f"\n{m['role'].capitalize()}: {m['content']}" for m in messages[1:])
    return messages[0]["content"] + "".join(rest)


def _render_once_ended(tokenizer: Tokenizer, messages: Messages, arguments: dict[str, Any]) -> str:
    """If the answer already ends in the token that the template ends it with, keep one."""
    text = tokenizer.render_chat(messages, arguments)
    content = messages[-1]["content"].rstrip()
    if end := tokenizer.final_marker(content):
        bare = messages[-1] | {"content": content.removesuffix(end)}
        shorter = tokenizer.render_chat([*messages[:-1], bare], arguments)
        if shorter.rstrip().endswith(end):
            return shorter
    return text


def unused_by_template(found: Preference, tokenizer: Tokenizer) -> set[str]:
    """Messages' fields that leave no trace. Raises `ValueError` if one of them is vital.

    Templates drop what they do not know in silence, so each doubtful part is altered, to see
    whether the text follows.
    """
    unused: set[str] = set()
    arguments = found.template_arguments
    template = "the model's chat template" if tokenizer.has_template else "a model with no template"
    for answer in found.answers if isinstance(found.prompt, list) else ():
        messages = found.prompt + answer
        trials = [
            (name, messages, {key: v for key, v in arguments.items() if key != name})
            for name in arguments
        ]
        for number, message in enumerate(messages):
            altered = {
                name: {key: value for key, value in message.items() if key != name}
                for name in message.keys() - {"role", "content"}
            }
            if message["role"] not in ("user", "assistant") and message["content"].strip():
                altered[f"{message['role']} message"] = message | {"content": "\ue000"}
            trials += [
                (name, [*messages[:number], other, *messages[number + 1 :]], arguments)
                for name, other in altered.items()
            ]
        text = tokenizer.render_chat(messages, arguments) if trials else ""
        for name, other_messages, other_arguments in trials:
            try:
                dropped = tokenizer.render_chat(other_messages, other_arguments) == text
            except ValueError:
                dropped = False
            if dropped and name.endswith((" message", "tools", "tool_calls", "function_call")):
                raise ValueError(f"{template} would drop its {name}: remove it, or change --model")
            if dropped:
                unused.add(name)
    return unused
