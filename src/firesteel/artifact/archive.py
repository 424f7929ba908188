"""The file of a package: an uncompressed ZIP of `manifest.json`, object code and the bytes of tensors."""

import contextlib
import ctypes
import errno
import json
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch

from firesteel import __version__
from firesteel.core import ir
from firesteel.core.code import ObjectFile
from firesteel.core.layout import Layout

Json = Any
FORMAT, VERSION = "firesteel package", 2
_MANIFEST = "manifest.json"
_CHUNK = 2**18
_SMALLEST_MAPPED = 16 << 20  # The bytes of a file from which its tensors are mapped instead of copied.
_ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the member's name and of its extra fields.
_PADDING_FIELD = 0xD935  # The extra field that Android's zipalign pads with.
_ZIP64_FIELD_BYTES = 20
_MOST_DEFLATION = 1032  # The best ratio of that method, for a package that was zipped again.
_OBJECT_FILES = (b"\x7fELF", b"\xcf\xfa\xed\xfe")  # ELF and Mach-O
_SYMBOLIC = (torch.dtype, torch.layout, torch.memory_format)
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError)
_BAD_MANIFEST = (LookupError, ValueError, TypeError, AttributeError, SyntaxError, OverflowError)


class UnusablePackage(Exception):
    """Carries, past the handler that reports damage, the error for a sound package that cannot be used here."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Writer:
    def __init__(self) -> None:
        self._members: dict[str, bytes | memoryview] = {}
        self._names: dict[object, str] = {}
        self._object_files: dict[ObjectFile, int] = {}

    def _add(self, key: object, pattern: str, data: bytes | memoryview) -> str:
        if key not in self._names:
            self._names[key] = pattern.format(len(self._names))
            self._members[self._names[key]] = data
        return self._names[key]

    def object_file(self, file: ObjectFile) -> int:
        """Its position in the reader's `object_files`."""
        return self._object_files.setdefault(file, len(self._object_files))

    def value(self, value: Any) -> Json:
        """A constant as JSON. Tensors that share memory are stored once, and share it again when loaded."""
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return {"float": value.hex()}
        if type(value).__module__ == ir.__name__ or type(value) is Layout:  # a part of a GPU's kernel or routine
            return {
                "ir": type(value).__name__,
                "fields": [self.value(getattr(value, name)) for name in value.__match_args__],
            }
        if isinstance(value, tuple | list):
            return {"tuple" if isinstance(value, tuple) else "list": [self.value(item) for item in value]}
        if type(value) in _SYMBOLIC:
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach().resolve_conj().resolve_neg())
        raise TypeError(f"a package cannot hold the program's constant of type {type(value).__name__}")

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Json]:
        storage = tensor.untyped_storage()
        raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        name = self._add((storage.data_ptr(), storage.nbytes()), "data/{}", _view(raw))
        layout = [list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]
        return {"tensor": name, "dtype": self.value(tensor.dtype), "layout": layout}

    def save(self, path: str, manifest: dict[str, Json]) -> None:
        libraries = [
            {"code": self._add(each.code, "code/{}.o", each.code), "imports": each.imports}
            for each in self._object_files
        ]
        checksums = {name: zlib.crc32(data) for name, data in self._members.items()}
        manifest = {**manifest, "libraries": libraries, "checksums": checksums}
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
                        with archive.open(_aligned(name, file.tell()), "w", force_zip64=True) as member:
                            member.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        except BaseException:
            os.unlink(partial)
            raise


def _aligned(name: str, position: int) -> zipfile.ZipInfo:
    """A member for that position in the file, whose data will start on a cache line."""
    member = zipfile.ZipInfo(name)
    padding = -(position + _LOCAL_HEADER.size + len(name) + _ZIP64_FIELD_BYTES + 6) % _ALIGNMENT
    member.extra = struct.pack("<HHH", _PADDING_FIELD, 2 + padding, _ALIGNMENT) + bytes(padding)
    return member


def _view(raw: torch.Tensor) -> memoryview:
    """The bytes of a tensor, which the view keeps alive. Going through NumPy would forbid resizing it ever after."""
    array = (ctypes.c_char * raw.numel()).from_address(raw.data_ptr())
    array.owner = raw  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


