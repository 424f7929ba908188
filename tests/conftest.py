import os
import sys
import tempfile

import pytest

_cache = tempfile.TemporaryDirectory(prefix="firesteel-tests-")
os.environ["FIRESTEEL_CACHE_DIR"] = _cache.name
os.environ["FIRESTEEL_STRICT"] = "1"  # a compiler fault is an error, in subprocesses too
# Many tests compile one function twice, with a stage replaced. Those of the store turn it on, as does `make reloaded`.
os.environ.setdefault("FIRESTEEL_STORE", "0")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # a thread that spins would take a core from another worker


@pytest.fixture
def fallback(monkeypatch):
    """A compiler fault is a warning, as it is for users."""
    monkeypatch.delenv("FIRESTEEL_STRICT")


@pytest.fixture(autouse=True)
def _seeded():
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
