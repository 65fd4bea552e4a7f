"""The real batching, primed pool and cores, with turns of the event loop in place of nvcc and lowering."""

import asyncio

import pytest

from tlpool.nvcc.command import DeviceBuild
from tlpool.worker import batches, primed
from tlpool.worker.cores import Cores, Meter, Stage

SOURCE = '#include <tl_templates/cuda/gemm.h>\nextern "C" __global__ void k() {}'


def sweep(folder, monkeypatch, count, builds, priorities=None, lowering=True, **options):
    """Returns the nvccs that were primed, and the members of each run."""
    primes, runs = [], []

    async def start(nvcc, library, copies_ahead):
        primes.append(nvcc)
        await asyncio.sleep(0.008)

    async def run(self, members, core, task):
        runs.append(members)
        await asyncio.sleep(0.004)
        batches._settle(members, "ptx")

    monkeypatch.setattr(primed.PrimedNvcc, "start", start)
    monkeypatch.setattr(primed.PrimedPool, "_build_library", lambda self: asyncio.sleep(0))
    monkeypatch.setattr(batches.Batches, "_run", run)

    async def everything():
        cores = Cores()
        cores.resize(count)
        pooled = batches.Batches(cores, None, folder, **options)

        async def job(build, priority):
            meter = Meter(cores, "here", priority, 60)
            if lowering:
                async with meter.on_core(Stage.FRONT):
                    await asyncio.sleep(0.002)
            await pooled.ptx(build, meter, 1)

        await asyncio.wait_for(asyncio.gather(*map(job, builds, priorities or [0] * len(builds))), 60)

    asyncio.run(everything())
    return primes, runs


@pytest.mark.parametrize(("count", "kinds"), [(2, 12), (4, 3), (4, 8), (16, 24)])
def test_nvcc_is_not_primed_in_vain_however_many_sets_of_flags(tmp_path, monkeypatch, count, kinds):
    builds = [DeviceBuild(("nvcc", "--cubin", f"-DKIND={number % kinds}"), SOURCE) for number in range(96)]
    primes, runs = sweep(tmp_path, monkeypatch, count, builds)
    assert kinds <= len(primes) <= (kinds if kinds <= primed.MOST_KEPT else len(runs) + primed.MOST_KEPT)


@pytest.mark.parametrize("count", [1, 2, 16])
def test_kernels_with_strings_share_the_headers_and_no_run(tmp_path, monkeypatch, count):
    sources = [SOURCE, SOURCE.replace("{}", "{ device_assert(1); }")] * 48
    builds = [DeviceBuild(("nvcc", "--cubin"), source) for source in sources]
    primes, runs = sweep(tmp_path, monkeypatch, count, builds)
    assert len(primes) == 1
    assert [len(run) for run in runs if any(member.unit.solitary for member in run)] == [1] * 48


def test_kernels_with_strings_go_by_priority_and_not_by_cost(tmp_path, monkeypatch):
    build = DeviceBuild(("nvcc", "--cubin"), SOURCE.replace("{}", "{ device_assert(1); }"))
    _, runs = sweep(tmp_path, monkeypatch, 1, [build] * 4, priorities=[0, 0, 0, 9], lowering=False)
    assert [run[0].meter.priority for run in runs] == [9, 0, 0, 0]


def test_in_the_server_a_kernel_that_is_waited_for_has_a_run_of_its_own_and_first(tmp_path, monkeypatch):
    builds, priorities = [DeviceBuild(("nvcc", "--cubin"), SOURCE)] * 25, [-1] * 24 + [1]
    primes, runs = sweep(tmp_path, monkeypatch, 1, builds, priorities, lowering=False, is_resident=True)
    assert len(primes) == 1 and [member.meter.priority for member in runs[0]] == [1]
    assert sum(map(len, runs)) == 25 and 1 < max(map(len, runs)) < 8


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("kinds", [1, 6])
def test_the_server_primes_for_a_lone_kernel_only_when_no_other_waits(tmp_path, monkeypatch, count, kinds):
    builds = [DeviceBuild(("nvcc", "--cubin", f"-DKIND={number}"), SOURCE) for number in range(kinds)]
    _, runs = sweep(tmp_path, monkeypatch, count, builds, lowering=False, is_resident=True)
    assert [member.flags[-1] for run in runs for member in run] == [f"-DKIND={kinds - 1}"]
