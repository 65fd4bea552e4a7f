"""GPUs that are lost, cannot start or differ from the rest."""

import queue
import sys
from types import SimpleNamespace

import pytest

from tlpool.core import gpus
from tlpool.core.measurement import Card
from tlpool.core.messages import JobEnvironment
from tlpool.fleet.gpu_connection import LocalGpuConnection
from tlpool.process.handle import WorkerGone
from tlpool.tune.gpu_pool import GpuPool
from tlpool.tune.gpu_runner import GpuRunner

MODEL = "NVIDIA H100 80GB HBM3"


def runner(*cards):
    """Each opening gives the next card, until there is none."""
    left = list(cards)

    def open_():
        if not left:
            raise WorkerGone("the node died")
        return left.pop(0)

    return SimpleNamespace(open=open_, connection=SimpleNamespace(close=lambda: None))


def card(model=MODEL, driver="580"):
    return Card(model, "sm_90a", driver, "node")


def heard(runners, works, count):
    events, said = queue.SimpleQueue(), []
    gpu_pool = GpuPool(runners, gpus.resolve("H100"), events.put, said.append)
    for work in works:
        gpu_pool.give(0, work, said.append, lambda reason: reason)
    gpu_pool.start()
    while len(said) < count:
        events.get(timeout=60)()
    gpu_pool.close()
    return said


def kills_its_gpu(runner):
    raise WorkerGone("the worker died")


def test_a_task_that_keeps_losing_its_gpu_costs_only_itself():
    lost, other = heard([runner(card(), card(), card())], [kills_its_gpu, lambda _: "timed"], 2)
    assert "lost each time" in lost and other == "timed"


@pytest.mark.parametrize(
    ("cards", "words"),
    [
        ([], "the node died"),
        ([card("NVIDIA H100 PCIe")], "not of the type H100"),
        ([card(), card(driver="590")], "cannot be compared"),
    ],
)
def test_when_no_gpu_is_left_the_sweep_is_told_why(cards, words):
    (reason,) = heard([runner(*cards)], [kills_its_gpu], 1)
    assert reason.startswith("No GPU is left") and words in reason


def test_a_gpu_process_that_cannot_import_torch_says_so(tmp_path, monkeypatch):
    (tmp_path / "tilelang.py").write_text("raise ImportError('no libcudart')")
    (tmp_path / "torch.py").write_text("raise ImportError('no libcudart')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    connection = LocalGpuConnection("")
    with pytest.raises(WorkerGone, match="cannot start: ImportError: no libcudart"):
        GpuRunner(connection, JobEnvironment(gpus.resolve("cpu"), {}), None, 60, 60).open()
    connection.close()
