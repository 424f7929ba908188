"""A native interpreter for reads and tests of Python objects. It is compiled once, and runs any `Program`.

An instruction is the words `opcode, register, next, otherwise, count, *operands`. An odd operand is a register's byte
offset plus one, and an even one is the address of a constant. A read puts a new reference in its register and goes to
`next`; a test goes to `next` or `otherwise`. Each register is written at most once, and released at the end.
"""

import enum
import functools

from firesteel.core.code import EntryPoint
from firesteel.devices.cpu import cpython, jit, targets
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.values import I8, I32, I64, PTR, VOID, IRValue, Type
from firesteel.torch_private.layout import key_set_offset, tensor_handle_offset

ACCEPT, REJECT = -1, -2
"""The places that end a program. Accepting returns the register written last."""

HEADER_WORDS = 3
"""A table starts with the number of parameters, of registers, and of operands in its longest instruction."""

MOST_DIMENSIONS = 8
MEMO_WORDS = 4 + 2 * MOST_DIMENSIONS


class Op(enum.IntEnum):
    ATTRIBUTE = enum.auto()  # object, name
    ITEM = enum.auto()  # object, key
    CALL = enum.auto()  # function, *arguments
    METHOD = enum.auto()  # name, object, *arguments
    GET = enum.auto()  # "get", object, key, default: a METHOD with a short cut for dictionaries
    TUPLE = enum.auto()  # *items
    IS = enum.auto()  # left, right
    TYPE_IS = enum.auto()  # object, class
    TRUE = enum.auto()  # object
    COMPARE = enum.auto()  # left, right; the register field holds CPython's number for the operator
    SAME_TENSOR = enum.auto()  # object, memo, Tensor, Parameter: whether its metadata is what the memo holds
    REMEMBER_TENSOR = enum.auto()  # the same operands: fills the memo, and is always true


class _Interpreter:
    def __init__(self, builder: Builder, operands: IRValue) -> None:
        self.builder, self.operands = builder, operands
        self.made = builder.variable(0, PTR)  # What a read gave.
        self.truth = builder.variable(0, I32)  # What a test gave: 1, 0, or -1 for an exception.

    def operand(self, position: int | IRValue) -> IRValue:
        return self.builder.load(PTR, self.operands, position)

    def read(self, op: Op, count: IRValue) -> None:
        builder, first, rest = self.builder, self.operand(0), self.builder.offset(self.operands, PTR, 1)
        null = builder.const(PTR, 0)
        match op:
            case Op.ATTRIBUTE | Op.ITEM:
                name = "PyObject_GetAttr" if op is Op.ATTRIBUTE else "PyObject_GetItem"
                self.made.set(builder.call(name, PTR, first, self.operand(1)))
            case Op.CALL:
                self.made.set(builder.call("PyObject_Vectorcall", PTR, first, rest, count - 1, null))
            case Op.METHOD:
                self.made.set(builder.call("PyObject_VectorcallMethod", PTR, first, rest, count - 1, null))
            case Op.GET:
                plain = cpython.type_of(self.operand(1)).eq(builder.symbol("PyDict_Type"))
                with builder.when(~plain):
                    self.read(Op.METHOD, count)
                with builder.when(plain):
                    found = builder.call("PyDict_GetItemWithError", PTR, self.operand(1), self.operand(2))
                    self.made.set(found)
                    with builder.when(found.eq(0)):
                        self.made.set(builder.select(builder.call("PyErr_Occurred", PTR).eq(0), self.operand(3), null))
                    builder.call("Py_IncRef", VOID, self.made.get())
            case Op.TUPLE:
                made = builder.call("PyTuple_New", PTR, count)
                self.made.set(made)
                with builder.when(made.ne(0)), builder.loop(0, count) as position:
                    builder.store(cpython.new_reference(self.operand(position)), cpython.tuple_items(made), position)

    def test(self, op: Op, register: IRValue) -> None:
        builder, first = self.builder, self.operand(0)
        match op:
            case Op.IS | Op.TYPE_IS:
                self.truth.set((first if op is Op.IS else cpython.type_of(first)).eq(self.operand(1)).to(I32))
            case Op.TRUE:
                self.truth.set(builder.call("PyObject_IsTrue", I32, first))
            case Op.COMPARE:
                answer = builder.call("PyObject_RichCompare", PTR, first, self.operand(1), register.to(I32))
                self.truth.set(-1)
                with builder.when(answer.ne(0)):
                    self.truth.set(builder.call("PyObject_IsTrue", I32, answer))
                    builder.call("Py_DecRef", VOID, answer)
            case Op.SAME_TENSOR | Op.REMEMBER_TENSOR:
                kind = cpython.type_of(first)
                self.truth.set(int(op is Op.REMEMBER_TENSOR))
                with builder.when(kind.eq(self.operand(2)) | kind.eq(self.operand(3))):
                    self._tensor(builder.offset(first, I8, tensor_handle_offset()), op is Op.REMEMBER_TENSOR)

    def _tensor(self, handle: IRValue, remember: bool) -> None:
        """A memo holds the dispatch keys, then the rank, dtype, device, sizes and strides. Empty, its keys are zero.

        A tensor whose storage ends before its last element matches no memo, and fills none.
        """
        builder, memo = self.builder, self.operand(1)
        keys = builder.load(I64, builder.offset(builder.load(PTR, handle), I8, key_set_offset()))
        different = builder.variable(0)

        def ask(name: str, type: Type) -> IRValue:
            answer = builder.allocate(I64, align=8)
            builder.store(builder.const(I64, 0), answer)
            different.set(different.get() | builder.call(f"aoti_torch_get_{name}", I32, handle, answer).to(I64))
            return builder.load(type, answer)

        def note(value: IRValue, position: int | IRValue) -> None:
            if remember:
                builder.store(value, memo, position)
            else:
                different.set(different.get() | value ^ builder.load(I64, memo, position))

        if remember:
            builder.store(builder.const(I64, 0), memo)
        with builder.when(remember or keys.eq(builder.load(I64, memo))):
            rank, sizes, strides = ask("dim", I64), ask("sizes", PTR), ask("strides", PTR)
            dtype = ask("dtype", I32)
            for position, value in enumerate((rank, dtype.to(I64), ask("device_index", I32).to(I64)), 1):
                note(value, position)
            with builder.when(different.get().eq(0) & (rank <= MOST_DIMENSIONS)):
                end, count = builder.variable(ask("storage_offset", I64) + 1), builder.variable(1)
                with builder.loop(0, rank) as dimension:
                    size, stride = builder.load(I64, sizes, dimension), builder.load(I64, strides, dimension)
                    note(size, 2 * dimension + 4)
                    note(stride, 2 * dimension + 5)
                    end.set(end.get() + (size - 1) * stride)
                    count.set(count.get() * size)
                needed = end.get() * builder.call("aoti_torch_dtype_element_size", I64, dtype)
                with builder.when(count.get().eq(0) | (needed <= ask("storage_size", I64))):
                    note(keys, 0)
                    self.truth.set(different.get().eq(0).to(I32))


