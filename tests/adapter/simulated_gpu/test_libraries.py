"""Real libraries other than torch, in a program that runs under a simulated GPU."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import commands, targets
from tlpool.core import gpus
from tlpool.process.session import Journal, Notice, Session

LIBRARIES = Path(sys.prefix, "gpu-libraries")  # scripts/setup installs them

pytestmark = pytest.mark.slow


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Runs the code, and returns the last line that it printed, as JSON, and the session's notices."""
    assert LIBRARIES.is_dir(), "run `scripts/setup dev`"
    monkeypatch.setenv("PYTHONPATH", commands.environment(PYTHONPATH=LIBRARIES)["PYTHONPATH"])
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "triton"))

    def run(code, gpu="H100"):
        (tmp_path / "program.py").write_text("import json\n" + textwrap.dedent(code))
        (tmp_path / "journal").write_text("")
        session = Session(
            str(tmp_path / "journal"), str(tmp_path / "out.tlrec"), gpus.resolve(gpu), is_rehearsal=True
        )
        with session.entered():
            done = subprocess.run(
                [sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300
            )
        assert done.returncode == 0, done.stderr[-4000:]
        refusals = [text for kind, text in Journal(session).unread() if kind == Notice.ERROR]
        return json.loads(done.stdout.splitlines()[-1]), refusals

    return run


def test_each_way_of_asking_is_answered_from_the_profile(simulate):
    answers, refusals = simulate("""
        import pynvml
        import ctypes, os, subprocess
        from cuda.bindings import driver, runtime
        from triton.runtime import driver as triton_driver

        def by_ctypes(library, name):
            value, function = ctypes.c_int(), getattr(ctypes.CDLL(library), name)
            function.argtypes = [ctypes.POINTER(ctypes.c_int), ctypes.c_int, ctypes.c_int]
            assert function(value, 16, 0) == 0
            return value.value

        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        active = triton_driver.active
        count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        smi = "nvidia-smi --query-gpu=name,compute_cap --format=csv,noheader"
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        shell = subprocess.getoutput
        print(json.dumps({
            "SMs": [
                by_ctypes("libcuda.so.1", "cuDeviceGetAttribute"),
                by_ctypes("libcudart.so", "cudaDeviceGetAttribute"),
                driver.cuDeviceGetAttribute(count, driver.cuDeviceGet(0)[1])[1],
                runtime.cudaGetDeviceProperties(0)[1].multiProcessorCount,
                active.utils.get_device_properties(0)["multiprocessor_count"],
            ],
            "NVML": [pynvml.nvmlDeviceGetName(card), *pynvml.nvmlDeviceGetCudaComputeCapability(card)],
            "driver": driver.cuDriverGetVersion()[1] == runtime.cudaDriverGetVersion()[1] >= 12000,
            "memory": [pynvml.nvmlDeviceGetMemoryInfo(card, v).total for v in (None, pynvml.nvmlMemory_v2)],
            "Triton": [active.get_current_target().arch, str(active.get_active_torch_device())],
            "smi": [subprocess.check_output(smi.split(), text=True), shell(smi + " | cut -c8-")],
            "visible": [os.environ["CUDA_VISIBLE_DEVICES"], shell("echo $CUDA_VISIBLE_DEVICES")],
        }))
        """, "B200")  # fmt: skip
    assert answers == {
        "SMs": [148] * 5,
        "NVML": ["NVIDIA B200", 10, 0],
        "driver": True,
        "memory": [191502876672] * 2,
        "Triton": [100, "cuda:0"],
        "smi": ["NVIDIA B200, 10.0\n", "B200, 10.0"],
        "visible": ["0", ""],
    }
    assert refusals == []


def test_what_the_profile_cannot_answer_is_refused_and_noted_though_the_program_swallows_it(simulate):
    errors, refusals = simulate("""
        import subprocess, pynvml, triton
        pynvml.nvmlInit()
        card, errors = pynvml.nvmlDeviceGetHandleByIndex(0), []
        for ask in (
            lambda: pynvml.nvmlDeviceGetPowerUsage(card),
            lambda: pynvml.nvmlDeviceGetName(card),
            lambda: triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"],
            lambda: subprocess.run(["nvidia-smi", "topo", "-m"], check=True),
        ):
            try:
                ask()
            except Exception as error:
                errors.append(type(error).__name__)
        print(json.dumps(errors))
        """, "sm_90a")  # fmt: skip
    assert errors == ["NVMLError_NotSupported"] * 2 + ["Unanswered", "CalledProcessError"]
    for refusal, subject in zip(refusals, ["PowerUsage", "name", "max_shared_mem", "topo -m"], strict=True):
        assert subject in refusal


def test_triton_kernels_do_nothing_and_leave_nothing(simulate, tmp_path):
    seen, _ = simulate("""
        import torch, triton, triton.language as tl
        from triton.experimental import gluon

        @triton.jit
        def put(address, value):
            tl.store(address, value)

        configs = [triton.Config({"BLOCK": size}) for size in (2, 4)]

        @triton.autotune(configs, key=["n"], cache_results=True)
        @triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
        @triton.jit
        def spread(lengths, direct, through_a_call, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
            start = tl.load(lengths + tl.program_id(0))
            address = direct + start
            tl.store(address, start)
            put(through_a_call + start, start)

        @gluon.jit
        def in_gluon(out):
            put(out, 0)

        kinds = [torch.int64, torch.int64, torch.float32, torch.float32]
        given = [torch.tensor([3141, 5926], dtype=kind, device="cuda") for kind in kinds]
        spread[(2,)](*given[:3], 2)
        in_gluon[(1,)](given[3])
        warmed = put.warmup(torch.int64, 1, grid=(1,), num_warps=8)
        calls = []
        times = triton.testing.do_bench(lambda: calls.append(1), quantiles=[0.5, 0.2, 0.8])
        kept = [tensor.tolist() == [3141, 5926] for tensor in given]
        print(json.dumps([kept, warmed.metadata.num_warps, len(calls), [time > 0 for time in times]]))
        """)
    assert seen == [[True, False, False, False], 8, 1, [True] * 3]
    assert not (tmp_path / "triton").exists()


def test_native_code_that_links_to_the_driver_loads_and_its_kernels_do_nothing(simulate, tmp_path):
    def build(name, source, *flags):
        command = ["g++", "-x", "c", "-", "-x", "none", "-shared", "-fPIC", "-o", name, *flags]
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)

    build("driver.so", "int cuLaunchKernel(void) { return 0; }", "-Wl,-soname,libcuda.so.1")
    source = """
        int cuLaunchKernel(void);
        int launch(void) { return cuLaunchKernel(); }
        int __tvm_ffi_kernel(void) { __builtin_trap(); }
        int __tvm_ffi_host(void *self, void *args, int count, long *result) {
            result[0] = 1, result[1] = count;  // the type index of an int, and its value
            return 0;
        }
    """
    build("extension.so", source, "driver.so")
    seen, _ = simulate("""
        import ctypes, torch, tvm_ffi
        ctypes.CDLL("./extension.so")
        module, out = tvm_ffi.load_module("./extension.so"), torch.tensor([3141.0, 5926], device="cuda")
        module.kernel(out)
        print(json.dumps([out.tolist() == [3141, 5926], module.host(7, 7)]))
        """)
    assert seen == [False, 2]


