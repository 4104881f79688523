"""docs/violations.md lists exactly the violation codes in the source, and no link in the manual is broken."""

import os
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs import pages, source_codes
from tests.support.project import REPOSITORY

PAGE = "docs/violations.md"


def listed(page):
    return [code for row in pages.table_rows(page) for code in re.findall(r"`([^`]+)`", row.get("Code", ""))]


def test_every_code_that_is_built_at_run_time_can_be_found():
    assert source_codes.templates() == set(source_codes.BUILT), "say in source_codes.BUILT where its parts come from"
    assert source_codes.computed_otherwise() == []


def test_every_code_in_the_source_is_documented():
    assert sorted(source_codes.codes() - set(listed(PAGE))) == []


@pytest.mark.parametrize("page", [PAGE, "docs/failures.md"])
def test_every_documented_code_is_in_the_source(page):
    assert listed(page)
    assert sorted(set(listed(page)) - source_codes.codes()) == []


def test_a_code_is_explained_once():
    assert [code for code, times in Counter(listed(PAGE)).items() if times > 1] == []
    assert [page for page in pages.PAGES if listed(page)] == ["docs/failures.md", PAGE]


def test_every_row_gives_a_meaning_and_a_fix():
    rows = [row for row in pages.table_rows(PAGE) if "Code" in row]
    assert [row["Code"] for row in rows if "" in (row.get("Meaning"), row.get("Fix"))] == []


def resolves(page, link):
    url = urlsplit(link)
    target = os.path.normpath(os.path.join(os.path.dirname(page), unquote(url.path))) if url.path else page
    if target.startswith(("..", "/")) or not (REPOSITORY / target).exists():
        return False
    return not url.fragment or (target.endswith(".md") and unquote(url.fragment) in pages.anchors(target))


@pytest.mark.parametrize("page", pages.PAGES)
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in pages.links(page) if not urlsplit(link).scheme and not resolves(page, link)] == []


@pytest.mark.parametrize("link", ["nowhere.md", "#nowhere", "data.md#nowhere", "report.png#top", "../../README.md"])
def test_a_broken_link_is_reported(link):
    assert not resolves(PAGE, link)
