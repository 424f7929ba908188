"""Reads what an object file expects of the process, which may include helpers that LLVM decided to call."""

import struct

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_SYMBOL_TABLE = 2


def undefined_symbols(code: bytes) -> list[str]:
    """The names that the object uses and does not define. For an object that is not ELF, none."""
    if not code.startswith(_MAGIC):
        return []
    start, size, count = struct.unpack_from("<Q10xHH", code, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + number * size) for number in range(count)]
    names = []
    for kind, offset, length, link in sections:
        if kind == _SYMBOL_TABLE:
            for name, section in struct.iter_unpack("<I2xH16x", code[offset : offset + length]):
                if name and not section:
                    first = sections[link][1] + name
                    names.append(code[first : code.index(0, first)].decode())
    return [name for name in names if name != "_GLOBAL_OFFSET_TABLE_"]
