"""One node's part in a fleet, from its preflight to the end of its worker."""

import contextlib
import itertools
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tlpool.cache.store import Cache, CacheError
from tlpool.core import debug_log, messages
from tlpool.fleet import interface
from tlpool.fleet.placement import Node, NodeFacts
from tlpool.fleet.ray.actor_client import ActorClient, NodeError
from tlpool.fleet.ray.leases import Grant
from tlpool.process.handle import WorkerGone

_REPLICA_CHUNK = 64

_serial = itertools.count()


class NodeWorker:
    def __init__(
        self,
        node: Node,
        emit: Callable[[interface.FleetEvent], None],
        changed: threading.Event,
        others_have: Callable[[Node, str], bool],
    ) -> None:
        self.node = node
        self.name = f"{node.id}#{next(_serial)}"
        self.client = ActorClient(node)
        self.want = 0
        self.grant = Grant(0, node.cores)
        self.facts: NodeFacts | None = None
        self.cores = node.cores
        self.passed = False  # it has built something
        self.ended: str | None = None
        self.broken = False
        self.replications = 0  # that are under way
        self.used_at = time.monotonic()
        self._emit = emit
        self._changed = changed
        self._ready = False
        self._cores_sent = 0
        self._others_have = others_have
        self.started: messages.Start | None = None  # with this command
        self._offered: interface.WorkerOffer | None = None
        self._described = threading.Event()
        self._started = threading.Event()
        self._replicating = threading.Lock()
        self._packages: dict[str, bool] = {}
        threading.Thread(target=self._run, name="tlpool-node", daemon=True).start()

    def obtainable(self) -> int:
        return min(self.cores, self.grant.obtainable)

    def start(self, start: messages.Start) -> None:
        """If the node is doubted, it gets no tasks before its self-test has passed."""
        self.started = start
        self._started.set()

    def offer(self, gpus: frozenset[str], foreign_paths: tuple[str, ...]) -> None:
        offer = interface.WorkerOffer(self.name, self.node.id, gpus, self.grant.cores, foreign_paths)
        if offer.cores != self._cores_sent:  # before it is ready too: its self-test needs one
            self._cores_sent = offer.cores
            self.client.send(messages.SetCores(offer.cores))
        if self._ready and offer != self._offered:
            self._offered = offer
            self._emit(offer)

    def replicate(self, cache: Cache, paths: Sequence[str], earlier: Sequence[str]) -> None:
        """Install what the node lacks of one job's entries, and of those of earlier jobs that remain."""
        self._described.wait()
        if self.ended and not self.facts:
            raise WorkerGone(self.ended)  # its tlpool may be another
        with self._replicating:
            try:
                for lacking in self._lacking(cache, earlier):
                    self.client.call("install", list(_still_whole(cache, lacking)))
                for lacking in self._lacking(cache, paths):
                    self.client.call("install", [cache.read(path) for path in lacking])
            except NodeError as error:
                raise CacheError(f"node {self.node.name}: {error}") from None

    def _lacking(self, cache: Cache, paths: Sequence[str]) -> Iterator[list[str]]:
        for start in range(0, len(paths), _REPLICA_CHUNK):
            contexts = {path: cache.context_file(path) for path in paths[start : start + _REPLICA_CHUNK]}
            if lacking := self.client.call("lacks", contexts):
                yield lacking

    def close(self) -> None:
        self.client.close()
        self._started.set()

    def _run(self) -> None:
        try:
            self.facts, memory_for = self.client.describe()
            self.cores = min(self.node.cores, memory_for)
            debug_log.info(
                "node %s has %s, and the GPU %s", self.node.name, self.facts.toolchain, self.facts.card
            )
            self._described.set()
            self._changed.set()
            self._started.wait()
            for event in self.client.run_worker(self.started) if self.started else ():
                if isinstance(event, messages.Broken):
                    raise NodeError(event.error)
                if isinstance(event, messages.Ready):
                    interface.log_speedups(self.name, event)
                if isinstance(event, messages.Elaborated):
                    self._check_for_missing_package(event.outcome.error or "")
                if isinstance(event, messages.Built):  # a failure is told only once a self-test has passed
                    self.passed = True
                if isinstance(event, messages.Ready | messages.Passed):
                    self.passed |= isinstance(event, messages.Passed)
                    self._ready |= self.passed or not (self.started and self.started.is_doubted)
                    self._changed.set()
                elif not isinstance(event, messages.Heartbeat):
                    self._emit(interface.WorkerMessage(self.name, event))
        except Exception as error:
            self.broken = not isinstance(error, WorkerGone)
            self.ended = str(error)
        finally:
            self._described.set()
            self._changed.set()

    def _check_for_missing_package(self, error: str) -> None:
        """Such a node fails fastest, and so would drain the queue."""
        missing = re.match(r"ModuleNotFoundError: No module named '(\w+)'", error)
        if missing and self._others_have(self.node, missing[1]):
            raise NodeError(f"it lacks the Python package {missing[1]}, which other nodes have")

    def has_package(self, name: str) -> bool:
        if name not in self._packages:
            with contextlib.suppress(WorkerGone, NodeError):
                self._packages[name] = self.client.call("has_package", name)
        return self._packages.get(name, False)


def _still_whole(cache: Cache, paths: Sequence[str]) -> Iterator[messages.Entry]:
    """What was pruned or damaged after its job had ended is no fault of a later job."""
    for path in paths:
        with contextlib.suppress(CacheError):
            if (found := cache.examine(path)) and not found.damage:
                yield cache.read(path)
