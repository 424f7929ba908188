"""Importing the compiler leaves the cycle collector as the user had it."""

import gc
import sys
import weakref

import pytest

from firesteel.core.collection import import_uncollected


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def name(tmp_path, monkeypatch):
    (tmp_path / "imported_once.py").write_text("answer = [42]")
    monkeypatch.syspath_prepend(tmp_path)
    yield "imported_once"
    del sys.modules["imported_once"]


def test_young_garbage_is_freed_and_not_kept_with_the_modules_objects(name):
    gc.collect(0)
    garbage, frozen = weakref.ref(Cycle()), gc.get_freeze_count()
    assert import_uncollected(name).answer == [42]
    assert garbage() is None and gc.isenabled() and gc.get_freeze_count() <= frozen


def test_what_the_user_has_frozen_stays_frozen(name):
    gc.freeze()
    try:
        import_uncollected(name)
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
