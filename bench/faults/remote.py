"""A round of the remote: machines share kernels through a real S3 server, and a proxy in front of it.

A first machine builds and uploads kernels. In each wave a second, with an empty cache, asks for those and
for new ones under faults. It then pushes, and a third must pull them all in peace.
"""

import json
import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bench.faults import caller, checks
from bench.faults.round import JOB_SECONDS, PATIENCE_SECONDS, Kernel, Kind, Round, require
from tests.support import commands, s3
from tlpool.cache import entries
from tlpool.server import connection, running

SERVER = "FAULTS_S3"  # the variable that describes the campaign's S3 server
KEY = "the campaign's secret"
LIMIT_SECONDS = 30  # so that only a fault makes a request fail, however loaded the machine is
STORED, NEW = "strikes a stored object", "strikes an upload"
ALONE = "has the wave to itself"
ROOM = {STORED: 16, NEW: 3}
_FEW = 3  # stored kernels, and as many new ones, under a fault that has the wave to itself


class Wave:
    """A remote of its own, which holds what the first machine uploaded."""

    def __init__(self, round: "RemoteRound", stored: dict[str, bytes], steps: list[int]) -> None:
        self.round, self.proxy, self.chance, self.steps = round, round.proxy, round.chance, steps
        self.url = round.server.url()
        self.store = round.server.store(self.url)
        self.folder = round.cache.folder / self.url.rpartition("/")[2]
        self.folder.mkdir()
        self.statuses: dict[str, str] = {}  # by key, of the last `warm`
        for name, data in stored.items():
            self.store.put(name, data)

    def start(self, *words: object, **variables: object) -> subprocess.Popen:
        settings = {
            "TLPOOL_REMOTE": self.url,
            "TLPOOL_REMOTE_KEY": KEY,
            "TLPOOL_REMOTE_SECONDS": LIMIT_SECONDS,
        }
        settings = self.round.server.variables(port=self.proxy.port) | settings | variables
        env = os.environ | {name: str(value) for name, value in settings.items()}
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*commands.TLPOOL, *map(str, words)], cwd=self.folder, env=env, **piped)

    def warm(self, *flags: str, machine: str = "second", **variables: object) -> subprocess.Popen:
        grid = f"{{ step = {self.steps} }}"
        sweep = self.folder / "sweep.toml"
        sweep.write_text(f'gpus = ["H100"]\n[[kernel]]\nname = "{caller.KERNELS}:add"\ngrid = {grid}')
        flags = (f"--cache-dir={machine}", "--report=report.json", f"--timeout={JOB_SECONDS}", *flags)
        return self.start("warm", sweep, *flags, **variables)

    def output(self, process: subprocess.Popen) -> str:
        printed = process.communicate(timeout=PATIENCE_SECONDS)[0]
        require(process.returncode == 0, f"{process.args[3:5]} exited with {process.returncode}:\n{printed}")
        return printed

    def finish(self, warming: subprocess.Popen, warnings: Sequence[int], machine: str = "second") -> None:
        """`warnings` are the numbers of them that it may give."""
        printed, report = self.output(warming), (self.folder / "report.json").read_text()
        results = json.loads(report)["results"]
        require(len(results) == len(self.steps), "a job was lost")
        self.round.tally.violations += checks.no_result_is_false(json.loads(report), self.folder / machine)
        self.round.tally.results += len(results)
        self.statuses = {each["artifacts"][0]["key"]: each["status"] for each in results}
        require((said := printed.count("warning: The remote")) in warnings, f"{said} warnings:\n{printed}")
        secrets = (KEY, "mistyped", *(key for keys in self.round.server.keys.values() for key in keys))
        require(not any(each in printed + report for each in secrets), "a credential was shown")

    def stored(self) -> dict[str, bytes]:
        names = sorted(each["path"] for each in self.store.list().collect())
        return {name: bytes(self.store.get(name).bytes()) for name in names}

    def end_in_peace(self) -> list[Path]:
        self.proxy.fault = lambda *_: None
        self.output(self.start("cache", "push", "--cache-dir=second"))
        for each in [
            self.start("cache", "verify", "--remote", self.url),
            self.start("cache", "pull", "--cache-dir=third"),
        ]:
            self.output(each)
        for cache in (caches := [self.folder / "second", self.folder / "third"]):
            self.round.tally.violations += checks.cache_is_whole(cache, {})
            forged = any(b"forged" in each.files.values() for each in entries.read_all(cache))
            require(not forged, f"{cache} has a forged entry")
        return caches


