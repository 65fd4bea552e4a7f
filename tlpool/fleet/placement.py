"""Which nodes may build for a GPU type, and whether what they build can be used. Pure logic."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from tlpool.adapter import toolchain
from tlpool.adapter.releases import speedups
from tlpool.core import gpus, user_files
from tlpool.core.gpus import Profile

PLACEMENTS = ("default", "pinned", "any")


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    label: str | None  # Ray's accelerator type
    cores: int


class NodeFacts(msgspec.Struct, frozen=True):
    """What a machine says of itself."""

    toolchain: toolchain.Toolchain
    card: str | None
    libraries: tuple[str, ...]
    hipcc: bool = False
    compilers: dict[str, str] = {}  # NVRTC and CuTeDSL, where pip installed them
    obstacles: dict[str, str] = {}  # to speed-ups

    def with_obstacles(self, more: Mapping[str, str]) -> "NodeFacts":
        return msgspec.structs.replace(self, obstacles={**more, **self.obstacles})


def own_facts() -> NodeFacts:
    tools = toolchain.has_hipcc(), toolchain.optional_compilers(), speedups.obstacles()
    return NodeFacts(toolchain.describe(), gpus.local_card(), tuple(user_files.library_path()), *tools)


def labels_of(profile: Profile) -> Sequence[str]:
    """The Ray labels of a GPU type: its own, else its card's, else those of its architecture's models."""
    if profile.labels:
        return profile.labels
    if card := profile.properties.get("name"):
        return gpus.ray_labels(str(card))

    def hardware(its: Profile) -> object:
        return gpus.capability(its.arch) if its.kind == "cuda" else its.arch

    alike = (known for known in gpus.shipped() if hardware(known) == hardware(profile))
    return sorted({label for known in alike for label in known.labels})


def is_of_type(node: Node, profile: Profile) -> bool:
    return node.label is None if profile.kind == "c" else node.label in labels_of(profile)


def fits(node: Node, profile: Profile, placement: str) -> bool:
    return is_of_type(node, profile) or placement == "any" or (placement == "default" and node.label is None)


def no_fit(profile: Profile, nodes: Iterable[Node], placement: str) -> str:
    counts = Counter((node.label or "no GPU") + " with no CPUs" * (not node.cores) for node in nodes)
    listed = ", ".join(f"{count} x {label}" for label, count in sorted(counts.items()))
    return (
        f"No node fits {profile.name} with placement {placement!r}. The cluster's nodes: {listed}. "
        "Use --placement any to build on them, or --wait SECONDS for an autoscaler to add one."
    )


def reference(profile: Profile, known: Mapping[Node, NodeFacts], caller: NodeFacts) -> tuple[NodeFacts, str]:
    """The machine that will use the kernels, and its name: the commonest of the type, else the caller."""
    typed = [facts for node, facts in known.items() if is_of_type(node, profile)]
    name = f"the {profile.name} nodes"
    if not typed and profile.kind == "cuda" and caller.toolchain.nvcc is None:
        # The caller sets no standard, but the builders must still agree on one.
        typed, name = [facts for facts in known.values() if facts.toolchain.nvcc], "the other nodes"
    if not typed or profile.kind == "c":
        return caller, "this machine"

    def keyed(facts: NodeFacts) -> tuple[object, ...]:
        return facts.toolchain.tilelang, facts.toolchain.nvcc, facts.toolchain.machine

    counts = Counter(map(keyed, typed))
    by_age = sorted(typed, key=lambda facts: facts.toolchain.glibc_numbers())
    chosen = max(by_age, key=lambda facts: (counts[keyed(facts)], keyed(facts) == keyed(caller)))
    return chosen, name


def objection(node: Node, facts: NodeFacts, profile: Profile, standard: tuple[NodeFacts, str]) -> str | None:
    """Why a node is left out, and what to do."""
    if profile.kind == "hip" and not facts.hipcc:
        return f"Node {node.name} is left out for {profile.name}: it has no hipcc. Install ROCm there."
    reason = facts.toolchain.mismatch(standard[0].toolchain, profile.kind == "cuda")
    return (
        reason and f"Node {node.name} is left out for {profile.name}: {reason}. Make it match {standard[1]}."
    )


def compiler_warning(node: Node, facts: NodeFacts, standard: tuple[NodeFacts, str]) -> str | None:
    """Not an objection, since most jobs use neither compiler."""
    for name, version in facts.compilers.items():
        if (expected := standard[0].compilers.get(name, version)) != version:
            return (
                f"Node {node.name} has {name} {version}, not {expected}, so the kernels that it builds "
                f"with that compiler get other keys. Make it match {standard[1]}."
            )
    return None


def card_warning(node: Node, facts: NodeFacts, profile: Profile) -> str | None:
    """Ray's labels are coarse: a PCIe card with fewer SMs has the SXM card's label."""
    expected = profile.properties.get("name")
    if facts.card is None or expected in (None, facts.card) or not is_of_type(node, profile):
        return None
    better = gpus.find(facts.card)
    advice = f"Build for {better.name} too" if better else "Dump its profile with `tlpool gpus --dump`"
    return (
        f"Node {node.name} has a card that differs from the {profile.name} profile: {facts.card}, not "
        f"{expected}. Kernels that ask about the device may miss there. {advice}."
    )


@dataclass(frozen=True)
class NodeLoad:
    """A node, as the sharing of cores sees it."""

    gpus: Sequence[str]
    cores: int
    load: int  # tasks that it holds
    obtainable: int  # its cores, less those that other work is known to occupy


def share_cores(nodes: Sequence[NodeLoad], queued: Mapping[str, int], limit: int | None) -> list[int]:
    """How many cores to ask for on each node: one a task, on as few nodes as will do."""
    unserved = Counter(queued)
    budget = sum(node.cores for node in nodes) if limit is None else limit
    busy = sum(node.load > 0 for node in nodes)
    wants = []
    for node in nodes:
        busy -= node.load > 0
        demand = node.load + sum(unserved[gpu] for gpu in node.gpus)
        want = max(min(demand, node.cores, budget - busy), int(node.load > 0))
        got = min(want, node.obtainable)
        budget -= got
        spare = max(got - node.load, 0)
        for gpu in node.gpus:
            served = min(spare, unserved[gpu])
            unserved[gpu] -= served
            spare -= served
        wants.append(want)
    return wants
