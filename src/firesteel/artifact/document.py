"""The stored form of a compilation: JSON, followed by machine code, Python with its bytecode, and constant tensors.

The compiler's own records are written field by field, so a new field is never left out. A value that is none of these
goes to the table of objects, which refuses what it cannot find again.
"""

import ctypes
import dataclasses
import hashlib
import json
import marshal
import math
import re
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.artifact import names
from firesteel.artifact.digests import Unstorable
from firesteel.artifact.objects import Json, Mismatch, ObjectReader, ObjectWriter, with_fields
from firesteel.core import overlap
from firesteel.core.class_guards import module_of
from firesteel.core.code import GraphCode, ObjectFile
from firesteel.core.emitter import PythonFunction, bytecode_of
from firesteel.core.graphs import KernelInfo
from firesteel.core.premises import Premise

_RECORDS = ("firesteel.core.", "firesteel.artifact.")
_LENGTH_BYTES = 8
_loaded_files: "weakref.WeakValueDictionary[bytes, ObjectFile]" = weakref.WeakValueDictionary()


class _Source(str):
    """Python, which is stored along with its bytecode."""


class DocumentWriter:
    def __init__(self, outer: Sequence[object] = ()) -> None:
        self.table = ObjectWriter(outer)
        self.addresses: list[int] = []  # results of `id`, which the reader replaces in guards and in their body
        self._blobs: list[bytes] = []
        self._shared: list[Json] = []
        self._places: dict[int, tuple[object, int]] = {}
        self._classes: dict[type, int] = {}

    def data(self, value: Any) -> Json:
        cls = type(value)
        if value is None or cls is bool or cls is str or (cls is int and value.bit_length() <= 64):
            return value
        if cls is float and math.isfinite(value):
            return value
        if cls is tuple or cls is list:
            return [cls.__name__, *map(self.data, value)]
        if cls is dict:
            return ["dict", *(self.data(pair) for pair in value.items())]
        if cls is PythonFunction:
            return ["python", value.name, self._source(value.text), self.constants(value.constants)]
        if cls is _Source:
            return self._source(value)
        if cls is GraphCode and type(value.source) is str:
            return self._record(dataclasses.replace(value, source=_Source(value.source)))
        if cls is KernelInfo:  # The text of a kernel is shown only by reports, and these always trace.
            return self._record(dataclasses.replace(value, code=str))
        if cls is ObjectFile or cls is torch.Tensor or module_of(cls).startswith(_RECORDS):
            if id(value) not in self._places:
                stored = self._file(value) if cls is ObjectFile else self._record(value)
                self._places[id(value)] = value, len(self._shared)
                self._shared.append(stored)
            return ["shared", self._places[id(value)][1]]
        return ["object", self.table.needed(value)]

    def constants(self, constants: Any) -> dict[str, int]:
        """A premise has been checked by the time these are used, and stands for True."""
        return {name: self.table.needed(type(value) is Premise or value) for name, value in constants.items()}

    def _record(self, value: Any) -> Json:
        cls = type(value)
        if cls is torch.Tensor:
            return self._tensor(value)
        if not (issubclass(cls, tuple) or dataclasses.is_dataclass(cls)):
            return ["object", self.table.needed(value)]
        items = value if issubclass(cls, tuple) else [getattr(value, field.name) for field in dataclasses.fields(cls)]
        return ["record", self._classes.setdefault(cls, len(self._classes)), *map(self.data, items)]

    def blob(self, data: bytes) -> int:
        self._blobs.append(data)
        return len(self._blobs) - 1

    def _source(self, text: str) -> Json:
        if sys.version_info >= (3, 14):  # Constant slices need the newest version. A copy has no outside references.
            code = marshal.dumps(marshal.loads(marshal.dumps(bytecode_of(str(text)))))
        else:
            code = marshal.dumps(bytecode_of(str(text)), 2)  # Later versions depend on counts of references.
        return ["source", self.blob(text.encode(errors="surrogatepass")), self.blob(code)]

    def _file(self, file: ObjectFile) -> Json:
        overlap.catch_up()
        if not file.code:
            raise Unstorable("some of its machine code is not finished")
        return ["file", self.blob(file.code), file.imports]

    def _tensor(self, tensor: torch.Tensor) -> Json:
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        if not is_dense or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
            raise Unstorable("its graph holds a constant tensor of an unusual kind")
        memory = tensor.untyped_storage().cpu()
        blob = self.blob(ctypes.string_at(memory.data_ptr(), memory.nbytes()) if memory.nbytes() else b"")
        layout = [tensor.storage_offset(), [*tensor.shape], [*tensor.stride()]]
        return ["tensor", blob, self.data(tensor.dtype), str(tensor.device), layout]

    def finish(self, contents: Json) -> bytes:
        table = self.table
        if self.addresses and any(entry[0] == "int" and int(entry[1], 16) in self.addresses for entry in table.entries):
            raise Unstorable("it holds an id in a constant, and ids differ between processes")
        header = {
            "contents": contents,
            "objects": table.entries,
            "files": table.files,
            "reads file names": table.reads_file_names,
            "classes": [[module_of(cls), cls.__qualname__] for cls in self._classes],
            "shared": self._shared,
            "blobs": [*map(len, self._blobs)],
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        return b"".join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, *self._blobs])


