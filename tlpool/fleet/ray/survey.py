"""Asking every node for its facts and a self-test."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tlpool.core import messages
from tlpool.fleet.placement import Node, NodeFacts
from tlpool.fleet.ray import actor_client, cluster
from tlpool.process.handle import WorkerGone

NodeSurvey = tuple[Node, NodeFacts | None, str | None]


def survey(address: str | None, self_test_for: Callable[[Node], messages.Call]) -> list[NodeSurvey]:
    """Each node with its facts, if it answered, and why its self-test failed, if it did."""

    def examine(its: actor_client.ActorClient) -> NodeSurvey:
        facts = None
        try:
            facts, _ = its.describe()
            its.send(messages.SetCores(1))
            start = messages.Start(its.node.id, False, self_test_for(its.node), is_doubted=True)
            for event in its.run_worker(start):
                if isinstance(event, messages.Ready):
                    facts = facts.with_obstacles(event.unbuilt)
                if isinstance(event, messages.Passed | messages.Broken):
                    break
            return its.node, facts, event.error if isinstance(event, messages.Broken) else None
        except (WorkerGone, actor_client.NodeError) as error:
            return its.node, facts, str(error)

    with cluster.joined(address), ThreadPoolExecutor(64) as threads:
        clients = [actor_client.ActorClient(node) for node in cluster.nodes()]
        try:
            return list(threads.map(examine, clients))
        finally:
            actor_client.stop_all(clients)
