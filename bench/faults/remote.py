"""python -m bench.faults.remote: machines that share kernels through a real S3 server, under its faults.

In a round one machine builds and uploads half of the kernels. A second asks for all of them under a fault.
A third must then get them all, in peace.
"""

import contextlib
import functools
import json
import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from bench.faults import caller
from bench.faults.run import PATIENCE_SECONDS, Violation, wait
from tests.support import commands, s3, stock
from tlpool.cache import entries
from tlpool.cache.remote import names, objects
from tlpool.server import connection, running

KERNELS = 8  # in a round
LIMIT_SECONDS = 2
KEY = "the campaign's secret"


class Round:
    def __init__(
        self, folder: Path, first: int, server: s3.S3, proxy: s3.Proxy, chance: random.Random
    ) -> None:
        self.folder, self.server, self.proxy, self.chance = folder, server, proxy, chance
        self.steps = list(range(first, first + KERNELS))
        self.url = server.url()
        self.store = server.store(self.url)
        self.counts: Counter[str] = Counter()
        folder.mkdir()

    def play(self, fault: Callable[["Round"], None]) -> None:
        self.finish(self.warm("first", self.steps[: KERNELS // 2]), warnings=0)
        self.counts.clear()
        try:
            fault(self)
        finally:
            self.proxy.fault = lambda *_: None
        for words in (
            ["push", "--cache-dir", "second"],
            ["verify", "--remote", self.url],
            ["pull", "--cache-dir", "third"],
        ):
            self.output(self.start("cache", *words))
        for machine in ("second", "third"):
            self._check_cache(self.folder / machine)

    def start(self, *words: object, **variables: str) -> subprocess.Popen:
        settings = {
            "TLPOOL_REMOTE": self.url,
            "TLPOOL_REMOTE_KEY": KEY,
            "TLPOOL_REMOTE_SECONDS": LIMIT_SECONDS,
        }
        env = commands.environment(**self.server.variables(port=self.proxy.port) | settings | variables)
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*commands.TLPOOL, *map(str, words)], cwd=self.folder, env=env, **piped)

    def warm(self, machine: str = "second", steps: list[int] | None = None, *flags: str, **variables: str):
        grid = f"{{ step = {steps or self.steps} }}"
        sweep = self.folder / f"{machine}.toml"
        sweep.write_text(f'gpus = ["H100"]\n[[kernel]]\nname = "{caller.KERNELS}:add"\ngrid = {grid}')
        words = ["warm", sweep, "--cache-dir", machine, "--report", f"{machine}.json", *flags]
        return self.start(*words, **variables), self.folder / f"{machine}.json", len(steps or self.steps)

    def output(self, process: subprocess.Popen) -> str:
        printed = process.communicate(timeout=PATIENCE_SECONDS)[0]
        require(process.returncode == 0, f"{process.args[3:5]} exited with {process.returncode}:\n{printed}")
        return printed

    def finish(self, warming: tuple[subprocess.Popen, Path, int], warnings: int | None = 1) -> None:
        """With no number of `warnings`, there may be one about reading and one about writing."""
        process, report, jobs = warming
        printed = self.output(process)
        results = json.loads(report.read_text())["results"]
        require(sum(each["status"] in ("built", "cached") for each in results) == jobs, "a job was lost")
        self.counts.update("pulled" if "pull" in each["seconds"] else each["status"] for each in results)
        said = printed.count("warning: The remote")
        require(said <= 2 if warnings is None else said == warnings, f"{said} warnings:\n{printed}")
        secrets = (KEY, "mistyped", *self.server.keys["writer"], *self.server.keys["reader"])
        require(not any(each in printed + report.read_text() for each in secrets), "a credential was shown")

    def stored(self) -> dict[str, bytes]:
        return {
            each["path"]: bytes(self.store.get(each["path"]).bytes()) for each in self.store.list().collect()
        }

    def _check_cache(self, cache: Path) -> None:
        found = [each for each in entries.read_all(cache) if not entries.is_binary(each.path)]
        require(len(found) == KERNELS, f"{cache.name} has {len(found)} entries")
        for entry in found:
            require(not entries.damage(entry), f"{cache.name} has a damaged entry")
            require(b"forged" not in entry.files["host_kernel.cu"], f"{cache.name} has a forged entry")
        require(not any(cache.glob("tlpool/damaged/*")), f"{cache.name} has published a damaged entry")


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Violation(otherwise)


def _on_the_way(fault: str, share: float, round: Round) -> None:
    struck = []

    def strike(*_: str) -> str | None:
        struck.append(not any(struck) or round.chance.random() < share)
        return fault if struck[-1] else None

    round.proxy.fault = strike
    round.finish(round.warm(), 1 if share == 1 else None)
    require(struck, "the fault did not land")


def _refused_uploads(round: Round) -> None:
    round.proxy.fault = lambda method, _: "503" if method == "PUT" else None
    round.finish(round.warm())


def _in_the_store(change: Callable[[Round, str, bytes], bytes], round: Round) -> None:
    for name, data in {name: change(round, name, data) for name, data in round.stored().items()}.items():
        round.store.put(name, data)
    round.finish(round.warm())
    require(round.counts["built"] == KERNELS, "a bad object was used")
    round.output(round.start("cache", "verify", "--remote", round.url))  # the builds have replaced them


def _cut(round: Round, _name: str, data: bytes) -> bytes:
    return data[: round.chance.randrange(len(data))]


def _altered(round: Round, _name: str, data: bytes) -> bytes:
    at = round.chance.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << round.chance.randrange(8)]) + data[at + 1 :]


