"""The manual stays short, its links lead somewhere, and the code that it names exists."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.checkout import ROOT
from tests.docs.pages import PAGES, anchors, blocks, links, name_of


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for link in map(urlsplit, links(page)):
        target = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and not (target.exists() and (not link.fragment or link.fragment in anchors(target))):
            broken.append(link.geturl())
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_block_has_a_language_and_each_marker_a_block(page):
    known = r"|needs .+|with .+|fails|file \S+|(training|service) settings|setup|ray"
    assert [each.line for each in blocks(page) if not (each.language and re.fullmatch(known, each.marker))] == []
    assert sum(bool(each.marker) for each in blocks(page)) == page.read_text(encoding="utf-8").count("<!-- test:")


def test_the_manual_can_be_read_in_an_evening():
    """Code counts too, as it does for `wc -w`."""
    outside = [page for page in PAGES if page.parent.name != "reference"]
    words = {name_of(page): len(page.read_text(encoding="utf-8").split()) for page in outside}
    assert sum(words.values()) <= 15_000, words


def test_only_the_page_of_formats_names_commits():
    commit = r"(?<![\w./-])(?=[0-9a-f]*\d)(?:(?=\d*[a-f])[0-9a-f]{7,10}|[0-9a-f]{40}|(?<=commit )\d{7})(?![\w-])"
    found = {name_of(page): re.findall(commit, page.read_text(encoding="utf-8")) for page in PAGES}
    assert found.pop("docs/reference/formats.md")
    assert {name: commits for name, commits in found.items() if commits} == {}


def test_the_architecture_names_code_that_exists():
    places = re.findall(r"`([\w/]+\.py):(\w+)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    assert len(places) >= 10
    for file, name in places:
        assert re.search(rf"(def|class) {name}\b", (ROOT / "rlserve" / file).read_text()), f"{file}:{name}"


def test_the_code_names_pages_that_exist():
    folders = ("rlserve", "scripts", "configs", "examples", "benchmarks", "docker")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.is_file()]
    named = {
        (page, name_of(file))
        for file in files
        if file.suffix not in (".pyc", ".png", ".safetensors")
        for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))
    }
    assert named
    assert sorted(each for each in named if not (ROOT / each[0]).exists()) == []
