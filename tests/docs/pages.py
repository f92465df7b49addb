"""The manual's pages, parsed as GitHub would render them."""

import re
from collections import Counter
from typing import NamedTuple

from markdown_it import MarkdownIt
from processes import ROOT

PAGES = sorted(
    str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
MARKS = ("<!-- needs a download -->", "<!-- needs a cluster -->", "<!-- needs a card -->")


class CodeBlock(NamedTuple):
    language: str
    code: str
    line: int
    is_marked: bool


def _parse(path):
    return MarkdownIt().enable("table").parse(path.read_text("utf-8"))


def code_blocks(path):
    tokens = _parse(path)
    return [
        CodeBlock(token.info, token.content, token.map[0] + 1, before.content.strip() in MARKS)
        for before, token in zip(tokens, tokens[1:])
        if token.type == "fence"
    ]


def links(path):
    inline = [child for token in _parse(path) for child in token.children or ()]
    return [link for token in inline if (link := token.attrs.get("href") or token.attrs.get("src"))]


def anchors(path):
    tokens, seen = _parse(path), Counter()
    for before, token in zip(tokens, tokens[1:]):
        if before.type == "heading_open":
            text = "".join(child.content for child in token.children)
            name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1
