"""The stored forms of a linked segment, and of one of its backward passes."""

import contextlib
import dataclasses
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.artifact import guarded
from firesteel.artifact.digests import Unstorable, digest
from firesteel.artifact.document import DocumentReader, DocumentWriter
from firesteel.artifact.objects import Json, Mismatch
from firesteel.artifact.segment import LinkedForward, LinkedSegment
from firesteel.artifact.steps import StepTaker
from firesteel.core.breaks import BreakSite, GraphBreak
from firesteel.core.code import GraphCode
from firesteel.core.starts import Entry, Start
from firesteel.core.wrappers import BackwardSpec, RealBackward
from firesteel.torch_private import registrations
from firesteel.torch_private.capture import without_torch_function


class Circumstances(NamedTuple):
    """What the compiler knew and said as it made a segment. With the first two it would make the same one again."""

    history: str  # JSON
    cuts: Sequence[tuple[types.CodeType, int]]  # the loops that are not unrolled
    breaks: Sequence[BreakSite]


class ReadSegment(NamedTuple):
    linked: LinkedSegment
    circumstances: Circumstances
    signature: str  # of its forward
    objects: Sequence[object]  # of its table
    read: Iterable[object]  # by its guards, on the present call


def signature(forward: LinkedForward) -> str:
    """Equal for two forwards that save the same values in the same way, so that they can share a backward."""
    wrapper = forward.wrapper
    graph = forward.graph and str(forward.graph.graph)
    return digest(graph, wrapper.run.text, wrapper.node, wrapper.packable, wrapper.with_offsets)


def _roots(start: Start) -> list[object]:
    return [start.function] if isinstance(start, Entry) else [shape[0] for shape in start.shapes]


def write_segment(linked: LinkedSegment, start: Start, made: Circumstances) -> tuple[bytes, Sequence[object]]:
    """The form, and the objects of its table. Raises `Unstorable`."""
    file, forward = DocumentWriter(), linked.forward
    if overridden := registrations.overridden_operators():
        raise Unstorable(f"Python has replaced a kernel of aten.{overridden[0]}")
    contents: dict[str, Json] = {"roots": [*map(file.table.offered, _roots(start))]}
    contents["function"] = guarded.write_function(file, linked.function)
    if forward is not None:
        expected, is_differentiable = forward.wrapper.expected, forward.wrapper.node is not None
        # What the forward saves depends on the Python of the backward that it expects.
        contents["expected"] = expected and expected.python and guarded.write_outside_steps(file, expected.python)
        contents["signature"] = signature(forward) if is_differentiable else ""
        contents["operators"] = _operators(file, forward.code)
        forward = dataclasses.replace(forward, graph=None, wrapper=dataclasses.replace(forward.wrapper, expected=None))
    contents["linked"] = file.data(dataclasses.replace(linked, function=None, forward=forward))  # type: ignore[arg-type]
    known = {id(value): position for position, value in enumerate(file.table.objects)}
    contents["cuts"] = sorted([known[id(code)], line] for code, line in made.cuts if id(code) in known)
    contents["breaks"] = [[dataclasses.astuple(site.record), site.stack] for site in made.breaks]
    contents["history"] = made.history
    return file.finish(contents), file.table.objects


def read_segment(stored: bytes, start: Start) -> ReadSegment:
    """Raises `Mismatch` unless every guard passes on `start`."""
    file = DocumentReader(stored)
    contents, table = file.contents, file.table
    if overridden := registrations.overridden_operators():
        raise Mismatch(f"Python has replaced a kernel of aten.{overridden[0]}")
    for position, root in zip(contents["roots"], _roots(start), strict=True):
        table.offer(position, root)
    function, read = guarded.read_function(file, contents["function"], start.arguments())
    StepTaker(file, {}).take(contents.get("expected") or ())
    objects = [*map(table.get, range(len(table.objects)))]
    _require_operators(file, contents.get("operators", {}))
    file.check_files()
    with _unobserved():
        linked = file.data(contents["linked"])
    linked = dataclasses.replace(linked, function=function)
    breaks = [
        BreakSite(GraphBreak(kind, file.file(path), *rest), [(file.file(at), n, name) for at, n, name in stack])
        for (kind, path, *rest), stack in contents["breaks"]
    ]
    cuts = [(objects[position], line) for position, line in contents["cuts"]]
    made = Circumstances(contents["history"], cuts, breaks)
    return ReadSegment(linked, made, contents.get("signature", ""), objects, read)


def write_backward(backward: BackwardSpec, code: GraphCode, outer: Sequence[object]) -> bytes:
    if backward.following is not None:
        raise Unstorable("it runs under create_graph=True")
    file = DocumentWriter(outer)
    contents = {"request": file.data(backward.request)}
    contents["python"] = backward.python and guarded.write_function(file, backward.python)
    contents["operators"] = _operators(file, code)
    contents["rest"] = file.data((dataclasses.replace(backward, python=None), code))
    return file.finish(contents)


def read_backward(stored: bytes, real: RealBackward, outer: Sequence[object]) -> tuple[BackwardSpec, GraphCode] | None:
    """None if it is for other gradients. Raises `Mismatch` if the guards of its Python fail."""
    file = DocumentReader(stored, outer)
    contents, python = file.contents, None
    if file.data(contents["request"]) != real.request:
        return None
    if contents["python"]:
        python = guarded.read_function(file, contents["python"], [real.context]).function
    for position in range(len(file.table.objects)):
        file.table.get(position)
    _require_operators(file, contents["operators"])
    file.check_files()
    with _unobserved():
        backward, code = file.data(contents["rest"])
    return dataclasses.replace(backward, python=python), code


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Constant tensors are made out of sight of the user's modes."""
    with without_torch_function(), torch.inference_mode(False), torch.no_grad():
        yield


def _library_operators(code: GraphCode) -> Iterator[str]:
    yield from code.library_ops
    for field in dataclasses.fields(code):
        value: Any = getattr(code, field.name)
        for part in value if isinstance(value, list | tuple) else [value]:
            yield from _library_operators(part) if isinstance(part, GraphCode) else ()


def _operators(file: DocumentWriter, code: object) -> dict[str, int]:
    """Those that the code calls by name and PyTorch does not define. The table checks or makes each."""
    if not isinstance(code, GraphCode):
        raise Unstorable("only the native back end gives code that can be stored")
    names = {name for name in _library_operators(code) if not name.startswith(("aten.", "higher_order."))}
    return {name: file.table.needed(operator.attrgetter(name)(torch.ops)) for name in sorted(names)}


def _require_operators(file: DocumentReader, stored: dict[str, int]) -> None:
    for name, position in stored.items():
        if registrations.operator_path(file.table.get(position)) != name:
            raise Mismatch(f"the operator {name} has been defined anew")
