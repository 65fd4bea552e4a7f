"""An nvcc that has read its headers serves later kernels, and losing it costs only time."""

import contextlib
import signal
import tempfile

import psutil
import pytest

import tlpool
from tests.support import processes, stock
from tlpool import Job

pytestmark = pytest.mark.slow


def ciccs():
    found = []
    for process in processes.ours():
        with contextlib.suppress(psutil.Error):
            if process.name() == "cicc" != process.parent().name():  # and not its waiting fork
                found.append(process)
    return found


def test_headers_are_read_once_and_again_for_a_new_include_and_a_lost_nvcc_is_done_without(
    tmp_path, monkeypatch
):
    (scratch := tmp_path / "a space and é").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)

    def lazy(n):
        return Job(f"{stock.KERNELS}/forms.py:lazy", (n,))

    def phases(*jobs):
        report = pool.warm(jobs)
        assert report.counts["built"] == len(jobs)
        return {phase for result in report.results for phase in result.seconds} & {"headers", "ptxas"}

    with tlpool.Pool("H100", tmp_path / "cache", workers=1) as pool:
        assert phases(lazy(1), lazy(2)) == {"headers", "ptxas"}
        assert phases(lazy(3)) == {"ptxas"}
        (first,) = ciccs()

        bad, good = pool.warm([Job(f"{stock.KERNELS}/hostile.py:invalid_cuda"), lazy(4)]).results
        assert (bad.status, good.status) == ("failed", "built")
        assert "__tlp" not in bad.error and ciccs() == [first]

        assert phases(Job(f"{stock.SAMPLES}:gemm", (256, 256, 256))) == {"headers", "ptxas"}
        processes.until(lambda: first not in ciccs())
        (second,) = ciccs()

        future = pool.submit(lazy(5))
        (fork,) = processes.until(second.children)
        fork.send_signal(signal.SIGKILL)
        assert future.result().status == "built"
        processes.until(lambda: not ciccs())
