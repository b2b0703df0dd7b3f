"""Reads the symbol table of a 64-bit Mach-O file."""

import struct

_MAGIC, _ARM64, _SYMBOL_TABLE = 0xFEEDFACF, 0x0100000C, 2
_EXTERNAL, _KIND = 0x01, 0x0E


def symbols(contents):
    """The external names that it defines, and those that it imports, as C spells them."""
    magic, processor, _, _, commands = struct.unpack_from("<5I", contents)
    assert (magic, processor) == (_MAGIC, _ARM64)
    defined, imported, place = set(), set(), 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<2I", contents, place)
        if kind == _SYMBOL_TABLE:
            table, count, strings = struct.unpack_from("<3I", contents, place + 8)
            for start, flags, *_ in struct.iter_unpack("<IBBHQ", contents[table : table + 16 * count]):
                if flags & _EXTERNAL:
                    name = contents[strings + start + 1 : contents.index(b"\0", strings + start)].decode()
                    (defined if flags & _KIND else imported).add(name)
        place += size
    return defined, imported
