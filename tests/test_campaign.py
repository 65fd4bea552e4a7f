"""The fault campaign's plan, its checks and a short run of it. `python -m bench.faults` is the long one."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest

import tlpool
from bench.faults import caller, checks, journal, plan
from bench.faults.run import CACHE_FULL, Submitted, wrong_results
from tests.support import commands, stock

ALL = plan.weights((), (), mounts=True)
BUILT = {"job": 0, "status": "built", "error": None, "artifacts": {"entry": "built"}}
FULL = {"job": 0, "status": "failed", "error": "It cannot be written: No space left", "artifacts": {}}


def campaign(folder, *flags):
    command = [sys.executable, "-m", "bench.faults", "--results", folder, *flags]
    return subprocess.run(command, cwd=stock.ROOT, env=commands.environment(), capture_output=True, text=True)


def test_a_plan_follows_its_seed_and_gives_each_kind_its_weight():
    first, again, other = (plan.rounds(seed, plan.draw(seed, 2000, ALL)) for seed in (1, 1, 2))
    assert first == again != other
    assert Counter((each.area, name) for each in first for name in each.faults) == ALL
    assert len({each.seed for each in first}) == len(first)
    assert set(plan.draw(1, len(ALL), ALL)) == ALL.keys()


def test_every_area_and_kind_has_a_real_share():
    assert min(ALL.values()) >= 3
    for area in plan.AREAS:
        assert sum(plan.weights([area], (), mounts=True).values()) >= 100


def test_a_stopped_campaign_resumes_and_reports_the_violations_in_its_journal(tmp_path):
    flags = ("--faults=2", "--area=pool", "--kind=ESTALE")
    assert "no round 9" in campaign(tmp_path, *flags, "--replay=9").stderr
    played = {"number": 0, "area": "pool", "faults": ["ESTALE"] * 2, "landed": ["ESTALE"], "code": ""}
    played |= {"results": 5, "entries": 4, "excused": 0, "violations": ["a job was lost"]}
    (tmp_path / "journal.jsonl").write_text(json.dumps(played) + '\n{"number": 1, "are')

    done = campaign(tmp_path, *flags)

    assert done.returncode == 1 and "VIOLATION in round 0: a job was lost" in done.stdout
    assert "| pool | ESTALE | 1 |" in done.stdout and "| all | 1 | 1 | 5 | 4 | 1 |" in done.stdout
    assert "another" in campaign(tmp_path, *flags, "--seed=2").stderr
    assert journal.missed([played | {"violations": []}]) == [("pool", "ESTALE")]


@pytest.mark.parametrize(
    ("results", "faults", "before", "after", "complaint"),
    [
        ([BUILT], ["ESTALE"], {}, {"entry": 1}, None),
        ([FULL], [CACHE_FULL], {}, {}, None),
        ([], ["ESTALE"], {}, {}, "got 0 results"),
        ([BUILT, BUILT], ["ESTALE"], {}, {"entry": 1}, "got 2 results"),
        ([BUILT], ["ESTALE"], {}, {}, "its entry is not in the cache"),
        ([FULL], ["ESTALE"], {}, {}, "ended as failed"),
        ([BUILT], ["ESTALE"], {"entry": 1}, {"entry": 1}, "built a kernel that was in the cache"),
        ([BUILT], [], {}, {"entry": 1, "other": 2}, "not that of the missing ones"),
    ],
)
def test_a_lost_doubled_or_false_result_is_found(results, faults, before, after, complaint):
    found = list(wrong_results([Submitted("H100", (1,), faults)], results, False, before, after))
    assert [complaint in each for each in found] == [True] * bool(complaint)


def test_a_stray_process_is_found_though_it_left_its_parent_and_session():
    code = """
        import subprocess
        from bench.faults import checks
        from tlpool.process import system
        system.adopt_orphans()
        assert not list(checks.no_process_is_left(0))
        subprocess.run("sleep 600 > /dev/null 2>&1 &", shell=True, start_new_session=True)
        print(*checks.no_process_is_left(0))
        assert not list(checks.no_process_is_left())
    """
    assert "processes were left" in stock.python(code)


@pytest.mark.slow
def test_a_bad_missing_or_misplaced_entry_is_found(tmp_path):
    with tlpool.Pool("H100", good := tmp_path / "good") as pool:
        pool.warm(tlpool.Job(f"{caller.KERNELS}:add", (1,))).raise_for_failures()
    (entry,) = (path.relative_to(good) for path in good.glob("*/*/kernels/*"))
    cut, empty, stray = (shutil.copytree(good, tmp_path / name) for name in ("cut", "empty", "stray"))
    (library,) = (cut / entry).glob("*.so")
    library.write_bytes(library.read_bytes()[:100])
    shutil.rmtree(empty / entry)
    shutil.copytree(stray / entry, (stray / entry).with_name("0" * 64))

    assert not list(checks.cache_is_whole(good, checks.visible(good)))
    assert any(library.name in each for each in checks.cache_is_whole(cut, {}))
    assert any("replaced" in each for each in checks.cache_is_whole(good, {str(good / entry): 0}))
    found = list(
        checks.stock_tilelang_loads({each: {("H100", 1): True} for each in (good, cut, empty, stray)})
    )
    assert not any(str(good) in each for each in found)
    for cache, complaint in ((cut, "cannot use"), (empty, "a false success"), (stray, "has 2 entries")):
        assert any(str(cache) in each and complaint in each for each in found), found
    claim = {"results": [{"status": "built", "artifacts": [{"key": entry.name}]}]}
    assert not list(checks.no_result_is_false(claim, good)) and list(checks.no_result_is_false(claim, empty))


@pytest.mark.slow
def test_a_sweep_under_faults_breaks_no_promise(tmp_path):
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
    done = campaign(tmp_path, "--area=pool", f"--faults={len(kinds)}", *(f"--kind={kind}" for kind in kinds))
    assert done.returncode == 0, done.stdout + done.stderr
    # Whether a job meets a fault depends on timing, so one may miss each time.
    assert sum(f"| pool | {kind} | 1 |" in done.stdout for kind in kinds) >= len(kinds) - 1, done.stdout


@pytest.mark.slow
def test_programs_get_their_kernels_through_an_upgrade_and_nothing_is_left(tmp_path):
    done = campaign(tmp_path, "--area=server", "--kind=upgrade", "--faults=1")
    assert done.returncode == 0 and "| server | upgrade tlpool | 1 |" in done.stdout, (
        done.stdout + done.stderr
    )
