"""A schedule as JSON data, which loads without tracing or lowering, and without pickle.

Constants are left out, for the caller to store in its own way. The data holds lines of Python, so like machine code it
must come from a source that is trusted.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from firesteel.loops import ir
from firesteel.loops.schedule import NativeStep, PythonStep, Schedule, Storage

FORMAT = 1

_IR = (ir.Scalar, ir.Affine, ir.Access, ir.Instruction, ir.Block, ir.Kernel, ir.Layout, ir.Routine)
_RECORDS: dict[str, type] = {kind.__name__: kind for kind in (*_IR, Storage, NativeStep, PythonStep, Schedule)}


def encode_schedule(schedule: Schedule) -> tuple[dict[str, Any], list[Any]]:
    """The data, and the constants of the schedule and of its subgraphs. Equal kernels are written once."""
    constants: list[Any] = []
    codes: dict[ir.Kernel | ir.Routine, int] = {}

    def record(value: Any) -> dict[str, Any]:
        parts = value if isinstance(value, tuple) else [getattr(value, each.name) for each in dataclasses.fields(value)]
        return {type(value).__name__: [encode(part) for part in parts]}

    def encode(value: Any) -> Any:
        if isinstance(value, ir.Kernel | ir.Routine):
            return {"code": codes.setdefault(value, len(codes))}
        if isinstance(value, Schedule):
            first = len(constants)
            constants.extend(value.constants)
            return record(value._replace(constants=tuple(range(first, len(constants)))))
        if type(value) is tuple:
            return [encode(part) for part in value]
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return {"float": value.hex()}
        if _RECORDS.get(type(value).__name__) is not type(value):
            raise TypeError(f"a schedule cannot store a {type(value).__name__}")
        return record(value)

    encoded = encode(schedule)
    return {"format": FORMAT, "codes": [record(code) for code in codes], "schedule": encoded}, constants


def decode_schedule(data: dict[str, Any], constants: list[Any]) -> Schedule:
    if data.get("format") != FORMAT:
        raise ValueError(f"this schedule has format {data.get('format')!r}, and this firesteel reads format {FORMAT}")

    def parts(values: list[Any]) -> Iterator[Any]:
        return map(decode, values)

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(parts(value))
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "code":
            return codes[content]
        if kind == "float":
            return float.fromhex(content)
        made = _RECORDS[kind](*parts(content))
        return made._replace(constants=tuple(constants[k] for k in made.constants)) if kind == "Schedule" else made

    codes = list(parts(data["codes"]))
    return decode(data["schedule"])
