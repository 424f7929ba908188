"""Turns the bytecode of CPython 3.11 to 3.15 into one small instruction set.

This is the only module that knows opcodes. Most of them become APPLY: a call of a builtin such as `operator.add`, or of
a twin, on operands picked from the stack. `instructions.py` gives each instruction its meaning.
"""

import builtins
import dis
import inspect
import operator
import os
import sys
import types
from functools import cached_property
from typing import Any

from .host import MISSING
from .twins import protocols, statements
from .twins.primitives import ABSENT, advance
from .versions import VERSION

ITERATOR_SLOTS = 2 if VERSION >= (3, 15) else 1
"""The places that an iterator takes on the stack. CPython may keep an index in the second, which we leave unused."""

Instruction = tuple[str, Any]

_TWIN_FOLDER = os.path.dirname(protocols.__file__) + os.sep
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_CACHED_PROGRAMS = 20_000
_JUMPS = ("JUMP", "BRANCH", "EXIT_LOOP")
_READS_SLOT = ("LOAD", "TAKE", "DELETE", "MAKE_CELL", "LOAD_CELL", "STORE_CELL", "DELETE_CELL")
_READS_FRAME = frozenset({"locals", "vars", "dir", "eval", "exec", "super", "_getframe", "currentframe"})
_ARITHMETIC = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split()
_BINARY = [getattr(operator, f"__{prefix}{name}__") for prefix in ("", "i") for name in _ARITHMETIC]
_BINARY.append(operator.getitem)  # from Python 3.14
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_CONVERSIONS = (None, str, repr, ascii)
_IGNORED = frozenset(
    "NOP NOT_TAKEN RESUME PRECALL COPY_FREE_VARS EXTENDED_ARG INTRINSIC_STOPITERATION_ERROR CLEANUP_THROW".split()
)


def _apply(function: object, *depths: int, pops: int | None = None, extra: tuple[object, ...] = ()) -> Instruction:
    """Call `function` on the values at `depths` (1 is the top) and `extra`. Drop `pops` values; push the result."""
    return "APPLY", (function, tuple(-depth for depth in depths), len(depths) if pops is None else pops, extra)


_POP: Instruction = ("POP", None)
_TRUTH: Instruction = ("TRUTH", None)
_SPREAD: Instruction = ("SPREAD", None)
_NULL: Instruction = ("CONST", MISSING)
_NAMESPACE: Instruction = ("FRAME", "namespace")
_NEGATE: list[Instruction] = [("CONST", False), ("IS", True)]