def _swapped(round: Round, name: str, _data: bytes) -> bytes:
    return next(data for other, data in round.stored().items() if other != name)


def _forged(_round: Round, name: str, data: bytes) -> bytes:
    """Whole in every way, by one who lacks the key."""
    entry, note = objects.decode(parsed := names.parse(name), data, b"")
    return objects.encode(
        parsed, objects.Packed(entries.with_file(entry, "host_kernel.cu", b"forged"), note), b""
    )


@contextlib.contextmanager
def _in_mid_upload(round: Round) -> Iterator[Callable[[], None]]:
    """Gives a function that returns when half of an upload has reached the S3 server."""
    before, stalled = round.stored(), []
    round.proxy.fault = lambda method, path: stalled.append(path) or "stall" if method == "PUT" else None

    def reached() -> None:
        require(wait(lambda: stalled, PATIENCE_SECONDS, pause=0.01), "no upload began")
        time.sleep(0.2)

    yield reached
    round.proxy.fault = lambda *_: None
    time.sleep(0.5)  # for the S3 server to notice
    require(round.stored() == before, "part of an upload became an object")


def _kill_caller(round: Round) -> None:
    with _in_mid_upload(round) as reached:
        process, *_ = round.warm("second", None, "--workers=1")
        reached()
        process.kill()
        process.communicate()
    round.finish(round.warm(), warnings=0)


def _kill_push(round: Round) -> None:
    round.finish(round.warm("second", None, "--remote-read-only"), warnings=0)
    with _in_mid_upload(round) as reached:
        process = round.start("cache", "push", "--cache-dir", "second")
        reached()
        process.kill()
        process.communicate()


def _kill_server(round: Round) -> None:
    (server,) = running.servers()
    with _in_mid_upload(round) as reached:
        warming = round.warm()
        reached()
        server.process.kill()
    round.finish(warming, warnings=0)


def _two_writers(round: Round) -> None:
    round.finish(round.warm("rival", None, "--remote-read-only"), warnings=0)
    round.finish(round.warm("second", None, "--remote-read-only"), warnings=0)
    round.proxy.delay, seen = 0.5, len(round.proxy.seen)  # so that both find each name free
    for process in [round.start("cache", "push", "--cache-dir", name) for name in ("rival", "second")]:
        round.output(process)
    round.proxy.delay = 0
    uploads = Counter(path for method, path in round.proxy.seen[seen:] if method == "PUT")
    require(max(uploads.values()) == 2, f"the writers did not meet, or one wrote twice: {uploads}")


