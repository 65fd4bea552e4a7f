"""The caller's end of one node's actor. Ray's calls have no timeout, so each gets one here."""

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from tlpool.core import messages
from tlpool.fleet.interface import EVENT
from tlpool.fleet.placement import Node, NodeFacts
from tlpool.fleet.ray import code_version
from tlpool.fleet.ray.actor import NodeActor
from tlpool.fleet.ray.cluster import START_SECONDS, is_client, is_open, selector
from tlpool.process import framing, limits
from tlpool.process.handle import WorkerGone

_STOP_SECONDS = 10  # a busy node needs more than 2 to end its worker and remove its scratch folder
_POLL_SECONDS = 0.5
# Without task events, since each message is a call and would fill the dashboard.
_NODE_ACTOR = ray.remote(num_cpus=0, max_concurrency=4, enable_task_events=False)(NodeActor)


class NodeError(Exception):
    """The actor's own code raised."""


class ActorClient:
    def __init__(self, node: Node, actor: Any = None) -> None:
        self.node = node
        self._actor = actor or _NODE_ACTOR.options(label_selector=selector(node)).remote()
        self._commands: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._closed = threading.Event()

    def require_same_code(self) -> None:
        try:
            _compare(*self.call("__ray_call__", code_version.probe, timeout=START_SECONDS))
        except WorkerGone:
            # An actor dies at birth on a node whose class lacks one of its methods. A task needs no class.
            task = ray.remote(code_version.probe).options(
                num_cpus=0, max_retries=0, label_selector=selector(self.node)
            )
            with contextlib.suppress(WorkerGone):
                _compare(*self._wait_for(lambda: task.remote(None)))
            raise

    def describe(self) -> tuple[NodeFacts, int]:
        self.require_same_code()
        described: tuple[NodeFacts, int] = self.call("describe", limits.settings(), timeout=START_SECONDS)
        return described

    def run_worker(self, start: messages.Start) -> Iterator[messages.Event]:
        """Starts the worker and yields what it says, until WorkerGone."""
        self.call("start", [framing.encode(start)])
        threading.Thread(target=self._forward_commands, name="tlpool-send", daemon=True).start()
        while True:
            for event in self.call("receive"):
                if isinstance(event, str):
                    raise WorkerGone(event)
                yield EVENT.decode(event)

    def send(self, command: messages.Command) -> None:
        self._commands.put(framing.encode(command))

    def call(self, method: str, *args: object, timeout: float | None = None) -> Any:
        return self._wait_for(lambda: getattr(self._actor, method).remote(*args), timeout)

    def _wait_for(self, ask: Callable[[], Any], timeout: float | None = None) -> Any:
        left = timeout or limits.silence_seconds()
        try:
            get = _getter(ask()) if self._is_open() else None
            while get and self._is_open():
                with contextlib.suppress(ray.exceptions.GetTimeoutError):
                    return get()
                left -= _POLL_SECONDS  # not by the clock, which runs on while the caller is suspended
                if left < 0:
                    raise WorkerGone("the node stopped answering")
        except ray.exceptions.RayTaskError as error:
            raise NodeError(str(error.cause)) from None
        except ray.exceptions.RayActorError as error:
            if "ModuleNotFoundError" in str(error) or "ImportError" in str(error):
                raise NodeError(code_version.NOT_INSTALLED) from None
            raise WorkerGone("the node or its actor died") from None
        except ConnectionError:
            raise WorkerGone("the connection to the cluster was lost") from None
        except ray.exceptions.RayError as error:
            raise WorkerGone(f"Ray reported {type(error).__name__}") from None
        raise WorkerGone("the link was closed")

    def close(self) -> None:
        """The worker ends by itself when its actor does."""
        if not self._closed.is_set():
            self._closed.set()
            self._commands.put(None)
            if is_open():
                with contextlib.suppress(ConnectionError):
                    ray.kill(self._actor)

    def _is_open(self) -> bool:
        # Any call after the caller has shut Ray down would start a new cluster.
        return not self._closed.is_set() and is_open()

    def _forward_commands(self) -> None:
        # One call at a time: a threaded actor does not keep calls in order.
        try:
            while True:
                commands = [self._commands.get()]
                while not self._commands.empty():
                    commands.append(self._commands.get())
                if None in commands:
                    return
                self.call("send", commands)
        except (WorkerGone, NodeError):
            self.close()


def _getter(reply: Any) -> Callable[[], Any]:
    if not is_client():
        return lambda: ray.get(reply, timeout=_POLL_SECONDS)
    future = reply.future()  # Ray Client's server has 100 threads, and a `get` for each node would hold all

    def get() -> Any:
        if not concurrent.futures.wait([future], _POLL_SECONDS).done:
            raise ray.exceptions.GetTimeoutError
        return future.result()

    return get


def _compare(theirs: str, folder: str) -> None:
    if difference := code_version.difference(theirs, folder):
        raise NodeError(difference)


def stop_all(clients: Sequence[ActorClient]) -> None:
    """Close links, having given their workers a moment to end, so that none outlives the pool."""
    with contextlib.suppress(ConnectionError):
        if stopping := [client._actor.close.remote() for client in clients if client._is_open()]:
            ray.wait(stopping, num_returns=len(stopping), timeout=_STOP_SECONDS)
    for client in clients:
        client.close()