_WITHOUT_ARGUMENT: dict[str, list[Instruction]] = {
    "POP_TOP": [_POP],
    "PUSH_NULL": [_NULL],
    "END_FOR": [_POP, _POP] if VERSION == (3, 12) else [_POP],
    "POP_ITER": [_POP] * ITERATOR_SLOTS,
    "END_SEND": [("SWAP", 2), _POP] * ITERATOR_SLOTS,
    "TO_BOOL": [_TRUTH],
    "UNARY_NOT": [_TRUTH, *_NEGATE],
    "UNARY_POSITIVE": [_apply(operator.pos, 1)],
    "UNARY_NEGATIVE": [_apply(operator.neg, 1)],
    "UNARY_INVERT": [_apply(operator.invert, 1)],
    "BINARY_SUBSCR": [_apply(operator.getitem, 2, 1)],
    "BINARY_SLICE": [("BUILD", (slice, 2)), _apply(operator.getitem, 2, 1)],
    "STORE_SUBSCR": [_apply(operator.setitem, 2, 1, 3), _POP],
    "STORE_SLICE": [("BUILD", (slice, 2)), _apply(operator.setitem, 2, 1, 3), _POP],
    "DELETE_SUBSCR": [_apply(operator.delitem, 2, 1), _POP],
    "GET_LEN": [_apply(len, 1, pops=0)],
    "GET_ITER": [_apply(iter, 1), *[("CONST", None)] * (ITERATOR_SLOTS - 1)],
    "GET_YIELD_FROM_ITER": [_apply(iter, 1)],
    "GET_AITER": [_apply(aiter, 1)],
    "LIST_TO_TUPLE": [_apply(tuple, 1)],
    "MATCH_MAPPING": [_apply(statements.has_flag, 1, pops=0, extra=(1 << 6,))],
    "MATCH_SEQUENCE": [_apply(statements.has_flag, 1, pops=0, extra=(1 << 5,))],
    "MATCH_KEYS": [_apply(statements.match_keys, 2, 1, pops=0)],
    "PUSH_EXC_INFO": [("ENTER_HANDLER", None)],
    "POP_EXCEPT": [("LEAVE_HANDLER", None)],
    "RERAISE": [("RERAISE", None)],
    "CHECK_EXC_MATCH": [_apply(statements.exception_matches, 2, 1, pops=1)],
    "CHECK_EG_MATCH": [_apply(statements.split_group, 2, 1), _SPREAD, ("HANDLE_MATCH", None)],
    "PREP_RERAISE_STAR": [_apply(statements.regroup, 2, 1)],
    "BEFORE_WITH": [_apply(statements.context_methods, 1), _SPREAD, _NULL, ("CALL", (0, ()))],
    "WITH_EXCEPT_START": [_apply(statements.exit_context, 5 if VERSION >= (3, 14) else 4, 1, pops=0)],
    "LOAD_BUILD_CLASS": [("LOAD_GLOBAL", "__build_class__")],
    "LOAD_ASSERTION_ERROR": [("CONST", AssertionError)],
    "LOAD_LOCALS": [_NAMESPACE],
    "SETUP_ANNOTATIONS": [_NAMESPACE, _apply(statements.set_up_annotations, 1), _POP],
    "RETURN_GENERATOR": [("START_GENERATOR", None)],
    "RETURN_VALUE": [("RETURN", None)],
    "FORMAT_SIMPLE": [_apply(format, 1)],
    "FORMAT_WITH_SPEC": [_apply(format, 2, 1)],
    "TYPEALIAS": [("FRAME", "globals"), _apply(statements.type_alias, 2, 1)],
}
_WITH_SLOT = {
    "LOAD_FAST": "LOAD",
    "LOAD_FAST_CHECK": "LOAD",
    "LOAD_CLOSURE": "LOAD",
    "LOAD_FAST_AND_CLEAR": "TAKE",
    "STORE_FAST": "STORE",
    "DELETE_FAST": "DELETE",
    "MAKE_CELL": "MAKE_CELL",
    "LOAD_DEREF": "LOAD_CELL",
    "STORE_DEREF": "STORE_CELL",
    "DELETE_DEREF": "DELETE_CELL",
    "COPY": "COPY",
    "SWAP": "SWAP",
}
_BUILDERS = {"BUILD_TUPLE": tuple, "BUILD_LIST": list, "BUILD_SET": set, "BUILD_SLICE": slice, "BUILD_STRING": str}
_ACCUMULATORS = {
    "LIST_APPEND": list.append,
    "SET_ADD": set.add,
    "SET_UPDATE": set.update,
    "LIST_EXTEND": statements.extend_starred,
    "DICT_UPDATE": statements.update_starred,
}


class _UnknownOpcode(Exception):
    pass


