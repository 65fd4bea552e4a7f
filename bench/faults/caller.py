"""The program under test: a pool that is kept busy until its standard input ends.

It logs each submission and result as a line of JSON. A line of input arms a fault of the cache.
"""

import functools
import itertools
import json
import os
import sys
import threading
from pathlib import Path

import tlpool
from bench.faults.storage import Storage

WINDOW = 8  # jobs in flight
KERNELS = Path(__file__).with_name("kernels.py")


def work(number: int) -> tuple[str, tuple[int, ...]]:
    """A job's GPU type and kernels. Some jobs have two, some share one, and some have none and fail."""
    step = 2 * number + 1
    match number % 16:
        case 3:
            return "cpu", (step,)
        case 7:
            return "H100", ()
        case 5 | 13:
            return "H100", (step, step + 1)
        case 2 | 6:
            return work(number - 2)  # likely in flight
        case 9 | 12 | 14:
            return work(number - WINDOW)  # likely just published
    return "H100", (step,)


def main(cache: str, journal: str, address: str | None, cores: int, at_least: int) -> None:
    descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND)
    room = threading.Semaphore(WINDOW)
    ended = threading.Event()

    def log(**event: object) -> None:
        os.write(descriptor, json.dumps(event).encode() + b"\n")

    def listen() -> None:
        for line in sys.stdin:
            storage.arm(**json.loads(line))
        ended.set()

    def note(number: int, future) -> None:
        room.release()
        if error := future.exception():
            log(job=number, status="raised", error=repr(error), log="", artifacts={})
            return
        result = future.result()
        artifacts = {str(each.path): each.status for each in result.artifacts if each.ok}
        log(job=number, status=result.status, error=result.error, log=result.log, artifacts=artifacts)

    storage = Storage(cache, lambda fault: log(landed=fault))
    threading.Thread(target=listen, daemon=True).start()
    with tlpool.Pool(["H100", "cpu"], cache, address, cores, wait=300 if address else 0) as pool:
        for number in itertools.count():
            room.acquire()
            if number >= at_least and ended.is_set():
                break
            gpu, steps = work(number)
            log(submitted=number)
            future = pool.submit(tlpool.Job(f"{KERNELS}:ask", steps), gpu)
            future.add_done_callback(functools.partial(note, number))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
