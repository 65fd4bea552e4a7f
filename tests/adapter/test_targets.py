"""Each target and backend is built with no GPU, and stock TileLang hits it."""

import json
import logging
import os
import re
import shutil
import sys
from unittest import mock

import pytest

import tlpool
from tests.support import stock, targets
from tests.support.targets import job
from tlpool.adapter import toolchain
from tlpool.nvcc import cubin
from tlpool.results import Param

pytestmark = pytest.mark.slow

ROWS = {
    "tvm_ffi": ("every_kind_of_parameter", {}, "H100"),
    "cython": ("add", {"execution_backend": "cython"}, "H100"),
    "nvrtc": ("add", {"execution_backend": "nvrtc"}, "H100"),
    "nvrtc_compiler": ("add", targets.NVRTC_COMPILER, "H100"),
    "fat": ("add", targets.FAT, "H100"),
    "cutedsl": ("scale", {"target": "cutedsl"}, "H100"),
    "cpu": ("on_cpu", {}, "cpu"),
}
REFUSED = {
    "another arch": (job("add", target={"kind": "cuda", "arch": "sm_80"}), "H100", "own target, sm_80"),
    "not in the fat binary": (job("add", **targets.FAT), "B200", "own target, sm_80"),
    "another vendor": (job("add", target={"kind": "hip", "mcpu": "gfx942"}), "H100", "own target, gfx942"),
    "a GPU's on the CPU": (job("add", **targets.FAT), "cpu", "own target, sm_80"),
    "nvrtc's error": (
        job("add", execution_backend="nvrtc", compile_flags=["--pre-include=absent.h"]),
        "H100",
        "nvrtc: .*absent.h",
    ),
    "nvcc's error": (
        job("add", execution_backend="cython", compile_flags=["-include absent.h"]),
        "H100",
        "nvcc: .*absent.h",
    ),
}
# Notes its arguments and the source, and compiles nothing.
HIPCC = f"""#!{sys.executable}
import json, os, sys
(source,) = [word for word in sys.argv if word.endswith((".cc", ".cpp"))]
with open(os.environ["HIPCC_NOTES"], "a") as notes:
    print(json.dumps([sys.argv[1:], open(source).read()]), file=notes)
sys.exit("error: this hipcc only takes notes")
"""
HIP_BACKENDS = ("tvm_ffi", "cython")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert targets.CUTEDSL.is_dir(), "run `scripts/setup dev`"
    return tmp_path_factory.mktemp("targets")


@pytest.fixture(scope="module")
def settings(folder):
    return {"ROCM_PATH": str(folder / "rocm"), "HIPCC_NOTES": str(folder / "notes")}


@pytest.fixture(scope="module")
def results(folder, settings):
    with (
        targets.with_cutedsl(**settings),
        mock.patch.object(logging.getLogger("tlpool"), "warning") as warning,
        tlpool.Pool("H100", folder / "cache") as pool,
    ):
        asked = {row: (job(name, **options), gpu) for row, (name, options, gpu) in ROWS.items()}
        asked |= {name: case[:2] for name, case in REFUSED.items()}
        asked |= {"staged": (job("staged"), "H100"), "no hipcc": (job("add"), "MI300X")}
        with mock.patch.dict(os.environ, CUTE_DSL_LINEINFO="1"):
            futures = {"cutedsl": pool.submit(*asked["cutedsl"])}
        futures |= {name: pool.submit(*pair) for name, pair in asked.items() if name not in futures}
        done = {name: future.result() for name, future in futures.items()}

        hipcc = folder / "rocm" / "bin" / "hipcc"
        hipcc.parent.mkdir(parents=True)
        hipcc.write_text(HIPCC)
        hipcc.chmod(0o755)
        with mock.patch.dict(os.environ, TILELANG_HIP_SAVE_TEMP_FILES="1"):
            for backend in HIP_BACKENDS:
                done[f"hip {backend}"] = pool.submit(job("add", execution_backend=backend), "MI300X").result()
        (folder / "notes").rename(folder / "our-notes")

        (folder / "cache" / "tlpool" / "notes-v1" / done["staged"].artifacts[0].key).unlink()
        done["not noted"] = pool.submit(*asked["staged"]).result()
        entry = done["cutedsl"].artifacts[0].path
        shutil.copytree(entry, folder / "whole")
        _leave_as_stock_does_before_a_launch(entry)
        with mock.patch.dict(os.environ, CUTE_DSL_LINEINFO="1"):  # or the entry would be stale
            done["no cubin"] = pool.submit(*asked["cutedsl"]).result()
        done["remained"] = done["no cubin"].artifacts[0].compile_remains
        shutil.copytree(folder / "whole", entry, dirs_exist_ok=True)
    return done | {"warnings": [call.args[0] for call in warning.call_args_list]}