class DocumentReader:
    """`stored` is what `DocumentWriter.finish` gave, in this same version of firesteel."""

    def __init__(self, stored: bytes, outer: Sequence[object] = ()) -> None:
        end = _LENGTH_BYTES + int.from_bytes(stored[:_LENGTH_BYTES], "little")
        self._header = header = json.loads(stored[_LENGTH_BYTES:end])
        self.contents: Json = header["contents"]
        self.table = ObjectReader(header["objects"], outer)
        self._blobs = [stored[end : (end := end + length)] for length in header["blobs"]]
        self._classes: list[Any] = [names.find(name, may_import=True) for name in header["classes"]]
        self._shared: dict[int, object] = {}
        self._files: dict[str, str] = {}
        self.addresses: dict[int, int] = {}

    def check_files(self) -> None:
        """Once the objects are bound: a program may have moved, unless it looks at where its code is."""
        self._files = {file: self.table.get(position).co_filename for file, position in self._header["files"].items()}
        if self._header["reads file names"] and any(old != new for old, new in self._files.items()):
            raise Mismatch("the program has moved, and reads the names of its own files")

    def file(self, stored: str) -> str:
        return self._files.get(stored) or sys.intern(stored)

    def blob(self, number: int) -> bytes:
        return self._blobs[number]

    def with_addresses(self, text: str) -> str:
        if not self.addresses:
            return text
        return re.sub("|".join(map(str, self.addresses)), lambda old: str(self.addresses[int(old[0])]), text)

    def _moved(self, constant: Any) -> Any:
        if type(constant) is types.CodeType:
            return constant.replace(co_consts=self._moved(constant.co_consts))
        if type(constant) is tuple or type(constant) is frozenset:
            return type(constant)(map(self._moved, constant))
        return self.addresses.get(constant, constant) if type(constant) is int else constant

    def literal(self, stored: Json) -> object:
        if type(stored) is list and stored[0] == "tuple":
            return tuple(map(self.literal, stored[1:]))
        return self.addresses.get(stored, stored) if type(stored) is int else stored

    def data(self, stored: Json) -> Any:
        if type(stored) is not list:
            return stored
        tag = stored[0]
        if tag == "tuple" or tag == "list":
            items = [self.data(item) if type(item) is list else item for item in stored[1:]]
            return tuple(items) if tag == "tuple" else items
        if tag == "shared":
            if stored[1] not in self._shared:
                self._shared[stored[1]] = self.data(self._header["shared"][stored[1]])
            return self._shared[stored[1]]
        if tag == "record":
            cls, items = self._classes[stored[1]], [*map(self.data, stored[2:])]
            if issubclass(cls, tuple):
                return tuple.__new__(cls, items)
            return with_fields(cls, zip([field.name for field in dataclasses.fields(cls)], items))
        if tag == "object":
            return self.table.get(stored[1])
        if tag == "dict":
            return dict(map(self.data, stored[1:]))
        if tag == "python":
            return PythonFunction(stored[1], self.data(stored[2]), self.constants(stored[3]))
        if tag == "source":
            text = self.with_addresses(self._blobs[stored[1]].decode(errors="surrogatepass"))
            code = marshal.loads(self._blobs[stored[2]])
            bytecode_of(text, self._moved(code) if self.addresses else code)
            return text
        if tag == "file":  # Equal files become one, which is then mapped into the process once.
            code = self._blobs[stored[1]]
            return _loaded_files.setdefault(hashlib.sha256(code).digest(), ObjectFile(code, tuple(stored[2])))
        assert tag == "tensor"
        return self._tensor(*stored[1:])

    def constants(self, stored: dict[str, int]) -> dict[str, object]:
        return {name: self.table.get(position) for name, position in stored.items()}

    def _tensor(self, blob: int, dtype: Json, device: str, layout: Json) -> torch.Tensor:
        data = self._blobs[blob]
        memory = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        ctypes.memmove(memory.data_ptr(), data, len(data))
        return torch.empty(0, dtype=self.data(dtype), device=device).set_(memory.to(device).untyped_storage(), *layout)
