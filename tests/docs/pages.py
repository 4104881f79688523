"""Read the code blocks, links, headings and tables of the manual's pages."""

import functools
import re
from collections import Counter

from markdown_it import MarkdownIt

from tests.support.project import REPOSITORY

PAGES = sorted(
    file.relative_to(REPOSITORY).as_posix()
    for pattern in ("*.md", "docs/*.md", "examples/*/README.md", "fixtures/README.md")
    for file in REPOSITORY.glob(pattern)
)


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((REPOSITORY / page).read_text("utf-8"))


def blocks(page):
    """Each fenced block's language and text."""
    return [(token.info.strip(), token.content) for token in tokens(page) if token.type == "fence"]


def _inline(page):
    return [child for token in tokens(page) if token.type == "inline" for child in token.children]


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    return [target for token in _inline(page) if (target := token.attrGet("href") or token.attrGet("src"))]


def _plain(inline):
    return "".join(child.content for child in inline.children)


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    seen, found = Counter(), set()
    for at, token in enumerate(tokens(page)):
        if token.type == "heading_open":
            slug = re.sub(r"[^\w\- ]", "", _plain(tokens(page)[at + 1]).lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def table_rows(page):
    """The rows of all tables on the page. Each is a dict from a column's heading to the cell's Markdown."""
    rows, cells, headings = [], [], []
    for token in tokens(page):
        if token.type == "tr_open":
            cells = []
        elif token.type == "inline":
            cells.append(token.content)
        elif token.type == "thead_close":
            headings = list(cells)
        elif token.type == "tr_close" and headings:
            rows.append(dict(zip(headings, cells, strict=True)))
        elif token.type == "table_close":
            headings = []
    return rows
