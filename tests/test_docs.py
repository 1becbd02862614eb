"""Runs the Python examples of the manual, and follows its links.

A page's examples run in order, in one namespace and an empty folder. One that follows the line
`<!-- not run: REASON -->` is only parsed.
"""

import re
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(
    r"(?P<skip><!-- not run: [^\n]+ -->\s*)?^(?P<indent> *)```(?P<kind>\w*)\n(?P<code>.*?)^(?P=indent)```",
    re.M | re.S,
)

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def examples(page):
    text = page.read_text()
    for block in FENCE.finditer(text):
        if block["kind"] == "python":
            padding = "\n" * text.count("\n", 0, block.start("code"))  # so that errors name the page's line
            yield compile(padding + textwrap.dedent(block["code"]), str(page), "exec"), not block["skip"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem
)
def test_examples_run(page, tmp_path, monkeypatch):
    from torch_disc.lowering import tables
    from torch_disc.lowering.frontend import decompositions

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    module = types.ModuleType(f"example_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    found = list(examples(page))
    assert len(found) == page.read_text().count("```python")
    with mock.patch.dict(tables.rules()), mock.patch.dict(decompositions._OWN):
        for code, runs in found:
            if runs:
                exec(code, vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pages
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
