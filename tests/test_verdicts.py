"""In random set-ups, tlpool says built, cached or hit exactly when stock TileLang compiles nothing.

Set TLPOOL_TEST_DRAWS for a longer run.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support import commands

pytestmark = pytest.mark.slow

DRAWS = int(os.environ.get("TLPOOL_TEST_DRAWS", "10"))
RUNS = max(2, DRAWS // 25)


def faults(draw):
    for when in ("first", "second"):
        warmed = draw[when]
        ok = warmed["status"] in ("built", "cached")
        if ok != warmed["stock hits"] or ok != warmed["right code"]:
            yield f"the {when} warm"
        if ok == (draw["form"] == "swallowing"):
            yield f"the status of the {when} warm"
    edited = draw["edited"]
    is_served = edited["stock hits"] and edited["right code"]
    if (draw["second"]["status"] == "cached") != is_served:
        yield "cached"
    if edited["check"] and (set(edited["check"]) == {"hit"}) != is_served:
        yield "check"


@pytest.mark.parametrize("seed", range(RUNS))
def test_verdicts_equal_stocks(seed, tmp_path):
    command = [sys.executable, "-m", "tests.support.setups", str(seed), str(DRAWS // RUNS), tmp_path]
    env = commands.environment(("0.1.16", "0.1.12")[seed % 2])
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]
    draws = json.loads((tmp_path / "seen.json").read_text())
    assert len(draws) == DRAWS // RUNS
    wrong = [f"{found}: {draw}" for draw in draws if (found := list(faults(draw)))]
    assert not wrong, "\n".join(wrong)
