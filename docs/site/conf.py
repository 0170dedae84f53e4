"""Sphinx's settings for the manual. The pages are plain Markdown, so all that only the site needs is added here."""

import html
import os
import re
import shutil
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

ROOT = Path(__file__).parents[2]
# The sidebar. A page that is missing here fails the build.
NAVIGATION = {
    "Tutorial": ["docs/tutorial"],
    "Guides": [
        *("docs/guides/gpus", "docs/guides/cluster", "docs/guides/verl-omni", "docs/guides/own-loop"),
        *("docs/guides/reward", "docs/guides/algorithm", "docs/guides/video-and-editing"),
        *("docs/guides/evaluate-and-export", "docs/guides/deploy", "docs/guides/troubleshooting"),
    ],
    "Explanation": ["docs/operations", "docs/versions", "docs/architecture", "docs/performance"],
    "Reference": [
        f"docs/reference/{name}"
        for name in (
            *("python", "commands", "settings", "training-settings", "routes"),
            *("client", "weights", "models", "adapters", "training", "algorithms", "rewards", "scaling", "evaluation"),
            *("verl", "service", "http", "monitoring", "speed", "benchmarks", "formats", "glossary"),
        )
    ],
    "Project": ["docs/status", "CONTRIBUTING", "CHANGELOG"],
}
LEXERS = {".py": "python", ".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml", ".sbatch": "bash"}
BINARY = (".png", ".safetensors", ".pyc")

project = "rlserve"
release = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
extensions = ["myst_parser", "sphinx_copybutton"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/**.md"]
exclude_patterns = [".*", "build", "runs"]
myst_heading_anchors = 4
smartquotes = False  # they would turn a flag's -- into a dash

html_theme = "furo"
html_title = f"rlserve {release}"
html_favicon = str(ROOT / "rlserve/serving/page/static/icon.svg")
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_js_files = ["tables.js"]
html_copy_source = html_show_copyright = html_use_index = False

_linked = set()  # the repository's files and folders that a page links to


def add_navigation(app, name, source):
    if name == root_doc:
        for caption, pages in NAVIGATION.items():
            source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])


def page_of(path):
    name = path.relative_to(ROOT).as_posix()
    return name.removesuffix(".md") if name.startswith("docs/") and name.endswith(".md") else f"source/{name}"


def link_to_source(app, doctree):
    """A link to a file or a folder of the repository leads to a page that shows it."""
    for link in list(
        doctree.findall(lambda node: isinstance(node, addnodes.download_reference | addnodes.pending_xref))
    ):
        path = Path(os.path.normpath((ROOT / app.env.docname).parent / link["reftarget"]))
        if link.get("refdomain") is None and link["reftarget"] and path.exists() and path.suffix not in BINARY:
            _linked.add(path)
            address = app.builder.get_relative_uri(app.env.docname, page_of(path))
            link.replace_self(nodes.reference("", "", *link[0].children, refuri=address, internal=True))


def source_pages(app):
    waiting = sorted(_linked)
    for path in waiting:
        if path.is_dir():
            inside = sorted(each for each in path.iterdir() if each.suffix not in BINARY and each.name != "__pycache__")
            waiting += [each for each in inside if each not in waiting and page_of(each).startswith("source/")]
            links = {app.builder.get_relative_uri(page_of(path), page_of(each)): each.name for each in inside}
            body = f"<ul>{''.join(f'<li><a href={address!r}>{name}</a></li>' for address, name in links.items())}</ul>"
        else:
            text = path.read_text(encoding="utf-8")
            body = app.builder.highlighter.highlight_block(text, LEXERS.get(path.suffix, "text"), force=True)
        title = html.escape(path.relative_to(ROOT).as_posix())
        yield page_of(path), {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def add_home_page(app, error):
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("doctree-read", link_to_source, priority=400)  # before Sphinx makes downloads of these links
    app.connect("html-collect-pages", source_pages)
    app.connect("build-finished", add_home_page)
