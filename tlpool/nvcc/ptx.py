"""Cutting a batch's PTX into the module that each member would have had alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tlpool.nvcc import merge

_HEADER = re.compile(r"(?:[ \t]*+(?://[^\n]*|\.(?:version|target) [^\n]*)?\n)*+\.address_size \d+\n")
_GAP = re.compile(r"(?:\s+|//[^\n]*)*+")
_FILE = re.compile(r'\.file\s+(\d+) "([^\n]*)\n')
# Inline assembly puts braces anywhere, so they are counted, outside comments and strings.
_TOP_TOKEN = re.compile(r'//[^\n]*|"[^"\n]*"|([{;])')
_INNER_TOKEN = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"|([{}])', re.S)
_NAME = r"[A-Za-z_$][\w$]*"
_FUNCTION = re.compile(rf"(?:\.\w+\s+)*?\.(entry|func)\s*(?:\([^)]*\)\s*)?({_NAME})")
_VARIABLE = re.compile(
    rf"(?>(?:\.\w+\s+)*?\.(global|const|shared)\s)[^=;]*?(?<![\w$])({_NAME}+)\s*+(?:\[\d*\]\s*)*+[=;]"
)
_DEBUG_STRING = re.compile(r"(\$L__info_string\d+):\n(?:\.b8 [\d, ]*+(?://[^\n]*)?\n)*")
_EMPTY_STRINGS = re.compile(rf"\.section\s+\.debug_str\s*{{{_GAP.pattern}}}")
_FILE_USE = re.compile(r"(\.loc\s+|, inlined_at )(\d+)")
_HEADER_CONSTANT = re.compile(r"\.global \.align 1 \.b8 _ZN\d+_INTERNAL_\w+\[1\];")
_TAGGED = re.compile(r"__tlp\d+_")


class Unsplittable(Exception):
    """The PTX has something in it that is not understood."""


@dataclass(frozen=True, eq=False)
class _Declaration:
    kind: str  # entry, func, global, const or shared
    name: str
    text: str

    @property
    def depends_on_neighbours(self) -> bool:
        # The optimizer shapes a function by all its callers, and moves a shared variable into a
        # kernel only if no other uses it.
        return self.kind in ("func", "shared") and not self.text.startswith(".extern")


def read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise Unsplittable("it is not text") from None


def split(ptx: str, units: Sequence[merge.Unit]) -> list[str | None]:
    """One module per member, or None for a member whose code may differ from a build of its own."""
    header = _HEADER.match(ptx)
    if header is None:
        raise Unsplittable("no header")
    items, files, strings = _parse(ptx, header.end())
    helpers = [item for item in items if item.kind != "entry"]
    entries = {item.name: item for item in items if item.kind == "entry"}
    reached = []
    for index, unit in enumerate(units):
        own = [entries.pop(merge.tag(index) + name, None) for name in unit.kernels]
        if None in own:
            raise Unsplittable("a kernel is missing")
        reached.append(_reach([item for item in own if item], helpers))
    if entries:
        raise Unsplittable("a header defines a kernel")
    # A build alone keeps its headers' constants, used or not. Harmless headers have none, so they
    # come from the includes that all members share. Anything else that is unused has no known owner.
    constants = {
        item for item in helpers if units[0].fixed_includes and _HEADER_CONSTANT.fullmatch(item.text)
    }
    used = constants.union(*reached)
    if orphans := [item.name for item in helpers if item not in used and not item.text.startswith(".extern")]:
        raise Unsplittable(f"no kernel uses {orphans[0]}")

    modules: list[str | None] = []
    for index, (unit, kept) in enumerate(zip(units, reached, strict=True)):
        code = "\n".join(item.text for item in items if item in kept or item in constants)
        module = _restore(header[0] + "\n" + _with_debug_part(code, files, strings), index, unit)
        unsafe = any(item.depends_on_neighbours for item in kept) or bool(_TAGGED.search(module))
        # The code holds its variables' places in a table, whose order neighbours can change.
        variables = {item for item in kept if item.kind in ("global", "const")}
        unsafe = unsafe or bool(len(units) > 1 and variables and len(variables | constants) > 1)
        modules.append(None if unsafe else module)
    return modules


def _parse(ptx: str, position: int) -> tuple[list[_Declaration], dict[str, str], dict[str, str]]:
    items, files, strings = [], {}, {}
    for text in _statements(ptx, position):
        if file := _FILE.match(text):
            files[file[1]] = file[2]
        elif re.match(r"\.section\s+\.debug_str\b", text):
            strings = {string[1]: string[0] for string in _DEBUG_STRING.finditer(text)}
            if not _EMPTY_STRINGS.fullmatch(_DEBUG_STRING.sub("", text)):
                raise Unsplittable("unknown statement among the debug strings")
        elif named := _FUNCTION.match(text) or _VARIABLE.match(text):
            items.append(_Declaration(named[1], named[2], text))
        else:
            raise Unsplittable(f"unknown statement {text[:60]!r}")
    return items, files, strings


def _statements(ptx: str, position: int) -> Iterator[str]:
    while (gap := _GAP.match(ptx, position)) and (start := gap.end()) < len(ptx):
        file = _FILE.match(ptx, start)
        position = file.end() if file else _statement_end(ptx, start)
        yield ptx[start:position]


def _statement_end(ptx: str, start: int) -> int:
    first = next((token for token in _TOP_TOKEN.finditer(ptx, start) if token[1]), None)
    if first is None:
        raise Unsplittable("a statement does not end")
    if first[1] == ";":
        return first.end()
    depth = 0
    for token in _INNER_TOKEN.finditer(ptx, first.start()):
        if token[1]:
            depth += 1 if token[1] == "{" else -1
            if depth == 0:
                return token.end() + ptx.startswith(";", token.end())  # as after an initializer
    raise Unsplittable("a brace is not closed")


def _reach(roots: Sequence[_Declaration], helpers: Sequence[_Declaration]) -> set[_Declaration]:
    reached, pending = set(roots), list(roots)
    while pending:
        text = pending.pop().text
        for helper in helpers:
            if helper not in reached and _mentions(text, helper.name):
                reached.add(helper)
                pending.append(helper)
    return reached


def _mentions(text: str, name: str) -> bool:
    return name in text and any(
        not re.match(r"[\w$%]", text[use.start() - 1 : use.start()])
        for use in re.finditer(re.escape(name) + r"(?![\w$])", text)
    )


def _with_debug_part(code: str, files: dict[str, str], strings: dict[str, str]) -> str:
    # ptxas lists the files in turn but keeps their numbers, so those must run from 1 with no gap.
    numbers: dict[str, int] = {}
    text = _FILE_USE.sub(lambda use: f"{use[1]}{numbers.setdefault(use[2], len(numbers) + 1)}", code)
    used_strings = set(re.findall(r"\$L__info_string\d+", code))
    if lost := (numbers.keys() - files.keys()) | (used_strings - strings.keys()):  # they come last in the PTX
        raise Unsplittable(f"the file or string {min(lost)[:60]} is not declared")
    text += "\n" + "".join(f'\t.file\t{new} "{files[old]}\n' for old, new in numbers.items())
    if used_strings:
        section = "".join(string for label, string in strings.items() if label in used_strings)
        text += f"\t.section\t.debug_str\n\t{{\n{section}\n\t}}\n"
    return text


def _restore(module: str, index: int, unit: merge.Unit) -> str:
    tag = merge.tag(index)
    for name in unit.kernels:  # mangled names of a kernel's own variables hold its name's length
        module = module.replace(f"{len(tag + name)}{tag}{name}", f"{len(name)}{name}")
    module = re.sub(rf'"[^"\n]*{re.escape(merge.file_name(index))}"', f'"{merge.SOURCE_NAME}"', module)
    return module.replace(tag, "")
