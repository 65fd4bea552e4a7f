"""The builds that are not pooled: TileLang runs its compiler in this process, which sees no GPU.

The `cython` and `nvrtc` adapters load what they have compiled, which needs the driver. Every file
that is cached exists by then, so they are stopped there.
"""

import contextlib
import functools
import os
import re
import subprocess
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tlpool.adapter import environment, toolchain, upstream
from tlpool.core import headers
from tlpool.core.header_copies import HeaderCopies
from tlpool.core.request import Request, Usage
from tlpool.nvcc import command


class Compiled(Exception):
    """Leaves TileLang where it would load or launch the kernel."""


class Compilers:
    """Runs TileLang's commands, and keeps what they say of errors and of resources."""

    def __init__(self, request: Request, scratch: Path, kept: Path | None = None) -> None:
        """With `kept`, all output is shown, and a source that would be in no file is left in that folder."""
        self._request, self._kept = request, kept
        self._scratch = scratch
        self._copies = HeaderCopies.given()
        self._printed = ""

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if self._request.kind == "hip" and not toolchain.has_hipcc():
            raise RuntimeError(
                f"Building for {self._request.arch} needs hipcc, and none was found. "
                "Install ROCm, or set ROCM_PATH to it."
            )
        tools = with_replaced(subprocess, run=self._run, Popen=self._popen)
        patches = {"libgen.subprocess": tools, "hipcc.subprocess": tools}
        patches["nvcc.subprocess"] = with_replaced(subprocess, Popen=self._popen)
        if self._request.backend == "cython" and self._request.kind != "c":
            patches |= {"CythonKernelAdapter.__init__": _until_compiled, "LibraryGenerator.load_lib": _stop}
        if self._request.backend == "nvrtc":
            patches |= {
                "NVRTCKernelAdapter.__init__": _until_compiled,
                "NVRTCLibraryGenerator.load_lib": _stop,
            }
        if self._request.backend == "nvrtc" or "tilelang.contrib.nvrtc" in sys.modules:
            nvrtc = upstream.get("nvrtc.nvrtc")
            patches["nvrtc.nvrtc"] = with_replaced(
                nvrtc,
                nvrtcCreateProgram=functools.partial(self._nvrtc_program, nvrtc),
                nvrtcCompileProgram=functools.partial(self._nvrtc, nvrtc),
            )
        for name, words in zip(headers.NVCC_FLAGS, environment.nvcc_flags(), strict=True):
            if self._copies and words:
                os.environ[name] = " ".join(self._copies.flags(words))
        with contextlib.ExitStack() as undo:
            for name, new in patches.items():
                undo.enter_context(upstream.patch(name, new))
            yield

    def usage(self, kernel: Any) -> Usage:
        """Registers, static shared memory and spills."""
        if remarks := list((upstream.get("_resource_usage", kernel) or {}).values()):  # hipcc's
            return Usage(
                max(each.n_regs for each in remarks),
                max(int(each.extra.get("LDS Size [bytes/block]", 0)) for each in remarks),
                max(each.n_spills for each in remarks) * 4,
            )
        return command.usage(self._printed)

    def _run(self, words: list[str], **_: Any) -> Any:
        words = self._on_this_node(words)
        if "-lcuda" in words:
            words[1:1] = [f"-L{_driver_stub(self._scratch)}", command.REPORT_USAGE]
        done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        self._hear(done.stdout, Path(words[0]).name, failed=done.returncode != 0)
        return done

    def _popen(self, words: list[str], **options: Any) -> Any:
        return subprocess.Popen(self._on_this_node(words), **options)

    def _nvrtc_program(self, nvrtc: Any, source: bytes, *rest: Any) -> Any:
        text = self._copies.source(source.decode()).encode() if self._copies else source
        if self._kept:
            (self._kept / "device_kernel.cu").write_bytes(text)
        return nvrtc.nvrtcCreateProgram(text, *rest)

    def _nvrtc(self, nvrtc: Any, program: Any, _: int, options: list[bytes]) -> Any:
        # A precompiled header serves only later kernels of this process, and is left in the working folder.
        words = [word for word in self._on_this_node(list(map(os.fsdecode, options))) if word != "-pch"]
        words.append(command.REPORT_USAGE)
        if nvrtc.nvrtcVersion()[1:] >= (12, 9):
            words.append("--no-cache")  # its cache starts the driver, and a hit in it reports no usage
        result = nvrtc.nvrtcCompileProgram(program, len(words), list(map(os.fsencode, words)))
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        self._hear(log.rstrip(b"\0"), "nvrtc", failed=result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS)
        return result

    def _hear(self, output: bytes, tool: str, failed: bool) -> None:
        """TileLang's own error would give the source and the command, and not the complaint."""
        self._printed = output.decode(errors="replace")
        if self._kept:
            print(self._printed, end="", file=sys.stderr)
        if failed:
            errors = command.errors(self._printed) or "failed with no message"
            raise RuntimeError(f"Compilation error: {tool}: {errors}")
        if environment.is_on("TILELANG_VERBOSE"):
            print(self._printed)

    def _on_this_node(self, words: Sequence[str]) -> list[str]:
        """With this node's copies of the headers, also in the source that TileLang has written."""
        if not self._copies:
            return list(words)
        scratch = os.path.dirname(self._copies.root)
        for file in (Path(word) for word in words if word.endswith((".cu", ".cpp", ".cc", ".c"))):
            if file.resolve().is_relative_to(os.path.realpath(scratch)) and file.is_file():
                file.write_text(self._copies.source(file.read_text()))
        return self._copies.flags(words)


def with_replaced(module: types.ModuleType, **replaced: Any) -> Any:
    return types.SimpleNamespace(**{**vars(module), **replaced})


def _stop(*_: Any) -> NoReturn:
    raise Compiled


def _until_compiled(construct: Callable[..., None], adapter: Any, /, *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(Compiled):
        construct(adapter, *args, **kwargs)
    vars(adapter).update(libpath=adapter.lib_generator.libpath, func=None)


def _driver_stub(scratch: Path) -> Path:
    """A folder with a libcuda.so to link against, which pip's toolkit and many images lack.

    It has the driver's names and no code. What is linked to it loads the real libcuda.so.1.
    """
    folder = scratch / "driver"
    folder.mkdir(parents=True, exist_ok=True)
    compiler = upstream.get("get_nvcc_compiler")()
    (folder / "names.c").write_text("#include <cuda.h>\n")
    header = subprocess.check_output([compiler, "-E", "names.c"], cwd=folder, text=True)
    names = {
        name + ending  # the endings are those of a per-thread default stream
        for name in re.findall(r"\bCUresult\s+(cu\w+)\s*\(", header)
        for ending in ("", "_ptds", "_ptsz")
    }
    stub = "".join(f".globl {name}\n.type {name}, %function\n{name}:\n" for name in sorted(names))
    link = ["-shared", "-nostdlib", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "-x", "assembler", "-"]
    subprocess.run(
        [os.environ.get("CXX", "c++"), *link], input=f"{stub}nop\n".encode(), cwd=folder, check=True
    )
    return folder
