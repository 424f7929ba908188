"""The manual's examples run, its dumps are real, and its links, paths and targets exist."""

import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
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


def test_the_walkthrough_shows_real_dumps():
    page = (ROOT / "docs" / "walkthrough.md").read_text()
    refreshed = runpy.run_path(str(ROOT / "tools" / "walkthrough.py"))["refreshed"]
    assert refreshed(page) == page, "run `make walkthrough`, and check that the prose still fits the dumps"


def mentions(pattern):
    prose = {page: re.sub(r"(?ms)^```.*?^```$", "", page.read_text()) for page in PAGES}
    found = [(page, each) for page, text in prose.items() for each in re.findall(pattern, text)]
    assert found
    return found


def test_links_resolve():
    def resolves(page, file, anchor):
        target = page.parent / file if file else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = mentions(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
    assert not [f"{name_of(page)}: {'#'.join(link)}" for page, link in links if not resolves(page, *link)]


def test_the_files_that_the_manual_names_exist():
    folders = [ROOT / name for name in ("src", "tests", "tools", "benchmarks", "examples")]
    files = [path.as_posix() for folder in folders for path in folder.rglob("*.py")]
    named = [(page, name) for page, name in mentions(r"`([\w/]+\.py)`") if name != "repro.py"]
    named = [(page, name) for page, name in named if page.parent.name != "internals"]
    assert not [f"{name_of(page)}: {name}" for page, name in named if not any(f.endswith(f"/{name}") for f in files)]


def test_the_make_targets_that_pages_name_exist():
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert not [f"{name_of(page)}: {name}" for page, name in mentions(r"`make ([a-z-]+)") if name not in targets]
