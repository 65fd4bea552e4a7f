"""The server campaign's programs. TileLang is imported once, and each order on standard input forks some."""

import itertools
import json
import os
import sys
import traceback
from pathlib import Path

import msgspec
import tilelang
import torch

from bench.faults.kernels import add

PROGRAMS = 3
CUDA = {"kind": "cuda", "arch": "sm_90a"}


def program(number: int, first: int, enough: Path, is_cache_full: bool) -> None:
    """Asks for new kernels until the fault has come, and then for one more. All ask for the same."""
    for step in itertools.count(first):
        is_last = enough.exists()
        assert add(step)(torch.zeros(32)).tolist() == [step] * 32
        if not number and step == first:
            try:
                assert "__global__" in tilelang.compile(add.get_tir(step), target=CUDA).get_kernel_source()
            except RuntimeError as error:  # stock TileLang raises this when it cannot save a device binary
                assert is_cache_full and "No space left" in str(error)
        if is_last:
            return


def programs(first: int, enough: str, is_cache_full: bool) -> list[int]:
    pids = []
    for number in range(PROGRAMS):
        if not (pid := os.fork()):
            try:
                program(number, first, Path(enough), is_cache_full)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        pids.append(pid)
    return [os.waitpid(pid, 0)[1] for pid in pids]


def requests(start: int, stop: int, cache: str) -> dict[str, int]:
    """Straight to the server, each on its own connection. Of 200, one is built and eight end badly."""
    from collections import Counter

    from tlpool.adapter import keys
    from tlpool.core import gpus
    from tlpool.core.recording import RecordedKernel
    from tlpool.server import client, connection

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
