"""What a pool needs of its workers, wherever they are, and what it hears from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tlpool.core import debug_log, messages
from tlpool.core.gpus import Profile
from tlpool.process import framing

EVENT = framing.Decoder(messages.Event)


@dataclass(frozen=True)
class WorkerOffer:
    """A worker is ready, or its GPU types or cores have changed."""

    worker: str
    node: str
    gpus: frozenset[str]
    cores: int
    foreign_paths: tuple[str, ...] = ()  # where its libraries are, and the reference's are not


@dataclass(frozen=True)
class WorkerLeft:
    worker: str
    reason: str
    blame: bool = True  # whether one of its tasks may be the cause


@dataclass(frozen=True)
class WorkerMessage:
    worker: str
    event: messages.Event


@dataclass(frozen=True)
class NoEligibleNode:
    """Nothing can build for this GPU type."""

    gpu: str
    reason: str


FleetEvent = WorkerOffer | WorkerLeft | WorkerMessage | NoEligibleNode


def log_speedups(worker: str, ready: messages.Ready) -> None:
    for name, why in ready.unbuilt.items():
        debug_log.info("worker %s works without %s, since %s", worker, name, why)


class Fleet(Protocol):
    ships_code: bool

    def admit(self, profile: Profile) -> None:
        """Prepare to build for a GPU type, or raise SetupError."""

    def send(self, worker: str, command: messages.Command) -> None: ...

    def note_demand(self, queued: Mapping[str, int], load: Mapping[str, int]) -> None:
        """Tasks that wait, by GPU type, and tasks that are held, by worker."""

    def replicate(self, gpu: str, entries: Sequence[str]) -> None:
        """Copy entries of the cache to the nodes of a GPU type. Blocks, and may raise CacheError."""

    def close(self) -> None: ...
