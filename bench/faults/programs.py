"""The server's programs. TileLang is imported once, and each order on standard input forks some."""

import itertools
import json
import os
import sys
import time
import traceback
from pathlib import Path

import msgspec
import tilelang
import torch

from bench.faults.kernels import SIZE, add

PROGRAMS = 3
TARGETS = {"cpu": "c", "H100": {"kind": "cuda", "arch": "sm_90a"}}
_pids: list[int] = []


def program(orders: Path, got: Path, is_cache_full: bool) -> None:
    """Asks for each kernel that is added to the file of orders, until that says to end."""
    for line in itertools.count():
        while len(lines := orders.read_text().split("\n")) < line + 2:
            time.sleep(0.03)
        if not (order := json.loads(lines[line])):
            return
        gpu, step = order
        tilelang.env.TILELANG_DEFAULT_TARGET = TARGETS[gpu]
        try:
            if gpu == "cpu":
                assert add(step)(torch.zeros(SIZE)).tolist() == [step] * SIZE
            else:
                assert "__global__" in add(step).get_kernel_source()
        except RuntimeError as error:  # stock TileLang raises this when it cannot save a device binary
            assert is_cache_full and gpu != "cpu" and "No space left" in str(error)
        with got.open("a") as file:
            file.write(f"{os.getpid()} {step}\n")


def start(orders: str, got: str, is_cache_full: bool) -> list[int]:
    for _ in range(PROGRAMS):
        if not (pid := os.fork()):
            try:
                program(Path(orders), Path(got), is_cache_full)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        _pids.append(pid)
    return _pids


def finish() -> dict[int, int]:
    statuses = {pid: os.waitpid(pid, 0)[1] for pid in _pids}
    _pids.clear()
    return statuses


def requests(start: int, stop: int, cache: str) -> dict[str, int]:
    """Straight to the server, each on its own connection. Of 200, one is built and eight end badly."""
    from collections import Counter

    from tlpool.adapter import keys
    from tlpool.core import gpus
    from tlpool.core.recording import RecordedKernel
    from tlpool.server import client, connection

    tilelang.env.TILELANG_DEFAULT_TARGET = TARGETS["cpu"]
    ended, receive = Counter(), connection.ServerConnection.receive
    for number in range(start, stop):
        if number % 200 == 0:
            known = keys.to_request(*keys.probe(lambda: add(-1 - number)))  # noqa: B023
        request = known
        if number % 25 == 1:  # a key of its own, which its kernel does not have
            key = f"{number:064x}"
            request = msgspec.structs.replace(known, key=key, entry=keys.entry_of(key))
        os.environ["REQUEST"] = str(number)
        connection.ServerConnection.receive = _hang_up if number % 50 == 1 else receive
        try:
            ended[
                client.build(RecordedKernel(request, gpus.resolve("cpu")), [Path(cache)], 60, None).status
            ] += 1
        except InterruptedError:
            ended["abandoned"] += 1
    connection.ServerConnection.receive = receive
    return ended


def _hang_up(_: object) -> None:
    raise InterruptedError


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # TileLang logs to standard output
    print("[]", file=answers)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=answers)
