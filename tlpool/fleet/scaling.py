"""How many cores to ask an autoscaler for, and on what kind of node. Pure logic."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tlpool.core import gpus
from tlpool.core.gpus import Profile
from tlpool.fleet import placement
from tlpool.fleet.placement import Node

DEFAULT_LIMIT = 256  # cores
TASKS_PER_CORE = 64  # a minute's work or more, since a node takes about that long to start


@dataclass(frozen=True)
class NodeKind:
    """Nodes with one of these labels or, if `excludes`, with none of them."""

    labels: frozenset[str]
    excludes: bool


@dataclass(frozen=True)
class Backlog:
    """One GPU type's queue."""

    profile: Profile
    tasks: int
    cores: Mapping[Node, int]  # that it can get today
    is_waiting: bool = False  # for its first node


def shortfall(
    backlogs: Sequence[Backlog], nodes: Sequence[Node], policy: str, limit: int | None
) -> dict[NodeKind, int]:
    """The cores to add. `limit` counts those that are there too."""
    profiles = (*gpus.shipped(), *(backlog.profile for backlog in backlogs))
    known = {label for profile in profiles for label in placement.labels_of(profile)}
    labels = frozenset(known | {node.label for node in nodes if node.label})
    # Whatever the limit, a type that has no node needs one. Ray prefers one with no GPU where it may.
    wanted = Counter({_fitting(each.profile, policy, labels): 1 for each in backlogs if each.is_waiting})
    left = (limit or DEFAULT_LIMIT) - _cores(backlogs) - wanted.total()
    sharing: dict[NodeKind, list[Backlog]] = {}
    for backlog in backlogs:
        if backlog.is_waiting:  # more could fill the nodes with no GPU, and push that core onto a GPU's
            continue
        sharing.setdefault(_for_a_long_queue(backlog.profile, policy, labels), []).append(backlog)
    for kind, them in sharing.items():
        needed = sum(each.tasks for each in them) // TASKS_PER_CORE
        more = max(0, min(needed - _cores(them), left))
        wanted[kind] += more
        left -= more
    return dict(+wanted)


def misread(node: Node) -> str:
    return (
        f"Node {node.name} joined while tlpool was asking for nodes, but this pool cannot use its type, "
        f"{node.label}. A long queue now asks for no more. If the autoscaler started that node for tlpool, "
        "give its group the label ray.io/accelerator-type in the cluster's configuration."
    )


def _cores(backlogs: Sequence[Backlog]) -> int:
    return sum({node: cores for backlog in backlogs for node, cores in backlog.cores.items()}.values())


def _fitting(profile: Profile, policy: str, labels: frozenset[str]) -> NodeKind:
    own = frozenset(() if profile.kind == "c" else placement.labels_of(profile))
    if policy == "pinned" and profile.kind != "c":
        return NodeKind(own, excludes=False)
    return NodeKind(frozenset() if policy == "any" else labels - own, excludes=True)


def _for_a_long_queue(profile: Profile, policy: str, labels: frozenset[str]) -> NodeKind:
    """Finishing sooner is not worth a GPU's rent, unless nothing else may build."""
    return _fitting(profile, policy, labels) if policy == "pinned" else NodeKind(labels, excludes=True)