def _with(variables: Callable[[Round], dict[str, str]], round: Round) -> None:
    before = round.stored()
    round.finish(round.warm(**variables(round)))
    require(round.stored() == before, "the remote was changed")


_WAYS = {
    "503": "a 503",
    "hang": "no answer",
    "drop": "a dropped connection",
    "cut": "a cut reply",
    "alter": "an altered reply",
}
KINDS: dict[str, Callable[[Round], None]] = {
    **{
        f"{name} to {which}": functools.partial(_on_the_way, fault, share)
        for fault, name in _WAYS.items()
        for which, share in (("every request", 1), ("a third of the requests", 1 / 3))
    },
    "a 503 to every upload": _refused_uploads,
    **{
        f"{change.__name__[1:]} objects": functools.partial(_in_the_store, change)
        for change in (_cut, _altered, _swapped, _forged)
    },
    "kill the caller in mid-upload": _kill_caller,
    "kill a push in mid-upload": _kill_push,
    "kill the server in mid-upload": _kill_server,
    "two writers": _two_writers,
    "a wrong secret": functools.partial(_with, lambda _: {"AWS_SECRET_ACCESS_KEY": "mistyped"}),
    "an unknown access key": functools.partial(_with, lambda _: {"AWS_ACCESS_KEY_ID": "mistyped"}),
    "keys that cannot write": functools.partial(_with, lambda round: round.server.variables("reader")),
    "a closed port": functools.partial(_with, lambda round: round.server.variables(port=s3.free_ports(1)[0])),
}


def main(
    seed: int = 1,
    kind: Annotated[list[str] | None, typer.Option(help="Only kinds with this text in their name.")] = None,
) -> None:
    """Exits with 1 if a promise was broken."""
    chosen = [name for name in KINDS if any(text in name for text in kind or [""])]
    if not (chosen and s3.WEED.exists()):
        raise typer.BadParameter(f"it {s3.MISSING}" if chosen else f"the kinds are: {', '.join(KINDS)}.")
    chance, played, violations = random.Random(seed), [], 0
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="faults-")))
        for name in os.environ.keys() - s3.without_credentials(os.environ).keys():
            del os.environ[name]
        os.environ.update(commands.environment(TLPOOL_SERVER_DIR=folder / "server"))
        stack.callback(lambda: [each.stop() for each in running.servers()])
        server = stack.enter_context(s3.server())
        proxy = stack.enter_context(s3.Proxy(server.port))
        print("| Fault | Pulled | Built | In the cache |\n|---|---:|---:|---:|", flush=True)
        for number, name in enumerate(chosen):
            connection.start_early(None)  # so that not every machine imports TileLang
            round = Round(folder / str(number), 1 + number * KERNELS, server, proxy, chance)
            try:
                round.play(KINDS[name])
                played.append(round)
                counts = (str(round.counts[status]) for status in ("pulled", "built", "cached"))
                print(f"| {name} | {' | '.join(counts)} |", flush=True)
            except Violation as violation:
                violations += 1
                print(f"VIOLATION under {name}: {violation}", flush=True)
        steps = [step for round in played for step in round.steps]
        for machine in ("second", "third") if played else ():
            roots = os.pathsep.join(str(round.folder / machine) for round in played)
            stock.assert_hits(roots, f"from bench.faults.kernels import add\nfor step in {steps}: add(step)")
    print(
        f"\n{len(chosen)} faults, {2 * len(steps)} entries loaded by stock TileLang, {violations} violations"
    )
    raise typer.Exit(int(violations > 0))


if __name__ == "__main__":
    typer.run(main)
