"""Runs compiled code: it checks guards, owns memory and launches kernels. It imports no stage of the compiler."""


def release_memory() -> None:
    """Gives the memory that is kept between calls back to the system."""
    from firesteel.runtime.arena import ARENA
    from firesteel.runtime.pool import POOL

    ARENA.clear()
    POOL.clear()
