"""A request: one kernel that a job asked TileLang for, with all that its key depends on."""

import contextlib
import re
import shlex
import zlib
from typing import Any

import msgspec

from tlpool.core import decoding
from tlpool.core.build_context import BuildContext
from tlpool.results import Param

PARAMS_SHOWN = 3
MAX_TIR_BYTES = 128 << 20  # in either form

_ENTRY = re.compile(r"\w[\w.-]{0,254}/\w[\w.-]{0,254}/kernels/([0-9a-f]{64})", re.ASCII)
_BEST_RATIO = 1032  # deflate's


class Usage(msgspec.Struct, frozen=True):
    """What a launch needs, where known. With several device functions, the most that any needs."""

    registers: int | None = None  # per thread
    shared_memory: int | None = None  # bytes per block, static and dynamic
    spills: int | None = None  # bytes stored
    threads: int | None = None  # per block

    def with_launch(self, launch: "Usage") -> "Usage":
        """What a compiler reported, with the launch's threads and dynamic shared memory."""
        static, dynamic = self.shared_memory, launch.shared_memory
        shared = None if static is None or dynamic is None else static + dynamic
        return msgspec.structs.replace(self, shared_memory=shared, threads=launch.threads)


class Request(msgspec.Struct, frozen=True):
    key: str
    entry: str  # the entry's folder, relative to a cache root
    name: str
    params: tuple[Param, ...]
    tir: bytes  # TVM's JSON, deflated
    target: str
    target_host: str | None
    backend: str
    out_idx: Any
    pass_configs: dict[str, Any] | None
    compile_flags: list[str] | str | None
    extra_args: tuple[str, ...]  # the repr of each further argument to TileLang's `cached`
    toolchain: dict[str, str]
    callbacks: tuple[str, ...]  # the user's, which change the binary and not the key
    script: bytes = b""  # the TIR as TileLang prints it for the key, deflated; only for explaining a miss
    aliases: tuple[str, ...] = ()  # other keys that the same call can have, which get a copy of the entry
    context: BuildContext = BuildContext()

    @property
    def alias_entries(self) -> list[str]:
        return [self.entry.removesuffix(self.key) + alias for alias in self.aliases]

    @property
    def arch(self) -> str:
        """The target in a word: its architecture, or else its kind."""
        found = re.search(r'"(?:arch|mcpu)": ?"(.+?)"', self.target) or re.search(
            r'"kind": ?"(.+?)"', self.target
        )
        return found[1] if found else self.target

    @property
    def kind(self) -> str:
        """TileLang's name for the target's kind."""
        found = re.search(r'"kind": ?"(.+?)"', re.sub(r'"host": ?{[^}]*}?', "", self.target))
        return found[1] if found else self.target

    @property
    def is_poolable(self) -> bool:
        """Whether the worker can run the compilers in place of TileLang."""
        return (
            self.backend == "tvm_ffi"
            and self.arch.startswith("sm_")
            and self.toolchain.keys() <= {"nvcc"}  # a release that names none has no other
            and "cuda.kernels_output_dir" not in (self.pass_configs or {})
            and not any(name.endswith("_compile") for name in self.callbacks)
        )

    @property
    def flags(self) -> list[str]:
        """The user's compiler flags, word by word."""
        given = (self.compile_flags, (self.pass_configs or {}).get("tl.device_compile_flags"))
        lists = (flags if isinstance(flags, list | tuple) else [flags] for flags in given if flags)
        return [word for flags in lists for flag in flags for word in split(str(flag))]

    def __str__(self) -> str:
        return f"{signature(self.name, self.params)} {self.key[:12]}"

    def holds(self, path: str) -> bool:
        """Whether a file path is part of the key."""
        tir = ""
        with contextlib.suppress(zlib.error, ValueError):  # its build says that it is damaged
            tir = zlib.decompress(self.tir).decode().replace("\\/", "/")  # TVM's JSON escapes slashes
        return path in f"{tir}{self.compile_flags}{self.pass_configs}"

    @property
    def tilelang(self) -> str:
        """The version whose cache it is for, as that names its folder."""
        return self.entry.partition("/")[0]

    def flaw(self) -> str | None:
        """Of one that was read from a file or a socket: what it has that no real one does, as a predicate."""
        for key, entry in zip((self.key, *self.aliases), (self.entry, *self.alias_entries), strict=True):
            if not (found := _ENTRY.fullmatch(entry)) or found[1] != key:
                return f"names {entry[:200]!r}, which is not its cache entry"
        if not decoding.are_paths(self.context.headers):
            return "names a header that no file can be"
        if not decoding.is_json([self.out_idx, self.pass_configs]):
            return "holds options that TileLang cannot have been given"
        if any(_inflates_past(each, MAX_TIR_BYTES) for each in (self.tir, self.script)):
            return f"holds more than the limit of {MAX_TIR_BYTES >> 20} MiB of TIR"
        return None


def _inflates_past(data: bytes, limit: int) -> bool:
    inflater, size = zlib.decompressobj(), 0
    with contextlib.suppress(zlib.error):
        for at in range(0, len(data), 4096) if len(data) * _BEST_RATIO > limit else ():
            if (size := size + len(inflater.decompress(data[at : at + 4096]))) > limit or inflater.eof:
                break
    return size > limit


def signature(name: str, params: tuple[Param, ...]) -> str:
    words = [f"{p.dtype}[{', '.join(map(str, p.shape))}]" if p.shape else p.dtype for p in params]
    return f"{name}({', '.join(words[:PARAMS_SHOWN] + ['...'] * (len(words) > PARAMS_SHOWN))})"


def split(flags: str) -> list[str]:
    """Into words, as TileLang does."""
    with contextlib.suppress(ValueError):  # TileLang will complain of the quotes
        return shlex.split(flags)
    return flags.split()
