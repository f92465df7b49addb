"""Preference pairs: a prompt with a chosen and a rejected answer."""

import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kfac_train.data.examples import Examples, Request, Subset
from kfac_train.data.identity import fingerprint, key_of, text_key
from kfac_train.data.text.batches import TokenBatch, pad_sequences
from kfac_train.data.text.layouts import (
    ANSWERS,
    Preference,
    read_preference,
    without_repeated_prompt,
)
from kfac_train.data.text.pair_tokens import Pair, tokenise, unused_by_template
from kfac_train.data.text.questions import question_keys
from kfac_train.data.text.tables import read_rows
from kfac_train.data.text.text_files import DataFile
from kfac_train.data.text.tokenizers import END_OF_LINE, Tokenizer, check_unknown
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError


@dataclass
class Pairs(Examples):
    """A batch is (inputs, targets): the chosen sequences, then the rejected ones.

    Only answers' tokens are targets.
    """

    pairs: list[Pair] = field(default_factory=list)
    # For each pair, keys from coarse to fine: of its question, of its prompt, and of all of it.
    group_keys: list[tuple[int, ...]] = field(default_factory=list, compare=False)
    # Of every row, skipped ones too, so that neither context nor tokenizer changes them.
    row_keys: list[int] = field(default_factory=list, compare=False)
    layouts: Counter[str] = field(default_factory=Counter, compare=False)
    tokens: Counter[str] = field(default_factory=Counter, compare=False)

    def __len__(self) -> int:
        return len(self.pairs)

    def load(self, request: Request) -> TokenBatch:
        pairs = [self.pairs[index] for index in request.indices]
        sequences = [[*p.prompt, *p.chosen] for p in pairs]
        sequences += [[*p.prompt, *p.rejected] for p in pairs]
        return pad_sequences(sequences, [len(pair.prompt) for pair in pairs] * 2)

    def keys(self) -> np.ndarray | None:
        """Pairs with one question stay on one side, unless there is no other question."""
        varied = [keys for keys in self.levels()[:-1] if keys.min() < keys.max()]
        return varied[0] if varied else super().keys()

    def levels(self) -> list[np.ndarray]:
        return list(np.array(self.group_keys, np.uint64).T)

    def identities(self) -> list[np.ndarray]:
        keys = self.keys()
        return [] if keys is None else [keys]

    def fingerprint(self) -> str:
        return fingerprint(len(self.row_keys), "pairs", np.array(self.row_keys, np.uint64))

    def summary(self) -> str:
        tokens = self.tokens
        layouts = "; ".join(f"{count:,} {layout}" for layout, count in self.layouts.items())
        return (
            f"{len(self):,} of {len(self.row_keys):,} pairs are usable ({layouts}). Of their "
            f"{tokens['all']:,} tokens, {tokens['unknown'] / tokens['all']:.1%} are unknown and "
            f"{tokens['cut'] / tokens['all']:.1%} are cut"
        )


def _layout(found: Preference, tokenizer: Tokenizer) -> str:
    form = "as plain text"
    if isinstance(found.prompt, list):
        form = "through the chat template" if tokenizer.has_template else "as 'Role: text' lines"
    source = repr(found.prompt_field) if found.prompt_field else "the answers' shared start"
    return f"{form}, with {source} as the prompt"


def _is_empty(answer: str | list[dict]) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    return not any(m["content"].strip() or m.get("tool_calls") for m in answer)


def asked_in_training(valid: Examples, train: Examples) -> np.ndarray:
    """For each validation pair, whether a training pair has its question.

    If all pairs open alike, as after a fixed example, their whole prompts are compared instead.
    """

    def levels(part: Any) -> list[np.ndarray]:
        if isinstance(part, Subset):
            return [keys[part.indices.numpy()] for keys in levels(part.whole)]
        return part.levels()

    for keys, trained in zip(levels(valid), levels(train)):
        if len(np.unique(np.concatenate([keys, trained]))) > 1:
            break
    return np.isin(keys, trained)


def _prompt_key(prompt: str | list[dict]) -> int:
    return text_key(prompt if isinstance(prompt, str) else " ".join(m["content"] for m in prompt))


def _sorted_items(part: str | list[dict]) -> str:
    return part if isinstance(part, str) else repr([sorted(m.items()) for m in part])


