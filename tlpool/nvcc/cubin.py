"""What a cubin says of itself, for kernels whose compiler tlpool did not hear."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from tlpool.core.request import Usage

_START = re.compile(rb"\x7fELF.{14}\xbe\x00", re.DOTALL)  # an ELF file whose machine is CUDA
_TABLE = struct.Struct("<40xQ10xHHH")  # the section table's offset, row size, rows, and row of names
_ROW = struct.Struct("<I20xQQ")
_REGISTERS = re.compile(rb"\x04\x2f\x08\x00.{4}(.{4})", re.DOTALL)  # a function's record in .nv.info
_RESERVED_SHARED = 1024  # from sm_90 on, the driver's own share is counted in a function's section


class _Section(NamedTuple):
    name: bytes
    size: int
    data: bytes


def usage(holder: bytes) -> Usage:
    """Registers and static shared memory of the first cubin in these bytes, if there is one."""
    try:
        sections = {section.name: section for section in _sections(holder)}
        counts = _REGISTERS.findall(sections[b".nv.info"].data)
        registers = max(int.from_bytes(count, "little") for count in counts)
    except (struct.error, LookupError, ValueError):
        return Usage()
    reserved = _RESERVED_SHARED * (sections.pop(b".nv.shared.reserved.0", None) is not None)
    shared = [each.size - reserved for name, each in sections.items() if name.startswith(b".nv.shared.")]
    return Usage(registers, max([0, *shared]))


def machine_code(cubin: bytes) -> tuple[bytes, ...]:
    """Each function's instructions, whatever its name."""
    return tuple(section.data for section in _sections(cubin) if section.name.startswith(b".text."))


def _sections(holder: bytes) -> Iterator[_Section]:
    if not (found := _START.search(holder)):
        return
    elf = holder[found.start() :]
    table, row_size, count, names_row = _TABLE.unpack_from(elf)
    rows = [_ROW.unpack_from(elf, table + row * row_size) for row in range(count)]
    for name, offset, size in rows:
        start = rows[names_row][1] + name
        yield _Section(elf[start : elf.index(b"\0", start)], size, elf[offset : offset + size])
