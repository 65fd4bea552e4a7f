"""TileLang's settings reach the workers, on one machine and through Ray."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import tlpool
from tests.support import commands, loopback, stock, targets
from tests.support.targets import job
from tlpool import Job
from tlpool.adapter import environment, toolchain
from tlpool.core import gpus

slow = pytest.mark.slow

KEYED = {
    "TILELANG_DEFAULT_TARGET": json.dumps({"kind": "cuda", "arch": "sm_90"}),
    "TILELANG_EXECUTION_BACKEND": "nvrtc",
    "TILELANG_LAYOUT_COST_MODEL": "io-aware",
    "TILELANG_EMIT_LINE_DIRECTIVES": "1",
    "TILELANG_KERNEL_CACHE_USE_LIB_STAMP": "1",
}
LOGGED = {
    "TILELANG_JIT_DIAGNOSTICS": ("1", "JIT phase done: lower"),
    "TILELANG_PASS_PROFILE": ("1", "LayoutInference"),
    "TILELANG_VERBOSE": ("1", "Used \\d+ registers"),
    "TILELANG_PASS_DIFF": ("terminal", "Pass \\d+"),
    "TL_LOWER_TRACE": ("terminal", "lower_trace"),
}
CASES = {"unset": {}} | {name: {name: value} for name, value in KEYED.items()}
CASES["TILELANG_ENABLE_IR_SPAN"] = {"TILELANG_ENABLE_IR_SPAN": "0", "TILELANG_EMIT_LINE_DIRECTIVES": "1"}


def submit(pool, job, settings, gpu="H100"):
    with mock.patch.dict(os.environ, settings):
        return pool.submit(job, gpu)


def submit_cases(pool):
    return {name: submit(pool, job("add", size(name)), settings) for name, settings in CASES.items()}


def size(name):
    return 96 if name == "TILELANG_ENABLE_IR_SPAN" else 64  # it changes the source and not the key


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    roots = {"TILELANG_CACHE_DIR": f"{first}:{second}"}
    others = {"TL_LOWER_TRACE_DIR": str(first), "TILELANG_AUTO_TUNING_MAX_CPU_COUNT": "1"}
    with targets.installed(**roots, **others), tlpool.Pool("H100") as pool:
        futures = submit_cases(pool)
        for n, (name, (value, _)) in enumerate(LOGGED.items(), start=1):
            futures[name] = submit(pool, job("add", n), {name: value})
        futures["nvcc flags"] = submit(pool, job("add", 8), {"NVCC_APPEND_FLAGS": "-include absent.h"})
        futures["unfit"] = submit(pool, job("on_cpu"), {"TILELANG_DEFAULT_TARGET": "cuda"}, "cpu")
        done = {name: future.result() for name, future in futures.items()}
        done["hurried"] = submit(pool, job("add", 7), {"TILELANG_COMPILE_TIMEOUT_SECONDS": "0.002"}).result()

        entry = done["unset"].artifacts[0].path
        moved = second / entry.relative_to(first)
        moved.parent.mkdir(parents=True)
        entry.rename(moved)
        done["second root"] = pool.submit(job("add", 64)).result()
    return done | roots


@pytest.fixture(scope="module")
def through_ray(tmp_path_factory):
    """The node has settings of its own, which would give other keys."""
    cache, headers = tmp_path_factory.mktemp("ray"), tmp_path_factory.mktemp("headers")
    own = {"TILELANG_EMIT_LINE_DIRECTIVES": "2", "TILELANG_EXECUTION_BACKEND": "cython", **targets.toolkit()}
    (headers / "include").mkdir()
    (headers / "include" / "own.h").write_text("#define OWN 1\n")
    (headers / "shipped_here.py").write_text("""
