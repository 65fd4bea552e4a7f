"""Imports point down, and the heavy libraries have one importer each."""

import ast
from pathlib import Path

import pytest

import tlpool

PACKAGE = Path(tlpool.__file__).parent
# From the top. Whatever is not named is plain data and logic, at the bottom.
LAYERS = [
    {"cli", "__main__"},
    {"tune", "checkup", "upkeep"},
    {"checking", "sources", "launch", "recorder"},
    {"pool"},
    {"intake"},
    {"dispatcher", "ledger"},
    {"cluster"},
    {"worker", "calls", "placement", "vetting"},
    {"compiler", "boot", "session"},
    {"nvcc"},
]
ONLY = {
    "tilelang": "compiler",
    "tvm": "compiler",
    "tvm_ffi": "compiler",
    "torch": "compiler",
    "ray": "cluster",
}
FILES = [
    file.relative_to(PACKAGE) for file in sorted(PACKAGE.rglob("*.py")) if file != PACKAGE / "__init__.py"
]


def depth(part):
    return next((number for number, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imported(file):
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", FILES, ids=str)
def test_imports_point_down(file):
    own = file.parts[0].removesuffix(".py")
    for top, *rest in imported(file):
        assert ONLY.get(top, own) == own
        if top == "tlpool" and rest and (own, rest[0]) != ("pool", "tune"):
            assert depth(rest[0]) >= depth(own), rest
