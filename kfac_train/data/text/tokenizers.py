"""Character, word and Hugging Face tokenizers, each of which can be stored in a checkpoint."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kfac_train.runtime import huggingface
from kfac_train.runtime.errors import UsageError, first_line

UNKNOWN, END_OF_LINE = "<unk>", "<eos>"
OWN_KINDS = ("char", "word")
MAX_UNKNOWN_SHARE = 0.75
Messages = list[dict[str, Any]]


def check_unknown(unknown: int, tokens: int, what: str) -> None:
    """Such text is easy to predict, so it would give a fine loss that means nothing."""
    if unknown > MAX_UNKNOWN_SHARE * tokens:
        raise UsageError(
            f"{unknown / tokens:.0%} of the tokens of {what} are {UNKNOWN}: the vocabulary does "
            "not know this text. Use a model or a tokenizer that does, or check --encoding"
        )


def split_symbols(kind: str, text: str) -> list[str]:
    if kind == "char":
        return list(text)
    *lines, unfinished = (line.split() for line in text.split("\n"))
    return [word for line in lines if line for word in (*line, END_OF_LINE)] + unfinished


class Tokenizer:
    """Characters, or words between spaces, numbered from the most frequent."""

    start_tokens: Sequence[int] = ()
    end_token: int | None = None
    unknown_token: int | None = None
    has_template = False

    def __init__(self, kind: str, symbols: Sequence[str]) -> None:
        self.kind = kind
        self.symbols = list(symbols)
        self._numbers = {symbol: number for number, symbol in enumerate(symbols)}
        self.end_token = self._numbers.get(END_OF_LINE)
        self.unknown_token = self._numbers[UNKNOWN]

    @staticmethod
    def from_counts(kind: str, found: Mapping[str, int]) -> "Tokenizer":
        counts = {UNKNOWN: 0, **found}
        return Tokenizer(kind, sorted(counts, key=lambda symbol: (-counts[symbol], symbol)))

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, text: str) -> list[int]:
        unknown = self._numbers[UNKNOWN]
        return [self._numbers.get(symbol, unknown) for symbol in split_symbols(self.kind, text)]

    def decode(self, tokens: Sequence[int]) -> str:
        symbols = [self.symbols[token] for token in tokens]
        if self.kind == "char":
            return "".join(symbols)
        return "\n".join(line.strip() for line in " ".join(symbols).split(END_OF_LINE))

    def encode_start(self, text: str) -> list[int]:
        """The start of a text, behind the start token if the tokenizer has one."""
        tokens, start = self.encode(text), list(self.start_tokens)
        return tokens if tokens[: len(start)] == start else start + tokens

    def encode_whole(self, text: str, opens: bool = True) -> list[int]:
        """A text to its end, with one end token if there is one. If it `opens`, from its start."""
        encode = self.encode_start if opens else self.encode
        if self.end_token is None:
            return encode(text)
        marker = self.final_marker(text.rstrip())
        tokens = encode(
            text.rstrip() if marker and marker == self.decode([self.end_token]) else text
        )
        return tokens if tokens[-1:] == [self.end_token] else [*tokens, self.end_token]

    def encode_prompt(self, text: str) -> list[int]:
        """Never empty, since the first prediction needs something to follow."""
        return self.encode_start(text) or self.encode("\n") or [self.end_token or 0]

    def final_marker(self, text: str) -> str | None:
        """The special token that the text ends in, if it does."""
        return None

    def render_chat(
        self, messages: Messages, arguments: Mapping[str, Any], answered: bool = True
    ) -> str:
        """A conversation. Unless it is `answered`, up to where the assistant speaks."""
        turns = [f"{message['role'].capitalize()}: {message['content']}\n" for message in messages]
        return "".join(turns) + ("" if answered else "Assistant:\n")

    def state_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "symbols": self.symbols}


class TokenNumbers(Tokenizer):
    """For tokens whose tokenizer is not given: the text of a token is its number."""

    def __init__(self, size: int) -> None:
        self.kind = "numbers"
        self.size = size

    def __len__(self) -> int:
        return self.size

    def encode(self, text: str) -> list[int]:
        words = text.split()
        if not all(word.isdecimal() and int(word) < self.size for word in words):
            raise UsageError(
                "this model was trained on token files with no --tokenizer, so its text must be "
                f"numbers below {self.size:,}"
            )
        return list(map(int, words))

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))

    def state_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "size": self.size}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, flag: str = "--tokenizer", may_download: bool = True) -> None:
        transformers = huggingface.require("transformers", f"{flag} {name}")
        with huggingface.loading(flag, name, "one of ours", may_download):
            self.inner = inner = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, local_files_only=not may_download
            )
            if not (bare := self.encode("a 1")):
                raise ValueError("it has no tokenizer files")
        self.kind = "huggingface"
        self._markers: tuple[str, ...] = tuple(filter(str.strip, inner.get_added_vocab()))
        self.has_template = bool(inner.chat_template)
        # What it puts around a text, such as <s>, or [CLS] and [SEP].
        framed = inner("a 1")["input_ids"]
        first = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), 0)
        self.start_tokens, after = framed[:first], framed[first + len(bare) :]
        self.end_token = after[0] if after else inner.eos_token_id
        if inner.unk_token_id not in (inner.eos_token_id, inner.bos_token_id):
            self.unknown_token = inner.unk_token_id

    def __len__(self) -> int:
        return len(self.inner)

    def encode(self, text: str) -> list[int]:
        return list(self.inner(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.inner.decode(tokens))

    def final_marker(self, text: str) -> str | None:
        if not text.endswith(self._markers):
            return None
        return max(filter(text.endswith, self._markers), key=len)

    def render_chat(
        self, messages: Messages, arguments: Mapping[str, Any], answered: bool = True
    ) -> str:
        if not self.has_template:
            return super().render_chat(messages, arguments, answered)
        try:
            return self.inner.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not answered, **arguments
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the model's chat template refuses it: {first_line(error)}") from None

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
    if state["kind"] == "numbers":
        return TokenNumbers(state["size"])
    with tempfile.TemporaryDirectory() as folder:
        for name, content in state["files"].items():
            (Path(folder) / Path(name).name).write_bytes(content.encode("latin-1"))
        return HuggingFaceTokenizer(folder)
