import os
import sys
import tempfile

import pytest

_cache = tempfile.TemporaryDirectory(prefix="firesteel-tests-")
os.environ["FIRESTEEL_CACHE_DIR"] = _cache.name


@pytest.fixture(autouse=True)
def _seeded():
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
