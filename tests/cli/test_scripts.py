"""The commands that run the user's own script."""

import os
import re
import subprocess
import sys

import pytest
import torch

from firesteel.cli import main

SCRIPT = """\
import sys, torch

def loss(x):
    y = x.softmax(0)
    return (y @ y).sum()

def make():
    return loss, torch.ones(8, 8)

if __name__ == "__main__":
    compiled = torch.compile(loss)
    for _ in range(3):
        compiled(torch.ones(8, 8, requires_grad=True)).backward()
    print(type(compiled).__name__, *sys.argv[1:])
    sys.exit(3)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "train.py").write_text(SCRIPT)
    return path


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_run_passes_on_arguments_and_the_exit_status(script, target):
    command = [sys.executable, "-m", "firesteel", "run", *target, "-m", "--help", "x"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(command, cwd=script.parent, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "CompiledFunction -m --help x\n"), done.stderr


def test_profile_shows_each_kernel_beside_its_line(script, capsys):
    theirs = torch.compile
    with pytest.raises(SystemExit, match="3"):
        main(["profile", str(script), "--top"])
    output = capsys.readouterr().out
    assert output.startswith("CompiledFunction --top\n") and torch.compile is theirs
    assert re.search(r"% +3 +[\d.,]+  \w*exp\w*\n +train.py:4  y = x.softmax\(0\)", output), output
    assert re.search(r"mm\n +train.py:5  return \(y @ y\).sum\(\)", output)
    assert re.search(r"sub\n( +train.py:5.*\n)? +train.py:4 ", output), "the backward of softmax has softmax's line"


def test_profile_takes_a_model(script, capsys):
    assert main(["profile", "--steps", "7", "--top", "1", f"{script}:make"]) == 0
    output = capsys.readouterr().out
    assert len(re.findall(r"% +7 ", output)) == 1 and "which --top shows" in output


@pytest.mark.parametrize(
    "argv, cause",
    [
        (["run", "{}x"], "no such file"),
        (["run", "."], "is a folder"),
        (["run", "-m", "no_such_module.train"], "no such module"),
        (["profile", "{}x:make"], "no such file"),
        (["profile", "{}:absent"], "needs a function absent() that returns"),
        (["profile", "{}.empty"], "no kernel ran"),
    ],
)
def test_bad_targets_get_one_line(script, argv, cause, capsys):
    script.with_suffix(".py.empty").touch()
    assert main([part.format(script) for part in argv]) == 1
    error = capsys.readouterr().err
    assert cause in error and error.count("\n") == 1