class DecodedCode:
    """The instructions of one code object. It is not `runnable` if it is asynchronous or has an unknown opcode."""

    def __init__(self, code: types.CodeType) -> None:
        self.code = code
        self.is_twin = code.co_filename.startswith(_TWIN_FOLDER)
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.slot_names = (*code.co_varnames, *cells, *code.co_freevars)
        self.first_free = len(self.slot_names) - len(code.co_freevars)
        self.instructions: list[Instruction] = []
        self.offsets: list[int] = []
        self.handlers: dict[int, tuple[int, int, bool]] = {}
        self.runnable = not code.co_flags & _ASYNCHRONOUS
        if self.runnable:
            try:
                _Decoder(self).decode()
            except _UnknownOpcode:
                self.runnable = False

    @cached_property
    def twin_globals(self) -> dict[str, object]:
        module = os.path.splitext(os.path.basename(self.code.co_filename))[0]
        return vars(sys.modules[f"{__package__}.twins.{module}"])

    @cached_property
    def _positions(self) -> list[tuple[int | None, ...]]:
        return list(self.code.co_positions())

    def position(self, pc: int) -> tuple[Any, ...]:
        """Line, end line, column and end column. An instruction without a line takes the nearest earlier one."""
        for unit in range(self.offsets[pc] // 2, -1, -1):
            if self._positions[unit][0] is not None:
                return self._positions[unit]
        return self.code.co_firstlineno, None, None, None

    @cached_property
    def live_slots(self) -> list[int]:
        """For each instruction, a bit mask of the slots that may still be read."""
        count = len(self.instructions)
        if not _READS_FRAME.isdisjoint(self.code.co_names):
            return [-1] * (count + 1)
        live = [0] * (count + 1)
        changed = True
        while changed:
            changed = False
            for pc in reversed(range(count)):
                name, argument = self.instructions[pc]
                mask = 0 if name in ("JUMP", "RETURN", "RAISE", "RERAISE") else live[pc + 1]
                if name in _JUMPS:
                    mask |= live[argument[0]]
                elif name == "STORE":
                    mask &= ~(1 << argument)
                elif name in _READS_SLOT:
                    mask |= 1 << argument
                if pc in self.handlers:
                    mask |= live[self.handlers[pc][0]]
                changed |= mask != live[pc]
                live[pc] = mask
        return live


_programs: dict[int, DecodedCode] = {}


def program_of(code: types.CodeType) -> DecodedCode:
    # Keyed by identity, as code objects from different files can be equal.
    program = _programs.get(id(code))
    if program is None:
        if len(_programs) >= _CACHED_PROGRAMS:
            _programs.clear()
        program = _programs[id(code)] = DecodedCode(code)
    return program


class _Decoder:
    def __init__(self, program: DecodedCode) -> None:
        self.program = program
        self.code = program.code
        self.out = program.instructions
        self.keyword_names: tuple[str, ...] = ()
        self.last_send: int | None = None

    def decode(self) -> None:
        raw = self.code.co_code
        starts = [offset for offset in range(0, len(raw), 2) if raw[offset]]  # opcode 0 is an inline cache
        index_at = {}
        extension = 0
        for offset, following in zip(starts, [*starts[1:], len(raw)]):
            name, argument = dis.opname[raw[offset]], raw[offset + 1] | extension
            extension = argument << 8 if name == "EXTENDED_ARG" else 0
            if name.startswith("CALL_INTRINSIC"):
                name = getattr(dis, f"_intrinsic_{name[-1]}_descs")[argument]
            if name == "CALL_KW":  # its names are the constant just before it
                self.keyword_names = self.out.pop()[1]
                self.program.offsets.pop()
            index_at[offset] = len(self.out)
            if name not in _IGNORED:
                lowered = self.lower(name.removeprefix("INTRINSIC_").replace("_BORROW", ""), argument, following)
                self.out += lowered
                self.program.offsets += [offset] * len(lowered)
        index_at[len(raw)] = len(self.out)
        for pc, (name, operands) in enumerate(self.out):
            if name in _JUMPS:
                self.out[pc] = name, (index_at[operands[0]], *operands[1:])
        for entry in dis.Bytecode(self.code).exception_entries if self.code.co_exceptiontable else ():  # type: ignore[attr-defined]
            handler = index_at[entry.target], entry.depth, entry.lasti
            self.program.handlers.update(dict.fromkeys(range(index_at[entry.start], index_at[entry.end]), handler))

    def lower(self, opcode: str, argument: int, following: int) -> list[Instruction]:
        if opcode in _WITH_SLOT:
            return [(_WITH_SLOT[opcode], argument)]
        if opcode in _WITHOUT_ARGUMENT:
            return _WITHOUT_ARGUMENT[opcode]
        if opcode in _BUILDERS:
            return [("BUILD", (_BUILDERS[opcode], argument))]
        if opcode in _ACCUMULATORS:
            return [_apply(_ACCUMULATORS[opcode], argument + 1, 1, pops=1), _POP]
        if "JUMP" in opcode or opcode in ("FOR_ITER", "SEND"):
            target = following + 2 * (-argument if "BACKWARD" in opcode else argument)
            return self.lower_jump(opcode, target, following)
        if dis.opmap.get(opcode) in dis.hasname:
            return self.lower_named(opcode, argument, following)
        return self.lower_other(opcode, argument, following)

    def lower_jump(self, opcode: str, target: int, following: int) -> list[Instruction]:
        if opcode == "FOR_ITER":
            return [_apply(advance, ITERATOR_SLOTS, pops=0), ("EXIT_LOOP", (target, 2 if VERSION == (3, 11) else 0))]
        if opcode == "SEND":
            self.last_send = len(self.out)
            send = _apply(statements.delegate, ITERATOR_SLOTS + 1, 1, pops=1)
            step = [send, _SPREAD, ("BRANCH", (following, True, False))]
            return [*step, *(_WITHOUT_ARGUMENT["END_SEND"] if VERSION == (3, 11) else []), ("JUMP", (target,))]
        if opcode.endswith("NONE"):
            return [("BRANCH", (target, None, "NOT" not in opcode))]
        if "_IF_" not in opcode:
            return [("JUMP", (target,))]
        branch = "BRANCH", (target, True, "TRUE" in opcode)
        if opcode.endswith("OR_POP"):
            return [("COPY", 1), _TRUTH, branch, _POP]
        return [branch] if VERSION >= (3, 13) else [_TRUTH, branch]

    def lower_named(self, opcode: str, argument: int, following: int) -> list[Instruction]:
        names = self.code.co_names
        if opcode == "LOAD_GLOBAL":
            name = names[argument >> 1]
            load: Instruction = ("LOAD_GLOBAL", name)
            if self.program.is_twin:
                load = "CONST", self.program.twin_globals.get(name, getattr(builtins, name, MISSING))
            return [_NULL, load] if argument & 1 else [load]
        if opcode == "LOAD_SUPER_ATTR":
            make = [("CALL", (1, ()))] if argument & 2 else [_POP, _POP, _NULL, ("CALL", (0, ()))]
            return [*make, ("METHOD" if argument & 1 else "ATTRIBUTE", names[argument >> 2])]
        if opcode == "LOAD_ATTR" and VERSION >= (3, 12):
            return [("METHOD" if argument & 1 else "ATTRIBUTE", names[argument >> 1])]
        if opcode == "IMPORT_NAME" and VERSION >= (3, 15):
            if argument & 1:  # `lazy import`, which only a module's own code may have
                raise _UnknownOpcode(opcode)
            argument >>= 2
        name = names[argument]
        match opcode:
            case "LOAD_ATTR":
                return [("ATTRIBUTE", name)]
            case "LOAD_METHOD":
                return [("METHOD", name)]
            case "STORE_ATTR":
                return [("CONST", name), _apply(setattr, 2, 1, 3), _POP]
            case "DELETE_ATTR":
                return [_apply(delattr, 1, extra=(name,)), _POP]
            case "STORE_GLOBAL" | "DELETE_GLOBAL":
                return [(opcode, name)]
            case "LOAD_NAME":
                return [_NAMESPACE, *_from_namespace(name, ("LOAD_GLOBAL", name), following)]
            case "LOAD_FROM_DICT_OR_GLOBALS":
                return _from_namespace(name, ("LOAD_GLOBAL", name), following)
            case "STORE_NAME":
                return [_NAMESPACE, ("CONST", name), *_WITHOUT_ARGUMENT["STORE_SUBSCR"]]
            case "DELETE_NAME":
                return [_NAMESPACE, _apply(statements.delete_name, 1, extra=(name,)), _POP]
            case "IMPORT_NAME":
                load_arguments = [("LOAD_GLOBAL", "__import__"), ("FRAME", "globals"), _NAMESPACE]
                return [*load_arguments, _apply(statements.import_name, 3, 2, 1, 4, 5, extra=(name,))]
            case "IMPORT_FROM":
                return [_apply(statements.import_from, 1, pops=0, extra=(name,))]
        raise _UnknownOpcode(opcode)

    def lower_other(self, opcode: str, argument: int, following: int) -> list[Instruction]:
        match opcode:
            case "LOAD_CONST":
                return [("CONST", self.code.co_consts[argument])]
            case "LOAD_SMALL_INT":
                return [("CONST", argument)]
            case "LOAD_COMMON_CONSTANT":
                return [("CONST", vars(dis)["_common_constants"][argument])]
            case "LOAD_SPECIAL" if argument < 2:  # The others are those of `async with`.
                return [_apply(statements.context_method, 1, extra=(("__enter__", "__exit__")[argument],)), _NULL]
            case "RETURN_CONST":
                return [("CONST", self.code.co_consts[argument]), ("RETURN", None)]
            case "KW_NAMES":
                self.keyword_names = self.code.co_consts[argument]
                return []
            case "CALL" | "CALL_KW":
                names, self.keyword_names = self.keyword_names, ()
                return [("CALL", (argument, names))]
            case "CALL_FUNCTION_EX":
                return [*([] if VERSION >= (3, 14) or argument & 1 else [_NULL]), ("CALL_STARRED", None)]
            case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
                first, second, _ = opcode.split("_FAST")
                return [(first, argument >> 4), (second[1:], argument & 15)]
            case "BINARY_OP":
                return [_apply(_BINARY[argument], 2, 1)]
            case "COMPARE_OP":
                compare = _apply(_COMPARISONS[argument >> {11: 0, 12: 4}.get(VERSION[1], 5)], 2, 1)
                return [compare, _TRUTH] if VERSION >= (3, 13) and argument & 16 else [compare]
            case "IS_OP":
                return [("IS", not argument)]
            case "CONTAINS_OP":
                return [_apply(operator.contains, 1, 2), *(_NEGATE if argument else [])]
            case "BUILD_MAP":
                return [("BUILD", (dict, 2 * argument))]
            case "BUILD_CONST_KEY_MAP":
                return [("BUILD", (zip, argument + 1))]
            case "MAP_ADD":
                return [_apply(dict.__setitem__, argument + 2, 2, 1, pops=2), _POP]
            case "DICT_MERGE":
                callee = argument + (4 if VERSION >= (3, 13) else 3)
                return [_apply(statements.merge_keywords, argument + 1, 1, callee, pops=1), _POP]
            case "UNPACK_SEQUENCE":
                return [_apply(statements.unpack, 1, extra=(argument,)), _SPREAD]
            case "UNPACK_EX":
                return [_apply(statements.unpack_starred, 1, extra=(argument & 255, argument >> 8)), _SPREAD]
            case "CONVERT_VALUE":
                return [_apply(_CONVERSIONS[argument], 1)]
            case "FORMAT_VALUE":
                convert = [_apply(_CONVERSIONS[argument & 3], 1)] if argument & 3 else []
                if not argument & 4:
                    return [*convert, _apply(format, 1)]
                return [*([("SWAP", 2), *convert, ("SWAP", 2)] if convert else []), _apply(format, 2, 1)]
            case "MAKE_FUNCTION":
                return [("MAKE_FUNCTION", 0 if VERSION >= (3, 13) else argument)]
            case "SET_FUNCTION_ATTRIBUTE" if self.out[-1][0] == "MAKE_FUNCTION":
                self.out[-1] = "MAKE_FUNCTION", self.out[-1][1] | argument
                return []
            case "MATCH_CLASS":
                return [_apply(statements.match_class, 3, 2, 1, extra=(argument,))]
            case "YIELD_VALUE":
                send, self.last_send = self.last_send, None
                return [("YIELD", send)]
            case "RAISE_VARARGS":
                error, cause = _apply(statements.as_exception, 1), _apply(statements.as_cause, 1)
                prepare: list[list[Instruction]] = [[], [error], [("SWAP", 2), error, ("SWAP", 2), cause]]
                return [*prepare[argument], ("RAISE", argument)]
            case "LOAD_CLASSDEREF" | "LOAD_FROM_DICT_OR_DEREF":
                load = _from_namespace(self.program.slot_names[argument], ("LOAD_CELL", argument), following)
                return [_NAMESPACE, *load] if opcode == "LOAD_CLASSDEREF" else load
        raise _UnknownOpcode(opcode)


def _from_namespace(name: str, otherwise: Instruction, following: int) -> list[Instruction]:
    look_up = _apply(statements.look_up_name, 1, extra=(name,))
    return [look_up, ("COPY", 1), ("BRANCH", (following, ABSENT, False)), _POP, otherwise]
