"""Character, word and Hugging Face tokenizers, each of which can be stored in a checkpoint."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from kfac_train.runtime import huggingface

UNKNOWN, END_OF_LINE = "<unk>", "<eos>"
OWN_KINDS = ("char", "word")
Messages = list[dict[str, str]]


def _split(kind: str, text: str) -> list[str]:
    if kind == "char":
        return list(text)
    *lines, unfinished = (line.split() for line in text.split("\n"))
    return [word for line in lines if line for word in (*line, END_OF_LINE)] + unfinished


class Tokenizer:
    """Characters, or words between spaces, numbered from the most frequent."""

    end_token: int | None = None

    def __init__(self, kind: str, symbols: Sequence[str]) -> None:
        self.kind = kind
        self.symbols = list(symbols)
        self._numbers = {symbol: number for number, symbol in enumerate(symbols)}
        self.end_token = self._numbers.get(END_OF_LINE)

    @staticmethod
    def learn(kind: str, blocks: Iterable[str]) -> "Tokenizer":
        counts = Counter({UNKNOWN: 0})
        for block in blocks:
            counts.update(_split(kind, block))
        return Tokenizer(kind, sorted(counts, key=lambda symbol: (-counts[symbol], symbol)))

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, text: str) -> list[int]:
        unknown = self._numbers[UNKNOWN]
        return [self._numbers.get(symbol, unknown) for symbol in _split(self.kind, text)]

    def decode(self, tokens: Sequence[int]) -> str:
        symbols = [self.symbols[token] for token in tokens]
        if self.kind == "char":
            return "".join(symbols)
        return "\n".join(line.strip() for line in " ".join(symbols).split(END_OF_LINE))

    def encode_prompt(self, text: str) -> list[int]:
        """Never empty, since the first prediction needs something to follow."""
        return self.encode(text) or self.encode("\n") or [self.end_token or 0]

    def render_chat(self, messages: Messages) -> str:
        """A conversation up to where the assistant speaks."""
        turns = [f"{message['role'].capitalize()}: {message['content']}\n" for message in messages]
        return "".join(turns) + "Assistant:\n"

    def state_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "symbols": self.symbols}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, flag: str = "--tokenizer") -> None:
        transformers = huggingface.require("transformers", f"{flag} {name}")
        with huggingface.loading(flag, name, "one of ours"):
            self.inner = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.kind = "huggingface"
        self.end_token = self.inner.eos_token_id

    def __len__(self) -> int:
        return len(self.inner)

    def encode(self, text: str) -> list[int]:
        return list(self.inner(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.inner.decode(tokens))

    def encode_prompt(self, text: str) -> list[int]:
        tokens, start = super().encode_prompt(text), self.inner.bos_token_id
        wants_start = start is not None and self.inner("a")["input_ids"][0] == start
        return [start, *tokens] if wants_start and tokens[0] != start else tokens

    def render_chat(self, messages: Messages) -> str:
        if not self.inner.chat_template:
            return super().render_chat(messages)
        render = self.inner.apply_chat_template
        try:
            return str(render(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses it: {error}") from None

    def state_dict(self) -> dict[str, Any]:
        """Its files, whole, so that a checkpoint needs no hub."""
        with tempfile.TemporaryDirectory() as folder:
            self.inner.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
            # latin-1 maps bytes to text one for one, and bytes do not load with weights_only.
            files = {path.name: path.read_bytes().decode("latin-1") for path in paths}
        return {"kind": self.kind, "files": files}


def restore_tokenizer(state: dict[str, Any]) -> Tokenizer:
    if state["kind"] in OWN_KINDS:
        return Tokenizer(state["kind"], state["symbols"])
    with tempfile.TemporaryDirectory() as folder:
        for name, content in state["files"].items():
            (Path(folder) / Path(name).name).write_bytes(content.encode("latin-1"))
        return HuggingFaceTokenizer(folder)
