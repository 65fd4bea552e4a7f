"""The table of TileLang's names is whole, and true of each installed release."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tlpool
from tests.support import commands, stock
from tlpool.adapter import upstream
from tlpool.adapter.releases import known, speedups
from tlpool.process import limits

PACKAGE = Path(tlpool.__file__).parent
SOURCES = {str(file.relative_to(PACKAGE)): file.read_text() for file in sorted(PACKAGE.rglob("*.py"))}
IN_TABLE = {row.attribute for row in upstream.TABLE}
# Of torch, ctypes, the standard library and Ray.
NOT_TILELANGS = {"_C", "_set_deterministic_algorithms", "_sleep", "_library", "_handle", "_getframe", "_exit"}
NOT_TILELANGS |= {"_shutdown", "_replace", "_asdict"}
UPSTREAM = ("tilelang", "tvm", "tvm_ffi")
SETTINGS = {"TILELANG_CACHE_DIR"}  # assigning one is TileLang's public way to set it


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def own_names():
    """What tlpool's own classes define."""
    nodes = [node for text in SOURCES.values() for node in ast.walk(ast.parse(text))]
    on_self = [n for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) == "self"]
    return {node.attr for node in on_self} | {"_options", "_kernel", "_lock"}


OWN = own_names()


def offences(text):
    """Private names that are not in the table, and patches that do not go through it."""
    nodes = list(ast.walk(ast.parse(text)))
    theirs = set()  # the variables that hold something of TileLang's

    def is_theirs(node):
        return any(
            getattr(part, "id", None) in theirs
            or (
                isinstance(part, ast.Subscript)
                and ast.unparse(part.value) == "sys.modules"
                and is_tilelang(part)
            )
            or (isinstance(part, ast.Call) and ast.unparse(part.func) == "upstream.get")
            for part in ast.walk(node)
        )

    def is_tilelang(subscript):
        return getattr(subscript.slice, "value", None) != "torch"

    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] in UPSTREAM:
                    theirs.add(alias.asname or alias.name.partition(".")[0])
                    yield from (f"imports {part}" for part in parts if is_private(part))
                if "mock" in parts:
                    yield "imports mock"
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript | ast.Attribute):
            theirs.update(t.id for t in node.targets if isinstance(t, ast.Name) and is_theirs(node.value))
    for node in nodes:
        call = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        name = getattr(node, "attr", None)
        if call in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
        if isinstance(name, str) and is_private(name) and name not in OWN | IN_TABLE | NOT_TILELANGS:
            yield f"uses {name}"
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            listed = name in IN_TABLE - OWN and not ast.unparse(node).startswith("torch.")
            if name not in SETTINGS and (is_theirs(node.value) or listed):
                yield f"patches {ast.unparse(node)}"
        elif (call == "setattr" and is_theirs(node.args[0])) or (
            call.endswith(".update") and is_theirs(node.func)
        ):
            yield f"patches with {ast.unparse(node)}"
        if call in ("upstream.get", "upstream.patch") and isinstance(node.args[0], ast.Constant):
            upstream.rows(node.args[0].value)


def may_touch_tilelang(file):
    """Most of the simulation patches torch and other libraries, and names neither TileLang nor TVM."""
    if file.startswith("adapter/simulated_gpu/"):
        return bool(re.search(r"(import|from|modules\[\")\s*(tilelang|tvm)|upstream", SOURCES[file]))
    return file.startswith("adapter/")


def test_the_adapter_keeps_to_the_table():
    found = {file: list(offences(text)) for file, text in SOURCES.items() if may_touch_tilelang(file)}
    del found["adapter/upstream.py"]
    assert {file: each for file, each in found.items() if each} == {}


def test_nothing_outside_the_adapter_names_tilelangs_private_parts():
    private = {name for name in IN_TABLE if is_private(name)}
    outside = {file: text for file, text in SOURCES.items() if not file.startswith("adapter/")}
    assert [(file, name) for file, text in outside.items() for name in private if f".{name}" in text] == []


@pytest.mark.parametrize(
    "text",
    [
        "def f(tuner): tuner._save_result_to_disk()",
        "def f(kernel): getattr(kernel, '_tilelang_cache_key')",
        "from tilelang.cache import _dispatch_map",
        "from tilelang.jit import JITImpl\nJITImpl.compile = None",
        "import tilelang\nsetattr(tilelang.JITKernel, 'run', None)",
        "vars(sys.modules['tilelang.jit'])['cached'] = None",
        "core = sys.modules['tvm_ffi'].core\ncore.register = None",
        "def f(mutator): mutator._try_eval = None",
        "from unittest import mock",
    ],
)
def test_each_way_around_the_table_is_noticed(text):
    assert list(offences(text))


def test_a_name_outside_the_table_is_refused():
    for use in (upstream.get, lambda name: upstream.patch(name, None)):
        with pytest.raises(LookupError, match=r"KernelCache\.clear_cache is not in the table"):
            use("KernelCache.clear_cache")


def test_the_lists_of_releases_and_of_speedups_agree():
    assert tuple(speedups.DIGESTS) == known.RELEASES
    assert tuple(speedups.RELIES_ON) == limits.SPEEDUPS


HOLD = """
import inspect, tilelang
from tlpool.adapter import upstream
from tlpool.adapter.releases import known

for row in upstream.TABLE:
    try:
        owner = row.owner
        there = row.attribute in inspect.getsource(owner) if row.of_objects else hasattr(owner, row.attribute)
    except (ImportError, AttributeError):
        there = False
    if there != known.is_between(tilelang.__version__, row.first, row.last):
        print("wrong:", row.path, "is there" if there else "is absent")
    elif there and row.signature is not None and not row.of_objects:
        found = list(inspect.signature(getattr(owner, row.attribute)).parameters)
        expected = row.signature.split()
        if "..." in expected:
            found = [name for name in found if name in expected] + ["..."]
        if found != expected:
            print("wrong:", row.path, "takes", *found)

stock = tilelang.JITKernel.__init__
with upstream.patch("JITKernel.__init__", lambda *call: print("hooked", call[0] is stock, call[2])):
    tilelang.JITKernel(7)
print(tilelang.__version__, tilelang.JITKernel.__init__ is stock)
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", commands.installed_releases())
def test_the_table_is_true_of_the_release_and_a_patch_is_undone(version):
    command = [sys.executable, "-c", stock.RARE_GC + HOLD]
    done = subprocess.run(command, env=commands.environment(version), capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert [line for line in lines if line.startswith("wrong:")] == []
    assert lines[-2:] == ["hooked True 7", f"{version} True"], done.stderr[-3000:]


def test_a_pre_release_comes_before_its_release():
    assert [known.is_between(version, last="0.1.15") for version in ("0.1.16.dev1", "0.1.16rc1")] == [
        True,
        True,
    ]
    assert not any(
        known.is_between(version, last="0.1.15") for version in ("0.1.16.post1", "0.1.16+dev", "0.2.0a1")
    )


@pytest.mark.slow
def test_an_unknown_release_may_rewrite_out_idx():
    code = """
        import types, tilelang
        from tlpool.adapter.releases import versions
        for tilelang.__version__ in ("0.1.16", "0.1.16.dev1", "0.3.0"):
            print(versions.other_out_idx(types.SimpleNamespace(attrs={}, params="ab"), [-1]))
        """
    assert stock.python(code).split() == ["[]", "[[1]]", "[[1]]"]