class Reader:
    """Each member's checksum is verified as it is read."""

    def __init__(self, path: str, archive: zipfile.ZipFile, mapping: mmap.mmap | None) -> None:
        self.path, self._archive, self._mapping = path, archive, mapping
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._checksums: dict[str, int] = {}
        manifest = json.loads(archive.read(self._member(_MANIFEST))) if _MANIFEST in archive.namelist() else None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError("it has no manifest of one")
        self.manifest: dict[str, Json] = manifest
        if self.manifest.get("version") not in range(1, VERSION + 1):
            message = (
                f"{path} has version {self.manifest.get('version')} of the package format, from firesteel "
                f"{self.manifest.get('firesteel')}. This is firesteel {__version__}, which reads up to "
                f"version {VERSION}: upgrade firesteel, or package the program again."
            )
            raise UnusablePackage(ValueError(message))
        self._checksums = manifest.get("checksums", {})
        self.object_files = [self._object_file(**each) for each in manifest["libraries"]]

    def _object_file(self, code: str, imports: list[str]) -> ObjectFile:
        """LLVM would end the process if it were given anything but an object file."""
        data = self._archive.read(self._member(code))
        if not data.startswith(_OBJECT_FILES):
            raise ValueError(f"{code} is not an object file")
        return ObjectFile(data, tuple(imports))

    def _member(self, name: str) -> zipfile.ZipInfo:
        member = self._archive.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is marked with compression method {member.compress_type}")
        is_stored = member.compress_type == zipfile.ZIP_STORED
        longest = member.compress_size * (1 if is_stored else _MOST_DEFLATION)
        if member.compress_size > os.path.getsize(self.path) or member.file_size > longest:
            raise ValueError(f"the length recorded for {name} is wrong")
        if member.CRC != self._checksums.get(name, member.CRC):
            raise ValueError(f"{name} is not the member that the manifest was written with")
        return member

    def value(self, stored: Json) -> Any:
        match stored:
            case {"float": text}:
                return float.fromhex(text)
            case {"tuple": items}:
                return tuple(map(self.value, items))
            case {"list": items}:
                return list(map(self.value, items))
            case {"ir": name, "fields": fields}:
                return getattr(ir, name)(*map(self.value, fields))
            case {"torch": name}:
                return getattr(torch, name)
            case {"tensor": name, "dtype": dtype, "layout": [sizes, strides, offset]}:
                empty = torch.empty(0, dtype=self.value(dtype), device="cpu")
                storage, last = self._storage(name), offset + sum((n - 1) * step for n, step in zip(sizes, strides))
                if 0 not in sizes and (last + 1) * empty.itemsize > storage.nbytes():  # `set_` would grow it.
                    raise ValueError(f"{name} is too short for its tensor")
                return empty.set_(storage, offset, sizes, strides)
        return stored

    def _storage(self, name: str) -> torch.UntypedStorage:
        if name not in self._storages and (mapped := self._mapped(self._member(name))) is not None:
            self._storages[name] = mapped
        if name not in self._storages:
            size = self._member(name).file_size
            try:
                raw = torch.empty(size, dtype=torch.uint8, device="cpu")
            except RuntimeError as error:  # Memory has run out, which is no damage.
                raise UnusablePackage(error) from None
            with self._archive.open(name) as member:
                view = _view(raw)
                for start in range(0, size, _CHUNK):
                    view[start : start + _CHUNK] = member.read(_CHUNK)
            self._storages[name] = raw.untyped_storage()
        return self._storages[name]

    def _mapped(self, member: zipfile.ZipInfo) -> torch.UntypedStorage | None:
        """None unless the member's bytes lie in the file as they are, and aligned."""
        if self._mapping is None or member.compress_type != zipfile.ZIP_STORED or not member.file_size:
            return None
        header = member.header_offset
        start = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(self._mapping, header))
        if start % _ALIGNMENT:
            return None
        data = memoryview(self._mapping)[start : start + member.file_size]
        if len(data) != member.file_size or zlib.crc32(data) != member.CRC:
            raise ValueError(f"{member.filename} has the wrong checksum")
        return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()


def _private_mapping(file: BinaryIO) -> mmap.mmap | None:
    """Writes to it never reach the file. None for a small file, and for one that cannot be mapped."""
    if os.fstat(file.fileno()).st_size < _SMALLEST_MAPPED:
        return None
    try:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError:
        return None


@contextlib.contextmanager
def reading(path: str) -> Iterator[Reader]:
    """Whatever the file's contents make go wrong in the block becomes a `ValueError` that names the file."""
    with open(path, "rb") as file:
        try:
            yield Reader(path, zipfile.ZipFile(file), _private_mapping(file))
        except UnusablePackage as unusable:
            raise unusable.error from None
        except (*_BAD_ARCHIVE, *_BAD_MANIFEST, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.EINVAL:  # A damaged offset makes a seek invalid.
                raise
            cause = f"a part is missing ({error})" if isinstance(error, KeyError) else str(error) or "it ends early"
            raise ValueError(f"{path} is not a firesteel package, or is damaged: {cause}") from error
