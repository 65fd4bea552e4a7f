"""The faults of the pool and of a cluster.

Each returns whether it landed, or a function that says so once its wave's jobs have ended.
"""

import signal
import time
from collections.abc import Callable
from functools import partial

import psutil

from bench.faults import layers, storage
from bench.faults.pool import LOSS, RESTART, STORAGE, ClusterRound, PoolRound
from bench.faults.round import SILENCE_SECONDS, Kind, wait
from bench.faults.run import CACHE_FULL, LATE


def _caught(round: PoolRound, layer: str) -> psutil.Process | None:
    """A process that was stopped at work, while a job waited for its result."""

    def catch() -> psutil.Process | None:
        victim = layers.catch(layer, round.chance) if round.run.in_flight() else None
        if victim and not round.run.in_flight():
            return layers.send([victim], signal.SIGCONT)
        return victim

    time.sleep(round.chance.uniform(0, 0.2))
    return round.working(catch, "cpu" if layer == layers.JOBS_COMPILER else None)


def _strike(layer: str, kill: bool, round: PoolRound) -> Callable[[], bool] | None:
    if not (victim := _caught(round, layer)):
        return None
    layers.send([victim] * kill, signal.SIGKILL)

    def has_ended() -> bool:
        if not round.run.killed:  # or it is looked for among the strays
            round.run.require(lambda: layers.is_gone(victim), f"the frozen {layer} was never ended")
        return True

    return has_ended


def _freeze_caller(round: PoolRound) -> bool:
    if not (job := _caught(round, layers.JOB)):
        return False
    is_frozen = layers.freeze(caller := psutil.Process(round.run.process.pid))
    layers.send([job], signal.SIGCONT)
    time.sleep(SILENCE_SECONDS + 1)
    caller.resume()
    return is_frozen


def _kill_caller(worker_too: bool, round: PoolRound) -> bool:
    if not (worker := _caught(round, layers.WORKER)):
        return False
    round.run.killed = True
    owners = [psutil.Process(round.run.process.pid), worker.parent()]  # the caller again, or an actor
    layers.send(owners, signal.SIGSTOP)  # so that none of them gets to clean up
    layers.send([worker] * worker_too + owners, signal.SIGKILL)
    return True


def _in_storage(fault: str, round: PoolRound) -> bool:
    run, before = round.run, len(round.run.read().landed)
    time.sleep(max(round.spell_ends - time.monotonic(), 0))
    run.arm(fault, round.chance.getrandbits(32))
    if not round.working(lambda: len(run.read().landed) > before):
        run.arm(None)
        time.sleep(1)
    round.spell_ends = time.monotonic() + storage.SPELL_SECONDS
    has_landed = len(run.read().landed) > before
    run.killed = has_landed and fault == "die"
    return has_landed


def _fill_cache(round: PoolRound) -> bool:
    run, before = round.run, len(round.run.read().results)

    def was_met() -> bool:
        return any("No space left" in (each["error"] or "") for each in run.read().results[before:])

    if not round.cache.real:
        return _in_storage("ENOSPC", round)
    time.sleep(max(round.spell_ends - time.monotonic(), 0))
    with round.cache.full(slack=round.chance.randrange(100_000)):
        return round.working(was_met)


def _fill_scratch(round: PoolRound) -> Callable[[], bool]:
    run = round.run
    layers.send(filter(None, [_caught(round, layers.JOB)]), signal.SIGCONT)  # the pool is past its imports
    before = len(run.read().results)
    with round.scratch.full(slack=round.chance.choice([0, 1 << 13, 1 << 17, 1 << 20])):
        round.feed()
        spent = layers.cpu_seconds()
        time.sleep(round.chance.uniform(1, 2))
        # On a loaded machine the jobs need longer to reach a write. They wait for space for longer still.
        wait(lambda: layers.cpu_seconds() > spent + 1, SILENCE_SECONDS / 2 - 1, pause=0.2)

    def was_met() -> bool:
        texts = (f"{each['error']}{each['log']}" for each in run.read().results[before:])
        return any("No space left" in text or "disk was full" in text for text in texts)

    return was_met


def _strike_node(kill: bool, round: ClusterRound) -> bool:
    if not (worker := _caught(round, layers.WORKER)):
        return False
    node = next(node for node in round.nodes if worker in node.processes())
    processes = node.processes()
    layers.send(processes, signal.SIGSTOP)
    if kill:
        layers.send(processes, signal.SIGKILL)
        round.replace(node)
    else:
        time.sleep(SILENCE_SECONDS + 2)
        layers.send(processes, signal.SIGCONT)
    return True


def _of_layer(layer: str, kills: tuple[int, int], freezes: tuple[int, int], *groups: str) -> list[tuple]:
    return [
        (f"{verb} the {layer}", partial(_strike, layer, verb == "kill"), weights, (LOSS, *groups))
        for verb, weights in (("kill", kills), ("freeze", freezes))
    ]


# With their weights in the pool's area and in the cluster's.
_FAULTS = [
    *_of_layer(layers.JOB, (120, 22), (45, 8)),
    *_of_layer(layers.MODULE, (65, 11), (25, 5)),
    *_of_layer(layers.WARM, (5, 3), (4, 3), RESTART),
    *_of_layer(layers.COMPILER, (35, 6), (12, 3)),
    *_of_layer(layers.PASS, (35, 6), (12, 3)),
    *_of_layer(layers.JOBS_COMPILER, (10, 3), (6, 3)),
    *_of_layer(layers.WORKER, (5, 3), (4, 3), RESTART),
    *_of_layer(layers.ACTOR, (0, 3), (0, 3), RESTART),
    ("kill a node", partial(_strike_node, True), (0, 3), (LOSS, RESTART)),
    ("freeze a node", partial(_strike_node, False), (0, 3), (LOSS, RESTART)),
    ("freeze the caller", _freeze_caller, (10, 3), (LOSS,)),
    ("kill the caller in mid-publish", partial(_in_storage, "die"), (6, 3), (STORAGE, RESTART)),
    ("kill the caller and the worker", partial(_kill_caller, True), (3, 3), (LOSS, RESTART)),
    ("kill the caller of a frozen worker", partial(_kill_caller, False), (3, 3), (LOSS, RESTART)),
    (CACHE_FULL, _fill_cache, (30, 4), (STORAGE,)),
    ("fill the scratch disk", _fill_scratch, (30, 4), (LOSS,)),
    ("ESTALE", partial(_in_storage, "ESTALE"), (95, 18), (STORAGE,)),
    ("EBUSY", partial(_in_storage, "EBUSY"), (65, 13), (STORAGE,)),
    (LATE, partial(_in_storage, "late"), (75, 15), (STORAGE,)),
]
LOCAL, ON_RAY = (
    [Kind(name, inject, weights[area], groups) for name, inject, weights, groups in _FAULTS if weights[area]]
    for area in (0, 1)
)
