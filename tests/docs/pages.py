"""The manual's pages, read as Markdown: their code blocks, links and headings.

A block whose first line is a file's name, such as `# reward.py`, is saved as that file. A comment directly above a
block, `<!-- test: MARKER -->`, says what else the tests do with it:

    needs GPUs            Check it without running it. Any reason will do.
    needs module verl     Run it only where that module is installed.
    with steps=4          Give its training jobs these overrides. Outside the tutorial, jobs have 2 steps of 2 groups.
    fails                 Its last command, or its Python, must fail.
    file prompts.txt      Save it as this file.
    training settings     Validate its YAML as a part of a training config. There is also `service settings`.

Two markers stand alone. `setup` runs the Python on the comment's further lines, and `ray` gives the page real services.
"""

import itertools
import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.checkout import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in PAGES if page.name != "gpu-check.md"]  # a report, which git ignores
_FILE_NAME = r"# ([\w./-]+\.(?:py|ya?ml|toml|sh|sbatch))\n"


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    marker: str
    line: int

    def after(self, word):
        """The rest of the marker, if it starts with this word."""
        return self.marker.removeprefix(f"{word} ") if self.marker.startswith(f"{word} ") else None

    @property
    def file(self):
        named = re.match(_FILE_NAME, self.code)
        return self.after("file") or (named and named[1])


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    found, marker = [], ""
    for token in tokens(page):
        if token.type == "fence":
            found.append(Block(token.info, token.content, marker, token.map[0] + 1))
        comment = token.type == "html_block" and re.fullmatch(r"<!-- test: (.*?)\s*-->\s*", token.content, re.DOTALL)
        marker, _, code = comment[1].partition("\n") if comment else ("", "", "")
        if marker in ("setup", "ray"):
            found.append(Block("python", code, marker, token.map[0] + 1))
            marker = ""
    return found


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")]


def anchors(page):
    """The headings' anchors, as GitHub makes them."""
    found = []
    for opening, heading in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(each.content for each in heading.children if each.type in ("text", "code_inline"))
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {slug + f"-{n}" * (n > 0) for slug in found for n in range(found.count(slug))}
