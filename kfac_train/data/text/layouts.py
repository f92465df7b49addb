"""A row of preference data, in any of the usual layouts, as a prompt and two answers."""

import ast
import json
import os
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from kfac_train.data.text.tables import clean_text, is_blank, is_missing, normal_name, too_deep
from kfac_train.data.text.text_files import UNSEEN_CHARACTERS, has_unseen_characters
from kfac_train.data.text.tokenizers import Messages

ANSWERS = ("chosen", "rejected")
# The first of these that a row fills is its prompt.
PROMPTS = ("prompt", "instruction", "question", "input", "conversations")
REPEATS_PROMPT = "whose answers both repeat the prompt, which the model then sees twice"
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")
# numpy prints an array of dicts with no commas. Strings are matched so as to be stepped over.
_STRING_OR_GAP = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(\}\s+(?=\{))""")


@dataclass
class Preference:
    """The three are all text, or all messages."""

    prompt: Any
    answers: list[Any]
    prompt_field: str | None  # `None` if the prompt is the answers' shared start.
    template_arguments: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _has_key(text: str, *keys: str) -> bool:
    return bool(re.search(rf"""['"]\s*({"|".join(keys)})\s*['"]\s*:""", text, re.IGNORECASE))


def _parse_cell(text: str, name: str) -> Any:
    """Lists and dicts in a cell: JSON, or Python's syntax, which pandas writes."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            commas = _STRING_OR_GAP.sub(lambda found: "}, " if found[1] else found[0], text)
            value = ast.literal_eval(commas.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = None
    if not isinstance(value, list | dict) or too_deep(value):
        raise ValueError(
            f"{name!r} looks like chat messages or tools, but is not valid JSON or a Python list"
        )
    return value


def _is_chat_cell(text: str) -> bool:
    if not (start := _STARTS_LIKE_MESSAGES.match(text)):
        return False
    with_role, with_content = _has_key(text, "role"), _has_key(text, "content", "tool_calls")
    if not start[1]:
        return with_role and with_content and text.rstrip().endswith("}")
    cut_short = not text.rstrip().endswith("]")
    if with_role or with_content:
        return (with_role and with_content) or cut_short
    return bool(re.search(r"""['"]from['"]\s*:\s*['"](human|gpt|system)""", text))


def _role(name: str) -> str:
    return normal_name(unicodedata.normalize("NFKC", name)).rstrip(".:")


def _message(given: Any, name: str) -> dict[str, Any]:
    pairs = given.items() if isinstance(given, dict) else ()
    message = {normal_name(key): value for key, value in pairs if not is_missing(value)}
    if "role" not in message and isinstance(message.get("from"), str):
        role = normal_name(message.pop("from"))
        message |= {"role": SHAREGPT_ROLES.get(role, role), "content": message.pop("value", None)}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError(f"a message in {name!r} has a part that is not text, such as an image")
        content = "".join(part["text"] for part in content)
    content = clean_text(content)
    if content is None or not isinstance(message.get("role"), str):
        raise ValueError(f"{name!r} must be text, or messages with a role and a content")
    extras = {key: value for key, value in message.items() if not is_blank(value)}
    return extras | {"role": _role(message["role"]), "content": content}


def _content(value: Any, name: str) -> str | Messages:
    if isinstance(value, str) and _is_chat_cell(value):
        value = _parse_cell(value, name)
    if (text := clean_text(value)) is not None:
        return text
    return [_message(message, name) for message in (value if isinstance(value, list) else [value])]


def _optional_text(fields: dict[str, Any], name: str) -> str:
    value = fields.pop(name, None)
    if is_blank(value):
        return ""
    if not isinstance(text := _content(value, name), str):
        raise ValueError(f"{name!r} must be text")
    return text


def _missing(name: str, fields: dict[str, Any]) -> ValueError:
    if name in fields:
        return ValueError(f"the field {name!r} is null or NaN")
    if {"completion", "label"} <= fields.keys():
        return ValueError(
            "it has one 'completion' with a 'label', but these losses need pairs of answers"
        )
    return ValueError(f"the field {name!r} is missing; its fields are {list(fields)}")


def without_repeated_prompt(found: Preference) -> Preference:
    """Some data sets have a prompt field, and hold the whole text in each answer too."""
    if REPEATS_PROMPT not in found.notes:
        return found
    prompt = os.path.commonprefix([found.prompt, *found.answers])
    answers = [answer[len(prompt) :] for answer in found.answers]
    # The answers "10" and "12" do not repeat the prompt "1".
    if prompt[-1:].isalnum() and not all(answer[:1].isspace() for answer in answers):
        return found
    notes = [note for note in found.notes if note != REPEATS_PROMPT]
    notes.append("whose answers both start with the prompt, which is taken once")
    return Preference(prompt, answers, found.prompt_field, notes=notes)


def read_preference(row: dict[str, Any]) -> tuple[Preference, list[str]]:
    """Also gives the filled fields that are not used. Raises `ValueError` for a bad row."""
    for name in ANSWERS:
        if is_missing(row.get(name)):
            raise _missing(name, row)
    fields = dict(row)
    answers = [_content(fields.pop(name), name) for name in ANSWERS]
    present = [name for name in PROMPTS if not is_missing(fields.get(name))]
    source = next((name for name in present if not is_blank(fields[name])), None)
    source = source or next(iter(present), None)
    prompt = _content(fields.pop(source), source) if source else None
    addition, system = _optional_text(fields, "input"), _optional_text(fields, "system")
    if not is_blank(fields.get("tool_calls")):
        raise ValueError("'tool_calls' belongs inside one of the assistant's messages")
    arguments = _template_arguments(fields)

    found: Preference | None
    if system or arguments or not all(isinstance(p, str) for p in (prompt or "", *answers)):
        found = _as_chat(prompt, addition, system, answers)
        found.template_arguments = arguments
    elif prompt is None:
        found = _from_shared_start(answers)
    else:
        found = _as_text(_joined(prompt or "", addition), answers)
    if found is None:
        missing = _missing("prompt", row)
        raise ValueError(f"{missing}, and the answers share no start that could be the prompt")
    found.prompt_field = source
    used = [value for name, value in row.items() if name not in fields]
    if any(value in ("nan", "NaN", "#N/A") for value in used):
        found.notes.append("with a cell that reads 'nan' or '#N/A', which is taken as text")
    parts = [found.prompt, *found.answers]
    texts = parts if isinstance(parts[0], str) else [m["content"] for p in parts for m in p]
    if any(map(has_unseen_characters, texts)):
        found.notes.append(f"with {UNSEEN_CHARACTERS}")
    return found, [name for name, value in fields.items() if not is_blank(value)]


def _template_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, kind in (("chat_template_kwargs", dict), ("tools", list)):
        value = fields.pop(name, None)
        if isinstance(value, str) and value.strip():
            value = _parse_cell(value, name)
        if not is_blank(value) and not isinstance(value, kind):
            raise ValueError(f"{name!r} must be a JSON {'object' if kind is dict else 'list'}")
        values[name] = None if is_blank(value) else value
    arguments = {"tools": values["tools"], **(values["chat_template_kwargs"] or {})}
    return {str(name): value for name, value in arguments.items() if value is not None}


def _joined(prompt: Any, addition: str) -> str:
    return "\n\n".join(part for part in (prompt, addition) if part.strip())


def _as_text(prompt: str, answers: list[Any]) -> Preference:
    notes = [] if prompt else ["with an empty prompt"]
    if prompt and all(answer.startswith(prompt) for answer in answers):
        notes.append(REPEATS_PROMPT)
    if not (prompt[-1:].isspace() or answers[0][:1].isspace()):
        prompt += "\n"
    return Preference(prompt, answers, None, notes=notes)


def _from_shared_start(texts: list[Any]) -> Preference | None:
    prompt = os.path.commonprefix(texts).removesuffix(" ")  # A space belongs to the next word.
    if not prompt.strip() and all(text.strip() for text in texts):
        return None
    return Preference(prompt, [text[len(prompt) :] for text in texts], None)


def _as_chat(prompt: Any, addition: str, system: str, answers: list[Any]) -> Preference:
    history = next((answer[:-1] for answer in answers if isinstance(answer, list)), [])
    answers = [
        answer
        if isinstance(answer, list) and answer
        else [*history, _turn("assistant", answer or "")]
        for answer in answers
    ]
    for name, answer in zip(ANSWERS, answers):
        if answer[-1]["role"] != "assistant":
            raise ValueError(f"the last message of {name!r} must be the assistant's")
    pairs = list(zip(answers[0][:-1], answers[1][:-1]))
    shared = next((n for n, (one, other) in enumerate(pairs) if one != other), len(pairs))
    history, answers = answers[0][:shared], [answer[shared:] for answer in answers]
    if any(answer[0]["role"] != "assistant" for answer in answers):
        raise ValueError(
            "'chosen' and 'rejected' first differ in a message that is not the assistant's"
        )

    notes, messages = [], history
    if isinstance(prompt, list):  # The answers' messages may or may not repeat the prompt's.
        if history[: len(prompt)] != prompt:
            messages = prompt if prompt[-len(history) :] == history else prompt + history
    elif not any(message["role"] == "user" for message in history):
        if prompt is None:
            raise ValueError(
                "the field 'prompt' is missing, and the answers hold no user's message"
            )
        first = next((n for n, m in enumerate(history) if m["role"] != "system"), len(history))
        messages = [*history[:first], _turn("user", _joined(prompt, addition)), *history[first:]]
    elif prompt and not _mentions(history, prompt):
        notes.append("whose prompt is not used, as their answers hold another conversation")
    if not messages:
        raise ValueError("the prompt holds no message")
    if addition and not _mentions(messages, addition):
        raise ValueError("'input' cannot be joined to chat messages: put it into one of them")
    if system and messages[0]["role"] != "system":
        messages = [_turn("system", system), *messages]
    elif system and messages[0]["content"].strip() != system.strip():
        raise ValueError("'system' differs from the system message: keep one of them")
    if any(message["role"] != "assistant" for answer in answers for message in answer):
        notes.append("whose answers span others' turns, which the loss covers too")
    return Preference(messages, answers, None, notes=notes)


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _mentions(messages: Messages, text: str) -> bool:
    return any(text.strip() in message["content"] for message in messages)
