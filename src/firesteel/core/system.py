"""What firesteel asks of the operating system."""

import contextlib
import ctypes
import mmap
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_LIMIT_FILES = {"cgroup": ("memory.limit_in_bytes",), "cgroup2": ("memory.max", "memory.high")}


def memory_limit() -> int:
    """The bytes that this process may keep resident: the machine's, or its container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for file in _limit_files():
        if (text := _read(file).strip()).isdecimal():  # Version 2 writes "max" for no limit.
            limits.append(int(text))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Those of this process's control group and of each group above it, since all of them bind."""
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if (kind := filesystem.partition(" ")[0]) in groups:
            root, mount_point = mount.split()[3:5]
            # A container often mounts only its own group, so the mount's root is not the hierarchy's.
            below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            for folder in (below, *below.parents):
                yield from (Path(mount_point, folder, name) for name in _LIMIT_FILES[kind])


def address_space_left() -> int | None:
    """The bytes that can still be mapped under `ulimit -v` and `ulimit -d`, or None if neither is set."""
    left = []
    for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            pages = _read(_PROCESS / "statm").split()
            left.append(max(limit - (int(pages[field]) * mmap.PAGESIZE if pages else 0), 0))
    return min(left, default=None)


def _read(file: Path) -> str:
    """Empty on a system that has no such file."""
    try:
        return os.fsdecode(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""


def map_memory(nbytes: int) -> mmap.mmap:
    """Private memory, in huge pages where the system has them."""
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For memory that came from another allocator."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
