"""Which preference pairs ask the same thing, and so must stay on one side of a split."""

import re

from kfac_train.data.identity import text_key
from kfac_train.data.text.layouts import Preference

_CHAT_TURN = (
    r"\bassistant\s*:|\[/INST\]|### response|<start_of_turn>model"
    r"|<\|(im_start\|>|start_header_id\|>)?assistant"
)
_ANSWER_STARTS = re.compile(_CHAT_TURN, re.IGNORECASE)
# In a whole dialogue that is plain text, these mark an answer too.
_ANSWER_STARTS_IN_DIALOGUE = re.compile(
    rf"{_CHAT_TURN}|\b(a|answer|response|ai|bot|gpt|model)\s*:", re.IGNORECASE
)
# Without a marker, the question is taken to be the first line, or else the first sentence.
_QUESTION_ENDS = [re.compile(end) for end in (r"\s*\S.*\n", r".*?[?？]", r".*?[.!:。]\s")]


def question_keys(found: Preference) -> tuple[int, int]:
    """A key of the user's first turn, and one of all that comes before the last answer.

    The shared start of two whole dialogues also holds the words that both answers open with, so
    it differs between the pairs of one question.
    """
    prompt = found.prompt
    if isinstance(prompt, list):
        whole = " ".join(message["content"] for message in prompt)
        first = next((m["content"] for m in prompt if m["role"] == "user"), whole)
        return text_key(first), text_key(whole)
    marker = _ANSWER_STARTS if found.prompt_field else _ANSWER_STARTS_IN_DIALOGUE
    if starts := [
        turn.start() for turn in marker.finditer(prompt) if prompt[: turn.start()].strip()
    ]:
        return text_key(prompt[: starts[0]]), text_key(prompt[: starts[-1]])
    if not found.prompt_field:
        ends = (end.match(f"{prompt} ") for end in _QUESTION_ENDS)
        return text_key(next((end[0] for end in ends if end), prompt)), text_key(prompt)
    return text_key(prompt), text_key(prompt)
