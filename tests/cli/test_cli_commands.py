import re
import subprocess
import sys

import pytest

import firesteel
from firesteel.cli import main
from firesteel.core import cache


def test_version_needs_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "firesteel", "--version"], capture_output=True, text=True, check=True
    )
    assert result.stdout == f"firesteel {firesteel.__version__}\n" and " torch\n" not in result.stderr


@pytest.mark.parametrize(
    "argv", [[], ["nonsense"], ["demo", "--steps", "0"], ["profile", "--only", "int4"], ["cache", "x"]]
)
def test_bad_arguments_show_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert capsys.readouterr().err.startswith("usage: firesteel")


@pytest.mark.parametrize("text, cause", [(None, "No such file"), (b"", "is empty"), (b"abc", "too short")])
def test_a_bad_text_gets_one_line(text, cause, tmp_path, capsys):
    path = tmp_path / "text"
    if text is not None:
        path.write_bytes(text)
    assert main(["demo", "--text", str(path)]) == 1
    output, error = capsys.readouterr()
    assert not output and cause in error and error.count("\n") == 1


def test_cache_info_and_clear(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    cache.put(cache.key("test"), b"code")
    assert [main(["cache", action]) for action in ("info", "clear", "info")] == [0, 0, 0]
    assert re.findall(r"entries +(\d+)|removed (\d+)", capsys.readouterr().out) == [("1", ""), ("", "1"), ("0", "")]


def test_the_demo_trains_compiled(monkeypatch, capsys):
    from firesteel.cli import demo_training

    monkeypatch.setattr(demo_training, "LAYERS", 1)
    monkeypatch.setattr(demo_training, "BATCH", 2)
    assert main(["demo", "--steps", "8"]) == 0
    output = capsys.readouterr().out
    (first, last), (_, baseline) = (map(float, row) for row in re.findall(r"compiled +([\d.]+) +([\d.]+)", output))
    assert last < first - 1 and last == pytest.approx(baseline, rel=0.05)
    assert "2 compilations, 0 graph breaks" in output and "A sample" in output


def test_profile_times_each_precision_eager_and_compiled(capsys):
    sizes = ["--tokens", "8", "--in-features", "16", "--out-features", "16", "--steps", "1"]
    assert main(["profile", *sizes, "--only", "float32", "delayed"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [row[:2] for row in rows] == [
        [name, mode] for name in ("float32", "delayed") for mode in ("eager", "compiled")
    ]
    assert [float(row[4]) > 0 for row in rows] == [False, False, True, True]