@functools.cache
def entry() -> EntryPoint:
    """For `builtin`. It returns None if the program rejects, and raises whatever an operation raises."""
    module = Module(targets.host())
    with module.function("check", [PTR, PTR, I64], PTR) as builder:
        _, arguments, given = builder.arguments
        table = cpython.state_table(builder)
        parameters, registers, widest = (builder.load(I64, table, word) for word in range(HEADER_WORDS))
        cpython.raise_if(builder, given.ne(parameters), "PyExc_TypeError", "wrong number of arguments")
        frame = builder.call("PyMem_Calloc", PTR, registers + widest + 1, 8)
        cpython.raise_if(builder, frame.eq(0), "PyExc_MemoryError", "no memory to check guards")
        builder.copy(frame, arguments, parameters * 8)
        machine = _Interpreter(builder, builder.offset(frame, PTR, registers))
        place = builder.variable(HEADER_WORDS)
        with builder.repeat_while(lambda: place.get() >= 0):
            instruction = builder.offset(table, I64, place.get())
            opcode, register, following, otherwise, count = (builder.load(I64, instruction, n) for n in range(5))
            with builder.loop(0, count) as position:
                cell = builder.offset(instruction, I64, position + 5)
                word = builder.load(I64, cell)
                source = builder.select((word & 1).ne(0), builder.offset(frame, I8, word - 1), cell)
                builder.store(builder.load(PTR, source), machine.operands, position)
            for number in builder.switch(opcode, list(Op)):
                if number < Op.IS:
                    machine.read(Op(number), count)
                    builder.store(machine.made.get(), frame, register)
                    place.set(builder.select(machine.made.get().ne(0), following, REJECT))
                else:
                    machine.test(Op(number), register)
                    truth = machine.truth.get()
                    place.set(builder.select(truth > 0, following, builder.select(truth < 0, REJECT, otherwise)))

        result = builder.variable(builder.select(place.get().eq(ACCEPT), machine.made.get(), cpython.none(builder)))
        with builder.when(builder.call("PyErr_Occurred", PTR).ne(0)):
            result.set(builder.const(PTR, 0))
        builder.call("Py_IncRef", VOID, result.get())
        with builder.loop(parameters, registers) as register:
            builder.call("Py_DecRef", VOID, builder.load(PTR, frame, register))
        builder.call("PyMem_Free", VOID, frame)
        builder.ret(result.get())
    return jit.compile_routine(module, "check")
