"""A round of the server: three programs under `tlpool run` ask for the same kernels, and must get them."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bench.faults import checks, layers
from bench.faults.disks import Disk
from bench.faults.round import PATIENCE_SECONDS, TARGET_SECONDS, Kernel, Kind, Round, require, wait
from tests.support import stock
from tlpool.server import counts, folder, running

IDLE_SECONDS = 10
# A program that gives up on a server compiles by itself, which most waves forbid. So a start that is only
# slow, on a loaded machine, must not pass for silence.
SILENCE_SECONDS = 16
_ALONE, _LOSS, _PROGRAM, _PAUSE = "has the wave to itself", "loses work", "kills a program", "pauses"
_ROOM = {_LOSS: 3, _PROGRAM: 2, _PAUSE: 2}


class ServerRound(Round):
    def play(self) -> None:
        self.prepare()
        while self.pending:
            if _ALONE in self.pending[0].groups:
                self.note(f"next: {(kind := self.pending.pop(0)).name}")
                self.count(kind, kind.inject(self))
                continue
            wave = self.take_wave(_ROOM)
            with self.undisturbed():
                for kind in wave:
                    self.count(kind, kind.inject(self))
        self.conclude()

    def prepare(self) -> None:
        self.home = Disk(self.folder / "server", 16, self.cache.real)
        self.disks.append(self.home)
        self.installed = self.folder / "installed"  # a copy, which can be upgraded
        shutil.copytree(stock.ROOT / "tlpool", self.installed / "tlpool")
        os.environ.update(
            PYTHONPATH=f"{self.installed}{os.pathsep}{os.environ['PYTHONPATH']}",
            TILELANG_CACHE_DIR=str(self.cache.folder),
            TILELANG_DEFAULT_TARGET="c",
            TLPOOL_SERVER_DIR=str(self.home.folder),
            TLPOOL_SERVER_IDLE_SECONDS=str(IDLE_SECONDS),
            TLPOOL_SILENCE_SECONDS=str(SILENCE_SECONDS),
        )
        self._kernels: dict[Kernel, bool] = {}  # with whether the cache must have each
        self._orders, self._got = self.folder / "orders", self.folder / "got"
        self.frozen: list[psutil.Process] = []  # tlpool must end them
        self.launch()

    def conclude(self) -> None:
        self.note("the end")
        with self.undisturbed():  # the next worker clears up after one that was killed
            self.ask()
        self.launcher.communicate()
        cache = self.cache.folder
        self.tally.violations += checks.no_process_is_left(IDLE_SECONDS + TARGET_SECONDS)
        left = [*folder.path().glob("*.sock"), *self.scratch.folder.glob("tlpool-*")]
        require(not (left := [*left, *cache.glob("tlpool/staging/*")]), f"after the idle time: {left}")
        self.tally.violations += checks.cache_is_whole(cache, {})
        self.tally.violations += checks.stock_tilelang_loads({cache: self._kernels})
        self.tally.entries = len(checks.visible(cache))

    def launch(self) -> None:
        command = [sys.executable, "-m", "tlpool", "run", "--", sys.executable, "-m", "bench.faults.programs"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.launcher = subprocess.Popen(command, cwd=self.folder, text=True, bufsize=1, **pipes)
        self.order()

    def order(self, *words: object, seconds: float = PATIENCE_SECONDS) -> Any:
        """With no words, it waits for the programs' parent to start."""
        if words:
            print(json.dumps(words), file=self.launcher.stdin)
        require(select.select([self.launcher.stdout], [], [], seconds)[0], "a program is stuck")
        return json.loads(self.launcher.stdout.readline())

    @contextlib.contextmanager
    def programs_running(self, gpu: str, is_cache_full: bool = False) -> Iterator[None]:
        """Each program that is not killed must get every kernel that is asked for meanwhile."""
        self._orders.write_text("")
        self._got.write_text("")
        self._gpu, self._is_saved, self._asked = gpu, not is_cache_full, []
        pids = self.order("start", str(self._orders), str(self._got), is_cache_full)
        self.programs = [psutil.Process(pid) for pid in pids]
        yield
        self._add_order(None)
        statuses = self.order("finish")
        require(not any(statuses[str(each.pid)] for each in self.programs), f"a program failed: {statuses}")
        require(self._has_all(), "a program did not get its kernel")
        self.tally.results += len(self._got.read_text().splitlines())

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Programs that must share one server, and leave all compiling to it."""
        before = counts.read().fallbacks
        with self.programs_running(self.chance.choice(["cpu", *["H100"] * 7])):
            yield
        require(len(running.servers()) <= 1, "several servers are running")
        require(counts.read().fallbacks == before, "a program compiled by itself")
        while self.frozen:
            require(
                wait(partial(layers.is_gone, self.frozen.pop()), TARGET_SECONDS), "a frozen process stays"
            )

    def disturbed(self) -> contextlib.AbstractContextManager[None]:
        """Each program may have to compile, which for `cpu` costs least."""
        return self.programs_running(self.chance.choice(["H100", *["cpu"] * 5]))

    def ask(self, gpu: str | None = None) -> None:
        self._asked += self.new_steps(1)
        self._kernels[kernel := (gpu or self._gpu, self._asked[-1])] = self._is_saved
        self._add_order(kernel)

    def waiting(self) -> list[psutil.Process]:
        """The programs that wait for the server. Only then do they have a socket."""
        return [each for each in self.programs if _has_socket(each)]

    def working(self, condition: Callable[[], Any], gpu: str | None = None) -> Any:
        """Waits for the condition to hold while a program waits, and asks for kernels only until then."""

        def look() -> Any:
            if self._has_all():
                self.ask(gpu)
            return self.waiting() and condition()

        return wait(look, TARGET_SECONDS, pause=0.04)

    def caught(self, layer: str) -> psutil.Process | None:
        def catch() -> psutil.Process | None:
            if (victim := layers.catch(layer, self.chance)) and not self.waiting():
                return layers.send([victim], signal.SIGCONT)
            return victim

        time.sleep(self.chance.uniform(0, 0.2))
        return self.working(catch, "H100" if layer == layers.COMPILER else None)

    def caught_server(self, is_starting: bool = False) -> running.RunningServer | None:
        """Stopped while a program waits for it: as it starts, or else as it builds."""
        if is_starting:
            self.working(running.servers)
            time.sleep(self.chance.random() ** 2 * 4)
        job = None if is_starting else self.caught(layers.JOB)
        servers = [each for each in running.servers() if layers.freeze(each.process)]
        layers.send(filter(None, [job]), signal.SIGCONT)
        if servers and self.waiting():
            return servers[0]
        return layers.send([each.process for each in servers], signal.SIGCONT)

    def stop_server(self) -> None:
        for server in running.servers():
            server.stop()

    def _add_order(self, order: Kernel | None) -> None:
        with self._orders.open("a") as file:
            file.write(json.dumps(order) + "\n")

    def _has_all(self) -> bool:
        wanted = {f"{each.pid} {step}" for each in self.programs for step in self._asked}
        return wanted <= set(self._got.read_text().splitlines())


def _has_socket(program: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return any(
            os.readlink(each).startswith("socket:") for each in Path(f"/proc/{program.pid}/fd").iterdir()
        )
    return False


def _signal(number: int, round: ServerRound, is_starting: bool = False, with_worker: bool = False) -> bool:
    if is_starting:
        round.stop_server()
    with round.disturbed():
        if server := round.caught_server(is_starting):
            layers.send(server.family()[: 1 + with_worker], number)
            layers.send([server.process] * (number == signal.SIGTERM), signal.SIGCONT)
    if server and number == signal.SIGSTOP:
        server.process.resume()
    elif server:
        require(wait(partial(layers.is_gone, server.process), TARGET_SECONDS), "the server stays")
    return bool(server)


def _strike(layer: str, kill: bool, round: ServerRound) -> bool:
    if victim := round.caught(layer):
        layers.send([victim] * kill, signal.SIGKILL)
        round.frozen.append(victim)
    return bool(victim)


def _strike_program(kill: bool, round: ServerRound) -> bool:
    """The others wait for the same build, which must go on."""
    if not (waiting := round.working(round.waiting)) or not layers.freeze(
        victim := round.chance.choice(waiting)
    ):
        return False
    if (has_landed := _has_socket(victim)) and kill:
        round.programs.remove(victim)
        victim.kill()
    else:
        time.sleep(round.chance.uniform(0.2, 2) * has_landed)
        victim.resume()
    return has_landed


def _pause_server(round: ServerRound) -> bool:
    if server := round.caught_server():
        time.sleep(round.chance.uniform(0.5, SILENCE_SECONDS / 4))
        server.process.resume()
    return bool(server)


def _start_at_once(round: ServerRound, is_socket_stale: bool = False) -> bool:
    if is_socket_stale:
        with round.undisturbed():
            name = round.working(running.servers)[0].socket.name
    round.stop_server()
    if is_socket_stale:
        with folder.opened(folder.path()) as inside, socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(inside / name))
    with round.undisturbed():
        has_landed = round.working(lambda: len(round.waiting()) == len(round.programs))
        require(len(running.servers()) == 1, "the programs do not share one server")
    return bool(has_landed)


def _remove_socket(round: ServerRound) -> bool:
    with round.disturbed():
        if server := round.caught_server():
            server.socket.unlink()
            server.process.resume()
    require(not server or wait(partial(layers.is_gone, server.process), TARGET_SECONDS), "the server stays")
    return bool(server)


def _upgrade(round: ServerRound) -> bool:
    with round.disturbed():
        if server := round.caught_server():
            with (round.installed / "tlpool" / "__init__.py").open("a") as file:
                file.write("# upgraded\n")
            server.process.resume()
    if server:
        ended = wait(partial(layers.is_gone, server.process), TARGET_SECONDS)
        logged = (folder.path() / folder.LOG).read_text()
        require(
            ended and f"{server.process.pid} ends, since its packages" in logged, "a server stays as it was"
        )
        round.launcher.communicate()
        round.launch()
    return bool(server)


def _fill_servers_disk(round: ServerRound) -> bool:
    round.stop_server()
    for name in (folder.LOG, counts.FILE):  # or they would have room in their last blocks
        (folder.path() / name).unlink(missing_ok=True)
    with round.home.full(slack=0), round.disturbed():
        round.ask()
    return not counts.read().misses  # which could not be written


def _fill_cache(round: ServerRound) -> bool:
    before = counts.read().fallbacks
    with round.cache.full(round.chance.choice([0, 8192])), round.programs_running("cpu", is_cache_full=True):
        round.ask(round.chance.choice(["cpu", "cpu", "H100"]))
    return counts.read().fallbacks > before


KINDS = [
    Kind("kill the server", partial(_signal, signal.SIGKILL), 6, (_ALONE,)),
    Kind("kill a server that is starting", partial(_signal, signal.SIGKILL, is_starting=True), 4, (_ALONE,)),
    Kind("kill the server and its worker", partial(_signal, signal.SIGKILL, with_worker=True), 3, (_ALONE,)),
    Kind("terminate the server", partial(_signal, signal.SIGTERM), 3, (_ALONE,)),
    Kind("freeze the server", partial(_signal, signal.SIGSTOP), 4, (_ALONE,)),
    Kind("start three at once", _start_at_once, 3, (_ALONE,)),
    Kind("leave a stale socket", partial(_start_at_once, is_socket_stale=True), 3, (_ALONE,)),
    Kind("remove the socket", _remove_socket, 3, (_ALONE,)),
    Kind("upgrade tlpool", _upgrade, 3, (_ALONE,)),
    Kind("fill the server's disk", _fill_servers_disk, 3, (_ALONE,), needs_mounts=True),
    Kind("fill the cache's disk", _fill_cache, 4, (_ALONE,), needs_mounts=True),
    Kind("pause the server", _pause_server, 28, (_PAUSE,)),
    Kind("kill a waiting program", partial(_strike_program, True), 40, (_PROGRAM,)),
    Kind("pause a waiting program", partial(_strike_program, False), 28, (_PAUSE,)),
    Kind("kill the job child", partial(_strike, layers.JOB, True), 40, (_LOSS,)),
    Kind("freeze the job child", partial(_strike, layers.JOB, False), 12, (_LOSS,)),
    Kind("kill the compiler", partial(_strike, layers.COMPILER, True), 10, (_LOSS,)),
    Kind("kill the worker", partial(_strike, layers.WORKER, True), 3, (_LOSS,)),
]
