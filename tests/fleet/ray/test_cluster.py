"""Real Ray nodes on loopback, each with a cache and a working folder of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tlpool
from tests.support import loopback, processes, stock
from tlpool import Job
from tlpool.adapter import toolchain
from tlpool.cache import entries

pytestmark = pytest.mark.slow


def lazy(n):
    return Job(f"{stock.KERNELS}/forms.py:lazy", (n,))


def tlpool_command(*args, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "tlpool", *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def sweep_file(path, sizes):
    path.write_text(f'[[kernel]]\nname = "{stock.KERNELS}/forms.py:lazy"\ngrid = {{ n = {list(sizes)} }}\n')
    return path


def free_cores():
    import ray

    return ray.available_resources().get("CPU", 0)


@pytest.fixture(scope="class")
def three():
    with loopback.cluster() as cluster:
        nodes = {"cpu": cluster.add(), "H100": cluster.add("H100"), "A100": cluster.add("A100")}
        yield cluster, nodes


@pytest.fixture
def callers_ray(three):
    import ray

    ray.init(address=three[0].address, log_to_driver=False)
    yield ray
    ray.shutdown()


class TestThreeNodes:
    def test_each_job_runs_on_its_own_type_and_is_replicated_and_hit(self, three, cache):
        cluster, nodes = three
        options = {"address": cluster.address, "placement": "pinned", "replicate": True}
        with tlpool.Pool(["H100", "A100"], cache, **options) as pool:
            report = pool.warm([lazy(1), lazy(2), lazy(3)])
            assert report.counts["built"] == 6
            assert all(result.node == nodes[result.gpu].id for result in report.results)
            kept, lost, _ = sorted(nodes["H100"].cache.glob("*/*/kernels/*"))
            shutil.rmtree(lost)
            before = kept.stat().st_ino, kept.stat().st_mtime_ns
            assert pool.warm([lazy(1), lazy(2), lazy(3)]).counts["cached"] == 6
        assert (kept.stat().st_ino, kept.stat().st_mtime_ns) == before
        assert len(list(nodes["A100"].cache.glob("*/*/kernels/*"))) == 3
        assert not nodes["cpu"].cache.exists()
        stock.assert_hits(
            cache,
            f"""
            import forms
            for arch, folder in [("sm_90a", "{cache}"), ("sm_80", "{cache}"),
                                 ("sm_90a", "{nodes["H100"].cache}"), ("sm_80", "{nodes["A100"].cache}")]:
                target(arch)
                tilelang.env.TILELANG_CACHE_DIR = folder
                tilelang.cache._dispatch_map["tvm_ffi"]._memory_cache.clear()
                for n in (1, 2, 3):
                    assert folder in forms.lazy.compile(n)._tilelang_cache_path
            """,
        )

    def test_a_callers_ray_is_used_given_back_its_cores_and_left_running(self, three, callers_ray, tmp_path):
        (tmp_path / "k.py").write_text("import forms, size\ndef f(): forms.lazy(size.N)")
        shutil.copy(stock.KERNELS / "forms.py", tmp_path)
        with tlpool.Pool("L4", tmp_path / "cache") as pool:
            for n in (11, 12):
                (tmp_path / "size.py").write_text(f"N = {n}")
                result = pool.submit(Job(f"{tmp_path}/k.py:f")).result()
                assert (result.node, result.artifacts[0].params[0].shape) == (three[1]["cpu"].id, (n,))
            processes.until(lambda: free_cores() == 3)
        assert callers_ray.is_initialized()

    def test_killing_the_caller_frees_the_cores_and_ends_the_children(self, three, callers_ray, tmp_path):
        (tmp_path / "s.toml").write_text(
            f'[[kernel]]\nname = "{stock.KERNELS}/hostile.py:hangs_in_c"\nargs = ["{tmp_path}/on"]'
        )
        caller = tlpool_command("warm", tmp_path / "s.toml", "-g", "H100", "--address", three[0].address)
        processes.until((tmp_path / "on").exists)
        processes.until(lambda: free_cores() == 2)
        caller.kill()
        caller.communicate()
        processes.until(lambda: free_cores() == 3)

    def test_if_no_node_fits_the_nodes_types_are_listed(self, three, cache):
        with pytest.raises(tlpool.SetupError, match="1 x A100, 1 x H100, 1 x no GPU"):
            tlpool.Pool("B200", cache, three[0].address, placement="pinned")

    def test_two_callers_warm_overlapping_sweeps_into_one_cache(self, three, tmp_path):
        cache = tmp_path / "cache"
        flags = [
            "-g",
            "cpu",
            "--cache-dir",
            cache,
            "--placement",
            "any",
            "-j",
            1,
            "--address",
            three[0].address,
        ]
        sweeps = [sweep_file(tmp_path / f"{start}.toml", range(start, start + 6)) for start in (1, 3)]
        for caller in [tlpool_command("warm", sweep, *flags) for sweep in sweeps]:
            output = caller.communicate()[0]
            assert caller.returncode == 0, output
        assert [entries.damage(entry) for entry in entries.read_all(cache)] == [None] * 8


def test_nodes_are_killed_frozen_and_added_in_mid_run(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TLPOOL_SILENCE_SECONDS", "12")
    go = tmp_path / "go"
    jobs = [
        Job(f"{stock.KERNELS}/hostile.py:waits_for", (str(tmp_path / f"on{n}"), str(go), n))
        for n in range(1, 9)
    ]
    with loopback.cluster() as cluster:
        cluster.add(cores=0)
        killed, frozen = cluster.add("H100"), cluster.add()
        with tlpool.Pool("H100", cache, cluster.address) as pool:
            futures = [pool.submit(job) for job in jobs]
            processes.until(lambda: len(list(tmp_path.glob("on*"))) == 2)
            cluster.remove(killed)
            stopped = frozen.processes()
            try:
                for process in stopped:
                    process.suspend()
                go.touch()
                added = cluster.add("H100", cores=2)
                results = [future.result() for future in futures]
            finally:
                for process in stopped:
                    process.resume()
        assert {(result.status, result.node) for result in results} == {("built", added.id)}
        processes.assert_none_left()
    stock.assert_hits(cache, "import forms\nfor n in range(1, 9): forms.lazy(n)")


def test_nodes_that_disagree_or_are_broken_are_left_out_and_named(tmp_path, caplog):
    others = list(Path(sys.prefix, "other-nvcc").glob("nvidia/*/bin/nvcc"))
    if not others or subprocess.check_output([others[0], "-V"]) == subprocess.check_output(
        [toolchain.find_nvcc(), "-V"]
    ):
        pytest.skip("needs a second version of nvcc, which scripts/setup installs beside a system's")
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "only_here.py").write_text("from forms import lazy")
    (tmp_path / "k.py").write_text("from only_here import lazy")
    path = {
        "PYTHONPATH": os.pathsep.join([str(library), str(stock.KERNELS), os.environ.get("PYTHONPATH", "")])
    }
    with loopback.cluster() as cluster:
        cluster.add(cores=0)
        lacking = cluster.add(cores=3)
        broken = cluster.add(cores=3, env={**path, "CXX": "/bin/false"})
        other = cluster.add(env={**path, "CUDA_HOME": str(others[0].parents[1])})
        with tlpool.Pool("H100", tmp_path / "cache", cluster.address, placement="pinned", wait=120) as pool:
            future = pool.submit(Job(f"{tmp_path}/k.py:lazy", (1,)))
            processes.until(lambda: "Waiting up to 120 s" in caplog.text)
            good = cluster.add("H100", env=path)
            assert (future.result().status, future.result().node) == ("built", good.id)
        with tlpool.Pool("H100", tmp_path / "cache", cluster.address) as pool:
            results = []
            # A node is judged only once it is given work, and one that starts slowly may get none at first.
            for first in range(2, 200, 12):
                results += pool.warm(Job(f"{tmp_path}/k.py:lazy", (first + n,)) for n in range(12)).results
                if all(f"{node.id[:8]} " in caplog.text for node in (lacking, broken)):
                    break
        doctor = tlpool_command("doctor", "--address", cluster.address, "-g", "H100")
        table = doctor.communicate()[0]
    assert {(result.status, result.node) for result in results} == {("built", good.id)}
    for text, cases in (
        (caplog.text, [(other, "its nvcc is"), (broken, "/bin/false"), (lacking, "package only_here")]),
        (table, [(other, "its nvcc is"), (broken, "/bin/false")]),
    ):
        for node, reason in cases:
            assert any(
                node.id[:8] in line and "left out" in line and reason in line for line in text.splitlines()
            ), text
    assert doctor.returncode == 1


def test_an_install_path_that_gets_into_a_key_is_warned_of(tmp_path, caplog):
    library = shutil.copytree(stock.KERNELS / "shipped", tmp_path / "site-packages")
    with loopback.cluster() as cluster:
        cluster.add(env={"PYTHONPATH": os.pathsep.join([str(library), os.environ.get("PYTHONPATH", "")])})
        with tlpool.Pool("H100", tmp_path / "cache", cluster.address) as pool:
            result = pool.submit(Job("checked:kernel", (32,))).result()
    assert result.ok
    assert f"install path {library}" in result.log
    assert f"install path {library}" in caplog.text
