"""python -m bench.faults.server: faults of the server, under programs that must get their kernels."""

import contextlib
import json
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import psutil
import typer
from typer import Option

from bench.faults import checks, disks
from bench.faults.run import PATIENCE_SECONDS, Violation, wait
from tests.support import stock
from tlpool.process import system
from tlpool.server import counts, folder, running

IDLE_SECONDS = 10
SILENCE_SECONDS = 10
MAX_GROWTH = 4 << 20


class Campaign:
    def __init__(self, home: Path, seed: int, mounts: bool) -> None:
        self.home, self.chance, self.step = home, random.Random(seed), 0
        self.disks = {name: disks.Disk(home / name, 256, mounts) for name in ("server", "cache")}
        self.cache, self.scratch = self.disks["cache"].folder, home / "scratch"
        self.scratch.mkdir()
        shutil.copytree(stock.ROOT / "tlpool", home / "installed" / "tlpool")  # which can be upgraded
        path = [str(home / "installed"), *filter(None, [os.environ.get("PYTHONPATH")]), str(stock.ROOT)]
        os.environ.update(
            PYTHONPATH=os.pathsep.join(path),
            TMPDIR=str(self.scratch),
            TILELANG_CACHE_DIR=str(self.cache),
            TILELANG_DEFAULT_TARGET="c",
            TLPOOL_SERVER_DIR=str(self.disks["server"].folder),
            TLPOOL_SERVER_IDLE_SECONDS=str(IDLE_SECONDS),
            TLPOOL_SILENCE_SECONDS=str(SILENCE_SECONDS),
        )
        self.launch()

    def launch(self) -> None:
        command = [sys.executable, "-m", "tlpool", "run", "--", sys.executable, "-m", "bench.faults.programs"]
        with (self.home / "log").open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.programs = subprocess.Popen(command, cwd=self.home, text=True, bufsize=1, **pipes)
        self.answer()

    def order(self, *words: object) -> None:
        print(json.dumps(words), file=self.programs.stdin)

    def answer(self) -> object:
        if not select.select([self.programs.stdout], [], [], PATIENCE_SECONDS)[0]:
            raise Violation("a program is stuck")
        return json.loads(self.programs.stdout.readline())

    @contextlib.contextmanager
    def programs_running(self, is_cache_full: bool = False) -> Iterator[None]:
        self.step += 1000
        self.order("programs", self.step, str(enough := self.home / f"enough-{self.step}"), is_cache_full)
        try:
            yield
        finally:
            enough.touch()
        if any(statuses := self.answer()):
            raise Violation(f"a program did not get its kernel: {statuses}")

    def server(self, built: int = 0) -> running.RunningServer:
        """Once there is one, and it has built so many more kernels."""
        goal = counts.read().built + built
        if not (found := wait(lambda: counts.read().built >= goal and running.servers(), PATIENCE_SECONDS)):
            raise Violation("no server builds")
        return found[0]

    def stop(self) -> None:
        for server in running.servers():
            server.stop()

    def signal(self, number: int, is_starting: bool, with_worker: bool = False) -> None:
        if is_starting:
            self.stop()
        with self.programs_running():
            server = self.server(built=0 if is_starting else 1)
            time.sleep(self.chance.random() ** 2 * (6 if is_starting else 2))
            for process in server.family()[: 1 + with_worker]:
                system.kill(process.pid, number)
        if number == signal.SIGSTOP:
            system.kill(server.process.pid, signal.SIGCONT)

    def undisturbed(self) -> None:
        """Programs that start now must share one server, and leave all compiling to it."""
        before = counts.read().fallbacks
        with self.programs_running():
            self.server(built=1)
            if len(running.servers()) != 1:
                raise Violation(f"{len(running.servers())} servers are running")
        if counts.read().fallbacks != before:
            raise Violation("a program compiled by itself")

    def start_at_once(self) -> None:
        self.stop()
        self.undisturbed()

    def stale_socket(self) -> None:
        with self.programs_running():
            server = self.server()
        server.stop()
        with folder.opened(folder.path()) as inside, socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(inside / server.socket.name))
        self.undisturbed()

    def remove_the_socket(self) -> None:
        with self.programs_running():
            self.server(built=1).socket.unlink()

    def upgrade(self) -> None:
        with self.programs_running():
            old = self.server(built=1)
            with (self.home / "installed" / "tlpool" / "__init__.py").open("a") as file:
                file.write("# upgraded\n")
            if not wait(lambda: old.process not in [each.process for each in running.servers()], 60):
                raise Violation("the server outlived an upgrade")
        self.programs.communicate()
        self.launch()
        self.undisturbed()

    def fill(self, disk: str) -> None:
        if disk == "server":
            self.stop()
        with self.disks[disk].full(self.chance.choice([0, 8192])), self.programs_running(disk == "cache"):
            time.sleep(2)

    def memory(self, count: int) -> None:
        sizes = []
        for start, stop in ((0, count // 1000 * 200), (count // 1000 * 200, count)):
            self.order("requests", start, stop, str(self.home / "other-cache"))
            ended = json.loads(self.programs.stdout.readline())
            time.sleep(1)  # for the abandoned builds to end
            server, worker = self.server().family()[:2]
            sizes.append([(each.pid, each.memory_info().rss, each.num_fds()) for each in (server, worker)])
            shown = (f"{rss / (1 << 20):.1f} MiB and {files} descriptors" for _, rss, files in sizes[-1])
            print(f"after {stop:,} requests: server {next(shown)}, worker {next(shown)}; {ended}", flush=True)
        for (pid, rss, files), (same, later, more) in zip(*sizes, strict=True):
            if pid != same or later - rss > MAX_GROWTH or more > files:
                raise Violation("the server or its worker grew, or was replaced")

    def nothing_is_left(self) -> None:
        self.undisturbed()  # the next worker clears up after one that was killed
        self.programs.communicate()
        wait(lambda: not _descendants(), IDLE_SECONDS + 60)
        left = [
            *_descendants(),
            *folder.path().glob("*.sock"),
            *self.scratch.glob("tlpool-*"),
            *self.cache.glob("tlpool/staging/*"),
            *checks.cache_is_whole(self.cache, {}, {}),
        ]
        if left:
            raise Violation(f"after the idle time: {left}")


FAULTS: dict[str, Callable[[Campaign], None]] = {
    "kill the server": lambda it: it.signal(signal.SIGKILL, False),
    "kill a server that is starting": lambda it: it.signal(signal.SIGKILL, True),
    "kill the server and its worker": lambda it: it.signal(signal.SIGKILL, False, with_worker=True),
    "terminate the server": lambda it: it.signal(signal.SIGTERM, False),
    "freeze the server": lambda it: it.signal(signal.SIGSTOP, False),
    "start three at once": Campaign.start_at_once,
    "leave a stale socket": Campaign.stale_socket,
    "remove the socket": Campaign.remove_the_socket,
    "upgrade tlpool": Campaign.upgrade,
    "fill the server's disk": lambda it: it.fill("server"),
    "fill the cache's disk": lambda it: it.fill("cache"),
}


def _descendants() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


def play(campaign: Campaign, names: list[str], requests: int) -> None:
    for name in names:
        began, before = time.monotonic(), counts.read()
        FAULTS[name](campaign)
        now = counts.read()
        print(
            f"{name}: every program got its kernels; {now.built - before.built} built, "
            f"{now.fallbacks - before.fallbacks} fallbacks, {time.monotonic() - began:.0f} s",
            flush=True,
        )
    if requests:
        campaign.memory(requests)
    campaign.nothing_is_left()
    print(f"{len(names)} faults, no violation, and nothing was left after the idle time")


def main(
    seed: int = 1,
    rounds: Annotated[int, Option(min=0, help="How often each fault comes.")] = 1,
    kind: Annotated[list[str] | None, Option(help="Only faults with this text in their name.")] = None,
    requests: Annotated[int, Option(min=0, help="For the check of memory, from 1,000; 0 for none.")] = 10_000,
    home: Annotated[Path | None, Option(hidden=True, help="Given inside the mount namespace.")] = None,
) -> None:
    """Exits with 1 if a promise was broken."""
    with tempfile.TemporaryDirectory(prefix="faults-") as scratch:
        if not home and disks.can_mount(Path(scratch)):
            again = [*disks.UNSHARE, sys.executable, "-m", "bench.faults.server", *sys.argv[1:]]
            raise typer.Exit(subprocess.run([*again, "--home", scratch]).returncode)
        names = [name for name in FAULTS if any(text in name for text in kind or [""])] * rounds
        if not home:
            print("No private mounts, so no disk is filled.")
            names = [name for name in names if "disk" not in name]
        system.adopt_orphans()  # so that the servers, and whatever they leave, are found
        campaign = Campaign(home or Path(scratch), seed, mounts=bool(home))
        try:
            play(campaign, campaign.chance.sample(names, len(names)), requests)
        except Violation as violation:
            print(f"VIOLATION: {violation}\n{(campaign.home / 'log').read_text()[-4000:]}")
            raise typer.Exit(1) from None
        finally:
            for process in _descendants():
                system.kill(process.pid)


if __name__ == "__main__":
    typer.run(main)
