"""Gathering lowered kernels into nvcc runs.

A batch starts when it is full, or when a core would otherwise idle: no kernel is held back for company.
It goes to a fork of an nvcc that has read its headers already, and failing that to a plain one.
Costs are seconds of lowering, of which nvcc takes about NVCC_SHARE again.
"""

import asyncio
import contextlib
import shutil
import sys
import tempfile
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

from tlpool.core.retry import RetryableError
from tlpool.nvcc import command, merge, primed, ptx
from tlpool.process.children import Children
from tlpool.results import Span
from tlpool.wording import counted
from tlpool.worker.cores import Cores, Meter, Rank, Stage
from tlpool.worker.primed import HeaderKey, PrimedPool

LEAST_FULL_COST = 2.5
MOST_FULL_COST = 15.0
FULL_COST_ON_TWO_CORES = 40.0  # on few cores a long batch leaves none idle, so batches may be larger
FULL_COUNT = 96
FORK_SECONDS = 0.8  # what a batch takes whatever is in it
HEADER_SECONDS = 3.0  # and what it takes more in a plain nvcc
PRIME_EARLY_CORES = 4  # with fewer, waiting to see more of the includes is the better use of a core
NVCC_SHARE = 0.8
MAX_WAIT_SECONDS = 240.0  # for a kernel that is unlike the rest of a long sweep
BUDGET_SECONDS = 30.0  # a batch's own deadline is this and a multiple of its cost
BUDGET_FACTOR = 10


@dataclass(eq=False)
class _BatchMember:
    unit: merge.Unit
    flags: tuple[str, ...]
    meter: Meter
    cost: float
    module: "asyncio.Future[str | None]"
    since: float = field(default_factory=time.monotonic)

    @property
    def key(self) -> HeaderKey:
        return self.flags, self.unit.fixed_includes


