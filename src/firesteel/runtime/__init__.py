"""Turns a graph into a callable: a schedule, its buffers, and the Python that launches its kernels."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import fx

    from firesteel.core import graphs
    from firesteel.loops.device import DeviceFinder


def compile_native(
    module: "fx.GraphModule",
    check_bounds: bool = False,
    find_device: "DeviceFinder | None" = None,
    fused_random: bool = False,
) -> "graphs.CompiledGraph":
    """The native back end. With `check_bounds`, a debugging aid, CPU kernels test every access to memory.

    With `fused_random`, dropout masks are drawn inside loops, from another stream than eager's.
    """
    from firesteel.loops import device
    from firesteel.loops.scheduler import schedule_graph
    from firesteel.runtime.program import load_schedule

    find_device = find_device or device.find_device
    return load_schedule(schedule_graph(module, find_device, fused_random=fused_random), check_bounds, find_device)


def release_memory() -> None:
    """Gives the memory that is kept between calls back to the system."""
    from firesteel.runtime.arena import ARENA
    from firesteel.runtime.pool import POOL

    ARENA.clear()
    POOL.clear()
