"""The manual's examples run, and its links lead somewhere."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# An example is a block that stands alone, and so begins with its imports. Later blocks on its page build on it.
WITH_EXAMPLES = [page for page in PAGES if "```python\nimport" in page.read_text()]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    namespace = {"__name__": "example"}
    for block in blocks:
        exec(compile(block, name_of(page), "exec"), namespace)


def test_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and not [f"{name_of(page)}: {link}" for page, link in links if not (page.parent / link).exists()]
