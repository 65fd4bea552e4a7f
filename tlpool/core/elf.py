"""Telling a whole binary from one that was cut short."""

import struct

_MAGIC = b"\x7fELF"
_TABLES = struct.Struct("<32xQQ6xHHHH2x")  # offsets of the two tables, then their row sizes and counts


def is_cut_short(data: bytes) -> bool:
    """Whether a compiler's output is empty, or only the start of an ELF file."""
    return _MAGIC.startswith(data[:4]) and not is_whole(data)


def is_whole(data: bytes) -> bool:
    if len(data) < _TABLES.size or not data.startswith(_MAGIC):
        return False
    tables = _TABLES.unpack_from(data)
    segments, sections, segment_size, segment_count, section_size, section_count = tables
    end: int = max(segments + segment_size * segment_count, sections + section_size * section_count)
    return end <= len(data)
