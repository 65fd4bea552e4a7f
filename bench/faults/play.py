"""One round's process. It adopts orphans, so whatever tlpool leaves behind is its descendant."""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import asdict
from pathlib import Path

import psutil

from bench.faults import layers
from bench.faults.plan import AREAS
from bench.faults.round import Violation
from tlpool.process import system


def main(folder: str, area: str, seed: int, faults: list[str], mounts: bool) -> None:
    system.adopt_orphans()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_end_with_the_campaign, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    kinds = {kind.name: kind for kind in AREAS[area].kinds}
    round = AREAS[area].round(Path(folder), seed, mounts, [kinds[name] for name in faults])
    try:
        round.play()
    except Violation as violation:
        round.tally.violations.append(str(violation))
    except Exception:
        round.tally.violations.append(f"the round broke: {traceback.format_exc()}")
    finally:
        while left := [
            each for each in psutil.Process().children(recursive=True) if not layers.is_gone(each)
        ]:
            layers.send(left, signal.SIGKILL)
    for disk in round.disks if round.tally.violations and mounts else ():  # they end with this process
        with contextlib.suppress(shutil.Error):  # sockets cannot be copied
            shutil.copytree(disk.folder, f"{disk.folder.parent}-kept", symlinks=True)
    Path(folder, "tally.json").write_text(json.dumps(asdict(round.tally)))


def _end_with_the_campaign(pipe: int) -> None:
    os.read(pipe, 1)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
