"""The demand that tlpool publishes, as Ray's autoscaler reads it. Only its planning is run."""

import time

import pytest

import tlpool
from tests.support import loopback, processes, stock
from tlpool.fleet import scaling

pytestmark = pytest.mark.slow

LABEL = "ray.io/accelerator-type"
GROUPS = {"cpu": {}, "H100": {LABEL: "H100"}, "A100": {LABEL: "A100"}}


@pytest.fixture(scope="module")
def cluster():
    with loopback.cluster() as cluster:
        cluster.add(cores=0)
        yield cluster


def asked(cluster):
    groups = cluster.state().pending_gang_resource_requests
    return sum(len(group.bundle_selectors[0].resource_requests) for group in groups)


def planned(cluster, **most):
    """The nodes of 4 cores that the autoscaler would start, if it may have so many of each group."""
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest

    groups = {
        name: NodeTypeConfig(
            name, 0, count, resources={"CPU": 4} | ({"GPU": 1} if GROUPS[name] else {}), labels=GROUPS[name]
        )
        for name, count in most.items()
    }
    demand = list(cluster.state().pending_gang_resource_requests)
    request = SchedulingRequest(
        disable_launch_config_check=True, node_type_configs=groups, gang_resource_requests=demand
    )
    return {each.instance_type: each.count for each in ResourceDemandScheduler().schedule(request).to_launch}


def submit(pool, tmp_path, count):
    """Jobs that last until they are cancelled."""
    for n in range(count):
        args = (str(tmp_path / "on"), str(tmp_path / "never"), n + 1)
        pool.submit(tlpool.Job(f"{stock.KERNELS}/hostile.py:waits_for", args))


def test_wait_gets_a_node_with_no_gpu_if_one_will_do(cluster, cache, tmp_path):
    for placement, choices, without_cpus in [("default", "cpu", "H100"), ("pinned", "H100", "H100")]:
        with tlpool.Pool("H100", cache, cluster.address, placement=placement, wait=60) as pool:
            submit(pool, tmp_path, 3)
            processes.until(lambda: asked(cluster) == 1)
            assert planned(cluster, A100=9, H100=9, cpu=9) == {choices: 1}
            assert planned(cluster, A100=9, H100=9) == {without_cpus: 1}
            assert planned(cluster, A100=9) == {}
            pool.close(cancel=True)
        processes.until(lambda: asked(cluster) == 0)


def test_a_type_that_waits_for_its_turn_under_the_cap_keeps_one_node(cluster, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("tlpool.fleet.ray.fleet.RETIRE_SECONDS", 0.5)
    added = [cluster.add("L4"), cluster.add("A100")]
    try:
        with tlpool.Pool(["L4", "A100"], cache, cluster.address, workers=1) as pool:
            job = tlpool.Job(f"{stock.KERNELS}/hostile.py:waits_for", (str(tmp_path / "on"), "never", 1))
            for gpu in ("L4", "A100"):
                pool.submit(job, gpu=gpu)
            nodes = tlpool.pool.executor_of(pool).dispatcher.fleet
            processes.until(lambda: len(nodes._eligibility.facts) == 3 and len(nodes._workers) == 2)
            before = dict(nodes._workers)
            time.sleep(2)
            after = dict(nodes._workers)
            pool.close(cancel=True)
        assert before == after and {node.label for node in after} == {"L4", "A100"}
    finally:
        for node in added:
            cluster.remove(node)


def test_a_long_queue_asks_up_to_the_limit_and_nodes_beyond_it_are_given_back(
    cluster, cache, tmp_path, monkeypatch, caplog
):
    from ray.core.generated.autoscaler_pb2 import NodeStatus

    monkeypatch.setattr("tlpool.fleet.ray.fleet.RETIRE_SECONDS", 1)
    monkeypatch.setattr(scaling, "TASKS_PER_CORE", 4)

    def idle():
        return {node.node_id.hex() for node in cluster.state().node_states if node.status == NodeStatus.IDLE}

    unfit = cluster.add("A100", cores=2)  # its free cores must not swallow the demand
    with tlpool.Pool("H100", cache, cluster.address, workers=12, wait=60) as pool:
        submit(pool, tmp_path, 100)
        processes.until(lambda: asked(cluster) == 1)
        first = cluster.add()
        processes.until(lambda: (tmp_path / "on").exists() and asked(cluster) == 11)
        assert planned(cluster, H100=9, cpu=9) == {"cpu": 3}
        assert planned(cluster, H100=9, cpu=2) == {"cpu": 2}
        assert unfit.id in idle() and first.id not in idle()

        nodes = tlpool.pool.executor_of(pool).dispatcher.fleet
        nodes._cores = 1
        processes.until(lambda: asked(cluster) == 0)
        spare = cluster.add()
        processes.until(lambda: len(nodes._eligibility.facts) == 3)
        processes.until(lambda: len(nodes._workers) == 1 and spare.id in idle())

        nodes._cores = 12
        processes.until(lambda: asked(cluster) == 10 and spare.id not in idle())
        mistaken = cluster.add("A100")  # as from a group whose label the autoscaler does not know
        processes.until(lambda: asked(cluster) == 0)
        assert f"Node {mistaken.id[:8]}" in caplog.text

        nodes._is_misread = False
        processes.until(lambda: asked(cluster) == 10)
        cluster.add(env={"CUDA_HOME": str(tmp_path)})  # it has no nvcc, and nor would the next
        processes.until(lambda: asked(cluster) == 0)
        pool.close(cancel=True)
