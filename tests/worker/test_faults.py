"""Whatever a job does costs that job at most, and leaves no process."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import CancelledError, wait
from pathlib import Path

import psutil
import pytest

import tlpool
from tests.support import processes, stock
from tlpool import Job
from tlpool.adapter import toolchain

pytestmark = pytest.mark.slow


def hostile(name, *args):
    return Job(f"{stock.KERNELS}/hostile.py:{name}", args)


def good(n):
    return Job(f"{stock.KERNELS}/forms.py:lazy", (n,))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with tlpool.Pool("H100", folder / "cache", workers=2) as pool:
        pool.warm(hostile("raises"))  # so that the short deadlines below include no import
        futures = {
            name: pool.submit(hostile(name))
            for name in ("segfault", "exits", "raises", "invalid_cuda", "floods")
        }
        futures |= {n: pool.submit(good(n)) for n in range(1, 9)}
        futures["torch"] = pool.submit(Job(f"{stock.KERNELS}/at_import.py:fresh"))
        futures["c"] = pool.submit(hostile("hangs_in_c"), timeout=3)
        futures["nvcc"] = pool.submit(hostile("hangs_in_nvcc", str(folder)), timeout=6)
        for n in range(20):
            futures["import", n] = pool.submit(
                Job(f"{stock.KERNELS}/hangs_at_import.py:any", (n,)), timeout=3
            )
    return {name: future.result() for name, future in futures.items()}


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("segfault", "crashed", ["Segmentation fault", "phase elaborate", "in segfault"]),
        ("exits", "crashed", ["exited with status 0"]),
        ("raises", "failed", ["ValueError: no such tile", "hostile.py"]),
        ("invalid_cuda", "failed", ["device_kernel.cu(", '"no_such_function" is undefined']),
        ("c", "timeout", ["3 s", "phase elaborate", "in hangs_in_c"]),
        ("nvcc", "timeout", ["phase nvcc"]),
        (("import", 0), "timeout", ["phase import", "in stall_at_import"]),
        (("import", 19), "timeout", ["phase import", "in stall_at_import"]),
    ],
)
def test_each_fault_has_its_status_and_cause(results, name, status, words):
    assert results[name].status == status
    for word in words:
        assert word in results[name].error


def test_the_good_jobs_among_them_are_built(results):
    assert {results[name].status for name in (*range(1, 9), "torch", "floods")} == {"built"}


def test_an_error_is_the_kernels_own_without_the_headers_warnings(results):
    assert "warning" not in results["invalid_cuda"].error
    assert "__tlp" not in results["invalid_cuda"].error


def test_the_log_keeps_the_end_of_the_output(results):
    assert results["raises"].log == "about to fail\n"
    assert len(results["floods"].log) < 70_000
    assert results["floods"].log.endswith("the end\n")


def test_a_batch_that_hangs_or_fails_costs_only_the_culprit(tmp_path, monkeypatch):
    nvcc = tmp_path / "cuda" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(
        "#!/bin/sh\nfor last; do :; done\n"
        'case "$last" in */headers.cu) exit 1;; esac\n'  # so that the batch goes to a plain nvcc
        'if grep -qs 1.234500e+04 -- "$last"; then sleep 600; fi\n'
        'if grep -qs 5.432100e+04 -- "$last"; then echo "cicc: fatal error"; exit 1; fi\n'
        f'exec {toolchain.find_nvcc()} "$@"\n'
    )
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    faults = [(1, 12345.0, "timeout", "phase nvcc"), (3, 54321.0, "failed", "cicc: fatal error")]
    with tlpool.Pool("H100", tmp_path / "cache", workers=1) as pool:
        for n, step, status, words in faults:
            culprit = Job(f"{stock.KERNELS}/forms.py:lazy", (8,), {"step": step})
            futures = [pool.submit(good(n)), pool.submit(culprit, timeout=4), pool.submit(good(n + 1))]
            first, bad, second = (future.result() for future in futures)
            assert (first.status, bad.status, second.status) == ("built", status, "built")
            assert words in bad.error
            assert set(first._spans) & set(bad._spans), "they never shared a batch"


class TestOnePool:
    def test_work_survives_the_death_of_each_layer(self, shared_pool, tmp_path):
        for layer in range(4):  # the job's child, its module parent, the warm parent, the worker
            started, go = tmp_path / f"started{layer}", tmp_path / f"go{layer}"
            future = shared_pool.submit(hostile("waits_for", str(started), str(go), layer + 1))
            processes.until(started.exists)
            child = max(processes.running("forked"), key=lambda process: len(process.parents()))
            [child, *child.parents()][layer].kill()
            go.touch()
            assert future.result().status == "built", (layer, future.result().error)

    def test_cancelling_stops_a_running_job_and_time_in_the_queue_is_not_charged(self, shared_pool, tmp_path):
        running = shared_pool.submit(hostile("hangs_in_c", str(tmp_path / "started")))
        processes.until((tmp_path / "started").exists)
        queued = shared_pool.submit(hostile("raises"), timeout=2)
        assert not wait([queued], timeout=3).done
        assert running.cancel()
        assert wait([running]).done
        with pytest.raises(CancelledError):
            running.result()
        assert queued.result().status == "failed"
        processes.until(lambda: not any(process.name() == "sleep" for process in processes.ours()))

    def test_an_edited_file_is_never_served_stale(self, shared_pool, tmp_path):
        (tmp_path / "k.py").write_text(
            f"import sys; sys.path.append({str(stock.KERNELS)!r})\nimport forms, size\n"
            f"MORE = int(open('{tmp_path}/more.txt').read())\ndef f(): forms.lazy(size.N + MORE)"
        )
        (tmp_path / "size.py").write_text("N = 11")
        shapes = []
        for name, text in [("more.txt", "0"), ("size.py", "N = 12"), ("more.txt", "1")]:
            (tmp_path / name).write_text(text)
            shapes += [shared_pool.submit(Job(f"{tmp_path}/k.py:f")).result().artifacts[0].params[0].shape]
        assert shapes == [(11,), (12,), (13,)]


def test_a_job_that_keeps_killing_its_worker_takes_no_others(cache):
    with tlpool.Pool("cpu", cache) as pool:
        report = pool.warm([good(1), hostile("kills_its_worker"), good(2)])
    assert [result.status for result in report.results] == ["built", "crashed", "built"]


def warming(scratch, name, *args):
    """It ignores SIGCHLD, as a Ray actor may, so a killed worker's exit status reads 0."""
    job = f"tlpool.Job('{stock.KERNELS}/hostile.py:{name}', {args})"
    ignore = "signal.signal(signal.SIGCHLD, signal.SIG_IGN)"
    code = f"import signal, tlpool; {ignore}; tlpool.Pool('cpu').warm({job})"
    return {"args": [sys.executable, "-c", code], "env": {**os.environ, "TMPDIR": str(scratch)}}


