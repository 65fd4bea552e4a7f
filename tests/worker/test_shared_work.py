"""What tasks of one worker share must not make one's fault another's."""

import asyncio
from types import SimpleNamespace

from msgspec.structs import replace

from tests.support import caches
from tlpool.core import messages, recording
from tlpool.core.build_context import BuildContext
from tlpool.nvcc.command import DeviceBuild
from tlpool.process import system
from tlpool.process.children import Children, ForkedProcess
from tlpool.results import Status
from tlpool.worker import main
from tlpool.worker.builder import Builder
from tlpool.worker.cores import Cores, Meter


def test_a_job_with_more_time_left_does_not_inherit_a_timeout(tmp_path):
    (slow := tmp_path / "nvcc").write_text('#!/bin/sh\nsleep 0.5; cp /bin/sh "$3"')
    slow.chmod(0o755)

    async def both():
        (cores := Cores()).resize(2)
        builder = Builder(cores, Children(), tmp_path, False)
        meters = [Meter(cores, "node", 0, 60, charged) for charged in (59.9, 0)]
        device = DeviceBuild((str(slow),), "")
        builds = (builder._binary(caches.binary("a").path, BuildContext(), device, each) for each in meters)
        return await asyncio.gather(*builds, return_exceptions=True)

    first, second = asyncio.run(both())
    assert (first.status, second.data[:4]) == ("timeout", b"\x7fELF")


def test_the_id_of_a_child_that_has_ended_is_never_signalled(tmp_path, monkeypatch):
    """Another process may have it by then."""
    signalled = []

    async def close_late():
        python = ForkedProcess.start("this", int, Children(), tmp_path, {})  # it ends at once
        while python.alive:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        monkeypatch.setattr(system, "kill", lambda *args: signalled.append(args))
        await python.stack()
        python.close()

    asyncio.run(close_late())
    assert signalled == []


def test_a_worker_keeps_its_latest_requests_and_asks_for_any_other(tmp_path, monkeypatch):
    requests = [kernel.request for kernel in recording.read(caches.SAMPLES / "v1.tlrec")]
    monkeypatch.setattr(main, "_KEPT_TIR_BYTES", len(requests[-1].tir + requests[-1].script))
    told, given = [], []

    async def build(command, reuse):
        given.append(command.request)
        return messages.Built(command.id, messages.Outcome(Status.BUILT))

    async def run():
        supervisor = SimpleNamespace(tell=told.append, children=Children(), scratch=tmp_path)
        worker = main.Worker(messages.Start("node", False), supervisor)
        worker._tasks.build = build
        worker._keep(messages.Elaborated(0, None, tuple(map(messages.KernelRequest, requests))))
        for request in (requests[0], requests[-1]):
            await worker._do(messages.Build(-1, 0, 60, None, replace(request, tir=b"", script=b"")))

    asyncio.run(run())
    assert (told[0].blame, told[1].outcome.status, given) == (False, "built", requests[-1:])
