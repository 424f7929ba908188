"""A bounded store of bytes on disk, shared by all of one user's processes.

An entry is a file named by its key. It starts with a checksum of the key and the contents, so that a damaged or
misplaced file is a miss. Entries hold machine code, so only a folder that no other user can write is ever used.
No failure here reaches the caller: the cache is then skipped, with one warning.
"""

import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from firesteel.core import faults
from firesteel.core.system import PrivateFolder, cache_home

DEFAULT_LIMIT_MB = 512
_FORMAT = b"firesteel cache 1\n"
_HEADER_SIZE = len(_FORMAT) + hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{16}\.partial)")
_BLOCK = 4096

_warned: set[str] = set()


@dataclass(frozen=True)
class Info:
    """Sizes are bytes of disk space."""

    directory: Path
    entries: int
    size: int
    limit: int


def directory() -> Path:
    if chosen := os.environ.get("FIRESTEEL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or cache_home()), "firesteel")


def limit() -> int:
    """The bound in bytes, from `FIRESTEEL_CACHE_MB`. Zero turns the cache off."""
    text = os.environ.get("FIRESTEEL_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 2**20)
    _warn_once(text, f"FIRESTEEL_CACHE_MB={text!r} is not a number of megabytes, so {DEFAULT_LIMIT_MB} is used")
    return DEFAULT_LIMIT_MB * 2**20


def key(*parts: str) -> str:
    """The key for everything that an entry depends on: its kind first, then versions and inputs."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass")
        digest.update(b"%d:%b" % (len(data), data))
    return digest.hexdigest()


def get(key: str, is_use: bool = True) -> bytes | None:
    if not limit():
        return None
    with _reporting(), _folder(create=False) as folder:
        try:
            stored = folder.read(f"{key}.entry", limit())
        except OSError as error:
            faults.reraise_interruption(error)  # a TimeoutError is an OSError
            return None
        if stored is None:
            return None
        try:
            if is_use:
                folder.touch(f"{key}.entry")
        except OSError as error:  # a read-only cache is still of use
            faults.reraise_interruption(error)
        data = stored[_HEADER_SIZE:]
        return data if stored[:_HEADER_SIZE] == _header(key, data) else None
    return None


def has(key: str) -> bool:
    """Whether there is a file for it, sound or not."""
    return os.path.lexists(directory() / f"{key}.entry")


def small_entries() -> Iterator[bytes]:
    """The contents of each entry that takes one block of the disk. This does not count as a use."""
    names = []
    with _reporting(), _folder(create=False) as folder:
        names = [name for _, size, name in _files(folder) if size <= _BLOCK and name.endswith(".entry")]
    yield from filter(None, (get(name.removesuffix(".entry"), is_use=False) for name in names))


def put(key: str, data: bytes) -> bool:
    """Stores `data`, and says whether it could. Readers see all of it or none."""
    bound, size = limit(), _disk_size(_HEADER_SIZE + len(data))
    if size > bound:
        return False
    with _reporting(), _folder(create=True) as folder:
        partial = f"{key}.{os.urandom(8).hex()}.partial"
        try:
            with folder.create(partial) as file:
                file.write(_header(key, data) + data)
            if not folder.replace(partial, f"{key}.entry"):
                folder.remove(partial)
                return False
        except BaseException:
            folder.remove(partial)
            raise
        # Listing a large folder is slow. So each write trims with a chance in proportion to its size, drawn from
        # the key: about once for each 1/32 of the bound that is written, by however many processes.
        if int(key[:8], 16) / 16**8 < 32 * size / bound:
            _trim(folder, bound * 7 // 8)
        return True
    return False


def info() -> Info:
    files = []
    with _reporting(), _folder(create=False) as folder:
        files = _files(folder)
    entries = sum(name.endswith(".entry") for _, _, name in files)
    return Info(directory(), entries, sum(size for _, size, _ in files), limit())


def clear() -> Info:
    """Removes the cache's own files and no others. Returns what there was."""
    before = info()
    with _reporting(), _folder(create=False) as folder:
        _trim(folder, -1)
    return before


def _header(key: str, data: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(data)
    return _FORMAT + checksum.digest()


def _disk_size(length: int) -> int:
    return -(-length // _BLOCK) * _BLOCK


def _folder(*, create: bool) -> contextlib.closing[PrivateFolder]:
    if create:
        try:
            os.makedirs(directory(), mode=0o700, exist_ok=True)
        except FileNotFoundError as error:
            raise OSError(f"it cannot be created: {error.strerror}") from error
    return contextlib.closing(PrivateFolder(directory()))


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass  # Nothing is stored yet, or another process has just cleared the cache.
    except OSError as error:
        faults.reraise_interruption(error)
        _warn_once(
            str(directory()),
            f"firesteel cannot use the cache folder {directory()} ({error.strerror or error}), so code is compiled "
            "anew in each process. Set FIRESTEEL_CACHE_DIR to a folder that only you can write.",
        )


def _warn_once(subject: str, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _files(folder: PrivateFolder) -> list[tuple[float, int, str]]:
    """(time of last use, size, name), oldest first."""
    found = []
    for name in filter(_OURS.fullmatch, folder.names()):
        with contextlib.suppress(FileNotFoundError):
            status = folder.status(name)
            found.append((status.st_mtime, _disk_size(status.st_size), name))
    return sorted(found)


def _trim(folder: PrivateFolder, goal: int) -> None:
    files = _files(folder)
    total = sum(size for _, size, _ in files)
    for _, size, name in files:
        if total <= goal:
            break
        folder.remove(name)
        total -= size
