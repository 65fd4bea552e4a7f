"""Asking every node for its facts and a trial build."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tlpool.core import messages
from tlpool.fleet.placement import Facts, Node
from tlpool.fleet.ray import actor_client, cluster
from tlpool.process.handle import WorkerGone

Answer = tuple[Node, Facts | None, str | None]


def survey(address: str | None, trial_for: Callable[[Node], messages.Call]) -> list[Answer]:
    """Each node with its facts, if it answered, and why its trial failed, if it did."""

    def examine(its: actor_client.Link) -> Answer:
        facts = None
        try:
            facts, _ = its.describe()
            its.send(messages.Cores(1))
            for news in its.run_worker(messages.Start(its.node.id, False, (), trial_for(its.node))):
                if isinstance(news, messages.Passed | messages.Broken):
                    break
            return its.node, facts, news.error if isinstance(news, messages.Broken) else None
        except (WorkerGone, actor_client.NodeError) as error:
            return its.node, facts, str(error)

    with cluster.joined(address), ThreadPoolExecutor(64) as threads:
        links = [actor_client.Link(node) for node in cluster.nodes()]
        try:
            return list(threads.map(examine, links))
        finally:
            actor_client.stop_all(links)
