"""The areas, and how a campaign's faults are drawn and divided into rounds."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench.faults import pool, pool_faults, rehearsal, remote, remote_faults, server
from bench.faults.round import Kind, Round


class Area(NamedTuple):
    round: type[Round]
    kinds: list[Kind]
    per_round: int  # so many faults share a start, a rerun and a check by stock TileLang


# Those with the longest rounds come first, so that the cores are busy to the end.
AREAS = {
    "cluster": Area(pool.ClusterRound, pool_faults.ON_RAY, 55),
    "pool": Area(pool.PoolRound, pool_faults.LOCAL, 100),
    "server": Area(server.ServerRound, server.KINDS, 50),
    "rehearsal": Area(rehearsal.RehearsalRound, rehearsal.KINDS, 60),
    "remote": Area(remote.RemoteRound, remote_faults.KINDS, 100),
}

Fault = tuple[str, str]  # an area, and the name of a kind


@dataclass(frozen=True)
class Planned:
    number: int
    area: str
    seed: int
    faults: list[str]


def weights(areas: Sequence[str], texts: Sequence[str], mounts: bool) -> dict[Fault, int]:
    """Of the kinds that have one of the texts in their name."""
    return {
        (area, kind.name): kind.weight
        for area in AREAS
        for kind in AREAS[area].kinds
        if area in (areas or AREAS)
        and any(text.lower() in kind.name.lower() for text in texts or [""])
        and (mounts or not kind.needs_mounts)
    }


def draw(seed: int, count: int, weights: dict[Fault, int]) -> list[Fault]:
    """Every kind comes once before any comes twice. As many faults as all weights give each its weight."""
    chance, decks = random.Random(seed), math.ceil(count / sum(weights.values()))
    places = [
        (copy > 0, (copy + chance.random()) / weight, fault)
        for fault, weight in weights.items()
        for copy in range(weight * decks)
    ]
    return [fault for *_, fault in sorted(places)[:count]]


def rounds(seed: int, faults: Sequence[Fault], first: int = 0) -> list[Planned]:
    """An area's rounds get equal shares of each kind."""
    chance, planned = random.Random(f"{seed} {first}"), []
    for name, area in AREAS.items():
        its = sorted(kind for where, kind in faults if where == name)
        count = math.ceil(len(its) / area.per_round)
        for share in (its[start::count] for start in range(count)):
            seed = chance.getrandbits(32)
            planned.append(Planned(first + len(planned), name, seed, chance.sample(share, len(share))))
    return planned
