"""The fleet on a cluster: one worker a node, on cores that follow the queues."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from tlpool.cache.store import Cache, CacheError
from tlpool.core import debug_log, messages, retry
from tlpool.core.gpus import Profile
from tlpool.errors import SetupError, log
from tlpool.fleet import interface, placement, scaling, self_test
from tlpool.fleet.eligibility import Eligibility
from tlpool.fleet.ray import actor_client, cluster
from tlpool.fleet.ray.node_worker import NodeWorker
from tlpool.fleet.ray.reservations import Reservations, ReservationsOnHead
from tlpool.process import limits
from tlpool.process.handle import WorkerGone

TICK_SECONDS = 0.1
SHORT_TICK_SECONDS = 0.01
NODES_SECONDS = 1.0
RETIRE_SECONDS = 30.0  # an idle actor stops an autoscaler from removing its node


class ClusterFleet:
    ships_code = True

    def __init__(
        self,
        emit: Callable[[interface.FleetEvent], None],
        cache: Cache,
        address: str | None,
        cores: int | None,
        batch: bool,
        policy: str,
        wait: float,
    ) -> None:
        if policy not in placement.PLACEMENTS:
            raise SetupError(f"placement must be one of {', '.join(placement.PLACEMENTS)}, not {policy!r}.")
        limits.settings()  # refuses a bad one here, and not on each node
        self._emit, self._cache, self._cores, self._batch = emit, cache, cores, batch
        self._policy, self._wait = policy, wait
        with ThreadPoolExecutor(1) as meanwhile, contextlib.ExitStack() as held:
            facts = meanwhile.submit(placement.own_facts)
            held.enter_context(cluster.joined(address))
            self._first_nodes = set(cluster.nodes())
            self._reservations = ReservationsOnHead() if cluster.is_client() else Reservations()
            held.callback(self._reservations.close)
            self._eligibility = Eligibility(policy, facts.result(), log.warning)
            self._held = held.pop_all()
        self._lock = threading.RLock()
        self._changed = threading.Event()
        self._closed = False
        self._profiles: dict[str, Profile] = {}
        self._queued: Mapping[str, int] = {}
        self._load: Mapping[str, int] = {}
        self._nodes: list[placement.Node] = []
        self._nodes_at = 0.0
        self._workers: dict[placement.Node, NodeWorker] = {}
        self._false_starts: Counter[placement.Node] = Counter()
        self._unserved: dict[str, float] = {}  # since when
        self._futile: set[str] = set()  # the GPU types for which a new node was left out
        self._more: Mapping[scaling.NodeKind, int] = {}  # the cores that an autoscaler is asked for
        self._is_misread = False  # the autoscaler seems to meet that demand with nodes of no use
        self._replicas: dict[str, dict[str, None]] = {}  # by GPU type, for the nodes that join later
        self._caught_up: set[tuple[placement.Node, str]] = set()
        threading.Thread(target=self._manage, name="tlpool-cluster", daemon=True).start()

    def admit(self, profile: Profile) -> None:
        nodes = cluster.nodes()
        if not self._wait and not any(n.cores and placement.fits(n, profile, self._policy) for n in nodes):
            raise SetupError(placement.no_fit(profile, nodes, self._policy))
        with self._lock:
            self._profiles[profile.name] = profile

    def send(self, worker: str, command: messages.Command) -> None:
        for each in list(self._workers.values()):
            if each.name == worker:
                each.client.send(command)

    def note_demand(self, queued: Mapping[str, int], load: Mapping[str, int]) -> None:
        if queued and not self._queued:
            self._changed.set()
        self._queued, self._load = queued, load

    def replicate(self, gpu: str, entries: Sequence[str]) -> None:
        with self._lock:
            self._replicas.setdefault(gpu, {}).update(dict.fromkeys(entries))
            nodes = [
                node for node in self._nodes if self._eligibility.takes_replicas(node, self._profiles[gpu])
            ]
        if not nodes:
            self._eligibility.say(
                f"No node of type {gpu} takes replicas; its entries are only in {self._cache.root}."
            )
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(lambda node: self._replicate_to(node, gpu, entries), nodes))

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        with self._lock, self._held:
            workers = list(self._workers.values())
            actor_client.stop_all([worker.client for worker in workers])
            for worker in workers:
                worker.close()

    def _replicate_to(self, node: placement.Node, gpu: str, paths: Sequence[str]) -> None:
        """A node that has left needs no replicas. One whose actor was lost gets a new one."""
        for _ in range(retry.ATTEMPTS):
            with self._lock:
                if self._closed or node not in self._nodes or node in self._eligibility.dropped:
                    return
                worker = self._worker(node)
                worker.replications += 1
                earlier = [] if (node, gpu) in self._caught_up else list(self._replicas[gpu])
            try:
                worker.replicate(self._cache, paths, earlier)
                self._caught_up.add((node, gpu))
                return
            except WorkerGone as gone:
                worker.ended = worker.ended or str(gone)
            finally:
                with self._lock:
                    worker.replications -= 1
                    worker.used_at = time.monotonic()
            time.sleep(NODES_SECONDS + TICK_SECONDS)
        raise CacheError(f"node {node.name}: {worker.ended}")

    def _manage(self) -> None:
        well_at = time.monotonic()
        while not self._closed:
            soon = any(worker.grant.expects_more for worker in list(self._workers.values()))
            self._changed.wait(SHORT_TICK_SECONDS if soon else TICK_SECONDS)
            self._changed.clear()
            try:
                with self._lock:
                    if not self._closed:
                        cluster.require()
                        self._tick()
                well_at = time.monotonic()
            except Exception as error:
                # Ray's control plane can be away for a moment, and that should not end a sweep.
                if isinstance(error, SetupError) or time.monotonic() - well_at > limits.silence_seconds():
                    for gpu in list(self._profiles):
                        self._emit(interface.NoEligibleNode(gpu, f"The cluster cannot be used: {error}"))
                time.sleep(NODES_SECONDS)

    def _tick(self) -> None:
        queued, load, now = self._queued, self._load, time.monotonic()
        if now - self._nodes_at > NODES_SECONDS:
            before, self._nodes, self._nodes_at = set(self._nodes), cluster.nodes(), now
            self._watch_arrivals([node for node in self._nodes if node not in before])
        alive = set(self._nodes)
        # A type whose queue waits for its turn under the cap on cores must still have a node then.
        serving = [self._serving(profile) for gpu, profile in self._profiles.items() if gpu in queued]
        kept = {max(workers, key=lambda worker: worker.want) for workers in serving if workers}
        for worker in list(self._workers.values()):
            has_work = load.get(worker.name) or worker.replications or worker.want or worker.grant.cores
            is_needed = worker in kept or (queued and not worker.facts)
            self._review(worker, worker.node in alive, busy=bool(has_work or is_needed))
        backlogs = []
        for gpu, profile in self._profiles.items():
            candidates = self._eligibility.candidates(profile, self._nodes)
            self._watch_unserved(gpu, unserved=gpu in queued and not any(node.cores for node in candidates))
            if gpu in queued:
                is_short = self._is_short(profile, queued[gpu], load)
                for node in candidates:
                    if node not in self._eligibility.facts or (is_short and node.cores):
                        self._worker(node)
            backlogs.append(self._backlog(profile, queued.get(gpu, 0), candidates))
        self._more = scaling.shortfall(backlogs, self._nodes, self._policy, self._cores) if queued else {}
        self._share_cores(queued, load)

    def _watch_arrivals(self, nodes: Sequence[placement.Node]) -> None:
        """An autoscaler that does not know a group's label would start one such node after another."""
        if self._is_misread or not any(kind.excludes for kind in self._more):
            return
        for node in nodes:
            if not any(placement.fits(node, profile, self._policy) for profile in self._profiles.values()):
                self._is_misread = True
                log.warning(scaling.misread(node))
                return

    def _serving(self, profile: Profile) -> list[NodeWorker]:
        able = [worker for worker in self._workers.values() if worker.facts and worker.cores]
        return [worker for worker in able if self._eligibility.serves(worker.node, profile)]

    def _is_short(self, profile: Profile, tasks: int, load: Mapping[str, int]) -> bool:
        """Whether another node could help. Otherwise one that was given back is left alone."""
        serving = self._serving(profile)
        held = sum(min(worker.want, worker.obtainable()) for worker in self._workers.values())
        if serving and self._cores and held >= self._cores:
            return False
        return tasks > sum(max(worker.obtainable() - load.get(worker.name, 0), 0) for worker in serving)

    def _backlog(self, profile: Profile, tasks: int, candidates: Sequence[placement.Node]) -> scaling.Backlog:
        cores = {n: self._workers[n].obtainable() if n in self._workers else n.cores for n in candidates}
        left_out = {n for n in self._nodes if placement.fits(n, profile, self._policy)} - cores.keys()
        if left_out - self._first_nodes:
            self._futile.add(profile.name)
        if profile.name in self._futile:  # the next node would start from the same image
            return scaling.Backlog(profile, 0, cores)
        if profile.name in self._unserved:  # without `wait`, its jobs are about to fail
            return scaling.Backlog(profile, 0, cores, is_waiting=bool(self._wait))
        return scaling.Backlog(profile, 0 if self._is_misread else tasks, cores)

    def _share_cores(self, queued: Mapping[str, int], load: Mapping[str, int]) -> None:
        # Those at work come first, so that a small demand does not start another worker.
        workers = [worker for worker in self._workers.values() if worker.facts]
        workers.sort(key=lambda worker: (not worker.started, -worker.cores))
        types = [[p for p in self._profiles.values() if self._eligibility.serves(m.node, p)] for m in workers]
        nodes = [
            placement.NodeLoad([p.name for p in its], m.cores, load.get(m.name, 0), m.grant.obtainable)
            for m, its in zip(workers, types, strict=True)
        ]
        for worker, want in zip(workers, placement.share_cores(nodes, queued, self._cores), strict=True):
            worker.want = want
        grants = self._reservations.update(
            {m.name: (m.node, m.want) for m in workers}, self._more, self._nodes
        )
        for worker, its in zip(workers, types, strict=True):
            worker.grant = grants[worker.name]
            if worker.grant.cores and its and not worker.started:
                # A failed self-test drops the node, so it is of a type whose compiler the preflight has seen.
                call = self_test.call(min(its, key=lambda profile: ("cuda", "c", "hip").index(profile.kind)))
                doubted = worker.node in self._false_starts  # a worker has died there
                worker.start(messages.Start(worker.node.id, self._batch, call, is_doubted=doubted))
            worker.offer(frozenset(p.name for p in its), self._eligibility.foreign_paths(worker.node, its))
        usable = [node for node in nodes if node.gpus]
        if queued and usable and not any(node.obtainable for node in usable):
            self._eligibility.say("Other work holds every core that tlpool may use. Waiting for one.")

    def _review(self, worker: NodeWorker, alive: bool, busy: bool) -> None:
        node = worker.node
        if worker.facts:
            self._eligibility.facts[node] = worker.facts
        if busy:
            worker.used_at = time.monotonic()
        reason = worker.ended or (None if alive else "the node left the cluster")
        if reason:
            self._false_starts[node] = 0 if worker.passed else self._false_starts[node] + 1
            if worker.broken or self._false_starts[node] == retry.ATTEMPTS:
                self._eligibility.drop(node, reason)
            elif worker.started:
                log.warning(f"The worker on node {node.name} was lost: {reason}. Its jobs will run again.")
        elif busy or time.monotonic() - worker.used_at < RETIRE_SECONDS:
            return
        del self._workers[node]
        self._emit(
            interface.WorkerLeft(
                worker.name, reason or "it was idle", blame=bool(reason) and not worker.broken
            )
        )
        worker.close()

    def _worker(self, node: placement.Node) -> NodeWorker:
        if node not in self._workers:
            cluster.require()
            debug_log.info("node %s is examined: label %s, %s cores", node.name, node.label, node.cores)
            self._workers[node] = NodeWorker(node, self._emit, self._changed, self._others_have)
        return self._workers[node]

    def _others_have(self, node: placement.Node, package: str) -> bool:
        """Whether every GPU type that the node serves has another node, with this package."""
        with self._lock:
            types = [
                profile for profile in self._profiles.values() if self._eligibility.serves(node, profile)
            ]
            others = [
                worker for worker in self._workers.values() if worker.node != node and worker.node.cores
            ]
            peers = [[worker for worker in others if self._eligibility.serves(worker.node, p)] for p in types]
        return all(any(worker.has_package(package) for worker in workers) for workers in peers)

    def _watch_unserved(self, gpu: str, unserved: bool) -> None:
        if not unserved:
            self._unserved.pop(gpu, None)
            return
        if gpu not in self._unserved:
            self._unserved[gpu] = time.monotonic()
            if self._wait:
                log.warning(f"No node can build for {gpu}. Waiting up to {self._wait:g} s for one.")
        if time.monotonic() - self._unserved[gpu] >= self._wait:
            why = self._eligibility.why_none(self._profiles[gpu], self._nodes)
            self._emit(interface.NoEligibleNode(gpu, why))
