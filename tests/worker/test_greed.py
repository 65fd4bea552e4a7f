"""A job's memory, its output and a passing fault cost that job at most."""

import pytest

import tlpool
from tests.support import stock
from tlpool import Job

pytestmark = pytest.mark.slow


def greedy(name, *args):
    return Job(f"{stock.KERNELS}/greedy.py:{name}", tuple(map(str, args)))


def good(n):
    return Job(f"{stock.KERNELS}/greedy.py:lazy", (n,))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("greed")
    (folder / "eats_at_import.py").write_text("import time; held = b'x' * (900 << 20); time.sleep(600)")
    names = ("eats", "eats_in_children", "eats_in_nvcc", "forks", "prints_gigabytes", "finds_the_disk_full")
    jobs = {name: greedy(name) for name in names} | {n: good(n) for n in range(10, 14)}
    jobs["import"] = Job(f"{folder}/eats_at_import.py:any")
    jobs["frozen"] = greedy("is_frozen_once", folder / "frozen")
    jobs["full once"] = greedy("finds_the_disk_full", folder / "full")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TLPOOL_JOB_MEMORY_GIB", "0.75")
        patch.setenv("TLPOOL_SILENCE_SECONDS", "12")
        with tlpool.Pool("H100", folder / "cache", workers=2, timeout=120) as pool:
            futures = {name: pool.submit(job) for name, job in jobs.items()}
            return {name: future.result(300) for name, future in futures.items()}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("eats", "in phase elaborate"),
        ("eats_in_children", "in phase elaborate"),
        ("import", "in phase import"),
        ("eats_in_nvcc", "The compiler"),
    ],
)
def test_a_job_is_ended_at_its_memory_limit(results, name, words):
    assert results[name].status == "failed"
    for word in ("memory limit of 0.75 GiB", "TLPOOL_JOB_MEMORY_GIB", words):
        assert word in results[name].error


def test_pages_that_forks_share_count_once(results):
    assert results["forks"].status == "built"


def test_gigabytes_of_output_are_dropped_and_counted(results):
    assert results["prints_gigabytes"].error.startswith("ValueError: the end")
    assert results["prints_gigabytes"].log == "[1,999,934,464 earlier bytes were dropped]\n" + "x" * 65536


def test_the_neighbours_are_built(results):
    assert {results[n].status for n in range(10, 14)} == {"built"}


def test_a_frozen_job_runs_again(results):
    assert results["frozen"].status == "built"


def test_a_job_that_finds_the_disk_full_runs_again_and_then_says_what_to_do(results):
    assert results["full once"].status == "built"
    assert "scratch disk was full" in results["full once"].log
    assert results["finds_the_disk_full"].status == "failed"
    assert "set TMPDIR" in results["finds_the_disk_full"].error
