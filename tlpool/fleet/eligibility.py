"""What a pool has learnt of a cluster's nodes, and so which of them may build for each GPU type."""

import functools
from collections.abc import Callable, Sequence

from tlpool.adapter.releases import known
from tlpool.core.gpus import Profile
from tlpool.fleet import placement
from tlpool.fleet.placement import Node, NodeFacts
from tlpool.results import headline


class Eligibility:
    def __init__(self, policy: str, caller: NodeFacts, warn: Callable[[str], object]) -> None:
        self._policy = policy
        self._caller = caller
        self._warn_once = functools.cache(warn)
        self._standards: dict[str, tuple[NodeFacts, str]] = {}
        self._settled: set[str] = set()  # the types whose own nodes have set their standard
        self.facts: dict[Node, NodeFacts] = {}
        self.dropped: dict[Node, str] = {}

    def drop(self, node: Node, reason: str) -> None:
        self.dropped[node] = f"Node {node.name} is left out: {headline(reason).rstrip('.')}."
        self.say(self.dropped[node])

    def candidates(self, profile: Profile, nodes: Sequence[Node]) -> list[Node]:
        """The nodes that serve the type, or may once they have been heard. Warns about the others."""
        fitting = [n for n in nodes if placement.fits(n, profile, self._policy) and n not in self.dropped]
        self._set_standard(profile, fitting)
        for node in fitting:
            if node in self.facts:
                self.say(self._objection(node, profile))
                self.say(known.plain_notice(self.facts[node].toolchain.tilelang))
                self.say(placement.card_warning(node, self.facts[node], profile))
                if profile.kind == "cuda" and (standard := self._standards.get(profile.name)):
                    self.say(placement.compiler_warning(node, self.facts[node], standard))
        return [node for node in fitting if not self._objection(node, profile)]

    def serves(self, node: Node, profile: Profile) -> bool:
        heard = node in self.facts and profile.name in self._standards
        return heard and placement.fits(node, profile, self._policy) and not self._reason(node, profile)

    def takes_replicas(self, node: Node, profile: Profile) -> bool:
        return placement.is_of_type(node, profile) and not self._reason(node, profile)

    def foreign_paths(self, node: Node, profiles: Sequence[Profile]) -> tuple[str, ...]:
        standards = [self._standards[profile.name][0] for profile in profiles]
        own = self.facts[node].libraries if standards else ()
        return tuple(path for path in own if any(path not in standard.libraries for standard in standards))

    def why_none(self, profile: Profile, nodes: Sequence[Node]) -> str:
        fitting = (node for node in nodes if placement.fits(node, profile, self._policy))
        if reasons := " ".join(filter(None, (self._reason(node, profile) for node in fitting))):
            return f"No node can build for {profile.name}. {reasons}"
        return placement.no_fit(profile, nodes, self._policy)

    def say(self, warning: str | None) -> None:
        if warning:
            self._warn_once(warning)

    def _set_standard(self, profile: Profile, fitting: Sequence[Node]) -> None:
        """Nodes of the type set it once all have been heard. Until there are any, the caller does."""
        typed = [node for node in fitting if placement.is_of_type(node, profile)]
        earlier = self._standards.get(profile.name)
        if profile.name in self._settled or (earlier and not typed) or not fitting:
            return
        voters = typed or ([] if self._caller.toolchain.nvcc else fitting)
        if all(node in self.facts for node in voters):
            heard = {node: self.facts[node] for node in voters}
            standard = self._standards[profile.name] = placement.reference(profile, heard, self._caller)
            self._settled.update([profile.name] if typed else [])
            if earlier and (
                change := earlier[0].toolchain.mismatch(standard[0].toolchain, profile.kind == "cuda")
            ):
                self.say(
                    f"{profile.name} nodes have joined, and may miss what was built to suit {earlier[1]}: "
                    f"{change}. Warm again."
                )

    def _objection(self, node: Node, profile: Profile) -> str | None:
        if node in self.facts and profile.name in self._standards:
            return placement.objection(node, self.facts[node], profile, self._standards[profile.name])
        return None

    def _reason(self, node: Node, profile: Profile) -> str | None:
        return self.dropped.get(node) or self._objection(node, profile)
