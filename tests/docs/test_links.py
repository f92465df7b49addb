from urllib.parse import unquote, urlsplit

import pytest
from pages import PAGES, anchors, links
from processes import ROOT


def resolves(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in links(ROOT / page) if not resolves(link, ROOT / page)] == []


def test_the_index_lists_every_page():
    listed = {urlsplit(link).path for link in links(ROOT / "docs/README.md")}
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == {"README.md"}


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[ok](#a-b-c) [x](#a)\n\n| ![x](gone.png) |\n|---|\n")
    assert [link for link in links(page) if not resolves(link, page)] == ["#a", "gone.png"]
