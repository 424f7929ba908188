"""Reads what an object file expects of the process, which may include helpers that LLVM decided to call."""

import struct

_ELF, _MACH_O = b"\x7fELF\x02\x01", b"\xcf\xfa\xed\xfe"  # both of 64 bits, and little-endian
_SYMBOL_TABLE = 2  # the type of a section of ELF, and of a load command of Mach-O
_UNDEFINED_EXTERNAL = 1


def undefined_symbols(code: bytes) -> list[str]:
    """The names that the object uses and does not define, as C spells them."""
    if not code.startswith((_ELF, _MACH_O)):
        raise ValueError("object code must be in ELF or Mach-O format")
    return _of_elf(code) if code.startswith(_ELF) else _of_mach_o(code)


def _text(code: bytes, first: int) -> str:
    return code[first : code.index(0, first)].decode()


def _of_mach_o(code: bytes) -> list[str]:
    place = 32
    for _ in range(*struct.unpack_from("<I", code, 16)):
        kind, length = struct.unpack_from("<II", code, place)
        if kind == _SYMBOL_TABLE:
            first, count, strings = struct.unpack_from("<III", code, place + 8)
            symbols = struct.iter_unpack("<IB11x", code[first : first + 16 * count])
            return [_text(code, strings + name)[1:] for name, flags in symbols if flags == _UNDEFINED_EXTERNAL]
        place += length
    return []


def _of_elf(code: bytes) -> list[str]:
    start, size, count = struct.unpack_from("<Q10xHH", code, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + number * size) for number in range(count)]
    names = []
    for kind, offset, length, link in sections:
        if kind == _SYMBOL_TABLE:
            for name, section in struct.iter_unpack("<I2xH16x", code[offset : offset + length]):
                if name and not section:
                    names.append(_text(code, sections[link][1] + name))
    return [name for name in names if name != "_GLOBAL_OFFSET_TABLE_"]