@contextlib.contextmanager
def hanging_caller(scratch, folder):
    """A program whose job hangs. It is killed at the end."""
    with subprocess.Popen(**warming(scratch, "hangs_in_c", f"{folder}/started")) as caller:
        try:
            processes.until((folder / "started").exists)
            yield caller
        finally:
            caller.kill()


@pytest.mark.parametrize("worker_too", [False, True])
def test_killing_the_caller_leaves_no_process_and_no_scratch(tmp_path, worker_too):
    scratch = Path(tempfile.mkdtemp(dir=tmp_path))
    with hanging_caller(scratch, tmp_path) as caller:
        if worker_too:
            (worker,) = processes.running("main")
            caller.send_signal(signal.SIGSTOP)  # so that neither can clean up after the other
            worker.kill()
    processes.assert_none_left()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("survivor", ["caller", "warm parent", "nobody"])
def test_a_detached_process_is_ended_though_its_ancestors_have_died(tmp_path, survivor):
    with hanging_caller(tmp_path, tmp_path) as running:
        detached = psutil.Process(int(processes.until((tmp_path / "started").read_text)))
        child, _, warm, worker, caller = detached.parents()[:5]
        caller.suspend()
        worker.suspend()
        processes.until(lambda: caller.status() == worker.status() == psutil.STATUS_STOPPED)
        child.kill()
        processes.until(lambda: detached.parent() == worker)
        if survivor != "warm parent":
            warm.kill()
        worker.kill()
        if survivor == "caller":
            caller.resume()
        elif survivor == "nobody":
            running.kill()
            subprocess.run(**warming(tmp_path, "raises"), check=True)
        processes.until(lambda: detached not in processes.ours(), 30)
