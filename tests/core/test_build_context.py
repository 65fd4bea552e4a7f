"""What changes a binary and not its key is noted with the entry, and compared by warm, check and unpack."""

import shutil
import struct

import pytest

from tests.support import caches, commands, stock
from tlpool import Job
from tlpool.cache import inspection
from tlpool.cache.store import Cache, CacheError
from tlpool.core.build_context import BuildContext
from tlpool.core.measurement import Card, Measurement
from tlpool.core.messages import Entry
from tlpool.results import TrialStatus
from tlpool.tune.saved_trials import SavedTrials

SCALED = stock.KERNELS / "scaled.py"


def multiplies_by(result, factor):
    assert result.ok, result.error
    return struct.pack("f", factor) in (result.artifacts[0].path / "executable.so").read_bytes()


def write_header(folder, factor):
    (folder / "inner.h").write_text(f"#define FACTOR {factor}f\n")
    (folder / "scale.h").write_text('#include "inner.h"\n#define scale(x) (x * FACTOR)\n')


@pytest.mark.slow
class TestOnePool:
    def test_an_edited_header_is_seen_by_warm_check_and_unpack(self, shared_pool, tmp_path, monkeypatch):
        def warm(blocks):
            return shared_pool.submit(Job(f"{SCALED}:included", (blocks,)), "H100").result()

        monkeypatch.chdir(tmp_path)  # after the pool has started
        write_header(tmp_path, 1234.5)
        first = warm(2)
        assert multiplies_by(first, 1234.5) and warm(2).status == "cached"
        cache = first.artifacts[0].path.parents[3]
        caches.run(cache, "pack", "old.tlpack")
        shutil.copytree(cache, "old")

        write_header(tmp_path, 6789.5)
        assert multiplies_by(warm(3), 6789.5)  # the same device source
        assert (warm(2).status, multiplies_by(first, 6789.5)) == ("built", True)
        assert not list(cache.glob("*/cuda-binaries/*"))  # stock would take it, whatever its header

        (tmp_path / "s.toml").write_text(f'[[kernel]]\nname = "{SCALED}:included"\nargs = [2]')
        printed = commands.tlpool("check", "s.toml", "-g", "H100", "--cache-dir", "old", status=1).stdout
        assert "1 stale" in printed and "header inner.h: it has changed" in printed
        assert "header inner.h" in caches.run("new", "unpack", "old.tlpack", status=1)
        assert not list(tmp_path.glob("new/*/*/kernels/*"))
        caches.run(cache, "pack", "new.tlpack")
        caches.run("old", "unpack", "new.tlpack")
        (library,) = tmp_path.glob(f"old/*/*/kernels/{first.artifacts[0].key}/executable.so")
        assert struct.pack("f", 6789.5) in library.read_bytes()

    def test_callbacks_and_nvccs_variables_rebuild_an_entry(self, shared_pool, monkeypatch):
        def submit(factor=None):
            return shared_pool.submit(Job(f"{SCALED}:under_callback", (factor,)), "H100")

        assert multiplies_by(submit().result(), 1234.5)
        assert multiplies_by(submit(2345.5).result(), 2345.5)
        assert submit(2345.5).result().status == "cached"
        in_flight = submit(3456.5)
        monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DBY=4567.5f")
        later = submit()
        assert (in_flight.result().status, later.result().status) == ("built", "built")
        assert multiplies_by(submit().result(), 4567.5)
        monkeypatch.delenv("NVCC_APPEND_FLAGS")
        assert multiplies_by(submit().result(), 1234.5)

        both = shared_pool.warm([Job(f"{SCALED}:under_callback", (f,)) for f in (None, 2345.5)], "H100")
        assert [result.status for result in both.results] == ["cached", "failed"]
        assert "tilelang_callback_cuda_postproc" in both.results[1].error
        heard = []
        across = shared_pool.warm(Job(f"{SCALED}:by_gpu"), ["H100", "H200"], on_result=heard.append)
        assert sorted(result.ok for result in heard) == [False, True] and not across.ok


@pytest.mark.slow
def test_on_0_1_12_another_nvcc_is_seen_though_the_key_lacks_it(tmp_path):
    def run(*words, status=0, **env):
        env = {"TILELANG_CACHE_DIR": tmp_path / "cache", **env}
        return commands.tlpool(*words, cwd=tmp_path, version="0.1.12", status=status, **env)

    (other,) = commands.OTHER_NVCC.glob("nvidia/*/bin/nvcc")
    program = stock.RARE_GC + "import scaled; scaled.by_macro()"
    run("record", "-g", "H100", "-o", "a.tlrec", "--", commands.TLPOOL[0], "-c", program)
    run("warm", "a.tlrec")
    run("check", "a.tlrec")
    run("cache", "pack", "a.tlpack")
    assert "nvcc: " in run("check", "a.tlrec", status=1, CUDA_HOME=other.parents[1]).stdout
    assert "nvcc: " in run("cache", "unpack", "a.tlpack", CUDA_HOME=other.parents[1]).stderr
    assert "NVCC_APPEND_FLAGS" in run("check", "a.tlrec", status=1, NVCC_APPEND_FLAGS="-G").stdout
    assert "NVCC_APPEND_FLAGS" in run("cache", "unpack", "a.tlpack", NVCC_APPEND_FLAGS="-G").stderr


def test_a_tuning_result_goes_with_the_stale_entry_that_it_copies(cache):
    caches.fill(cache, [caches.kernel("a"), caches.tuned("a"), caches.tuned("b")])
    Cache([cache]).publish(inspection.with_context(caches.kernel("a"), BuildContext({"/a.h": "1"})))
    assert [(cache / caches.tuned(name).path).exists() for name in "ab"] == [False, True]


def test_an_entry_of_an_unknown_tilelang_is_left_alone(cache):
    path = f"0.2.0/linux-x86_64/kernels/{caches.key('a')}"
    (cache / path).mkdir(parents=True)
    (cache / path / "kernel.bin").write_text("another layout")
    with pytest.raises(CacheError, match="layout tlpool does not know"):
        Cache([cache]).publish(Entry(path, caches.kernel("a").files))
    assert (cache / path / "kernel.bin").exists()


def test_a_trial_of_another_binary_is_not_resumed(cache):
    def saved(context):
        return SavedTrials(Cache([cache]), Card("H100", "sm_90a", "580", "node"), "", 30, {"key": context})

    cache.mkdir()
    saved(b"old").write({"key": Measurement(TrialStatus.OK, None, (1.0,))})
    assert saved(b"old").read(["key"]) and not saved(b"new").read(["key"])
