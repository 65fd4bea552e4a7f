"""A job is well only if the program would compile nothing."""

import importlib
import os
import sys
import textwrap

import pytest

from tests.support import processes, stock
from tlpool import Job, Pool
from tlpool.cache import notes
from tlpool.pool import executor_of

pytestmark = pytest.mark.slow

HIDING = stock.KERNELS / "hiding.py"
MODEL = """
import os, types, torch, forms, settings
from settings import Table
WIDTH = 1
COMPUTED = int("1")
_made = None
def by_global(): forms.lazy(WIDTH + COMPUTED)
def by_helpers(): forms.lazy(settings.width() + Table.ROWS + settings.OPTIONS.depth)
def by_variable(): forms.lazy(int(os.environ.get("MODEL_WIDTH", "1")))
def once():
    global _made
    if not _made: _made = bool(forms.lazy(3))
"""
SETTINGS = """
import threading, types
_width = 1
OPTIONS = types.SimpleNamespace(depth=1, lock=threading.Lock())
class Table: ROWS = 1
def width(): return _width
def set_width(n):
    global _width
    _width = n
"""


def sizes(result):
    assert result.ok, result.error
    return sorted(artifact.params[0].shape[0] for artifact in result.artifacts)


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Writes a module of the user's, on the caller's path."""
    monkeypatch.syspath_prepend(stock.KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, text):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    yield write
    for name in names:
        sys.modules.pop(name, None)


class TestOnePool:
    def test_kernels_of_forks_programs_and_threads_are_built(self, shared_pool):
        assert sizes(shared_pool.submit(Job(f"{HIDING}:in_other_processes")).result()) == [1, 2, 3, 4, 5, 6]

    def test_a_fork_that_is_left_running_is_named(self, shared_pool, caplog):
        shared_pool.submit(Job(f"{HIDING}:leaves_a_fork")).result()
        assert "left a fork" in caplog.text

    def test_a_caught_error_that_a_gpu_would_not_give_fails_the_job(self, shared_pool):
        jobs = [Job(f"{HIDING}:catches", [what]) for what in ("attribute", "value", "nothing")]
        attribute, value, nothing, forked = shared_pool.warm(
            [*jobs, Job(f"{HIDING}:catches_in_a_fork")]
        ).results
        assert sizes(nothing) == [1, 2]
        for result, cause in (
            (attribute, "get_kernel_source"),
            (value, "item()"),
            (forked, "get_kernel_source"),
        ):
            assert (result.status, cause in result.error, result.artifacts[0].ok) == ("failed", True, True)

    def test_a_job_sees_what_the_caller_has_changed(self, shared_pool, own, monkeypatch, caplog):
        def built(kernel):
            return sizes(shared_pool.submit(Job(kernel)).result())

        # The caller itself needs no TileLang for this.
        own("settings", SETTINGS)
        own("model", MODEL.replace("torch, forms, ", "").replace("forms.", "__import__('forms')."))
        model, settings = map(importlib.import_module, ("model", "settings"))
        assert (built(model.by_global), built(model.by_helpers), built(model.by_variable)) == ([2], [3], [1])
        model.WIDTH, model.COMPUTED, settings.Table.ROWS, settings.OPTIONS.depth = 2, 3, 2, 2
        settings.set_width(2)
        monkeypatch.setenv("MODEL_WIDTH", "4")
        assert (built(model.by_global), built(model.by_helpers), built(model.by_variable)) == ([5], [6], [4])
        assert built(lambda: model.by_global()) == [5]
        settings.width = lambda: 1
        assert built(model.by_helpers) == [5]
        assert not caplog.text

        model._made = True  # the job's own code sets it, so it is the job's
        assert built(model.once) == [3] and "model._made" in caplog.text
        assert built("model:by_global") == [2] and "model.WIDTH is 2 in the caller" in caplog.text
        own("model", MODEL.replace("WIDTH + COMPUTED", "7"))
        assert (
            "edited since the caller imported it" in shared_pool.submit(Job(model.by_global)).result().error
        )

    def test_what_an_import_asks_the_gpu_is_not_taken_from_the_caller(self, shared_pool, own, caplog):
        own(
            "sized",
            """
            import sys
            torch = sys.modules.get("tlpool.adapter.capture") and sys.modules["torch"]
            SMS = torch.cuda.get_device_properties(0).multi_processor_count if torch else 108
            def build(): __import__("forms").lazy(SMS)
            """,
        )
        assert sizes(shared_pool.submit(Job(importlib.import_module("sized").build), "H100").result()) == [
            132
        ]
        assert "sized.SMS is 108 in the caller" in caplog.text

    @pytest.mark.parametrize(
        ("start", "use"),
        [
            ("pool = futures.ThreadPoolExecutor(1)", "pool.submit(int).result()"),
            ("pool = multiprocessing.Pool(1)", "pool.apply(int)"),
            ("torch.set_num_threads(2)", "(torch.ones(2000, 2000) * 2).sum()"),
        ],
        ids=["threads", "processes", "torch"],
    )
    def test_a_module_that_starts_threads_is_imported_for_each_job(self, shared_pool, own, start, use):
        head = "import multiprocessing, torch, forms\nfrom concurrent import futures"
        own("busy", f"{head}\n{start}\n{use}\nforms.lazy(9)\ndef build(n):\n    {use}\n    forms.lazy(n)")
        report = shared_pool.warm([Job("busy:build", [n]) for n in (1, 2)], timeout=60)
        assert list(map(sizes, report.results)) == [[1], [2]]

    def test_import_time_kernels_outlive_the_first_job(self, shared_pool, own, tmp_path):
        own(
            "eager",
            """
            import forms
            forms.lazy(40)
            def build(n): forms.lazy(n)
            """,
        )
        first = shared_pool.submit(Job("eager:build", [41]))
        cache = executor_of(shared_pool).cache
        processes.until(lambda: any(note.request.params[0].shape == (41,) for note in notes.read_all(cache)))
        first.cancel()
        assert sizes(shared_pool.submit(Job("eager:build", [1])).result()) == [1]
        stock.assert_hits(cache.root, "import forms; forms.lazy(40)", "cpu")

    def test_a_hung_import_is_tried_again_once_its_file_is_mended(self, shared_pool, own, tmp_path):
        own("part", "import time; time.sleep(600)")
        own("whole", "import forms, part\ndef build(): forms.lazy(1)")
        own("keeper", "import time\ndef wait(): time.sleep(600)")
        with Pool("cpu", tmp_path / "cache", workers=2) as pool:
            busy = pool.submit(Job("keeper:wait"))
            assert pool.submit(Job("whole:build"), timeout=2).result().status == "timeout"
            own("part", "")
            assert sizes(pool.submit(Job("whole:build"), timeout=2.5).result()) == [1]
            busy.cancel()

    def test_a_name_that_is_not_utf_8_costs_no_job(self, shared_pool, tmp_path, monkeypatch):
        (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
        (folder / "k.py").write_text(
            "import forms\ndef build(): forms.lazy(1)\ndef fail(): raise OSError(__file__)"
        )
        monkeypatch.syspath_prepend(stock.KERNELS)
        monkeypatch.chdir(folder)
        good, bad = shared_pool.warm([Job("k.py:build"), Job("k.py:fail")]).results
        assert (sizes(good), str(folder) in bad.error) == ([1], True)