class Batches:
    def __init__(
        self, cores: Cores, children: Children, scratch: Path, primes: bool = True, is_resident: bool = False
    ) -> None:
        self._is_resident = is_resident
        self._cores = cores
        self._children = children
        self._scratch = scratch
        self._primed_pool = PrimedPool(children, scratch, primes, is_resident)
        self.unbuilt = self._primed_pool.unbuilt
        self._priming: set[HeaderKey] = set()
        self._seen: deque[HeaderKey] = deque(maxlen=64)
        self._groups: dict[Hashable, list[_BatchMember]] = {}
        self._running: dict[asyncio.Task[None], float] = {}  # and when each would end, but for its headers
        self._sweep_cost = 0.0  # since the cores were last idle
        self._next: asyncio.Task[None] | None = None

    async def ptx(self, build: command.DeviceBuild, meter: Meter, cost: float) -> str | None:
        """The kernel's PTX, or None if it is to be built alone."""
        flags = build.front_flags()
        unit = merge.parse(build.source) if flags and not build.is_verbose() else None
        if flags is None or unit is None:
            meter.trace("cannot share an nvcc run, because of its %s", "source" if flags else "flags")
            return None
        flags = merge.needed(flags, unit)
        member = _BatchMember(unit, flags, meter, cost, asyncio.get_running_loop().create_future())
        if unit.solitary and not self._primed_pool.can_prime(member.key):
            return None
        busy = self._groups or self._running or self._cores.contended()
        self._sweep_cost = cost + (self._sweep_cost if busy else 0)
        self._enqueue((member.key, unit.solitary), [member])
        return await member.module

    def _enqueue(self, group: Hashable, members: list[_BatchMember]) -> None:
        self._groups.setdefault(group, []).extend(members)
        self._claim_a_core()

    def _claim_a_core(self) -> None:
        if self._next is None and self._free_groups():
            self._next = asyncio.create_task(self._run_next())

    def _free_groups(self) -> dict[Hashable, list[_BatchMember]]:
        return {group: them for group, them in self._groups.items() if them[0].key not in self._priming}

    def _needs_priming(self, members: list[_BatchMember]) -> bool:
        key, units = members[0].key, [member.unit for member in members if not member.module.done()]
        # Priming costs a little more than one plain run, so a lone kernel must have had a forerunner.
        worth_it = len(units) > 1 or key in self._seen or self._cores.count >= PRIME_EARLY_CORES
        # A server expects the kernel back after an edit, but keeps no other work waiting for that.
        may_return = self._is_resident and not self._has_other_work()
        return (
            (worth_it or may_return)
            and bool(units)
            and self._primed_pool.can_prime(key)
            and not self._primed_pool.find(key, units)
        )

    def _has_other_work(self) -> bool:
        """Asked while holding a core. The groups that are left have not claimed theirs yet."""
        if self._cores.count == 1:  # which that alone makes contended
            return bool(self._groups) or self._cores.front_waits(-sys.maxsize, self._rank)
        return bool(self._groups) or self._cores.contended()

    def _primes_early(self, members: list[_BatchMember]) -> bool:
        """While the group still grows, so that its batch need not wait for the headers."""
        return (
            self._cores.count >= PRIME_EARLY_CORES
            and self._primed_pool.has_room(members[0].key, len(self._priming))
            and self._needs_priming(members)
        )

    def _fixed_seconds(self, key: HeaderKey) -> float:
        return FORK_SECONDS + (0 if self._primed_pool.can_prime(key) else HEADER_SECONDS)

    def _full_cost(self, key: HeaderKey, priority: int) -> float:
        """It grows as a sweep goes on: a short one must not end waiting for one long batch."""
        cores, least = max(self._cores.count, 2), LEAST_FULL_COST * self._fixed_seconds(key) / FORK_SECONDS
        if self._is_resident and priority < 0:  # a program may come to wait for one of these, or for the core
            return least
        return max(
            least,
            min(self._sweep_cost / cores, MOST_FULL_COST),
            FULL_COST_ON_TWO_CORES * (2 / cores) ** 2,
        )

    def _first_group(self) -> tuple[Rank, Hashable]:
        ranked = []
        for group, members in self._free_groups().items():
            priority = max(member.meter.priority for member in members)
            cost = sum(member.cost for member in members)
            due = (
                cost >= self._full_cost(members[0].key, priority)
                or self._primes_early(members)
                or (members[0].unit.solitary and self._primed_pool.find(members[0].key, [members[0].unit]))
                or len(members) >= FULL_COUNT
                or time.monotonic() - members[0].since > MAX_WAIT_SECONDS
                or not (self._cores.front_waits(priority, self._rank) or self._cores.lowering())
            )
            ranked.append(((-priority, Stage.BATCH if due else Stage.SPARE, -cost), group))
        return min(ranked, key=lambda pair: pair[0])

    def _rank(self) -> Rank:
        return self._first_group()[0]

    def _take(self, group: Hashable, priority: int) -> list[_BatchMember]:
        """A full batch, or near the end this core's share of what is left, so that all end together."""
        key = self._groups[group][0].key
        members = [member for member in self._groups[group] if not member.module.done()]
        if (
            self._is_resident
        ):  # a program must not wait for a sweep's kernels, nor a sweep for those built ahead
            members = [member for member in members if member.meter.priority >= min(priority, 1)]
        later = {member for member in self._groups[group] if not member.module.done()} - {*members}
        cost = sum(member.cost for member in members)
        share = self._full_cost(key, priority)
        if members and not self._cores.front_waits(priority, self._rank):
            waiting = [member.cost for others in self._groups.values() for member in others]
            coming = self._cores.lowering() * sum(waiting) / len(waiting)
            unfinished = [(end - time.monotonic()) / NVCC_SHARE for end in self._running.values()]
            share = min(share, self._level(sum(waiting) + coming, unfinished))
            if self._cores.contended():  # a further batch has its fixed cost, on a core with other work
                share = max(share, self._fixed_seconds(key) / NVCC_SHARE / 2)
        parts = max(1, round(cost / max(share, 1e-6)), len(members) // (FULL_COUNT * 3 // 2) + 1)
        members.sort(key=lambda member: -member.cost)
        taken = members[::parts]
        if members and members[0].unit.solitary:
            taken = [max(members, key=lambda member: member.meter.priority)]
        self._groups[group] = sorted({*members, *later} - {*taken}, key=lambda member: member.since)
        if not self._groups[group]:
            del self._groups[group]
        return taken

    def _level(self, work: float, unfinished: list[float]) -> float:
        """The work per core that evens out `work` over cores, some of which have work already."""
        loads = sorted(unfinished + [0.0] * max(1, self._cores.count - len(unfinished)))
        return min(
            (work + sum(loads[:count])) / count for count in range(loads.index(0.0) + 1, len(loads) + 1)
        )

    async def _run_next(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        async with self._cores.hold(self._rank) as core:
            (first, _, _), group = self._first_group()
            self._next = None
            waiting = self._groups[group]
            if self._primes_early(waiting):
                await self._prime(waiting, core)
                return
            members = self._take(group, -first)
            if self._needs_priming(waiting):
                await self._prime(waiting, core)
            self._seen.append(waiting[0].key)
            self._claim_a_core()
            self._running[task] = time.monotonic() + NVCC_SHARE * sum(member.cost for member in members)
            try:
                if len(members) > 1 or (
                    members and self._primed_pool.find(members[0].key, [members[0].unit])
                ):
                    await self._run(members, core, task)
                else:
                    _settle(members)
                    await asyncio.sleep(0)  # the lone member claims a core, and should get this one
            # A timeout too: each member's own deadline finds a hang.
            except (OSError, RetryableError, ptx.Unsplittable) as error:
                _trace(members, "is built alone, since its batch met %r", error)
                _settle(members)
            finally:
                del self._running[task]

    async def _prime(self, members: list[_BatchMember], core: int) -> None:
        key, meter, start = members[0].key, members[0].meter, time.time()
        meter.trace("has an nvcc read its headers, for this and later batches")
        self._priming.add(key)
        self._claim_a_core()
        others = (member for group in self._groups.values() for member in group if member.key == key)
        try:
            await self._primed_pool.prime(key, [member.unit for member in (*members, *others)])
        finally:
            meter.add(Span("headers", meter.node, core, start, time.time()))
            self._priming.remove(key)
            self._claim_a_core()

    async def _to_ptx(self, members: list[_BatchMember], folder: Path, budget: float) -> tuple[bool, str]:
        key, units = members[0].key, [member.unit for member in members]
        (folder / primed.PTX).parent.mkdir()
        if nvcc := self._primed_pool.find(key, units):
            began = time.monotonic()
            with self._primed_pool.using(key, nvcc), contextlib.suppress(OSError, RetryableError):
                _trace_command(members, nvcc.command)
                succeeded, printed = await nvcc.compile(units, folder, budget)
                if succeeded or merge.blamed(command.errors(printed)):
                    return succeeded, printed
            _trace(members, "goes to a plain nvcc, since the primed one failed")
            self._primed_pool.give_up(key)
            if time.monotonic() - began >= budget:
                raise TimeoutError
        source = folder / "batch.cu"
        source.write_text(merge.merge(units), encoding="utf-8")
        _trace_command(members, words := command.to_ptx(key[0], source, folder / primed.PTX))
        return await self._children.run(words, folder, budget)

    async def _run(self, members: list[_BatchMember], core: int, task: "asyncio.Task[None]") -> None:
        def stop_if_unwanted(_: object) -> None:
            if all(member.module.cancelled() for member in members):
                task.cancel()

        for member in members:
            member.module.add_done_callback(stop_if_unwanted)
        units = [member.unit for member in members]
        cost = sum(member.cost for member in members)
        budget = min(BUDGET_SECONDS, *(member.meter.remaining for member in members)) + BUDGET_FACTOR * cost
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        _trace(members, "is in nvcc batch %s, which holds %s", folder.name, counted(len(members), "kernel"))
        start = time.time()
        try:
            succeeded, printed = await self._to_ptx(members, folder, budget)
            modules = ptx.split(ptx.read(folder / primed.PTX), units) if succeeded else None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            span = Span("nvcc", members[0].meter.node, core, start, time.time())
            for member in members:
                member.meter.add(span, member.cost / cost)
        if modules is None:
            self._retry(members, merge.blamed(command.errors(printed)))
        for member, module in zip(members, modules or (), strict=False):
            _settle([member], module)

    def _retry(self, members: list[_BatchMember], blamed: set[int]) -> None:
        """Those that the errors name are built alone, for their own error text. Failing that, halve."""
        _trace(members, "is tried again, since its batch failed. The errors name %s of them", len(blamed))
        _settle([member for index, member in enumerate(members) if index in blamed])
        rest = [member for index, member in enumerate(members) if index not in blamed]
        for part in [rest] if len(rest) < len(members) else [rest[::2], rest[1::2]]:
            if part:
                self._enqueue(object(), part)


def _settle(members: list[_BatchMember], module: str | None = None) -> None:
    for member in members:
        if not member.module.done():
            member.module.set_result(module)


def _trace(members: list[_BatchMember], text: str, *args: object) -> None:
    for member in members:
        member.meter.trace(text, *args)


def _trace_command(members: list[_BatchMember], words: list[str]) -> None:
    """Once for a batch, of which only some members may be logged."""
    if logged := next((member for member in members if member.meter.on_trace), None):
        logged.meter.trace_command(words)
