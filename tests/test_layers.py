"""The package keeps its shape: imports point down, and a name means one thing."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import tlpool
from tests.support import stock

PACKAGE = Path(tlpool.__file__).parent
LAYERS = """__main__ cli commands reports intercept pool server tune sources dispatch fleet worker
    adapter nvcc cache process core results jobs wording errors""".split()  # noqa: SIM905
ONLY = {**dict.fromkeys(["tilelang", "tvm", "tvm_ffi", "torch"], "adapter/"), "ray": "fleet/ray/"}
TREES = {
    str(file.relative_to(PACKAGE)): ast.parse(file.read_text()) for file in sorted(PACKAGE.rglob("*.py"))
}
MODULES = {
    "tlpool." + file.removesuffix(".py").removesuffix("/__init__").replace("/", "."): file for file in TREES
}
del TREES["__init__.py"], MODULES["tlpool.__init__"]  # it only names what is public


def imported(file):
    """Also inside functions, and for type checking."""
    for node in ast.walk(TREES[file]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def layer(file):
    return LAYERS.index(file.partition("/")[0].removesuffix(".py"))


@pytest.mark.parametrize("file", TREES)
def test_imports_point_down(file):
    for name in imported(file):
        assert file.startswith(ONLY.get(name.partition(".")[0], "")), name
        assert name not in MODULES or layer(MODULES[name]) >= layer(file), name


def test_no_import_circle():
    graph = {file: {MODULES[name] for name in imported(file) if name in MODULES} for file in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_few_modules_are_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_no_type_name_is_defined_twice():
    homes = defaultdict(list)
    for file, tree in TREES.items():
        classes = [node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        targets = [target for node in tree.body if isinstance(node, ast.Assign) for target in node.targets]
        names = [target.id.lstrip("_") for target in targets if isinstance(target, ast.Name)]
        aliases = [name for name in names if name[:1].isupper() and (len(name) == 1 or not name.isupper())]
        for name in classes + aliases:
            homes[name.lstrip("_")].append(file)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_the_architecture_page_has_a_line_for_each_folder():
    page = (stock.ROOT / "docs" / "architecture.md").read_text()
    folders = {file.rpartition("/")[0] for file in TREES} - {""}
    assert {folder for folder in folders if f"| `{folder}/` |" not in page} == set()
