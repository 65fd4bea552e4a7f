"""All of a fleet's placement groups: the cores that it holds, and those that it asks an autoscaler for."""

import contextlib
from collections.abc import Collection, Mapping

import ray

from tlpool.fleet.placement import Node
from tlpool.fleet.ray import cluster
from tlpool.fleet.ray.actor_client import ActorClient, NodeError
from tlpool.fleet.ray.demand import Demand
from tlpool.fleet.ray.leases import Grant, Leases
from tlpool.fleet.scaling import NodeKind
from tlpool.process.handle import WorkerGone

Wants = Mapping[str, tuple[Node, int]]  # cores, by worker


class Reservations:
    def __init__(self) -> None:
        self._leases: dict[str, Leases] = {}
        self._demand = Demand()

    def update(self, wants: Wants, more: Mapping[NodeKind, int], nodes: Collection[Node]) -> dict[str, Grant]:
        """A worker that is not named gives its cores back."""
        full = {
            node
            for name, (node, count) in wants.items()
            if name in self._leases and min(count, self._leases[name].grant().cores) >= node.cores
        }
        self._demand.publish(more, {node.id for node in nodes if node.cores and node not in full})
        for name in self._leases.keys() - wants.keys():
            self._leases[name].close()
            del self._leases[name]
        for name, (node, count) in wants.items():
            self._leases.setdefault(name, Leases(node)).want(count)
        return {name: leases.grant() for name, leases in self._leases.items()}

    def close(self) -> None:
        if cluster.is_open():
            self.update({}, {}, ())


class ReservationsOnHead:
    """For a caller outside the cluster, where each call about a group would be a task and a round trip."""

    def __init__(self) -> None:
        head = cluster.head()
        options = {"num_cpus": 0, "label_selector": cluster.selector(head), "enable_task_events": False}
        self._client = ActorClient(head, ray.remote(Reservations).options(**options).remote())

    def update(self, wants: Wants, more: Mapping[NodeKind, int], nodes: Collection[Node]) -> dict[str, Grant]:
        grants: dict[str, Grant] = self._client.call("update", wants, more, nodes)
        return grants

    def close(self) -> None:
        with contextlib.suppress(NodeError, WorkerGone):  # Ray frees them when the caller disconnects
            self._client.call("close")
        self._client.close()
