"""Locks that a forked child finds free, whichever thread of its parent held them."""

import threading
import weakref

from firesteel.core import system

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()


def fork_safe_lock() -> "threading.RLock":
    """A reentrant lock, for work that a child can start afresh. A fork does not wait for it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _free_in_child() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]  # as the standard library does for its own locks


system.at_fork(after_in_child=_free_in_child)
