"""The fleet on a cluster: one worker a node, on cores that follow the queues."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from tlpool.cache.store import Cache, CacheError
from tlpool.core import messages
from tlpool.core.gpus import Profile
from tlpool.dispatch.calls import trial_call
from tlpool.errors import SetupError
from tlpool.fleet import local, placement
from tlpool.fleet.eligibility import Vetting
from tlpool.fleet.placement import Node
from tlpool.fleet.ray import actor_client, cluster
from tlpool.fleet.ray.leases import Demand
from tlpool.fleet.ray.node_worker import Member
from tlpool.process import limits
from tlpool.process.handle import WorkerGone

TICK_SECONDS = 0.1
NODES_SECONDS = 1.0
REPLICA_ATTEMPTS = 3
RETIRE_SECONDS = 30.0  # an idle actor stops an autoscaler from removing its node

log = logging.getLogger("tlpool")


class ClusterFleet:
    ships_code = True

    def __init__(
        self,
        emit: Callable[[local.Event], None],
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
        self._held = contextlib.ExitStack()
        self._held.enter_context(cluster.joined(address))
        self._vetting = Vetting(policy, placement.own_facts(), log.warning)
        self._lock = threading.RLock()
        self._changed = threading.Event()
        self._closed = False
        self._profiles: dict[str, Profile] = {}
        self._queued: Mapping[str, int] = {}
        self._load: Mapping[str, int] = {}
        self._nodes: list[Node] = []
        self._nodes_at = 0.0
        self._members: dict[Node, Member] = {}
        self._false_starts: Counter[Node] = Counter()
        self._starved: dict[str, tuple[float, Demand | None]] = {}
        self._replicas: dict[str, dict[str, None]] = {}  # by GPU type, for the nodes that join later
        self._caught_up: set[tuple[Node, str]] = set()
        threading.Thread(target=self._manage, name="tlpool-cluster", daemon=True).start()

    def admit(self, profile: Profile) -> None:
        nodes = cluster.nodes()
        if not self._wait and not self._any_fits(profile, nodes):
            raise SetupError(placement.no_fit(profile, nodes, self._policy))
        with self._lock:
            self._profiles[profile.name] = profile

    def send(self, worker: str, order: messages.Order) -> None:
        for member in list(self._members.values()):
            if member.name == worker:
                member.link.send(order)

    def note_demand(self, queued: Mapping[str, int], load: Mapping[str, int]) -> None:
        if queued and not self._queued:
            self._changed.set()
        self._queued, self._load = queued, load

    def replicate(self, gpu: str, entries: Sequence[str]) -> None:
        with self._lock:
            self._replicas.setdefault(gpu, {}).update(dict.fromkeys(entries))
            nodes = [node for node in self._nodes if self._vetting.takes_replicas(node, self._profiles[gpu])]
        if not nodes:
            self._vetting.say(
                f"No node of type {gpu} takes replicas; its entries are only in {self._cache.root}."
            )
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(lambda node: self._replicate_to(node, gpu, entries), nodes))

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        with self._lock, self._held:
            members = list(self._members.values())
            actor_client.stop_all([member.link for member in members])
            for member in members:
                member.close()
            for gpu in list(self._starved):
                self._watch_hunger(gpu, hungry=False)

    def _replicate_to(self, node: Node, gpu: str, paths: Sequence[str]) -> None:
        """A node that has left needs no replicas. One whose actor was lost gets a new one."""
        for _ in range(REPLICA_ATTEMPTS):
            with self._lock:
                if self._closed or node not in self._nodes or node in self._vetting.dropped:
                    return
                member = self._member(node)
                member.used_at = time.monotonic()
                earlier = [] if (node, gpu) in self._caught_up else list(self._replicas[gpu])
            try:
                member.replicate(self._cache, paths, earlier)
                self._caught_up.add((node, gpu))
                return
            except WorkerGone as gone:
                member.ended = member.ended or str(gone)
                time.sleep(NODES_SECONDS + TICK_SECONDS)
        raise CacheError(f"node {node.name}: {member.ended}")

    def _manage(self) -> None:
        well_at = time.monotonic()
        while not self._closed:
            self._changed.wait(TICK_SECONDS)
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
                        self._emit(local.Stranded(gpu, f"The cluster cannot be used: {error}"))
                time.sleep(NODES_SECONDS)

    def _tick(self) -> None:
        queued, load, now = self._queued, self._load, time.monotonic()
        if now - self._nodes_at > NODES_SECONDS:
            self._nodes, self._nodes_at = cluster.nodes(), now
        alive = set(self._nodes)
        for member in list(self._members.values()):
            self._review(
                member, member.node in alive, busy=bool(load.get(member.name) or member.leases.count())
            )
        for gpu, profile in self._profiles.items():
            candidates = self._vetting.candidates(profile, self._nodes)
            for node in candidates if gpu in queued else ():
                self._member(node)
            self._watch_hunger(gpu, hungry=gpu in queued and not any(node.cores for node in candidates))
        self._share_cores(queued, load)

    def _share_cores(self, queued: Mapping[str, int], load: Mapping[str, int]) -> None:
        # Those at work come first, so that a small demand does not start another worker.
        members = [member for member in self._members.values() if member.facts]
        members.sort(key=lambda member: (not member.started, -member.cores))
        types = [[p for p in self._profiles.values() if self._vetting.serves(m.node, p)] for m in members]
        bidders = [
            placement.Bidder([p.name for p in its], m.cores, load.get(m.name, 0), m.leases.obtainable())
            for m, its in zip(members, types, strict=True)
        ]
        wants = placement.share_cores(bidders, queued, self._cores)
        for member, its, want in zip(members, types, wants, strict=True):
            member.leases.want(want)
            if member.leases.count() and its and not member.started:
                # A failed trial drops the node, so it is of a type whose compiler the preflight has seen.
                trial = trial_call(min(its, key=lambda profile: ("cuda", "c", "hip").index(profile.kind)))
                member.start(
                    messages.Start(member.node.id, self._batch, tuple(map(str, self._cache.roots)), trial)
                )
            member.offer(frozenset(p.name for p in its), self._vetting.foreign_paths(member.node, its))
        usable = [bidder for bidder in bidders if bidder.gpus]
        if queued and usable and not any(bidder.obtainable for bidder in usable):
            self._vetting.say("Other work holds every core that tlpool may use. Waiting for one.")

    def _review(self, member: Member, alive: bool, busy: bool) -> None:
        node = member.node
        if member.facts:
            self._vetting.facts[node] = member.facts
        if busy:
            member.used_at = time.monotonic()
        reason = member.ended or (None if alive else "the node left the cluster")
        if reason:
            self._false_starts[node] = 0 if member.passed else self._false_starts[node] + 1
            if member.broken or self._false_starts[node] == local.MAX_FALSE_STARTS:
                self._vetting.drop(node, reason)
            elif member.started:
                log.warning(f"The worker on node {node.name} was lost: {reason}. Its jobs will run again.")
        elif busy or self._queued or time.monotonic() - member.used_at < RETIRE_SECONDS:
            return
        del self._members[node]
        self._emit(local.Left(member.name, reason or "it was idle", blame=bool(reason) and not member.broken))
        member.close()

    def _member(self, node: Node) -> Member:
        if node not in self._members:
            cluster.require()
            proven = node not in self._false_starts  # no worker has died there
            self._members[node] = Member(node, self._emit, self._changed, proven, self._others_have)
        return self._members[node]

    def _others_have(self, node: Node, package: str) -> bool:
        """Whether every GPU type that the node serves has another node, with this package."""
        with self._lock:
            types = [profile for profile in self._profiles.values() if self._vetting.serves(node, profile)]
            others = [
                member for member in self._members.values() if member.node != node and member.node.cores
            ]
            peers = [[member for member in others if self._vetting.serves(member.node, p)] for p in types]
        return all(any(member.has_package(package) for member in members) for members in peers)

    def _watch_hunger(self, gpu: str, hungry: bool) -> None:
        profile = self._profiles[gpu]
        if not hungry:
            if demand := self._starved.pop(gpu, (0, None))[1]:
                demand.close()
            return
        if gpu not in self._starved:
            # Ray adds a node only for demand that none of its nodes can meet.
            wanted = self._wait and not self._any_fits(profile, self._nodes)
            self._starved[gpu] = time.monotonic(), Demand(profile) if wanted else None
            if self._wait:
                log.warning(f"No node can build for {gpu}. Waiting up to {self._wait:g} s for one.")
        if time.monotonic() - self._starved[gpu][0] >= self._wait:
            self._emit(local.Stranded(gpu, self._vetting.why_none(profile, self._nodes)))

    def _any_fits(self, profile: Profile, nodes: Sequence[Node]) -> bool:
        return any(node.cores and placement.fits(node, profile, self._policy) for node in nodes)
