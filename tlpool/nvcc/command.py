"""The nvcc command that stock TileLang would have run, and the commands derived from it."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tlpool.core.request import Usage

# Flags known to act on each kernel alone, at the same stage whether or not it has neighbours.
_FRONT = re.compile(
    r"-ccbin=.+|-O[0-3]|-lineinfo|-arch=sm_\w+|--?std=c\+\+\d+|-[IDU].+|-w|--?use_fast_math"
    r"|--?expt-(relaxed-constexpr|extended-lambda)|--?(ftz|prec-div|prec-sqrt|fmad)=\w+|--?diag-suppress=.+"
    r"|-Wno-deprecated-declarations"
)
_FRONT_WITH_VALUE = ("-include", "-I", "-D", "-U", "-isystem", "-diag-suppress", "--diag-suppress")
_PTXAS = ("--ptxas-options", "-Xptxas")
REPORT_USAGE = "--ptxas-options=-v"


class DeviceBuild(msgspec.Struct, frozen=True):
    command: tuple[str, ...]  # nvcc and its flags, without the input and the output
    source: str

    def compile(self, source: Path, output: Path) -> list[str]:
        """Given PTX, nvcc runs only ptxas, with the flags that a whole build would pass it."""
        return [*self.command, REPORT_USAGE, "-o", str(output), str(source)]

    def front_flags(self) -> tuple[str, ...] | None:
        """The command less ptxas's options, or None if a flag is not known to be safe to pool."""
        kept = [self.command[0]]
        flags = iter(self.command[1:])
        for flag in flags:
            if flag in _FRONT_WITH_VALUE:
                kept += [flag, next(flags, "")]
            elif flag in _PTXAS:
                next(flags, None)
            elif _FRONT.fullmatch(flag):
                if not _repeats(flag, kept):
                    kept.append(flag)
            elif flag != "--cubin" and flag.partition("=")[0] not in _PTXAS:
                return None
        return tuple(kept) if "--cubin" in self.command else None

    def is_verbose(self) -> bool:
        return any(re.search(r"(^|[=,])(-v|--verbose)(,|$)", flag) for flag in self.command)


def _repeats(flag: str, earlier: Sequence[str]) -> bool:
    """Libraries pass flags that TileLang has passed already, which would split batches for nothing."""
    if flag.startswith("-O"):
        return [other for other in earlier if other.startswith("-O")][-1:] == [flag]
    return flag == "--use_fast_math" and flag in earlier


def ptxas_in(dry_run: str, source: Path, output: Path) -> list[str] | None:
    """ptxas and its flags, if `nvcc --dryrun` lists no other step and nothing that a shell would expand."""
    lines = [line.removeprefix("#$ ") for line in dry_run.splitlines() if line.startswith("#$ ")]
    steps = [line for line in lines if not re.match(r"\w+=", line)]
    paths = [line.removeprefix("PATH=") for line in lines if line.startswith("PATH=")]
    files = f'"{re.escape(str(source))}" +-o "{re.escape(str(output))}"'
    step = re.fullmatch(rf"ptxas ([-\w=,. ]*) {files} *", "\n".join(steps))
    tool = shutil.which("ptxas", path=paths[-1]) if paths else None
    return [tool, *step[1].split()] if step and tool else None


def to_ptx(front_flags: Sequence[str], source: Path, output: Path) -> list[str]:
    return [*front_flags, "--ptx", "-o", str(output), str(source)]


def usage(ptxas_output: str) -> Usage:
    """Registers, static shared memory and spills, from `ptxas -v`."""

    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, ptxas_output)), default=0)

    if registers := most(r"Used (\d+) registers"):
        return Usage(registers, most(r"(\d+) bytes smem"), most(r"(\d+) bytes spill stores"))
    return Usage()


def errors(output: str) -> str:
    """A compiler's errors, first one first, without the pages of warnings that the headers cause."""
    paragraphs = [
        text for text in output.split("\n\n") if re.search(r"\b(error|fatal)\b(?! (det|gen))", text)
    ]
    lines = "\n".join(paragraphs or [output]).strip().splitlines()
    first = next((n for n, line in enumerate(lines) if re.search(r"\b(error|fatal)\b", line)), 0)
    return "\n".join(lines[first : first + 60])
