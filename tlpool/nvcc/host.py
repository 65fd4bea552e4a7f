"""The host step: TileLang's launch stub and the device binary, linked into one library.

Stock TileLang prints the binary as a C array and parses the C++ headers again for every stub. Here
the assembler includes the bytes, and the headers are precompiled once. The stubs of a sweep differ in
little but their sizes, so those are read from a table, and one object file serves all. It is linked with
blanks for the table and the binary, which are then filled in for each kernel.
"""

import re
import shutil
import struct
from pathlib import Path

import msgspec

PLACEHOLDER = b"\x7fELF tlpool's placeholder for a device binary"
_SYMBOL = "__tvm_ffi__library_bin"
_SIZE = struct.Struct("<Q")
_MATH = "#include <math.h>\n"  # half of a stub's compile time, and few stubs use it
_CONSTANTS = "tlpool_constants"
_ALIGNMENT = 32
_BLANKS = b"\x01tlpool: table and module follow".ljust(_ALIGNMENT, b"\0")
_MODULE_STEP = 16 << 10
# A string, comment or directive, which stays, or an `int` that is plainly a value. 0 may be a pointer.
_CONSTANT = re.compile(
    r"""("(?:[^"\\\n]|\\.)*+"|//[^\n]*|^#[^\n]*)|(== |\(int64_t\)|\(long long\)\()([1-9]\d{0,8})(?=[);])""",
    re.M,
)
_PRELUDE = re.compile(r"(?://[^\n]*\n)*((?:#define TVM_EXPORTS\n|#include [^\n]*\n)+)")


class HostBuild(msgspec.Struct, frozen=True):
    compiler: str
    flags: tuple[str, ...]
    stub: str
    blob: bytes  # TVM's packed device module, around the placeholder

    def prelude(self) -> str:
        """The includes that the stub starts with."""
        return found[1].replace(_MATH, "") if (found := _PRELUDE.match(self.stub)) else ""

    def precompile(self, header: Path) -> list[str]:
        header.write_text(self.prelude())
        flags = [flag for flag in self.flags if flag != "-shared"]
        return [self.compiler, *flags, "-x", "c++-header", str(header), "-o", f"{header}.gch"]

    def generalized(self) -> tuple[str, list[int]]:
        """The stub as it reads its constants from a table, and that table."""
        constants: list[int] = []

        def lifted(found: re.Match[str]) -> str:
            if found[1]:
                return found[1]
            constants.append(int(found[3]))
            return f"{found[2]}{_CONSTANTS}[{len(constants) - 1}]"

        declaration = f'extern "C" __attribute__((visibility("hidden"))) const int {_CONSTANTS}[];\n'
        return declaration + _CONSTANT.sub(lifted, self.stub.replace(_MATH, "\n")), constants

    def compile(self, text: str, header: Path, output: Path) -> list[str]:
        """A stub that needs what this leaves out fails to compile, and never compiles otherwise."""
        stub = output.with_name("lib0.c")
        stub.write_text(text, encoding="utf-8")
        fast = ["-include", str(header), "-pipe", "-fno-exceptions"]
        return [self.compiler, *self.flags, *fast, "-c", "-o", str(output), str(stub)]

    def link_blank(self, compiled: Path, table: int, room: int, output: Path) -> list[str]:
        """Of the generalized stub's object file, with that many zero bytes for its table and its module."""
        data = output.with_name("data.s")
        data.write_text(
            f".section .rodata\n.balign {_ALIGNMENT}\n.ascii {_quoted(_BLANKS)}\n"
            f".globl {_CONSTANTS}\n.hidden {_CONSTANTS}\n{_CONSTANTS}:\n.zero {table}\n"
            f'.globl {_SYMBOL}\n.type {_SYMBOL}, "object"\n{_SYMBOL}:\n.zero {room}\n'
            f'.size {_SYMBOL}, {room}\n.section .note.GNU-stack, "", "progbits"\n'
        )
        gold = ["-fuse-ld=gold", "-fno-use-linker-plugin"] if shutil.which("ld.gold") else []
        libraries = ["-nodefaultlibs", "-lc", "-lgcc"]  # libstdc++ is half of the link
        return [self.compiler, *self.flags, *gold, "-o", str(output), str(compiled), str(data), *libraries]

    def build_plainly(self, binary: bytes, output: Path) -> list[str]:
        """With TileLang's own flags. Writes the inputs beside `output`."""
        stub, directives = output.with_name("lib0.c"), self._embedding(binary, output)
        stub.write_text(f"{self.stub}\n__asm__({_quoted(directives.encode())});\n", encoding="utf-8")
        return [self.compiler, *self.flags, "-o", str(output), str(stub)]

    def _embedding(self, binary: bytes, output: Path) -> str:
        blob = output.with_name("devc.bin")
        blob.write_bytes(fill(self.blob, binary))
        return (
            f'.pushsection .rodata\n.balign 32\n.globl {_SYMBOL}\n.type {_SYMBOL}, "object"\n{_SYMBOL}:\n'
            f".incbin {_quoted(bytes(blob))}\n.size {_SYMBOL}, .-{_SYMBOL}\n.popsection\n"
        )


def table_of(constants: list[int]) -> bytes:
    return _padded(struct.pack(f"={len(constants)}i", *constants), _ALIGNMENT)


def module_of(blob: bytes, binary: bytes) -> bytes:
    """Padded, so that kernels of about one size fit one blank library. TVM reads no further than its size."""
    return _padded(fill(blob, binary), _MODULE_STEP)


def filled_in(blank: bytes, data: bytes) -> bytes:
    """A blank library with its table and its module."""
    before, after = blank.split(_BLANKS)
    if after[: len(data)] != bytes(len(data)):
        raise ValueError("the linker has moved the blanks")
    return b"".join([before, _BLANKS, data, after[len(data) :]])


def _padded(data: bytes, step: int) -> bytes:
    return data + bytes(-len(data) % step)


def blob_of(array_source: str) -> bytes:
    """The bytes of the C array that TVM prints."""
    values = array_source.partition(f"{_SYMBOL}[")[2].partition("= {")[2].partition("}")[0]
    return bytes.fromhex(values.replace("0x", "").replace(",", ""))


def fill(blob: bytes, binary: bytes) -> bytes:
    """Swap the placeholder for the binary, and correct the three sizes that enclose it."""
    inner = blob.index(_SIZE.pack(len(PLACEHOLDER)) + PLACEHOLDER)
    kind = _SIZE.pack(4) + b"cuda"
    module = blob.index(kind, 0, inner) + len(kind)
    filled = bytearray(blob.replace(PLACEHOLDER, binary, 1))
    for offset in (0, module, inner):
        (size,) = _SIZE.unpack_from(blob, offset)
        if not inner + _SIZE.size + len(PLACEHOLDER) <= offset + _SIZE.size + size <= len(blob):
            raise ValueError("TVM's packed module has an unknown layout")
        _SIZE.pack_into(filled, offset, size + len(binary) - len(PLACEHOLDER))
    return bytes(filled)


def _quoted(data: bytes) -> str:
    """A string literal that C and the assembler both read back as these bytes."""
    return (
        '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in data) + '"'
    )


def own_library(source: Path, output: Path) -> list[str]:
    """The command for one of tlpool's C++ files, which are built at each start."""
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-pipe", "-fno-exceptions"]
    return ["g++", *flags, "-o", str(output), str(source)]
