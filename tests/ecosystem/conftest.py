"""`make test` runs test_quick.py. `make test-ecosystem` installs more libraries, and runs the other files too."""

import os

import pytest

import firesteel

collect_ignore = [] if os.environ.get("FIRESTEEL_TEST_ECOSYSTEM") else ["test_libraries.py", "test_examples.py"]


@pytest.fixture(autouse=True)
def _afresh():
    """Trainer hands its options to accelerate in the environment, and accelerate keeps them for the process."""
    from accelerate.state import AcceleratorState

    environment = dict(os.environ)
    firesteel.reset()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)