class RemoteRound(Round):
    def play(self) -> None:
        self.server = s3.S3(0)
        vars(self.server).update(json.loads(os.environ[SERVER]))
        caches: dict[Path, dict[Kernel, bool]] = {}
        with s3.Proxy(self.server.port) as self.proxy:
            few = self._first_machine(_FEW)
            many = self._first_machine(min(ROOM[STORED], Counter(self._groups())[STORED]))
            while self.pending:
                connection.start_early(None)  # so that not every machine imports TileLang
                if ALONE in self.pending[0].groups:
                    self.note(f"next: {(kind := self.pending.pop(0)).name}")
                    wave = Wave(self, few[0], few[1] + self.new_steps(_FEW))
                    self.count(kind, kind.inject(wave))
                else:
                    kinds = self.take_wave({**ROOM, STORED: len(many[1])})
                    uploads = sum(NEW in kind.groups for kind in kinds)
                    wave = Wave(self, many[0], many[1] + self.new_steps(uploads))
                    self._strike_transfers(wave, kinds, list(many[0]))
                kernels = {("H100", step): True for step in wave.steps}
                caches |= dict.fromkeys(wave.end_in_peace(), kernels)
            self.note("the end")
            self._first_machine(1)  # the next worker clears up after one that was killed
        for server in running.servers():
            server.stop()
        self.tally.violations += checks.no_process_is_left()
        for cache in caches:
            self.tally.violations += checks.no_file_is_left(cache, self.scratch.folder)
        self.tally.violations += checks.stock_tilelang_loads(caches)
        self.tally.entries = sum(len(checks.visible(cache)) for cache in caches)

    def _groups(self) -> list[str]:
        return [group for kind in self.pending for group in kind.groups]

    def _first_machine(self, count: int) -> tuple[dict[str, bytes], list[int]]:
        connection.start_early(None)
        wave = Wave(self, {}, self.new_steps(max(count, 2)))
        wave.finish(wave.warm(machine="first"), [0], "first")
        return wave.stored(), wave.steps

    def _strike_transfers(self, wave: Wave, kinds: list[Kind], names: list[str]) -> None:
        """Each fault has an object of its own, and has landed if a request for that was seen."""
        self.chance.shuffle(names)
        downloads = {names.pop(): kind for kind in kinds if STORED in kind.groups}
        uploads = [kind for kind in kinds if NEW in kind.groups]
        whole, struck = wave.stored(), {}
        effects = {name: kind.inject(wave, whole, name) for name, kind in downloads.items()}

        def strike(method: str, path: str) -> str | None:
            name = path.removeprefix(f"/{wave.url.partition('://')[2]}/")
            if name in struck:
                return None
            if method == "GET" and name in downloads:
                struck[name] = downloads[name]
                return effects[name].on_the_way
            if method == "PUT" and name not in whole and uploads:
                struck[name] = uploads.pop()
                return struck[name].inject(wave, whole, name).on_the_way
            return None

        self.proxy.fault = strike
        wave.finish(wave.warm(), range(4))  # damaged objects, unsigned ones, and a failed upload
        for name in whole:
            statuses = effects[name].statuses if name in effects else ("cached",)
            status = wave.statuses[name.split("/")[-2]]
            require(
                status in statuses,
                f"a kernel was {status} under {name in downloads and downloads[name].name}",
            )
        for kind in struck.values():
            self.count(kind, True)
        for kind in [*uploads, *(kind for name, kind in downloads.items() if name not in struck)]:
            self.count(kind, False)