def _leave_as_stock_does_before_a_launch(entry):
    manifest = json.loads((entry / "manifest.json").read_text())
    del manifest["files"]["kernel.cubin"]
    (entry / "manifest.json").write_text(json.dumps(manifest))
    (entry / "kernel.cubin").unlink()


@pytest.fixture(scope="module")
def by_stock(results, folder, settings):
    """The keys that stock TileLang hit, and what it detects on an MI300X."""
    code = f"""
import json, contextlib
seen = {{}}
stock_compile = tilelang.JITKernel._compile_and_create_adapter
tilelang.JITKernel._compile_and_create_adapter = None  # a miss raises
for row, (name, options, gpu) in {ROWS}.items():
    target("cpu" if gpu == "cpu" else "sm_90a")
    if row == "cutedsl":
        options = dict(target=dict(kind="cutedsl", arch="sm_90a"))
    kernel = getattr(targets, name)(**options)
    seen[row] = kernel._tilelang_cache_key
    if row == "cutedsl":
        seen["cubin needed"] = kernel.adapter.pymodule._cubin_needs_generation
x, y = torch.arange(8.0), torch.zeros(8)
kernel(x, y)
assert torch.equal(y, x * 2)

card = types.SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
vars(torch.cuda).update(is_available=lambda: True, current_device=int, get_device_properties=lambda _: card)
torch.version.hip, tilelang.env.TILELANG_DEFAULT_TARGET = "7.0", "auto"
tilelang.JITKernel._compile_and_create_adapter = stock_compile
from tilelang.cache.kernel_cache import KernelCache
generate = KernelCache._generate_key
def note_key(cache, **inputs):
    seen["hip " + inputs["execution_backend"]] = key = generate(cache, **inputs)
    return key
KernelCache._generate_key = note_key
for backend in {HIP_BACKENDS}:
    with contextlib.suppress(RuntimeError):
        targets.add(execution_backend=backend)
print(json.dumps(seen))
"""
    with targets.with_cutedsl(**settings, TILELANG_HIP_SAVE_TEMP_FILES="1"):
        printed = stock.build(folder / "cache", targets.WITHOUT_DRIVER + code)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("row", ROWS)
def test_stock_tilelang_hits(results, by_stock, row):
    assert results[row].status == "built", results[row].error
    assert by_stock[row] == results[row].artifacts[0].key


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_built_says_why(results, case):
    assert results[case].status == "failed"
    assert re.search(REFUSED[case][2], results[case].error.splitlines()[0]), results[case].error
    assert results[case].artifacts[0].path is None


def test_a_fat_binary_holds_each_architecture_and_keeps_its_own_name(results, folder):
    (binary,) = (folder / "cache").glob("*/cuda-binaries/*/kernel.fatbin")
    assert binary.read_bytes() in (results["fat"].artifacts[0].path / "executable.so").read_bytes()
    assert binary.read_bytes().count(b"\x7fELF") == 2
    assert results["fat"].artifacts[0].arch == "sm_80"


def test_cutedsl_gets_its_cubin_with_no_gpu(results, by_stock):
    assert by_stock["cubin needed"] is False
    assert not results["cutedsl"].artifacts[0].compile_remains
    assert "remains" not in results["cutedsl"].log
    assert b"libcuda.so.1" in (results["cutedsl"].artifacts[0].path / "launcher_lib.so").read_bytes()


def test_cutedsls_own_settings_reach_its_cubin(results):
    assert b".debug_line" in (results["cutedsl"].artifacts[0].path / "kernel.cubin").read_bytes()
    assert b".debug_line" not in (stock.ROOT / "tests" / "samples" / "cutedsl-scale.cubin").read_bytes()


