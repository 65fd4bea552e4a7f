"""A short run of the fault campaign. `python -m bench.faults` is the long one."""

import subprocess
import sys

import pytest

from bench.faults.__main__ import plan
from bench.faults.kinds import KINDS
from tests.support import commands, stock


def test_a_plan_follows_its_seed_and_has_every_kind():
    first, again, other = (plan(seed, 200, 10, True, list(KINDS)) for seed in (1, 1, 2))
    assert first == again != other
    faults = [(name, each["ray"]) for each in first for name in each["faults"]]
    assert len(faults) == 200
    assert {name for name, _ in faults} == KINDS.keys()
    assert all(ray for name, ray in faults if KINDS[name].needs_ray)


@pytest.mark.slow
def test_a_sweep_under_faults_breaks_no_promise():
    kinds = [
        "kill the job child",
        "kill the job's compiler",
        "freeze the compiler's child",
        "kill the caller in mid-publish",
        "fill the cache's disk",
        "fill the scratch disk",
        "ESTALE",
        "EBUSY",
        "late visibility",
    ]
    flags = ["--no-ray", "--rounds=1", f"--faults={len(kinds)}", *(f"--kind={kind}" for kind in kinds)]
    done = subprocess.run(
        [sys.executable, "-m", "bench.faults", *flags],
        cwd=stock.ROOT,
        env=commands.environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    # Whether a job meets a fault depends on timing, so a few may miss.
    assert sum(f"| {kind} | 1 |" in done.stdout for kind in kinds) >= len(kinds) - 2, done.stdout


@pytest.mark.slow
def test_programs_get_their_kernels_through_an_upgrade_and_nothing_is_left():
    command = [sys.executable, "-m", "bench.faults.server", "--kind=upgrade", "--requests=0"]
    done = subprocess.run(command, cwd=stock.ROOT, env=commands.environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "1 faults, no violation" in done.stdout, done.stdout + done.stderr
