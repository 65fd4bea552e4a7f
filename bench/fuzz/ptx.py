"""A batch's PTX, through the cutter. The boundary is ptxas, which is not run.

seeds/batch.ptx is what nvcc 13.0 made of the sources beside it, merged in the order of their names.
"""

import re
from pathlib import Path
from random import Random

from bench.fuzz import mutations
from bench.fuzz.parser import ACCEPTED, refusal
from tlpool.nvcc import merge, ptx

_DOCUMENTED = {
    "not text": "it is not text",
    "no header": "no header",
    "a kernel is missing": "a kernel is missing",
    "a kernel too many": "a header defines a kernel",
    "a declaration that no kernel uses": "no kernel uses",
    "an unknown statement": "unknown statement",
    "something is not closed": "does not end|is not closed",
    "a file or string that is not declared": "is not declared",
}
_PIECES = [
    *'{};"\n\t ()[]=$a0é\0',
    *(
        "//",
        "/*",
        "/* ",
        "*/",
        "[1]",
        ".a ",
        ".b8 ",
        ".loc ",
        ".file 1 ",
        ".entry ",
        ".func ",
        ".global ",
        ".extern ",
    ),
    *("__tlp0_", "__tlp9_", ", inlined_at 9", "$L__info_string7", ".section .debug_str {", "9" * 5000),
]
_STATEMENTS = [
    ".global .align 4 .b8 table[4] = {1, 2, 3, 4};\n",
    ".shared .align 4 .b8 table[4];\n",
    ".func (.param .b32 out) table(.param .b32 in)\n{\nret;\n}\n",
    ".global .align 1 .b8 _ZN3_INTERNAL_a[1];\n",
    ".visible .entry other()\n{\nret;\n}\n",
]
_SEEDS = Path(__file__).with_name("seeds")


class Batches:
    files = ("nvcc/ptx.py",)

    def __init__(self) -> None:
        self.seeds = [(_SEEDS / "batch.ptx").read_bytes()]
        self._units = [merge.parse(file.read_text()) for file in sorted(_SEEDS.glob("*.cu"))]

    def mutated(self, chance: Random) -> bytes:
        layer = mutations.pick(chance, bytes=20, text=40, lines=30, declared=10)
        if layer == "bytes":
            return mutations.of_bytes(chance, self.seeds[0])
        lines = self.seeds[0].decode().splitlines(keepends=True)
        for _ in range(chance.choice([1, 1, 2, 4])):
            # The cutter passes over instructions, so directives and braces get more than their share.
            marked = [
                n for n, line in enumerate(lines) if line.startswith((".", "{", "}", "\t.f", "\t.s", "$"))
            ]
            if not marked:
                break
            at = chance.choice([chance.randrange(len(lines)), chance.choice(marked)])
            if layer == "text":
                lines[at] = mutations.of_text(chance, lines[at], _PIECES)
            elif layer == "declared":
                lines[at] += "\tmov.u64 %rd1, table;\n"
                text = chance.choice(_STATEMENTS)
                lines.append(chance.choice([text, mutations.of_text(chance, text, _PIECES)]))
            else:
                moved = lines[chance.choice(marked) :][: chance.choice([0, 1, 1, 3, 60])]
                lines[at : at + chance.choice([0, 1, 1, 3, 60])] = moved
        return "".join(lines).encode()

    def feed(self, data: bytes) -> str:
        (file := Path("batch.ptx")).write_bytes(data)
        try:
            modules = ptx.split(ptx.read(file), self._units)
        except ptx.Unsplittable as error:
            return refusal(error, _DOCUMENTED)
        for unit, module in zip(self._units, modules, strict=True):
            if module is not None:
                assert not re.search(r"__tlp\d+_", module), "a module holds a name from the batch"
                assert all(name in module for name in unit.kernels), "a module lacks its kernel"
                used, declared = (
                    set(re.findall(each, module)) for each in (r"\t\.loc\t(\d+)", r"\t\.file\t(\d+)")
                )
                assert used <= declared, "a module's line table names a file that it does not declare"
        return f"{ACCEPTED}, and {sum(map(bool, modules))} of {len(modules)} kernels cut out"
