"""The file of a package: an uncompressed ZIP of `manifest.json`, object code and the bytes of tensors."""

import contextlib
import ctypes
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from firesteel import __version__

FORMAT, VERSION = "firesteel package", 1
_MANIFEST = "manifest.json"
_CHUNK = 2**18
_SYMBOLIC = (torch.dtype, torch.layout, torch.memory_format)
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, KeyError, ValueError, NotImplementedError, OSError)


class Writer:
    def __init__(self) -> None:
        self._members: dict[str, bytes | memoryview] = {}
        self._names: dict[object, str] = {}

    def _add(self, key: object, pattern: str, data: bytes | memoryview) -> str:
        if key not in self._names:
            self._names[key] = pattern.format(len(self._names))
            self._members[self._names[key]] = data
        return self._names[key]

    def code(self, data: bytes) -> str:
        return self._add(data, "code/{}.o", data)

    def value(self, value: Any) -> Any:
        """A constant as JSON. Tensors that share memory are stored once, and share it again when loaded."""
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return {"float": value.hex()}
        if isinstance(value, tuple | list):
            return {"tuple" if isinstance(value, tuple) else "list": [self.value(item) for item in value]}
        if type(value) in _SYMBOLIC:
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach().resolve_conj().resolve_neg())
        raise TypeError(f"a package cannot hold the program's constant of type {type(value).__name__}")

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        storage = tensor.untyped_storage()
        raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        name = self._add((storage.data_ptr(), storage.nbytes()), "data/{}", _view(raw))
        layout = [list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]
        return {"tensor": name, "dtype": self.value(tensor.dtype), "layout": layout}

    def save(self, path: str, manifest: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, "firesteel": __version__, **manifest}, indent=1)
        partial = f"{path}.{os.urandom(6).hex()}.partial"
        try:
            file = open(partial, "xb")
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        try:
            with file:
                with zipfile.ZipFile(file, "w") as archive:
                    for name, data in {_MANIFEST: text.encode(), **self._members}.items():
                        archive.writestr(zipfile.ZipInfo(name), data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        except BaseException:
            os.unlink(partial)
            raise


def _view(raw: torch.Tensor) -> memoryview:
    """The bytes of a tensor, which the view keeps alive. Going through NumPy would forbid resizing it ever after."""
    array = (ctypes.c_char * raw.numel()).from_address(raw.data_ptr())
    array.owner = raw  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


class Reader:
    """Each member's checksum is verified as it is read."""

    def __init__(self, path: str, archive: zipfile.ZipFile) -> None:
        self.path, self._archive = path, archive
        self._storages: dict[str, torch.UntypedStorage] = {}
        with _reporting_damage(path):
            manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{path} is not a firesteel package, or is damaged: it has no manifest of one")
        self.manifest: dict[str, Any] = manifest
        if self.manifest.get("version") != VERSION:
            raise ValueError(
                f"{path} has version {self.manifest.get('version')} of the package format, from firesteel "
                f"{self.manifest.get('firesteel')}. This is firesteel {__version__}, which reads version {VERSION}: "
                "upgrade firesteel, or package the program again."
            )

    def code(self, name: str) -> bytes:
        with _reporting_damage(self.path):
            return self._archive.read(name)

    def value(self, stored: Any) -> Any:
        match stored:
            case {"float": text}:
                return float.fromhex(text)
            case {"tuple": items}:
                return tuple(map(self.value, items))
            case {"list": items}:
                return list(map(self.value, items))
            case {"torch": name}:
                return getattr(torch, name)
            case {"tensor": name, "dtype": dtype, "layout": [sizes, strides, offset]}:
                empty = torch.empty(0, dtype=self.value(dtype), device="cpu")
                return empty.set_(self._storage(name), offset, sizes, strides)
        return stored

    def _storage(self, name: str) -> torch.UntypedStorage:
        if name not in self._storages:
            with _reporting_damage(self.path), self._archive.open(name) as member:
                size = self._archive.getinfo(name).file_size
                if size > os.path.getsize(self.path):
                    raise ValueError(f"{name} is longer than the file")
                raw = torch.empty(size, dtype=torch.uint8, device="cpu")
                view = _view(raw)
                for start in range(0, size, _CHUNK):
                    view[start : start + _CHUNK] = member.read(_CHUNK)
            self._storages[name] = raw.untyped_storage()
        return self._storages[name]


@contextlib.contextmanager
def reading(path: str) -> Iterator[Reader]:
    with open(path, "rb") as file:
        with _reporting_damage(path):
            archive = zipfile.ZipFile(file)
        yield Reader(path, archive)


@contextlib.contextmanager
def _reporting_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, RuntimeError) as error:
        raise ValueError(f"{path} is not a firesteel package, or is damaged: {error}") from error
