"""Two gloo ranks on loopback, started once, run the selected checks of float8_ranks.py."""

import json
import os
import subprocess
import sys

import pytest
from float8 import float8_ranks

QUICK = [
    *("overlap-inside-compiled", "fsdp2-gather-delayed-compiled", "tp-sequence-tensorwise-compiled"),
    *("fsdp2-uneven-tensorwise-eager", "weight-bytes-delayed", "checkpoint"),
    *("writing-collectives-compiled", "one-graph-delayed"),
]


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    names = [item.callspec.id for item in request.session.items if item.module is request.module]
    folder = tmp_path_factory.mktemp("ranks")
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [
        subprocess.Popen([sys.executable, float8_ranks.__file__, rank, folder, *names], env=environment)
        for rank in "01"
    ]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", float8_ranks.all_checks() if os.environ.get("FLOAT8_ALL_RANK_CHECKS") else QUICK)
def test_two_ranks(failures, name):
    for of_rank in failures:
        if of_rank[name]:
            pytest.fail(of_rank[name], pytrace=False)
