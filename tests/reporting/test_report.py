import html.parser
import os
import shutil
import subprocess

import pytest
import torch
from torch import nn

import firesteel
from firesteel import cli, float8

SCRIPT = """
import sys, time, torch, firesteel

@firesteel.compile
def step(x):
    if x.sum() > 0:
        x = x * 2
    time.sleep(0)  # </pre><script>document.title = 'taken'</script>
    return x.sin() * len(label)

for label in sys.argv[1:]:
    step(torch.ones(4, requires_grad=True)).sum().backward()
"""


class Page(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def shown_by_a_browser(path):
    """The page as Chromium has it after loading, or as it was written where there is no Chromium."""
    if (browser := shutil.which("chromium")) is None:
        return path.read_text()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={path.parent / 'profile'}"]
    return subprocess.run([*command, path.as_uri()], capture_output=True, text=True, check=True, timeout=120).stdout


def test_the_report_of_a_script_leads_to_each_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    script, output = tmp_path / "train.py", tmp_path / "page.html"
    script.write_text(SCRIPT)
    assert cli.main(["report", "-o", str(output), str(script), "a", "<img src=x>"]) == 0
    page = Page(shown_by_a_browser(output))
    assert not {"script", "img"} & page.tags
    for expected in (
        "2 graph breaks, 1 recompilation",
        "Graph break at train.py:6",
        "Graph break at train.py:8: time.sleep",
        "Recompilation at train.py:9: label was 'a', and is now '<img src=x>'",
        "<script>document.title",
        "f32[4] = aten.sin.default",
        "Saved for backward",
        "backward kernel",
    ):
        assert expected in page.text


def test_float8_layers_subgraphs_and_kernel_times(tmp_path):
    config = float8.Float8LinearConfig.from_recipe_name("delayed")
    model = float8.convert_to_float8_training(nn.ModuleDict({"layer": nn.Linear(16, 16)}), config=config)

    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (model["layer"](x),))

    f = firesteel.compile(fn, fullgraph=True)
    with firesteel.report(tmp_path / "page.html"):
        for gain in (1, 100, 100, 1):
            f(torch.full((16, 16), float(gain))).sum().backward()
            float8.sync_float8_amax_and_scale_history(model)
    markup = (tmp_path / "page.html").read_text()
    text = Page(markup).text
    assert "model.layerinput1, 1, 100, 100, 1 1 to 100100.000%" in text
    assert "f8e4m3fn[16, 16]" in text and "forward.subgraph" in text
    assert "forward kernels, 0.0 µs" not in text and "forward kernels, " in text


def test_a_page_is_written_when_the_block_raises(tmp_path):
    with pytest.raises(ZeroDivisionError), firesteel.report(tmp_path / "page.html"):
        firesteel.compile(lambda x: 1 / 0)(torch.ones(1))
    assert "0 compilations" in (tmp_path / "page.html").read_text()


def test_bad_paths_get_one_line(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path / "missing.py")]) == 1
    assert cli.main(["report", "-o", str(tmp_path / "no" / "page.html"), __file__]) == 1
    assert [line.rpartition(": ")[2] for line in capsys.readouterr().err.splitlines()] == [
        "no such file",
        "its folder is missing or read-only",
    ]
