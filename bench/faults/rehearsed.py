"""The program that is rehearsed. Its parts are tests under pytest, and otherwise child processes.

FAULTS_PARTS names a folder that holds each part's kernels. A part waits there to be let go, so that the
campaign knows which process is at work. The program pays no heed to how its children end.
"""

import json
import multiprocessing.connection
import os
import signal
import time
from pathlib import Path

import pytest
import torch

from bench.faults.kernels import SIZE, add

FOLDER = Path(os.environ["FAULTS_PARTS"])
PARTS = json.loads((FOLDER / "parts").read_text())


@pytest.mark.parametrize("number", range(len(PARTS)))
def test_part(number: int) -> None:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # so that a limit on a file's size kills in mid-write
    (FOLDER / f"{number}.by.{os.getpid()}").touch()
    while not (FOLDER / f"{number}.go").exists():
        time.sleep(0.02)
    for step in PARTS[number]:
        assert add(step)(torch.zeros(SIZE, device="cuda")).shape == (SIZE,)
    (FOLDER / f"{number}.done").touch()
    while (FOLDER / f"{number}.hold").exists():
        time.sleep(0.02)


if __name__ == "__main__":
    children: dict[int, multiprocessing.Process] = {}
    for number in range(len(PARTS)):
        for ended in multiprocessing.connection.wait(children) if len(children) > 1 else ():
            children.pop(ended).join()
        (child := multiprocessing.get_context("fork").Process(target=test_part, args=[number])).start()
        children[child.sentinel] = child
