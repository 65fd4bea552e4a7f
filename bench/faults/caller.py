"""The pool's program under test. Each line of its input submits a job, or arms a fault of the cache.

It logs each result as a line of JSON.
"""

import functools
import json
import os
import sys
from concurrent.futures import Future
from pathlib import Path

import tlpool
from bench.faults.storage import Storage

KERNELS = Path(__file__).with_name("kernels.py")


def main(cache: str, events: str, address: str | None, cores: int, timeout: float) -> None:
    descriptor = os.open(events, os.O_WRONLY | os.O_APPEND)

    def log(**event: object) -> None:
        os.write(descriptor, json.dumps(event).encode() + b"\n")

    def note(number: int, future: Future) -> None:
        if error := future.exception():
            log(job=number, status="raised", error=repr(error), log="", artifacts={})
            return
        result = future.result()
        artifacts = {str(each.path): each.status for each in result.artifacts if each.ok}
        log(job=number, status=result.status, error=result.error, log=result.log, artifacts=artifacts)

    storage = Storage(cache, lambda fault: log(landed=fault))
    with tlpool.Pool(["H100", "cpu"], cache, address, cores, timeout, wait=timeout if address else 0) as pool:
        for order in map(json.loads, sys.stdin):
            if "fault" in order:
                storage.arm(**order)
            else:
                future = pool.submit(tlpool.Job(f"{KERNELS}:ask", tuple(order["steps"])), order["gpu"])
                future.add_done_callback(functools.partial(note, order["job"]))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
