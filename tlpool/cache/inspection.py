"""What an entry says of itself. Stock TileLang keeps no record of a request, so this reads its output."""

import contextlib
import hashlib
import re
from collections.abc import Iterator

import msgspec

from tlpool.core import build_context, request
from tlpool.core.messages import Entry
from tlpool.results import Param

MARK_FILE = "tlpool.json"  # in a tuning result, where TileLang ignores it
MARK_VERSION = 1
_FUNCTIONS = (
    re.compile(rb"__global__ void (?:__\w+__\([^)]*\) )*(\w+)\("),  # CUDA and HIP
    re.compile(rb"@cute\.kernel\s+def (\w+)\("),
    re.compile(rb"^(?:TVM_DLL )?(?:int32_t|void) (\w+)\(", re.MULTILINE),  # the CPU
)
_DEVICE_MAGICS = (b"\x7fELF", b"\x50\xed\x55\xba")  # a cubin, a fat binary


class WinnerMark(msgspec.Struct, frozen=True):
    """Which card and job a tuning result is for, since TileLang's key does not say."""

    version: int
    model: str
    key: str
    job: str = ""  # as text. Early marks lack this and the next
    identity: str = ""
    tried: int = 0  # how many configs, if that was only a part of the space


class _Versioned(msgspec.Struct):
    version: int


def tells(file_name: str) -> bool:
    """Whether a name, an architecture or a mark is ever read from this file."""
    return file_name.endswith((".so", ".cubin")) or file_name.startswith(
        ("device_kernel.", "params.j", "tlpool.")
    )


def signature(entry: Entry) -> str:
    """The name, and the first parameters unless they are pickled."""
    source = device_source(entry)
    found = next(filter(None, (function.search(source) for function in _FUNCTIONS)), None)
    name = found[1].decode().removesuffix("_kernel") if found else "?"
    try:
        return request.signature(name, tuple(_params(entry.files["params.json"])))
    except (ValueError, msgspec.DecodeError, LookupError, TypeError, RecursionError):
        return name


def gpu(entry: Entry) -> str:
    """The architectures that the device code names, else as much as the source tells."""
    for marker, prefix in ((b"-arch sm_", "sm_"), (b".target sm_", "sm_"), (b"amdhsa--gfx", "gfx")):
        if found := set(_after(marker, rb"[0-9]+[a-z0-9]?", entry)):
            return "+".join(prefix + number for number in sorted(found))
    source = device_source(entry)
    if b"tl_templates/hip" in source:
        return "hip"
    return "cuda" if b"__global__" in source or b"cutlass" in source else "cpu" if source else "?"


def nvcc(entry: Entry) -> str | None:
    if "kernel.py" in entry.files:  # NVRTC and CuTeDSL sign a cubin in the same words
        return None
    return next(_after(b"Cuda compilation tools, release ", rb"[\d.]+, V([\d.]+)", entry), None)


def context(entry: Entry) -> build_context.BuildContext:
    if build_context.FILE in entry.files:
        return build_context.decode(entry.files[build_context.FILE])
    return build_context.BuildContext(nvcc=nvcc(entry))


def with_context(entry: Entry, built: build_context.BuildContext) -> Entry:
    """With a plain context, the entry stays just as TileLang would have written it."""
    if built.is_plain and built.nvcc in (None, nvcc(entry)):
        return entry
    return Entry(entry.path, {**entry.files, build_context.FILE: built.encode()})


def glibc(entry: Entry) -> tuple[int, ...]:
    """The oldest that its libraries load with."""
    versions = _after(b"\0GLIBC_", rb"\d{1,3}(?:\.\d{1,3})+", entry)
    return max((tuple(map(int, version.split("."))) for version in versions), default=())


def symbol_versions(entry: Entry) -> frozenset[str]:
    """Those of the C and C++ runtimes that its libraries name, such as GLIBCXX_3.4.21."""
    ending = rb"(?:XX)?_(?:\d{1,3}(?:\.\d{1,3})+|ABI_\w{1,20})(?=\0)"
    starts = ("GLIBC", "CXXABI", "GCC")
    return frozenset(start + end for start in starts for end in _after(start.encode(), ending, entry))


def tuned_by_tlpool(entry: Entry) -> WinnerMark | None:
    """A newer mark counts as another card's, so that its result is neither replaced nor taken for a type."""
    with contextlib.suppress(KeyError, ValueError, msgspec.DecodeError, RecursionError):
        if (version := msgspec.json.decode(entry.files[MARK_FILE], type=_Versioned).version) > MARK_VERSION:
            return WinnerMark(version, f"an unknown card (format {version} needs a newer tlpool)", "")
        return msgspec.json.decode(entry.files[MARK_FILE], type=WinnerMark)
    return None


def device_source(entry: Entry) -> bytes:
    return next((data for name, data in entry.files.items() if name.startswith("device_kernel.")), b"")


def source_digest(entry: Entry) -> bytes:
    return hashlib.sha256(device_source(entry)).digest()


def device_binaries(entry: Entry) -> set[bytes]:
    """Digests of the device code in an entry: its own files, and what TVM embeds after a length."""
    found = set()
    for name, data in entry.files.items():
        if not name.endswith(".so"):
            if data.startswith(_DEVICE_MAGICS):
                found.add(hashlib.sha256(data).digest())
            continue
        for magic in _DEVICE_MAGICS:
            if (at := data.find(magic, 8)) > 0:
                size = int.from_bytes(data[at - 8 : at], "little")
                found.add(hashlib.sha256(data[at : at + size]).digest())
    return found


def _after(marker: bytes, pattern: bytes, entry: Entry) -> Iterator[str]:
    """What follows each marker in the compiled files. `find` is many times as fast as a regex's search."""
    for name, data in entry.files.items():
        at = 0
        while name.endswith((".so", ".cubin")) and (at := data.find(marker, at)) >= 0:
            at += len(marker)
            if found := re.match(pattern, data[at : at + 40]):
                yield found[found.lastindex or 0].decode()


def _params(text: bytes) -> Iterator[Param]:
    """TVM's JSON is a list of nodes that name each other by index."""
    document = msgspec.json.decode(text)
    nodes = document["nodes"]
    for index in nodes[document["root_index"]]["data"][: request.PARAMS_SHOWN + 1]:
        pairs = nodes[index]["data"]
        fields = {nodes[key]["data"]: nodes[at]["data"] for key, at in zip(*[iter(pairs)] * 2, strict=True)}
        sizes = (nodes[at]["data"] for at in fields["shape"])
        yield Param(str(fields["dtype"]), tuple(size if isinstance(size, int) else "?" for size in sizes))
