"""What the entry of a builtin uses of CPython's objects. See `runtime.machine_code.builtin`."""

from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.values import I8, PTR, VOID, IRValue

_BYTES_HEADER = bytes.__basicsize__ - 1
_TUPLE_HEADER = tuple.__basicsize__


def state_item(builder: Builder, position: int) -> IRValue:
    """In the entry of a builtin, an item of its state."""
    return builder.load(PTR, tuple_items(builder.arguments[0]), position)


def state_table(builder: Builder) -> IRValue:
    """In the entry of a builtin, the contents of the `bytes` that its state starts with."""
    return builder.offset(state_item(builder, 0), I8, _BYTES_HEADER)


def tuple_items(boxed: IRValue) -> IRValue:
    return boxed.builder.offset(boxed, I8, _TUPLE_HEADER)


def type_of(boxed: IRValue) -> IRValue:
    return boxed.builder.load(PTR, boxed, object.__basicsize__ // 8 - 1)


def none(builder: Builder) -> IRValue:
    return builder.symbol("_Py_NoneStruct")


def new_reference(boxed: IRValue) -> IRValue:
    return boxed.builder.call("Py_NewRef", PTR, boxed)


def raise_if(builder: Builder, condition: IRValue, exception: str, message: str) -> None:
    with builder.when(condition):
        text = builder.module.table(f"message.{len(builder.module.definitions)}", I8, message.encode() + b"\0")
        builder.call("PyErr_SetString", VOID, builder.load(PTR, builder.symbol(exception)), builder.symbol(text))
        builder.ret(builder.const(PTR, 0))
