"""The examples run as written, on pretrained weights, which they download."""

import pathlib
import re
import subprocess
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def run(name, *args):
    return subprocess.run([sys.executable, EXAMPLES / name, *args], capture_output=True, text=True)


def output_of(name, *args):
    done = run(name, *args)
    assert done.returncode == 0, done.stderr
    assert re.search(r"eager [\d.]+ ms, firesteel [\d.]+ ms", done.stdout)
    assert re.search(r"[1-9] compilations, 0 graph breaks, 0 uncompiled calls", done.stdout), done.stdout
    return done.stdout


def test_embeddings():
    output = output_of("embeddings.py")
    assert float(re.search(r"at most (\S+) from", output)[1]) < 1e-5 and "Lambdas" in output


def test_transcription():
    output = output_of("transcribe.py")
    assert "make a program run faster" in output and "the same as eager's" in output


def test_a_file_that_is_no_recording():
    done = run("transcribe.py", __file__)
    assert done.returncode == 1 and "as a PCM WAV file" in done.stderr and "Traceback" not in done.stderr


def test_lora():
    eager, compiled = map(float, re.findall(r"mean loss (\S+)", output_of("lora.py", "--steps", "4")))
    assert compiled == pytest.approx(eager, rel=0.02)
