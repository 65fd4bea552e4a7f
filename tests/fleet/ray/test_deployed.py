"""A cluster as teams run one: the caller is outside it, and each node has its own environment and files."""

import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support import commands, loopback, processes, stock
from tlpool.adapter import toolchain

pytestmark = pytest.mark.slow

WITH_EXTRAS = os.pathsep.join(map(str, [stock.ROOT, loopback.EXTRAS]))
PROBE = """
import os, sys, tlpool
from checked import kernel

def build(n):
    print("sees its own file:", os.path.exists(__file__), "with", tlpool.__file__, "in", sys.prefix)
    return kernel(n)
"""


def other_nvcc():
    """Its CUDA_HOME, unless it is missing or the same as the first."""
    for nvcc in commands.OTHER_NVCC.glob("nvidia/*/bin/nvcc"):
        if subprocess.check_output([nvcc, "-V"]) != subprocess.check_output([toolchain.find_nvcc(), "-V"]):
            return str(nvcc.parents[1])


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    if not loopback.can_hide():
        pytest.skip("needs a mount namespace")
    assert loopback.EXTRAS.is_dir(), "run `scripts/setup dev`"
    laptop = tmp_path_factory.mktemp("laptop")
    project = shutil.copytree(stock.KERNELS / "shipped", laptop / "project")
    (project / "mine").mkdir()
    (project / "mine" / "__init__.py").touch()
    (project / "mine" / "kernels.py").write_text(PROBE)
    (project / "sweep.toml").write_text('[[kernel]]\nname = "mine.kernels:build"\nargs = [32]\n')
    hidden = [laptop, stock.KERNELS]
    with loopback.cluster() as cluster:
        head = cluster.add_serving_head(hidden)
        good = {gpu: cluster.add_apart(hidden, gpu) for gpu in ("H100", "A100")}
        odd = {"its tlpool": cluster.add_apart(hidden, "H100", edit=lambda own: (own / "new.py").touch())}
        if home := other_nvcc():
            odd["its nvcc"] = cluster.add_apart(hidden, "H100", env={"CUDA_HOME": home})
        yield SimpleNamespace(cluster=cluster, project=project, head=head, good=good, odd=odd)


def free_cores(cluster):
    return sum(node.available_resources.get("CPU", 0) for node in cluster.state().node_states)


def test_nodes_that_see_none_of_a_laptops_files_build_its_package_and_odd_ones_are_named(team):
    cache, report = team.project.with_name("cache"), team.project.with_name("report.json")
    flags = ["--address", team.cluster.client_address, "--cache-dir", cache, "--report", report]
    flags += ["-g", "H100", "-g", "A100", "--placement", "pinned", "--replicate"]
    done = commands.tlpool("warm", "sweep.toml", *flags, cwd=team.project, PYTHONPATH=WITH_EXTRAS)
    results = json.loads(report.read_text())["results"]
    assert [(each["gpu"], each["status"]) for each in results] == [("H100", "built"), ("A100", "built")]
    for result in results:
        node = team.good[result["gpu"]]
        assert result["node"] == node.id
        assert f"sees its own file: False with {node.cache.parent}/venv/" in result["log"]
        assert len(list(node.cache.glob("*/*/kernels/*"))) == 1
    for reason, node in team.odd.items():
        lines = (done.stdout + done.stderr).splitlines()
        assert any(node.id[:8] in line and "left out" in line and reason in line for line in lines), lines
    processes.until(lambda: free_cores(team.cluster) == len(team.good) + len(team.odd), 10)
    stock.assert_hits(
        cache,
        f"""
        import checked
        for arch in ("sm_90a", "sm_80"):
            target(arch)
            assert "{team.project.parent.name}" in checked.kernel.compile(32).get_kernel_source()
        """,
        cwd=team.project,
    )


def test_a_submitted_job_finds_the_cluster_and_builds_its_working_folder(team, tmp_path):
    shutil.copy(stock.KERNELS / "forms.py", tmp_path)
    (tmp_path / "sweep.toml").write_text('[[kernel]]\nname = "forms.py:lazy"\nargs = [3]\n')
    submit = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", "--working-dir", tmp_path]
    warm = [team.head.cache.with_name("venv") / "bin" / "python", "-m", "tlpool", "warm", "sweep.toml"]
    done = subprocess.run(
        [*submit, "--address", team.cluster.jobs_address, "--", *warm, "-g", "cpu", "--placement", "any"],
        env=commands.environment(PYTHONPATH=WITH_EXTRAS),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0 and "1 built" in done.stdout, done.stdout + done.stderr
    assert len(list(team.head.cache.glob("*/*/kernels/*"))) == 1


def test_a_head_without_tlpool_is_named(team):
    (own,) = team.head.cache.parent.glob("venv/lib/*/site-packages/tlpool")
    aside = own.rename(own.with_name("aside"))
    try:
        flags = ["-g", "H100", "--address", team.cluster.client_address]
        done = commands.tlpool(
            "warm", "sweep.toml", *flags, status=2, cwd=team.project, PYTHONPATH=WITH_EXTRAS
        )
    finally:
        aside.rename(own)
    assert team.head.id[:8] in done.stderr and "tlpool cannot be imported there" in done.stderr


def test_a_lost_connection_ends_the_command_and_its_demand(team):
    flags = ["-g", "B200", "--placement", "pinned", "--wait", "300", "--cache-dir", team.project / "unused"]
    caller = subprocess.Popen(
        [*commands.TLPOOL, "warm", "sweep.toml", "--address", team.cluster.client_address, *flags],
        cwd=team.project,
        env=commands.environment(PYTHONPATH=WITH_EXTRAS, RAY_CLIENT_RECONNECT_GRACE_PERIOD=0),
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        processes.until(lambda: team.cluster.state().pending_gang_resource_requests)
        (server,) = team.head.handle.all_processes["ray_client_server"]
        server.process.send_signal(signal.SIGKILL)
        said = caller.communicate(timeout=60)[1]
    finally:
        caller.kill()
    assert caller.returncode == 2 and "connection to it was lost" in said and "Traceback" not in said, said
    processes.until(lambda: not team.cluster.state().pending_gang_resource_requests)