def test_two_ranks_meet_with_the_nccl_backend(simulate):
    seen, refusals = simulate("""
        import os, torch, torch.distributed as dist

        def main(rank):
            card = torch.device("cuda", rank)
            store = "file://" + os.path.abspath("store")
            dist.init_process_group("nccl", store, rank=rank, world_size=2, device_id=card)
            ranks, sent = [None, None], torch.tensor([3141, 5926], device="cuda")
            dist.all_gather_object(ranks, rank)
            gathered, reduced = torch.cat([sent, sent]), sent.clone()
            dist.all_gather_into_tensor(gathered, sent, group=dist.new_group([0, 1]))
            dist.all_reduce(reduced, async_op=True).wait()
            dist.barrier(device_ids=[rank])
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3).cuda(), device_ids=[rank])
            with model.no_sync():
                model(torch.ones(2, 4, device="cuda")).sum().backward()
            kept = [tensor.tolist()[:2] == [3141, 5926] for tensor in (sent, gathered, reduced)]
            shape = model.module.weight.grad.shape
            if rank == 0:
                print(json.dumps([dist.get_backend(), ranks, kept, shape]), flush=True)
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
        """)
    assert seen == ["nccl", [0, 1], [True, False, False], [3, 4]]
    assert refusals == []


@targets.with_cutedsl()
def test_cutedsl_compiles_nothing_and_its_kernels_do_nothing(simulate, tmp_path):
    seen, refusals = simulate("""
        import torch, cutlass.cute as cute
        from cutlass.cute.runtime import from_dlpack

        @cute.jit
        def launch(first, second):
            raise AssertionError("it was compiled")

        given = [torch.tensor([3141.0, 5926], device="cuda") for _ in range(3)]
        converted = from_dlpack(given[0]).mark_layout_dynamic()
        compiled = cute.compile(launch, converted, given[1])
        compiled(converted, given[1])
        compiled.export_to_c("kernel.o", function_name="launch")
        print(json.dumps([tensor.tolist() == [3141, 5926] for tensor in given]))
        """)
    assert (seen, refusals) == ([False, False, True], [])
    assert not (tmp_path / "kernel.o").exists()


def test_an_operator_with_no_meta_kernel_gives_unknown_results(simulate):
    seen, _ = simulate("""
        import torch
        library = torch.library.Library("native", "DEF")
        library.define("relayout(Tensor(a) x) -> Tensor(a)")
        library.define("into(Tensor x, Tensor(a!) out) -> (Tensor(a!), Tensor)")
        library.define("sparse_prefill_fwd(Tensor q, int d_v) -> Tensor[]")
        library.define("several(Tensor x) -> Tensor[]")
        ops, x, out = torch.ops.native, torch.full((2, 4, 6), 7.0, device="cuda"), torch.ones(3).cuda() * 7
        results = [x, ops.relayout(x), *ops.into(x, out), *ops.sparse_prefill_fwd(x, 5)]
        seen = [[*each.shape, each.is_cuda, each.flatten()[0].item() == 7] for each in results]
        try:
            ops.several(x)
        except NotImplementedError:
            print(json.dumps(seen))
        """)
    unknown = [[2, 4, 6], [3], [2, 4, 6], [2, 4, 5], [2, 4], [2, 4]]
    assert seen == [[2, 4, 6, True, True], *([*shape, True, False] for shape in unknown)]


def test_a_graph_in_a_memory_pool_holds_only_what_the_program_keeps(simulate):
    seen, refusals = simulate("""
        import torch
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(), torch.cuda.use_mem_pool(torch.cuda.MemPool()), torch.cuda.graph(graph):
            x = torch.ones(1).to("cuda", torch.int8).expand(1 << 30)
            for _ in range(10):
                x = x + 1
        print(json.dumps([str(x.device), torch.cuda.memory_allocated() >> 30]))
        """)
    assert (seen, refusals) == (["cuda:0", 1], [])
