"""The preflight of this machine or of a cluster, as data for `tlpool doctor`."""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tlpool.adapter.releases import speedups
from tlpool.core import credentials, gpus
from tlpool.core.gpus import Profile
from tlpool.dispatch.executor import DEFAULT_TIMEOUT
from tlpool.errors import SetupError
from tlpool.fleet import placement, self_test
from tlpool.jobs import Job
from tlpool.pool import Pool, executor_of, scratch_cache, uses_cluster
from tlpool.process import capacity, limits
from tlpool.results import headline
from tlpool.sources import project, project_file


@dataclass(frozen=True)
class NodeRow:
    node: placement.Node
    facts: placement.NodeFacts | None
    self_test_error: str | None
    gpus: Sequence[str]


@dataclass(frozen=True)
class Diagnosis:
    rows: Sequence[NodeRow]
    faults: Sequence[str]  # each says what to do
    settings: Sequence[tuple[str, str, str]]  # each one's name, value and origin

    def modes(self) -> dict[tuple[str, ...], list[str]]:
        """Lines on TileLang's mode and the speed-ups, with the nodes that they hold for."""
        nodes: dict[tuple[str, ...], list[str]] = {}
        for row in self.rows:
            if row.facts and (version := row.facts.toolchain.tilelang):
                nodes.setdefault(speedups.describe(version, row.facts.obstacles), []).append(row.node.name)
        return nodes


def examine(
    profiles: Sequence[Profile], cache_dir: str | None, address: str | None, policy: str
) -> Diagnosis:
    limits.settings()  # refuses a bad one before any work
    in_file = project_file.value_of("gpus")[0]  # this refuses a bad file, too
    types = project.gpus() if in_file and not profiles else project.Setting([*profiles], project.GIVEN)
    faults: list[str] = []
    settings = list(_settings(types, cache_dir, address, faults))
    try:
        project.cache(cache_dir).open_for_writing()
    except SetupError as error:
        faults.append(str(error))
    project.warn_if_unknown_to_tilelang(cache_dir)
    if uses_cluster(address):
        with project.naming_the_file(project.address(address)) as named:
            rows = _cluster(types.value, named, policy, faults)
    else:
        rows = [_here(types.value, faults)]
    return Diagnosis(rows, list(dict.fromkeys(faults)), settings)


def _settings(
    types: project.Setting[list[Profile]], cache_dir: str | None, address: str | None, faults: list[str]
) -> Iterator[tuple[str, str, str]]:
    found: dict[str, project.Setting[Any]] = {"gpus": project.Setting(None, project.DEFAULT)}
    with contextlib.suppress(SetupError):  # a machine that only builds needs no GPU
        found["gpus"] = types if types.value else project.gpus()
    found |= {"cache_dir": project.cache_dir(cache_dir), "remote": project.remote_url()}
    try:
        found["remote_read_only"] = project.remote_read_only()
        project.remote()
    except SetupError as error:
        faults.append(str(error))
        found["remote"] = found["remote"]._replace(value="not usable")  # a password may be anywhere in it
    found |= {"address": project.address(address), "timeout": project.timeout(None, DEFAULT_TIMEOUT)}
    for name, (value, origin) in found.items():
        yield name, credentials.hidden(project.shown(value)), str(origin)


def _here(profiles: Sequence[Profile], faults: list[str]) -> NodeRow:
    facts = placement.own_facts()
    own = gpus.find(facts.card) if facts.card else None
    if facts.card and own is None and not profiles:
        faults.append(
            f"No profile matches the {facts.card}. Write one with `tlpool gpus --dump > card.toml`."
        )
    good, error = [], None
    try:
        with (
            scratch_cache() as scratch,
            Pool(profiles or own or "H100", scratch, "", None, DEFAULT_TIMEOUT, remote="") as pool,
        ):
            for result in pool.warm(Job(self_test.KERNEL)).results:
                if result.ok:
                    good.append(result.gpu)
                else:
                    error = headline(result.error)
                    faults.append(
                        f"A self-test kernel for {result.gpu} was not built: {error} Fix that compiler."
                    )
            facts = facts.with_obstacles(executor_of(pool).dispatcher.fleet.unbuilt)  # type: ignore[attr-defined]
    except SetupError as problem:
        faults.append(error := str(problem))
    return NodeRow(
        placement.Node("", socket.gethostname(), None, capacity.default_cores()), facts, error, good
    )


def _cluster(
    profiles: Sequence[Profile], address: str | None, policy: str, faults: list[str]
) -> list[NodeRow]:
    from tlpool.fleet.ray.survey import survey

    def self_test_profile(node: placement.Node) -> Profile:
        fitting = [profile for profile in profiles if placement.fits(node, profile, policy)]
        return (fitting or _labelled([node]) or profiles or [gpus.resolve("H100")])[0]

    answers = survey(address, lambda node: self_test.call(self_test_profile(node)))
    nodes = [node for node, _, _ in answers]
    known = {node: facts for node, facts, _ in answers if facts}
    faults += [
        f"Node {node.name} is left out: {headline(error).rstrip('.')}. Run `tlpool doctor` on it."
        for node, _, error in answers
        if error
    ]
    types: dict[placement.Node, list[str]] = {node: [] for node in nodes}
    caller = placement.own_facts()
    unknown = sorted({node.label for node in nodes if node.label and not gpus.find(node.label)})
    faults += [
        f"No profile matches the label {label}. On such a node, run `tlpool gpus --dump > card.toml`."
        for label in unknown
        if not profiles
    ]
    for profile in profiles or _labelled(nodes) or ([] if unknown else [gpus.resolve("H100")]):
        standard = placement.reference(profile, known, caller)
        fitting = [answer for answer in answers if placement.fits(answer[0], profile, policy)]
        if not any(node.cores for node, _, _ in fitting):
            faults.append(placement.no_fit(profile, nodes, policy))
        for node, facts, error in fitting:
            if facts:
                objection = placement.objection(node, facts, profile, standard)
                faults += filter(None, (objection, placement.card_warning(node, facts, profile)))
                if not objection and not error and node.cores:
                    types[node].append(profile.name)
    return [NodeRow(node, facts, error, types[node]) for node, facts, error in answers]


def _labelled(nodes: Sequence[placement.Node]) -> list[Profile]:
    return gpus.distinct([profile for node in nodes if node.label and (profile := gpus.find(node.label))])