def _read_file(
    file: DataFile, tokenizer: Tokenizer, context: int, into: Pairs, split_version: int
) -> set[str]:
    """Add the file's pairs, and give the names of the fields that were not used."""
    notes: dict[str, list[str]] = defaultdict(list)
    unused: set[str] = set()
    has_prompts, guessed = False, None
    unknown, end = (-1 if t is None else t for t in (tokenizer.unknown_token, tokenizer.end_token))
    for place, fields in read_rows(file, ANSWERS):
        try:
            found, names = read_preference(fields)
            found = without_repeated_prompt(found) if split_version > 1 else found
            unused |= {*names, *unused_by_template(found, tokenizer)}
            prompt, *answers = tokenise(found, tokenizer)
        except ValueError as error:
            raise file.error(place, str(error)) from None
        # Where other rows have prompts, a few shared words are chance, and no dialogue.
        has_prompts |= found.prompt_field is not None
        if not found.prompt_field and isinstance(found.prompt, str) and "\n" not in found.prompt:
            guessed = guessed or place
        if has_prompts and guessed:
            raise file.error(guessed, "the field 'prompt' is missing or null, unlike other rows'")
        parts = [_sorted_items(part) for part in (found.prompt, *found.answers)]
        into.row_keys.append(key_of(repr((parts, found.template_arguments))))

        for name, part in (("prompts", prompt), ("answers", [*answers[0], *answers[1]])):
            into.tokens[name] += len(part) - part.count(end)
            into.tokens[f"unknown {name}"] += part.count(unknown)
        room = context + 1 - len(prompt)
        if any(map(_is_empty, found.answers)) or not all(answers):
            notes["skipped, as an answer is empty"].append(place)
        elif room < 1:
            notes[f"skipped, as the prompt is longer than --context {context}"].append(place)
        elif answers[0][:room] == answers[1][:room]:
            notes["skipped, as the answers are the same within the context"].append(place)
        else:
            into.pairs.append(Pair(prompt, answers[0][:room], answers[1][:room]))
            keys = question_keys(found) if split_version > 1 else [_prompt_key(found.prompt)]
            into.group_keys.append((*keys, into.row_keys[-1]))
            into.layouts[_layout(found, tokenizer)] += 1
            cut = sum(max(0, len(answer) - room) for answer in answers)
            whole = [*prompt, *answers[0], *answers[1]]
            into.tokens.update(all=len(whole), unknown=whole.count(unknown), cut=cut)
            for note in found.notes + [f"cut short to fit --context {context}"] * bool(cut):
                notes[note].append(place)
    for what, places in notes.items():
        count = f"{len(places):,} pair{'s' * (len(places) > 1)}"
        console.warn(f"{file.path}: {count} {what}: {console.some(places)}")
    return unused


def character_tokenizer(files: Sequence[DataFile]) -> Tokenizer:
    """For a new model: the characters of these pairs, and those that roles are written in."""
    counts = Counter([END_OF_LINE, *string.ascii_letters, *": \n"])
    for file in files:
        for place, fields in read_rows(file, ANSWERS):
            try:
                found, _ = read_preference(fields)
            except ValueError as error:
                raise file.error(place, str(error)) from None
            for part in (found.prompt, *found.answers):
                counts.update(
                    part if isinstance(part, str) else "".join(m["content"] for m in part)
                )
    return Tokenizer.from_counts("char", counts)


def read_pairs(
    files: Sequence[DataFile],
    tokenizer: Tokenizer,
    context: int,
    named: set[str] | None = None,
    split_version: int = 2,
) -> Pairs:
    """A malformed row is refused. A pair that teaches nothing is skipped and reported.

    `named` holds the unused fields that have been reported so far, and is added to.
    """
    pairs, named = Pairs(), set() if named is None else named
    for file in files:
        if unused := sorted(_read_file(file, tokenizer, context, pairs, split_version) - named):
            listed = console.some(
                [repr(name) if name else "one with no name" for name in unused], 30
            )
            console.warn(f"{file.path}: these fields are not used: {listed}")
            named.update(unused)
    tokens = pairs.tokens
    for name in ("answers", "prompts"):
        check_unknown(tokens[f"unknown {name}"], tokens[name], f"the {name} in {files[0]}")
    if not pairs.pairs:
        raise UsageError(f"{files[0]} has no usable pair")
    return pairs
