"""The kinds of fault. Each is a function that returns whether it landed."""

import functools
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from bench.faults import layers, storage
from bench.faults.run import wait

if TYPE_CHECKING:
    from bench.faults.round import Round

SILENCE_SECONDS = 8  # the rounds' TLPOOL_SILENCE_SECONDS
TARGET_SECONDS = 60  # how long a fault waits for something to strike
CACHE_FULL, LATE = "fill the cache's disk", "late visibility"


@dataclass(frozen=True)
class Kind:
    name: str
    inject: Callable[["Round"], bool]
    weight: int  # those that cost a new import of TileLang are rarer
    needs_ray: bool = False


def _frozen(round: "Round", layer: str) -> psutil.Process | None:
    def catch() -> psutil.Process | None:
        found = sorted(layers.census()[layer], key=lambda process: process.pid)
        victim = round.chance.choice(found) if found else None
        return victim if victim and layers.freeze(victim) else None

    return wait(catch, TARGET_SECONDS, pause=0.03)


def _strike(layer: str, kill: bool, round: "Round") -> bool:
    if not (victim := _frozen(round, layer)):
        return False
    if kill:
        layers.send([victim], signal.SIGKILL)
    round.run.require(lambda: layers.is_gone(victim), f"the frozen {layer} was never ended")
    if layer in (layers.WARM, layers.WORKER, layers.ACTOR):
        round.run.await_progress()  # four such deaths in a row rightly end a pool
    return True


def _freeze_caller(round: "Round") -> bool:
    if not layers.freeze(caller := psutil.Process(round.run.process.pid)):
        return False
    time.sleep(SILENCE_SECONDS + 1)
    caller.resume()
    return True


def _kill_caller(worker_too: bool, round: "Round") -> bool:
    round.run.await_progress()  # a worker that is frozen before its first line cannot ask to be woken
    if not (worker := _frozen(round, layers.WORKER)):
        return False
    owner = worker.parent()  # the caller itself, or on Ray an actor
    round.run.killed = True
    owners = [psutil.Process(round.run.process.pid), owner]
    layers.send(owners, signal.SIGSTOP)  # so that none of them gets to clean up
    layers.send([worker] * worker_too + owners, signal.SIGKILL)
    return True


def _in_storage(fault: str, round: "Round") -> bool:
    run = round.run
    before = len(run.read().landed)
    run.arm(fault, round.chance.getrandbits(32))
    if wait(lambda: len(run.read().landed) > before, TARGET_SECONDS):
        time.sleep(storage.SPELL_SECONDS)
    run.arm(None)
    time.sleep(0.1)
    landed = len(run.read().landed) > before
    run.killed = landed and fault == "die"
    return landed


def _fill_cache(round: "Round") -> bool:
    run, before = round.run, len(round.run.read().results)

    def was_met() -> bool:
        return any("No space left" in (each["error"] or "") for each in run.read().results[before:])

    if not round.cache.real:
        return _in_storage("ENOSPC", round)
    with round.cache.full(slack=round.chance.randrange(100_000)):
        return wait(was_met, TARGET_SECONDS, pause=0.01)


def _fill_scratch(round: "Round") -> bool:
    run, before = round.run, len(round.run.read().results)
    with round.scratch.full(slack=round.chance.choice([0, 1 << 13, 1 << 17, 1 << 21])):
        time.sleep(round.chance.uniform(1, 3))
    run.await_those_in_flight()
    texts = (f"{each['error']}{each['log']}" for each in run.results[before:])
    return any("No space left" in text or "disk was full" in text for text in texts)


def _strike_node(kill: bool, round: "Round") -> bool:
    def busy_nodes() -> list:
        workers = set(layers.census()[layers.WORKER])
        return [node for node in round.nodes if workers & set(node.processes())]

    if not (nodes := wait(busy_nodes, TARGET_SECONDS, pause=0.5)):
        return False
    node = round.chance.choice(nodes)
    processes = node.processes()
    layers.send(processes, signal.SIGSTOP)
    if kill:
        layers.send(processes, signal.SIGKILL)
        round.replace(node)
    else:
        time.sleep(SILENCE_SECONDS + 2)
        layers.send(processes, signal.SIGCONT)
    round.run.await_progress()
    return True


def _for_layer(layer: str, kills: int, freezes: int) -> list[Kind]:
    return [
        Kind(
            f"{verb} the {layer}", functools.partial(_strike, layer, verb == "kill"), n, layer == layers.ACTOR
        )
        for verb, n in (("kill", kills), ("freeze", freezes))
    ]


KINDS = {
    kind.name: kind
    for kind in [
        *_for_layer(layers.JOB, 8, 4),
        *_for_layer(layers.MODULE, 6, 3),
        *_for_layer(layers.WARM, 2, 2),
        *_for_layer(layers.COMPILER, 5, 3),
        *_for_layer(layers.PASS, 6, 3),
        *_for_layer(layers.JOBS_COMPILER, 2, 2),
        *_for_layer(layers.WORKER, 2, 2),
        *_for_layer(layers.ACTOR, 2, 2),
        Kind("kill a node", functools.partial(_strike_node, True), 1, needs_ray=True),
        Kind("freeze a node", functools.partial(_strike_node, False), 1, needs_ray=True),
        Kind("freeze the caller", _freeze_caller, 1),
        Kind("kill the caller in mid-publish", functools.partial(_in_storage, "die"), 3),
        Kind("kill the caller and the worker", functools.partial(_kill_caller, True), 1),
        Kind("kill the caller of a frozen worker", functools.partial(_kill_caller, False), 1),
        Kind(CACHE_FULL, _fill_cache, 5),
        Kind("fill the scratch disk", _fill_scratch, 6),
        Kind("ESTALE", functools.partial(_in_storage, "ESTALE"), 9),
        Kind("EBUSY", functools.partial(_in_storage, "EBUSY"), 7),
        Kind(LATE, functools.partial(_in_storage, "late"), 8),
    ]
}
