"""A recording is built where its headers are absent, and is then hit where they are."""

import shutil
import struct
import subprocess
import sys
import types

import pytest

from tests.kernels import including
from tests.support import commands, loopback, stock, targets
from tlpool.core import recording

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    headers, path = folder / "my_headers", folder.parent / "headers.tlrec"
    including.write(headers)
    program = ["--", sys.executable, stock.KERNELS / "including.py", headers]
    commands.tlpool("record", "-g", "H100", "-o", path, *program, cwd=folder)
    return types.SimpleNamespace(folder=folder, headers=headers, path=path, program=program)


def factors(cache, app):
    """For each kernel, the constant that its binary was compiled with."""
    libraries = [next((cache / k.request.entry).glob("*.so")).read_bytes() for k in recording.read(app.path)]
    return [next(f for f in (1234.5, 6789.5) if struct.pack("f", f) in data) for data in libraries]


def test_each_content_is_stored_once(app):
    assert [len(kernel.headers) for kernel in recording.read(app.path)] == [4] * 5 + [2]
    assert app.path.read_bytes().count(b"#define FACTOR 1234.5f") == 1


def test_a_machine_without_them_builds_what_the_program_hits_until_one_is_edited(app, cache, tmp_path):
    def run(command, *words, cwd=app.folder, **options):
        return commands.tlpool(command, "--cache-dir", cache, *words, cwd=cwd, **options)

    shutil.rmtree(app.headers, ignore_errors=True)
    (empty := tmp_path / "empty").mkdir()
    built = run("warm", app.path, cwd=empty)
    assert ("6 built" in built.stdout, "warning" in built.stderr) == (True, False)
    assert (factors(cache, app), app.headers.exists(), list(empty.iterdir())) == ([1234.5] * 6, False, [])
    assert "6 cached" in run("warm", app.path, cwd=empty).stdout

    including.write(app.headers)
    assert "6 kernels: 6 hit" in run("check", "-g", "H100", *app.program).stderr

    including.write(app.headers, 6789.5)
    (app.headers / "scale.h").unlink()  # so that today's and the carried ones are mixed
    checked = run("check", app.path, "-g", "H100", status=1)
    assert "6 stale" in checked.stdout
    assert checked.stderr.count("far/factor.h has changed since") == 1
    assert "6 built" in run("warm", app.path).stdout
    assert factors(cache, app) == [6789.5] * 6


def test_a_node_that_lacks_them_and_the_callers_folder_builds_them(app, cache, tmp_path):
    unshare = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    shutil.rmtree(app.headers, ignore_errors=True)
    (hidden := tmp_path / "hidden").mkdir()
    script = 'mount -t tmpfs none "$0" && mkdir "$0/work" && cd "$0/work" && exec "$@"'
    with loopback.cluster() as cluster:
        cluster.add("H100"), cluster.add()
        warm = [*commands.TLPOOL, "warm", app.path, "--cache-dir", cache, "--address", cluster.address]
        subprocess.run([*unshare, "sh", "-c", script, hidden, *warm], env=commands.environment(), check=True)
    assert factors(cache, app) == [1234.5] * 6
    including.write(app.headers)
    checked = commands.tlpool("check", app.path, "-g", "H100", "--cache-dir", cache, cwd=app.folder)
    assert "6 hit" in checked.stdout


def test_nvrtc_finds_them_and_so_does_a_variable_of_nvccs(cache, tmp_path):
    including.write(headers := tmp_path / "my_headers")
    program = f"""{stock.RARE_GC}import os, tilelang
from scaled import program
tilelang.compile(program(1, '#include "{headers}/scale.h"'), execution_backend="nvrtc")
tilelang.compile(program(2, "#include <scale.h>"), compile_flags=["-Imy_headers"], **{targets.NVRTC_COMPILER})
os.environ["NVCC_APPEND_FLAGS"] = "-include my_headers/scale.h"
tilelang.compile(program(3))
"""
    options = {"cwd": tmp_path, "TILELANG_CACHE_DIR": cache, **targets.toolkit()}
    commands.tlpool("record", "-g", "H100", "-o", "a.tlrec", "--", sys.executable, "-c", program, **options)
    shutil.rmtree(headers)
    assert "3 built" in commands.tlpool("warm", "a.tlrec", **options).stdout
    including.write(headers)
    checked = commands.tlpool("check", "-g", "H100", "--", sys.executable, "-c", program, **options)
    assert "3 kernels: 3 hit" in checked.stderr
