"""A cluster's GPUs: for each, an actor that reserves it through Ray and owns its supervisor."""

import os
import threading
from typing import Any

import ray

from tlpool.core.gpus import Profile
from tlpool.errors import SetupError
from tlpool.fleet import placement
from tlpool.fleet.gpu_connection import GpuConnection, LocalGpuConnection
from tlpool.fleet.ray import actor_client, cluster
from tlpool.process.handle import WorkerGone


class GpuActor(LocalGpuConnection):
    def __init__(self, with_gpu: bool) -> None:
        super().__init__(os.environ.get("CUDA_VISIBLE_DEVICES", "0") if with_gpu else "", reserved=True)


class RayGpuConnection:
    def __init__(self, node: placement.Node, gpus: int, selector: dict[str, str]) -> None:
        self._node, self._gpus, self._selector = node, gpus, selector
        self._lock = threading.Lock()
        self._closed = False
        self._client: actor_client.ActorClient | None = None

    def open(self) -> None:
        with self._lock:
            self._check_open()
            if self._client:
                self._client.close()
            options = {"num_cpus": 0, "num_gpus": self._gpus, "label_selector": self._selector}
            actor = ray.remote(GpuActor).options(max_concurrency=2, **options).remote(bool(self._gpus))
            self._client = actor_client.ActorClient(self._node, actor)
        ready = actor.__ray_ready__.remote()
        while not ray.wait([ready], timeout=0.5)[0]:  # other work may hold the GPU for any time
            self._check_open()
            if not self._can_be_placed():
                raise WorkerGone("its node left the cluster")
        try:
            self._client.require_same_code()
        except actor_client.NodeError as error:
            raise WorkerGone(str(error)) from None
        self._call("open")

    def send(self, command: bytes) -> None:
        self._call("send", command)

    def receive(self) -> bytes:
        answer: bytes = self._call("receive")
        return answer

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._client:
                actor_client.stop_all([self._client])

    def _check_open(self) -> None:
        if self._closed or not cluster.is_open():
            raise WorkerGone("the sweep has ended, or Ray was shut down")

    def _can_be_placed(self) -> bool:
        alike = (
            node.label == self._node.label if self._gpus else node == self._node for node in cluster.nodes()
        )
        return any(alike)

    def _call(self, method: str, *args: object) -> Any:
        assert self._client is not None
        try:
            return self._client.call(method, *args)
        except actor_client.NodeError as error:
            raise WorkerGone(str(error)) from None


def cluster_gpus(profile: Profile) -> list[GpuConnection]:
    """The `cpu` type is measured once on each node that has no GPU label."""
    nodes = cluster.nodes()
    counts = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes()}
    lines: list[GpuConnection] = []
    for node in nodes:
        if not placement.is_of_type(node, profile):
            continue
        if profile.kind == "c":
            lines += [RayGpuConnection(node, 0, cluster.selector(node))] * bool(node.cores)
        else:  # not pinned to this node, so that Ray picks a GPU that is free
            selector = {cluster.ACCELERATOR_LABEL: str(node.label)}
            lines += [RayGpuConnection(node, 1, selector) for _ in range(counts.get(node.id, 0))]
    if not lines:
        labels = ", ".join(sorted({node.label or "no GPU" for node in nodes}))
        raise SetupError(
            f"Tuning for {profile.name} needs a node of that type that offers its GPU to Ray. "
            f"The cluster's nodes have: {labels}."
        )
    return lines
