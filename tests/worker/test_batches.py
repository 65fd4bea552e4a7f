"""The real batching, shelf and cores, with turns of the event loop in place of nvcc and lowering."""

import asyncio

import pytest

from tlpool.nvcc.command import DeviceBuild
from tlpool.worker import batches, primed
from tlpool.worker.cores import Cores, Meter, Stage

SOURCE = '#include <tl_templates/cuda/gemm.h>\nextern "C" __global__ void k() {}'


@pytest.mark.parametrize(("count", "kinds"), [(2, 12), (4, 3), (4, 8), (16, 24)])
def test_nvcc_is_not_primed_in_vain_however_many_sets_of_flags(tmp_path, monkeypatch, count, kinds):
    primes, runs = [], []

    async def start(nvcc, library):
        primes.append(nvcc)
        await asyncio.sleep(0.008)

    async def run(self, members, core, task):
        runs.append(members)
        await asyncio.sleep(0.004)
        batches._settle(members, "ptx")

    monkeypatch.setattr(primed.Primed, "start", start)
    monkeypatch.setattr(primed.Shelf, "_build_library", lambda self: asyncio.sleep(0))
    monkeypatch.setattr(batches.Batches, "_run", run)

    async def sweep():
        cores = Cores()
        cores.resize(count)
        pooled = batches.Batches(cores, None, tmp_path)

        async def job(number):
            meter = Meter(cores, "here", 0, 60)
            async with meter.on_core(Stage.FRONT):
                await asyncio.sleep(0.002)
            await pooled.ptx(DeviceBuild(("nvcc", "--cubin", f"-DKIND={number % kinds}"), SOURCE), meter, 1)

        await asyncio.wait_for(asyncio.gather(*map(job, range(96))), 60)

    asyncio.run(sweep())
    assert kinds <= len(primes) <= (kinds if kinds <= primed.MOST_KEPT else len(runs) + primed.MOST_KEPT)
