"""Nodes whose cache, code or card is not what the caller expects."""

import os
import shutil
import struct
import time
from pathlib import Path

import pytest

import tlpool
from tests.support import commands, loopback, processes, stock

pytestmark = pytest.mark.slow


def lazy(n):
    return tlpool.Job(f"{stock.KERNELS}/forms.py:lazy", (n,))


def keys_on(node):
    return {entry.name for entry in node.cache.glob("*/*/kernels/*")}


def test_pruned_entries_cost_no_later_job_and_a_new_node_gets_those_that_remain(cache, monkeypatch):
    from tlpool.fleet.ray import fleet

    with loopback.cluster() as cluster:
        first = cluster.add("H100")
        with tlpool.Pool("H100", cache, cluster.address, replicate=True) as pool:
            gone, kept = (result.artifacts[0] for result in pool.warm([lazy(1), lazy(2)]).results)
            shutil.rmtree(gone.path)
            shutil.rmtree(first.cache)
            late = cluster.add("H100", cores=0)
            # An idle actor ends, and the one that follows it knows nothing of what was sent.
            nodes = tlpool.pool.executor_of(pool).dispatcher.fleet
            with monkeypatch.context() as patch:
                patch.setattr(fleet, "RETIRE_SECONDS", 0)
                processes.until(lambda: len(nodes._nodes) == 2 and not nodes._workers)
            # A node that takes long to catch up is not idle meanwhile.
            replicate = fleet.NodeWorker.replicate
            monkeypatch.setattr(
                fleet.NodeWorker, "replicate", lambda *args: (time.sleep(2), replicate(*args))
            )
            monkeypatch.setattr(fleet, "RETIRE_SECONDS", 1)
            result = pool.submit(lazy(3)).result()
            assert result.ok, result.error
        assert keys_on(first) == {result.artifacts[0].key}
        assert keys_on(late) == {result.artifacts[0].key, kept.key}


def test_nodes_with_other_code_of_the_same_version_are_left_out_and_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Ray puts the caller's folder on its workers' path
    edits = {"starts": ("8 << 20", "4 << 20"), "dies": ("def describe(", "def introduce(")}
    with loopback.cluster() as cluster:
        for name, edit in edits.items():
            other = shutil.copytree(Path(tlpool.__file__).parent, tmp_path / name / "tlpool")
            (other / "fleet" / "ray" / "code_version.py").unlink(
                missing_ok=True
            )  # as before there was a check
            actor = other / "fleet" / "ray" / "actor.py"
            actor.write_text(actor.read_text().replace(*edit))
            path = os.pathsep.join([str(other.parent), os.environ.get("PYTHONPATH", "")])
            cluster.add("A40", env={"PYTHONPATH": path})
        with (
            pytest.raises(tlpool.SetupError) as refusal,
            tlpool.Pool("H100", tmp_path / "cache", cluster.address, placement="any") as pool,
        ):
            pool.warm(lazy(1))
        said = commands.tlpool("doctor", "--address", cluster.address, status=1).stdout
    for name in edits:
        reason = f"its tlpool in {tmp_path / name}/tlpool is {tlpool.__version__} (code "
        assert reason in str(refusal.value) and reason in said
    assert "No profile matches the label A40" in said
    assert "No node fits H100" not in said


def test_a_node_follows_the_callers_variables_and_headers_and_frees_old_code(cache, tmp_path, monkeypatch):
    (tmp_path / "k.py").write_text(
        "import os, scaled\ndef f(): scaled.included(int(os.environ.get('BLOCKS_WANTED', 1)))"
    )
    shutil.copy(stock.KERNELS / "scaled.py", tmp_path)
    with loopback.cluster() as cluster:
        node = cluster.add("H100")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("BLOCKS_WANTED", "7")
        monkeypatch.setattr("tlpool.dispatch.dispatcher.SPARE_CODE", 1)
        with tlpool.Pool("H100", cache, cluster.address, replicate=True) as pool:
            for factor in (1234.5, 2345.5, 3456.5):
                (tmp_path / "scale.h").write_text(f"#define scale(x) (x * {factor}f)")
                (artifact,) = pool.submit(tlpool.Job("k.py:f")).result().artifacts
                (replica,) = node.cache.glob(f"*/*/kernels/{artifact.key}/executable.so")
                assert struct.pack("f", factor) in replica.read_bytes()
            (worker,) = processes.running("main")
            assert len(list(Path(worker.cmdline()[-1]).glob("code-*"))) == 2
    stock.assert_hits(cache, "import scaled; scaled.included(7)", cwd=tmp_path)
