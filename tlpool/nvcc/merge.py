"""Many kernels in one source file, so that nvcc reads the headers once.

Only source of the shape that TileLang generates is taken: its own includes, then `__global__`
functions and nothing else. Anything that could reach a neighbour, or tell that it has one, is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

SOURCE_NAME = "device_kernel.cu"

_MSVC_BLOCK = re.compile(r"\A#if defined\(_MSC_VER\)[^\n]*\n(?:#(?!if|el|endif)[^\n]*\n)*#endif\n")
_INCLUDE = re.compile(r"\s*(#include <([\w/.]+)>\n|#ifdef ENABLE_BF16\n#include <([\w/.]+)>\n#endif\n)")
# Headers that define no variable, and only add names which a kernel without them cannot be using. Any
# other splits batches: math.h redefines `hexp`, and instruction/mma.h brings in CuTe's constants.
_HARMLESS = re.compile(
    r"math_constants\.h|tl_templates/cuda/(cuda_bf16_fallbacks\.cuh|(atomic|barrier|cluster|copy|copy_sm90"
    r"|copy_sm100|cuda_fp4|cuda_fp8|debug|instruction/wgmma|intrin|ldsm|reduce|scan|tcgen_05"
    r"|threadblock_swizzle)\.h)"
)
_KERNEL = re.compile(
    r'\s*extern "C" __global__ void (?:__\w+__\([^()]*\) )*(\w+)\((?:[^(){};]|\([^(){};]*\))*\)\s*([;{])'
)
_BRACE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|([{}])""", re.S)
_TELLTALE = re.compile(
    r"^[ \t]*#(?![ \t]*pragma unroll)|\b(__(FILE|COUNTER|func|FUNCTION|PRETTY_FUNCTION|BASE_FILE)__"
    r"|_Pragma|assert|static)\b|\b__tlp\d",
    re.M,
)
_STRINGS = re.compile(r"\b(device_assert|debug_print|printf)")
_EXTERN_SHARED = re.compile(r"\bextern __shared__ [^;\[]*?(\w+)\[\];")


@dataclass(frozen=True)
class Unit:
    """One poolable source, taken apart."""

    includes: tuple[str, ...]
    fixed_includes: tuple[str, ...]  # those that are not harmless, on which neighbours must agree
    first_line: int
    body: str
    kernels: tuple[str, ...]
    shared_arrays: tuple[str, ...]
    solitary: bool  # it has several string constants, whose order neighbours would change


def parse(source: str) -> Unit | None:
    """None if the source must be built alone."""
    position = block.end() if (block := _MSVC_BLOCK.match(source)) else 0
    includes, fixed = [], []
    while include := _INCLUDE.match(source, position):
        includes.append(include[1])
        if not _HARMLESS.fullmatch(include[2] or include[3]):
            fixed.append(include[1])
        position = include.end()
    body = source[position:]
    kernels = _kernels(body)
    if not kernels or _TELLTALE.search(body):
        return None
    shared_arrays = tuple(dict.fromkeys(_EXTERN_SHARED.findall(body)))
    first_line = source.count("\n", 0, position) + 1
    solitary = bool(_STRINGS.search(body))
    return Unit(tuple(includes), tuple(fixed), first_line, body, kernels, shared_arrays, solitary)


def has_only_stock_headers(flags: Sequence[str], fixed_includes: Sequence[str]) -> bool:
    return "-include" not in flags and all("<tl_templates/" in line for line in fixed_includes)


def needed(flags: tuple[str, ...], unit: Unit) -> tuple[str, ...]:
    """The flags that can matter to this source. In TileLang's headers, ENABLE_BF16 only adds a namespace."""
    if not has_only_stock_headers(flags, unit.fixed_includes) or "fastertransformer" in unit.body:
        return flags
    return tuple(flag for flag in flags if flag != "-DENABLE_BF16")


def tag(index: int) -> str:
    """What a member's names start with inside a batch."""
    return f"__tlp{index}_"


def file_name(index: int) -> str:
    return tag(index) + SOURCE_NAME


def merge(units: Sequence[Unit]) -> str:
    return "".join(union([unit.includes for unit in units])) + bodies(units)


def bodies(units: Sequence[Unit]) -> str:
    parts = []
    for index, unit in enumerate(units):
        # Dynamic shared arrays are renamed too: neighbours may declare them with another alignment.
        names = (*unit.kernels, *unit.shared_arrays)
        parts += [f"#define {name} {tag(index)}{name}\n" for name in names]
        parts += [f'#line {unit.first_line} "{file_name(index)}"\n', unit.body, "\n"]
        parts += [f"#undef {name}\n" for name in names]
    return "".join(parts)


def blamed(errors: str) -> set[int]:
    """The members that a failed batch's errors name."""
    return {int(index) for index in re.findall(r"__tlp(\d+)_", errors)}


def union(lists: Sequence[Sequence[str]]) -> list[str]:
    """Every item once, keeping each list's order where the lists agree."""
    merged: list[str] = []
    for items in dict.fromkeys(map(tuple, lists)):
        place = len(merged)
        for item in reversed(items):
            if item in merged:
                place = merged.index(item)
            else:
                merged.insert(place, item)
    return merged


def _kernels(body: str) -> tuple[str, ...]:
    """The names defined, or nothing if the text holds anything but kernels."""
    names, position = [], 0
    while head := _KERNEL.match(body, position):
        position = head.end()
        if head[2] == ";":
            continue
        depth = 1
        for token in _BRACE.finditer(body, position):
            depth += {"{": 1, "}": -1, None: 0}[token[1]]
            if depth == 0:
                position = token.end()
                break
        else:
            return ()
        names.append(head[1])
    return () if body[position:].strip() else tuple(names)
