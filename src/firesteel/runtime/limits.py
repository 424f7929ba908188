"""What the arena and the pool share: when they keep memory, and how much."""

import os
import threading
import warnings

SMALLEST_KEPT = 1 << 16
"""Below this many bytes the C allocator reuses memory well enough."""

IDLE_SECONDS = 30.0
"""Memory that has not been lent for this long may go back to the system."""

HUGE_PAGE = 1 << 21

LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def capacity() -> int:
    """The most bytes that either may own: half of `FIRESTEEL_POOL_MB`, by default half the machine's memory."""
    default = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    text = os.environ.get("FIRESTEEL_POOL_MB", "").strip()
    if text.isdecimal():
        return (int(text) << 20) // 2
    if text:
        message = f"FIRESTEEL_POOL_MB={text!r} is not a whole number of megabytes, so {default >> 20} is used"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return default // 2
