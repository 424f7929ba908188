"""All that differs between Linux, macOS and Windows, as far as Python goes.

Machine code calls POSIX functions on every system. `runtime/windows.ll` and `runtime/darwin.ll` supply those that are
missing there.
"""

import contextlib
import ctypes
import errno
import functools
import importlib.util
import mmap
import os
import stat
import struct
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

if sys.platform != "win32":
    import resource

IS_WINDOWS, IS_MACOS = sys.platform == "win32", sys.platform == "darwin"

_PROCESS = Path("/proc/self")
_SUPERUSER = 0
_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14
_MEM_RESET, _PAGE_READWRITE = 0x80000, 4
_LOADED_SEGMENT, _WRITABLE = 1, 2  # PT_LOAD and PF_W of ELF

# Processes and processors


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on a system that forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def cpu_quota() -> int | None:
    """How many processors' worth of time the container allows, rounded up. None if it sets no limit."""
    quotas = []
    for group in _control_groups("cpu"):
        words = (_read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")).split()
        if len(words) == 2 and words[0].isdecimal():  # No limit is "max" in version 2, and -1 in version 1.
            quotas.append(-(-int(words[0]) // int(words[1])))
    return min(quotas, default=None)


def usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, cpu_quota() or count)


def arm_features() -> frozenset[str]:
    """Those that we use and that LLVM does not detect, under LLVM's names."""
    return frozenset({"bf16"} if sys.platform == "linux" and _auxiliary_value(_AT_HWCAP2) & _HWCAP2_BF16 else ())


def _auxiliary_value(kind: int) -> int:
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(kind)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of each group above it, since all their limits bind."""
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if (kind := filesystem.partition(" ")[0]) in groups:
            root, mount_point = mount.split()[3:5]
            # A container often mounts only its own group, so the mount's root is not the hierarchy's.
            below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, folder) for folder in (below, *below.parents))


def _read(*files: Path) -> str:
    """Empty on a system that has no such files."""
    try:
        return " ".join(os.fsdecode(file.read_bytes()) for file in files)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""


# Memory

MAPPING_STEP = 64 << 20 if IS_WINDOWS else 1 << 30
"""How much to map at a time. Windows charges for pages that are never touched."""


def memory_limit() -> int:
    """The bytes that this process may keep resident: the machine's, or its container's limit if that is less."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    texts = [_read(group / name).strip() for group in _control_groups("memory") for name in names]
    return min([_physical_memory(), *(int(text) for text in texts if text.isdecimal())])


def _physical_memory() -> int:
    if IS_WINDOWS:
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        _library("kernel32").GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def address_space_left() -> int | None:
    """The bytes that can still be mapped under `ulimit -v` and `ulimit -d`, or None if neither is set."""
    left = []
    for kind, field in () if IS_WINDOWS else ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            pages = _read(_PROCESS / "statm").split()
            left.append(max(limit - (int(pages[field]) * mmap.PAGESIZE if pages else 0), 0))
    return min(left, default=None)


def map_memory(nbytes: int) -> mmap.mmap:
    """Private memory, in huge pages where the system has them. If there is none left, the error is ENOMEM."""
    if IS_WINDOWS:
        try:
            return mmap.mmap(-1, nbytes)
        except OSError as error:
            if getattr(error, "winerror", None) is None:
                raise
            raise OSError(errno.ENOMEM, error.strerror) from error
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def discard_pages(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    """Gives whole pages back to the system. They can still be used, and then hold anything."""
    if IS_WINDOWS:
        pages = ctypes.byref(ctypes.c_char.from_buffer(mapping, start)), ctypes.c_size_t(nbytes)
        _library("kernel32").VirtualAlloc(*pages, _MEM_RESET, _PAGE_READWRITE)
        _library("kernel32").VirtualUnlock(*pages)  # Pages that are not locked leave the working set.
    else:
        mapping.madvise(mmap.MADV_FREE if IS_MACOS else mmap.MADV_DONTNEED, start, nbytes)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For memory that came from another allocator."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _advise(address + skipped, nbytes - skipped, mmap.MADV_HUGEPAGE)


def trim_heap() -> None:
    """Has glibc give its free pages back to the system. Other C libraries have no such call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def unmap_library_pages(library: Path, symbol: str) -> None:
    """Takes a shared library's code and constants out of the resident set. The page cache supplies them on next use.

    `symbol` is any that it exports. Its writable segments stay, since they differ from the file.
    """
    if sys.platform != "linux":
        return
    try:
        function = ctypes.CDLL(str(library), os.RTLD_NOLOAD)[symbol]
    except (OSError, AttributeError):  # It was not loaded from there.
        return
    found = (ctypes.c_size_t * 4)()  # a Dl_info, whose second field is the address of the ELF header
    if not ctypes.CDLL(None).dladdr(function, found):
        return
    table, entry_bytes, count = struct.unpack_from("<Q14xHH", ctypes.string_at(found[1], 64), 0x20)
    headers = (ctypes.string_at(found[1] + table + number * entry_bytes, entry_bytes) for number in range(count))
    segments = [struct.unpack_from("<II8xQ8xQ", header) for header in headers]
    origin = found[1] - min(start for kind, _, start, _ in segments if kind == _LOADED_SEGMENT)
    for kind, flags, start, nbytes in segments:
        first, end = origin + start, origin + start + nbytes
        first, end = first + -first % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if kind == _LOADED_SEGMENT and not flags & _WRITABLE and first < end:
            _advise(first, end - first, mmap.MADV_DONTNEED)


def _advise(address: int, nbytes: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)


# Machine code


@functools.cache
def may_execute_code() -> bool:
    """Whether LLVM is installed and can make memory executable. Where SELinux or systemd forbids it, this warns."""
    if importlib.util.find_spec("llvmlite") is None:
        return False
    import llvmlite.binding as llvm

    try:
        llvm.check_jit_execution()
    except OSError as error:
        if error.errno is None:  # a signal handler's
            raise
        problem = f"this system forbids executable memory ({os.strerror(error.errno)})"
        warnings.warn(f"firesteel: {problem}, so CPU operators run in PyTorch, unfused", RuntimeWarning, stacklevel=2)
        return False
    return True


def system_of(triple: str) -> str:
    """The operating system in one of LLVM's target triples."""
    return next((name for name in ("linux", "windows") if name in triple), "darwin" if "apple" in triple else triple)


def code_options(triple: str) -> tuple[str, dict[str, Any]]:
    """The triple and the options for a target machine whose object files LLVM's loader can map on that system."""
    if system_of(triple) == "windows":
        # The loader needs ELF. For Windows LLVM makes no table of imported addresses, so each has to have 64 bits.
        return triple.removesuffix("-elf") + "-elf", {"codemodel": "large"}
    return triple, {"reloc": "pic", "codemodel": "small"} if triple.startswith("x86_64") else {"jit": True}


def c_libraries(torch_folder: Path) -> list[ctypes.CDLL]:
    """Between them they have the symbols of CPython, libc, libm, libtorch and the system."""
    if IS_WINDOWS:  # Each is loaded already, so its name is enough.
        return [ctypes.pythonapi, *map(_library, ("ucrtbase", "kernel32", "kernelbase", "ntdll", "torch_cpu"))]
    return [ctypes.pythonapi, *(ctypes.CDLL(str(path)) for path in torch_folder.glob("lib/libtorch_cpu.*"))]


def c_names(name: str) -> tuple[str, ...]:
    """What a C function may be called here. Windows has `_hypotf` and `_j0`."""
    return (name, f"_{name}") if IS_WINDOWS else (name,)


def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if IS_WINDOWS else "libcuda.so.1")


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"{name}.dll")


# Files


def cache_home() -> str:
    if IS_WINDOWS:
        return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    return "~/Library/Caches" if IS_MACOS else "~/.cache"


class PrivateFolder:
    """A folder that no other user can write. Close it after use.

    Files are reached through its handle, so the folder checked is the folder used. Windows has no such handles, and
    no owners or modes in `stat`. There the folder must lie in the user's profile, which is private by default.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._handle = Path(), None
        if IS_WINDOWS:
            self._path = path.resolve(strict=True)
            if not self._path.is_relative_to(Path(os.path.expanduser("~")).resolve()):
                raise PermissionError("it is outside your user profile, so another user may be able to write to it")
            return
        self._handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        if not _is_private(os.fstat(self._handle)):
            self.close()
            raise PermissionError("another user can write to it")

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)

    def names(self) -> list[str]:
        return os.listdir(self._path if self._handle is None else self._handle)

    def status(self, name: str) -> os.stat_result:
        return os.stat(self._path / name, dir_fd=self._handle, follow_symlinks=False)

    def read(self, name: str, most: int) -> bytes | None:
        """None if it is longer than `most`, or is not a plain file that only this user can write."""
        with open(name, "rb", buffering=0, opener=self._open) as file:
            status = os.fstat(file.fileno())
            is_sound = stat.S_ISREG(status.st_mode) and (IS_WINDOWS or _is_private(status)) and status.st_size <= most
            return file.read() if is_sound else None

    def create(self, name: str) -> BinaryIO:
        return open(name, "xb", opener=self._open)

    def _open(self, name: str, flags: int) -> int:
        flags |= 0 if IS_WINDOWS else os.O_NOFOLLOW | os.O_NONBLOCK
        return os.open(self._path / name, flags, 0o600, dir_fd=self._handle)

    def touch(self, name: str) -> None:
        os.utime(self._path / name, dir_fd=self._handle)

    def replace(self, old: str, new: str) -> bool:
        """False if another process has the file `new` open, and the system does not let it be replaced then."""
        with _unless_in_use():
            os.replace(self._path / old, self._path / new, src_dir_fd=self._handle, dst_dir_fd=self._handle)
            return True
        return False

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _unless_in_use():
            os.unlink(self._path / name, dir_fd=self._handle)


def _unless_in_use() -> contextlib.AbstractContextManager[None]:
    return contextlib.suppress(PermissionError) if IS_WINDOWS else contextlib.nullcontext()


def _is_private(status: os.stat_result) -> bool:
    """The superuser is trusted, as the one who builds an image mostly is."""
    return status.st_uid in (os.geteuid(), _SUPERUSER) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