import os, tilelang, tilelang.language as T
flags = ["-I" + os.path.join(os.path.dirname(__file__), "include"), "--pre-include=own.h"]
def build():
    @T.prim_func
    def one(x: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            x[0] = 1.0
    tilelang.compile(one, execution_backend="nvrtc", compile_flags=flags)
""")
    with loopback.cluster() as cluster:
        cluster.add("H100", env=own)
        with tlpool.Pool("H100", cache, address=cluster.address) as pool:
            futures = submit_cases(pool)
            futures["header"] = pool.submit(Job(f"{headers}/shipped_here.py:build"))
            shutil.rmtree(headers)  # the node has only what was sent
            done = {name: future.result() for name, future in futures.items()}
    return done | {"TILELANG_CACHE_DIR": str(cache)}


@pytest.fixture(scope="module")
def hit(local, through_ray):
    """The entry that stock TileLang loads from each cache, under each case."""
    code = f"""
import json
from unittest import mock
found = []
for roots in {[each["TILELANG_CACHE_DIR"] for each in (local, through_ray)]}:
    found.append({{}})
    for name, (n, settings) in { ({name: (size(name), case) for name, case in CASES.items()}) }.items():
        for cache in tilelang.cache._dispatch_map.values():
            cache._memory_cache.clear()
        with mock.patch.dict(os.environ, settings, TILELANG_CACHE_DIR=roots):
            found[-1][name] = targets.add(n)._tilelang_cache_path
print(json.dumps(found))
"""
    printed = stock.assert_hits(local["TILELANG_CACHE_DIR"], targets.WITHOUT_DRIVER + code)
    return dict(zip(("local", "through_ray"), json.loads(printed.splitlines()[-1]), strict=True))


@slow
@pytest.mark.parametrize("where", ["local", "through_ray"])
@pytest.mark.parametrize("name", KEYED)
def test_a_build_under_a_setting_is_hit_under_it(request, hit, where, name):
    results = request.getfixturevalue(where)
    assert results[name].status == "built", results[name].error
    assert hit[where][name] == str(results[name].artifacts[0].path)
    assert results[name].artifacts[0].key != results["unset"].artifacts[0].key
    assert Path(hit[where]["unset"]).name == results["unset"].artifacts[0].key


@slow
@pytest.mark.parametrize("where", ["local", "through_ray"])
def test_spans_can_be_turned_off(request, hit, where):
    results = request.getfixturevalue(where)
    (without,) = results["TILELANG_ENABLE_IR_SPAN"].artifacts
    assert hit[where]["TILELANG_ENABLE_IR_SPAN"] == str(without.path)
    assert "forms.py" in results["TILELANG_EMIT_LINE_DIRECTIVES"].artifacts[0].source
    assert "forms.py" not in without.source


@slow
def test_a_shipped_header_reaches_a_compiler_that_tilelang_runs(through_ray):
    assert through_ray["header"].status == "built", through_ray["header"].error


@slow
@pytest.mark.parametrize("name", LOGGED)
def test_diagnostics_arrive_in_the_jobs_log(local, name):
    assert local[name].status == "built", local[name].error
    assert re.search(LOGGED[name][1], local[name].log), local[name].log[-1000:]
    assert local["unset"].log == ""


@slow
def test_the_compile_timeout_stops_nvcc(local):
    assert local["hurried"].status == "timeout"
    assert "over 0.002 s, which is what TILELANG_COMPILE_TIMEOUT_SECONDS allows" in local["hurried"].error


@slow
def test_nvccs_own_flags_reach_it(local):
    assert "absent.h" in local["nvcc flags"].error


@pytest.mark.parametrize("flags", ['-DX="a b"  -DY=1', ' -Xptxas "-v -O1" '])
def test_nvccs_own_flags_are_split_as_it_splits_them(tmp_path, monkeypatch, flags):
    def steps(*words):
        command = [toolchain.find_nvcc(), "--dryrun", "--keep", "--cubin", "absent.cu", *words]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        return [line for line in printed.splitlines() if "NVCC_APPEND_FLAGS" not in line]

    monkeypatch.setenv("NVCC_APPEND_FLAGS", flags)
    stock_steps, (_, words) = steps(), environment.nvcc_flags()
    monkeypatch.delenv("NVCC_APPEND_FLAGS")
    assert steps(*words) == stock_steps != steps()


@slow
def test_a_tuning_cpu_limit_limits_the_pool(local):
    assert {span.core for name in (*KEYED, *LOGGED) for span in local[name]._spans} == {0}


@slow
def test_every_root_of_the_cache_list_is_read(local):
    assert local["second root"].status == "cached"
    assert local["second root"].artifacts[0].path.is_relative_to(local["TILELANG_CACHE_DIR"].split(":")[1])


@slow
def test_a_default_target_for_another_gpu_type_is_set_aside_with_a_warning(local):
    assert local["unfit"].artifacts[0].arch == "c"
    assert "cpu cannot run TILELANG_DEFAULT_TARGET, cuda" in local["unfit"].log


@pytest.mark.parametrize("version", ["0.1.12", "0.1.16"])
def test_every_variable_of_tilelang_is_in_the_manual_and_is_read_from_tilelang_env(version):
    """tilelang.env alone is loaded, which is quick."""
    code = """
import importlib.util, json, os, sys
file = os.path.join(os.path.dirname(importlib.util.find_spec("tilelang").origin), "env.py")
module = sys.modules["tilelang.env"] = importlib.util.module_from_spec(
    spec := importlib.util.spec_from_file_location("tilelang.env", file)
)
spec.loader.exec_module(module)
from tlpool.adapter import environment
module.env.TILELANG_DEFAULT_TARGET = {"kind": "cuda", "arch": "sm_80"}
module.env.TILELANG_DEFAULT_EXECUTION_BACKEND = "cython"
names = [each.key for each in vars(module.Environment).values() if isinstance(each, module.EnvVar)]
print(json.dumps([names, environment.forwarded()]))
"""
    env = commands.environment(version, TILELANG_EXECUTION_BACKEND="nvrtc", TILELANG_VERBOSE="1")
    names, forwarded = json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))
    assert forwarded == {
        "TILELANG_DEFAULT_TARGET": '{"kind": "cuda", "arch": "sm_80"}',
        "TILELANG_EXECUTION_BACKEND": "cython",
        "TILELANG_VERBOSE": "1",
    }
    manual = (stock.ROOT / "docs" / "settings.md").read_text()
    assert [name for name in (*names, *environment.FORWARDED) if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TILELANG_DISABLE_CACHE", "True"),
        ("TILELANG_COMPILE_TIMEOUT_SECONDS", "soon"),
        ("TILELANG_COMPILE_TIMEOUT_SECONDS", "nan"),
        ("TILELANG_COMPILE_TIMEOUT_SECONDS", "-1"),
        ("TILELANG_AUTO_TUNING_CPU_COUNTS", "1.5"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(tlpool.SetupError, match=name):
        environment.forwarded(), environment.cpu_limit(8)


@pytest.mark.parametrize(
    ("settings", "of_sixteen", "of_a_cluster"),
    [
        ({}, None, None),
        ({"CPU_COUNTS": "-1", "MAX_CPU_COUNT": "-1"}, None, None),
        ({"CPU_COUNTS": "4", "CPU_UTILITIES": "0.1"}, 4, 4),
        ({"CPU_COUNTS": "64"}, 16, 64),
        ({"CPU_UTILITIES": "0.3"}, 4, None),
        ({"CPU_UTILITIES": "0"}, 1, None),
        ({"CPU_UTILITIES": "0.5", "MAX_CPU_COUNT": "3"}, 3, 3),
    ],
)
def test_the_tuning_cpu_limits(monkeypatch, settings, of_sixteen, of_a_cluster):
    for name, value in settings.items():
        monkeypatch.setenv(f"TILELANG_AUTO_TUNING_{name}", value)
    assert (environment.cpu_limit(16), environment.cpu_limit(None)) == (of_sixteen, of_a_cluster)


def test_a_recording_keeps_its_build_settings_and_takes_the_callers_others():
    then = {"TILELANG_LAYOUT_COST_MODEL": "io-aware", "TILELANG_VERBOSE": "1", "LD_PRELOAD": "x.so"}
    now = {"TILELANG_EXECUTION_BACKEND": "nvrtc", "TILELANG_PASS_PROFILE": "1"}
    assert environment.as_recorded(then, now) == {
        "TILELANG_LAYOUT_COST_MODEL": "io-aware",
        "TILELANG_PASS_PROFILE": "1",
    }


@pytest.mark.parametrize(("target", "name"), [('{"kind": "c"}', "cpu"), ('{"mcpu": "gfx942"}', "gfx942")])
def test_the_default_target_names_the_gpu_type_where_there_is_no_card(monkeypatch, target, name):
    monkeypatch.setattr(gpus, "local_card", lambda: None)
    assert gpus.default(target).name == name
