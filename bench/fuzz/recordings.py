"""Recordings, through all that `check` does with one, `warm` as far as its call, and `record`.

The boundary is the TIR, which only TileLang loads.
"""

import functools
import struct
from pathlib import Path
from random import Random

import msgspec

from bench.fuzz import mutations
from bench.fuzz.parser import ACCEPTED, SAMPLES, refusal
from tlpool.adapter import context, toolchain
from tlpool.cache import notes
from tlpool.cache.store import Cache
from tlpool.commands import check
from tlpool.core import gpus, recording
from tlpool.core import recording_frames as frames
from tlpool.core.build_context import BuildContext
from tlpool.dispatch.calls import Packer
from tlpool.errors import SetupError
from tlpool.process import framing
from tlpool.sources import job_groups

_DOCUMENTED = {
    "not a recording": "is not a tlpool recording",
    "a newer format": "needs a newer tlpool",
    "no whole kernel": "holds no (whole kernel|kernels)",
    "too many damaged records": "records are damaged",
    "a record cannot be understood": "a record cannot be understood",
    "a record holds what no program asks for": "a record (names|holds) ",
}
_FILE = Path("app.tlrec")


class Recordings:
    files = ("core/recording.py", "core/recording_frames.py", "core/request.py")

    def __init__(self) -> None:
        # Each of these starts a program.
        toolchain.describe = functools.cache(toolchain.describe)
        gpus.local_cards = functools.cache(gpus.local_cards)
        context.counterpart(BuildContext(nvcc="any"))
        gpus.find = functools.lru_cache(gpus.find)  # it goes through every profile
        paths = [SAMPLES / "v1.tlrec", SAMPLES / "v2.tlrec"]
        self.seeds = [path.read_bytes() for path in paths]
        self._records = [
            [(kind, bytes(body)) for kind, body, _ in frames.records(_FILE, seed)] for seed in self.seeds
        ]
        kernels = [kernel for path in paths for kernel in recording.read(path)]
        self._added = kernels[2]
        # A neighbour in the cache makes `check` compare the two requests part by part.
        self._cache = Cache([Path("cache").absolute()])
        self._cache.open()
        for kernel in (kernels[0], kernels[-1]):
            notes.write(self._cache, notes.Note(1, kernel.gpu.name, kernel.request))
            (self._cache.root / kernel.request.entry).mkdir(parents=True)
        self._valid: list[recording.RecordedKernel] = []
        for seed in self.seeds:
            self.feed(seed)
        self._valid = kernels

    def mutated(self, chance: Random) -> bytes:
        layer = mutations.pick(chance, file=15, order=5, body=10, value=70)
        if layer == "file":
            return mutations.of_bytes(chance, chance.choice(self.seeds))
        version = chance.randrange(2)
        records = list(self._records[version])
        at = chance.randrange(len(records))
        kind, body = records[at]
        if layer == "order":
            records = chance.choices([*records, (chance.randrange(1, 5), body)], k=chance.randrange(7))
            records += [(frames.RecordKind.KERNEL, b"")] * chance.choice([0] * 20 + [2000])
        elif layer == "body":
            records[at] = kind, mutations.of_bytes(chance, body)
        else:
            value = msgspec.msgpack.decode(body)
            for _ in range(chance.choice([1, 1, 1, 2])):
                value = mutations.of_value(chance, value)
            records[at] = kind, mutations.to_msgpack(value)
        count = sum(kind == frames.RecordKind.KERNEL for kind, _ in records)
        count = chance.choice([count] * 30 + [0, count + 1, (1 << 32) - 1])
        start = b"tlpool recording %d\n" % (version + 1) + struct.pack("<I", count)
        return start + b"".join(frames.framed(*record) for record in records)

    def feed(self, data: bytes) -> str:
        _FILE.write_bytes(data)
        try:
            groups = job_groups.read([_FILE], [])
        except SetupError as error:
            return refusal(error, _DOCUMENTED)
        kernels = [job.kernel.kernel for group in groups for job in group.jobs]
        if changed := [kernel for kernel in kernels if kernel not in self._valid]:
            self._use(changed)
        if not job_groups.losses(groups):
            return ACCEPTED
        self._record_again(kernels)
        return f"{ACCEPTED} in part, and reported as damaged"

    def _use(self, kernels: list[recording.RecordedKernel]) -> None:
        groups = job_groups.of_recorded(_FILE, kernels)
        scope = check.Scope(cache_is_named=False, own_variables=True, own_gpu=True)
        for each in check.check(groups, self._cache, check.Sources([_FILE], (), None, None, None), scope):
            assert each.finding.status != "hit", "a kernel that was never built is a hit"
        for group in groups:
            for job in group.jobs:
                framing.encode((Packer(group.gpu).pack(job), job.kernel.kernel))

    def _record_again(self, kernels: list[recording.RecordedKernel]) -> None:
        writer = recording.RecordingWriter(_FILE)
        writer.prepare()
        writer.add(self._added)
        after = {kernel.request.key for kernel in recording.salvage(_FILE)[0]}
        assert after == {kernel.request.key for kernel in (*kernels, self._added)}, "a whole kernel was lost"