def test_a_cutedsl_entry_with_no_cubin_says_that_a_compile_remains(results):
    assert (results["no cubin"].status, results["remained"]) == ("cached", True)
    (warning,) = results["warnings"]
    assert warning.startswith("A compile remains for the CuTeDSL kernel scale")
    assert warning in results["no cubin"].log


@pytest.mark.skipif(toolchain.has_hipcc(), reason="this machine has hipcc")
def test_hip_without_hipcc_is_a_clear_error(results):
    assert "Building for gfx942 needs hipcc" in results["no hipcc"].error


@pytest.mark.parametrize("backend", HIP_BACKENDS)
def test_hip_has_stocks_key_source_and_command_line(results, by_stock, folder, backend):
    def noted(name):
        words, source = json.loads((folder / name).read_text().splitlines()[HIP_BACKENDS.index(backend)])
        return [word for word in words if not word.endswith((".cc", ".cpp", ".so", ".hsaco"))], source

    result = results[f"hip {backend}"]
    assert "this hipcc only takes notes" in result.error
    assert result.artifacts[0].key == by_stock[f"hip {backend}"]
    words, source = noted("our-notes")
    assert (words, source) == noted("notes")
    assert "--offload-arch=gfx942" in words
    assert ("--save-temps" in words) == (backend == "cython")
    assert "tl_templates/hip" in source


@pytest.mark.skipif(not toolchain.has_hipcc(), reason="needs hipcc")
def test_hip_is_built_and_hit_where_there_is_hipcc(cache):
    with tlpool.Pool("MI300X", cache) as pool:
        report = pool.warm([job("add", execution_backend=backend) for backend in HIP_BACKENDS])
    report.raise_for_failures()
    assert all(result.artifacts[0].registers for result in report.results)
    code = f"""
        import targets
        for backend in {HIP_BACKENDS}:
            kernel = targets.add(execution_backend=backend, target=dict(kind="hip", mcpu="gfx942"))
            if torch.version.hip and torch.cuda.is_available():
                if torch.cuda.get_device_properties(0).gcnArchName.startswith("gfx942"):
                    x = torch.randn(64, device="cuda")
                    torch.testing.assert_close(kernel(x), x + 1)
        """
    stock.assert_hits(cache, code, arch=None)


def test_parameters_of_every_kind_are_described(results):
    assert results["tvm_ffi"].artifacts[0].params == (
        Param("float8_e4m3fn", ("n", 64)),
        Param("float4_e2m1fn", ("2 * n", 64)),
        Param("int32", ()),
        Param("float32", ("n", 64)),
    )


@pytest.mark.parametrize(
    ("row", "backend", "device", "host"),
    [
        ("tvm_ffi", "tvm_ffi", "__global__", "TVMFFIFunctionCall"),
        ("cython", "cython", "__global__", "cudaLaunchKernelEx"),
        ("nvrtc", "nvrtc", "__global__", "def call("),
        ("nvrtc_compiler", "tvm_ffi", "__global__", "TVMFFIFunctionCall"),
        ("cutedsl", "cutedsl", "@cute.kernel", "def call("),
        ("cpu", "cython", "double", "int32_t call("),
    ],
)
def test_each_backend_gives_its_sources_and_resource_use(results, row, backend, device, host):
    (artifact,) = results[row].artifacts
    assert artifact.backend == backend
    assert device in artifact.source
    assert host in artifact.host_source
    if row == "cpu":
        assert (artifact.registers, artifact.threads) == (None, None)
    else:
        assert 4 <= artifact.registers <= 32
        assert (artifact.shared_memory, artifact.threads) == (0, 64 if row == "tvm_ffi" else 32)


def test_resource_use_read_from_a_cubin_equals_what_ptxas_said(results):
    (heard,) = results["staged"].artifacts
    read = cubin.usage((heard.path / "executable.so").read_bytes())
    assert read.shared_memory >= 256
    assert (read.registers, read.shared_memory + 512) == (heard.registers, heard.shared_memory)
    assert cubin.usage((results["cpu"].artifacts[0].path / "kernel_lib.so").read_bytes()).registers is None


def test_an_entry_that_tlpool_did_not_build_gives_its_registers(results):
    (found,), (built,) = results["not noted"].artifacts, results["staged"].artifacts
    assert (found.status, found.registers, found.shared_memory) == ("cached", built.registers, None)
