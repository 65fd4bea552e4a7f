"""Real sweeps on the `cpu` type. One pool runs them all, and the tests read what happened."""

import os
import shutil
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest

import tlpool
from tests.support import caches, loopback, stock
from tlpool import Job, Tensor
from tlpool.core import gpus
from tlpool.pool import executor_of
from tlpool.tune.spec import Limits, TuneSpec
from tlpool.tune.tuning import Tuning

pytestmark = pytest.mark.slow

FILE = stock.KERNELS / "tunable.py"
DOUBLED = f"{FILE}:doubled"

# Every bad config does less work than the best good one, so it would win if it could.
HOSTILE = [
    ({"tag": 1, "work": 5000}, "ok"),
    ({"tag": 2, "vice": "unwritten"}, "wrong"),
    ({"tag": 3, "vice": "wrong"}, "wrong"),
    ({"tag": 4, "vice": "nan"}, "wrong"),
    ({"tag": 5, "vice": "segfault"}, "crashed"),
    ({"tag": 6, "vice": "hang"}, "timeout"),
    ({"tag": 7, "vice": "exit"}, "crashed"),
    ({"tag": 8, "vice": "does not build"}, "failed"),
    ({"tag": 9, "work": 500}, "ok"),
    ({"tag": 9, "work": 500, "unused": 1}, "ok"),
]
CONFIGS = [config for config, _ in HOSTILE]
STATUSES = [status for _, status in HOSTILE]
FLAKY = {"tag": 10, "vice": "dies in the final", "work": 50}
PASSES = {"tl.disable_safe_memory_legalize": True}


def job(name, *args, **kwargs):
    return Job(f"{FILE}:{name}", args, kwargs)


def search(job, configs=None, reference=None, inputs=None):
    return TuneSpec.checked(job, configs, reference, inputs, None, None)


def statuses(tuned, configs):
    return [next(trial.status for trial in tuned.trials if trial.config == config) for config in configs]


CASES = {
    "hostile": search(job("double", 256), CONFIGS, DOUBLED),
    "tuned": search(job("tuned", 64), None, DOUBLED),
    "picked": search(job("tuned", 64, work=100)),
    "eager": search(job("eager", Tensor((48,), "float32"))),
    "own checks": search(job("tuned_with_its_own_checks", 64)),
    "tuned with other configs": search(job("tuned", 65), [{"work": 7}], DOUBLED),
    "passes": search(job("double", 64), [{"work": 100}, {"work": 100, "pass_configs": PASSES}]),
    "in place": search(job("in_place", 64), [{"factor": 2.0}, {"factor": 3.0}], f"{FILE}:doubles_in_place"),
    "judged in place": search(job("judged_in_place", 64)),
    "deferred": search(Job(f"{stock.KERNELS}/deferring.py:lazy", (8,)), None, lambda x: x + 1),
    "output passed in": search(job("program", 66, 0), [{}, {"vice": "unwritten"}], DOUBLED),
    "bad reference": search(job("double", 256), CONFIGS[:4], f"{FILE}:raises"),
    "no such reference": search(job("double", 256), CONFIGS[:1], f"{FILE}:dubled"),
    "symbolic": search(job("any_length"), None, DOUBLED),
    "supplied": search(job("any_length"), None, DOUBLED, f"{FILE}:five_numbers"),
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    cache, log, edited = folder / "cache", folder / "launches", folder / "edited.py"
    results, launches = {}, {}

    def sweep(name, cases, **limits):
        log.write_text("")
        tuning = Tuning(
            executor_of(pool), gpus.resolve("cpu"), list(cases.values()), Limits(trial_timeout=4, **limits)
        )
        results.update(zip(cases, tuning.run(), strict=True))
        launches[name] = Counter(map(int, log.read_text().split()))

    with mock.patch.dict(os.environ, LAUNCH_LOG=str(log)), tlpool.Pool("cpu", cache) as pool:
        shutil.copy(FILE, edited)
        mine = search(Job(f"{edited}:double", (32,)), [{"tag": 20}], f"{edited}:doubled")
        sweep("first", {**CASES, "before the edit": mine})

        edited.write_text(FILE.read_text().replace("x[i] * factor", "x[i] * factor + 1"))
        longer = search(job("double", 256), [*CONFIGS, {"tag": 11, "work": 9000}], DOUBLED)
        other_reference = search(job("double", 256), CONFIGS[8:9], lambda x: x * 3)
        sweep("second", {"resumed": CASES["hostile"], "extended": longer, "edited": mine})

        poisoner = {"tag": 12, "vice": "poisons", "work": 900}
        victim = {"tag": 13, "vice": "victim", "work": 5000, "after": 12}
        pool.warm([job("double", 256, **poisoner)])  # the victim holds a core while it waits
        # In a sweep of their own, since any other crash would replace the poisoned process.
        sweep("poisoned", {"victim": search(job("double", 256), [poisoner, victim])})

        flaky = search(job("double", 256), [FLAKY, CONFIGS[0]], DOUBLED)
        sweep("third", {"flaky": flaky, "other": other_reference})

        log.write_text("")
        results["fresh"] = pool.tune(job("double", 256), CONFIGS[8:10], reference=DOUBLED, fresh=True)
        launches["fresh"] = Counter(map(int, log.read_text().split()))

        # The budget ends when the good config has been timed, however slow the machine is.
        def spend_the_budget(job, trial):
            tuning._ends = 0

        log.write_text("")
        pool.warm([job("tuned_slowly", 64, work=100)])
        slow = [search(job("tuned_slowly", 64))]
        tuning = Tuning(executor_of(pool), gpus.resolve("cpu"), slow, Limits(budget=900), spend_the_budget)
        (results["partial"],) = tuning.run()
        results["no time"] = pool.tune(job("double", 256), CONFIGS, budget=0.01)
    return SimpleNamespace(cache=cache, results=results, launches=launches)


def test_each_bad_config_gets_its_status_and_the_best_right_one_wins(ran):
    tuned = ran.results["hostile"]
    assert statuses(tuned, CONFIGS) == STATUSES
    assert (tuned.config, tuned.ok, tuned.checked, tuned.partial) == (CONFIGS[8], True, True, False)
    assert tuned.latency_ms == tuned.trials[0].latency_ms < tuned.trials[2].latency_ms
    errors = {trial.config.get("vice"): trial.error for trial in tuned.trials}
    assert "unwritten" in errors["unwritten"] and "NaN" in errors["nan"] and "differs" in errors["wrong"]
    assert "Segmentation fault" in errors["segfault"] and "status 0" in errors["exit"]
    assert "4 s" in errors["hang"] and "no such tile" in errors["does not build"]


def test_configs_with_one_key_are_measured_once(ran):
    first, second = ran.results["fresh"].trials
    assert (first.key, first.latency_ms) == (second.key, second.latency_ms)
    screening, checks = 21, 8
    assert ran.launches["fresh"][9] <= screening + checks + first.launches


def test_a_clear_loser_is_dropped_early_and_a_finalist_is_timed_again(ran):
    by_tag = {trial.config["tag"]: trial for trial in ran.results["extended"].trials}
    assert (by_tag[11].launches, by_tag[11].finalist) == (3, False)
    assert by_tag[9].finalist and by_tag[9].launches > 20


def test_a_config_is_blamed_only_if_it_fails_in_a_fresh_process(ran):
    assert [trial.status for trial in ran.results["victim"].trials] == ["ok", "ok"]
    victim = ran.results["victim"].trials[1]
    assert ran.launches["poisoned"][13] == 1 + 1 + victim.launches  # the crash, the check and the timing


def test_a_finalist_that_crashes_only_now_and_then_does_not_win(ran):
    assert statuses(ran.results["flaky"], [FLAKY]) == ["crashed"]
    assert ran.results["flaky"].config == CONFIGS[0]


def test_a_call_that_picks_its_config_is_not_searched(ran):
    (trial,) = ran.results["picked"].trials
    assert trial.config == {} and "nothing to search" in ran.results["picked"].notes[0]


def test_a_rerun_measures_only_what_is_new_or_edited(ran):
    assert ran.launches["second"].keys() == {11, 20}
    first, again = ran.results["hostile"], ran.results["resumed"]
    assert (again.config, again.latency_ms) == (first.config, first.latency_ms)
    assert statuses(again, CONFIGS) == STATUSES
    assert all(trial.resumed for trial in again.trials if trial.key)
    assert ran.results["before the edit"].ok
    assert [trial.status for trial in ran.results["edited"].trials] == ["wrong"]


def test_another_reference_or_fresh_ignores_saved_trials(ran):
    assert [(trial.status, trial.resumed) for trial in ran.results["other"].trials] == [("wrong", False)]
    assert ran.launches["fresh"][9] and not ran.results["fresh"].trials[0].resumed


def test_a_stock_autotune_call_returns_the_winner_at_once_also_from_a_bundle(ran, tmp_path, cache):
    assert ran.results["tuned"].config["work"] == ran.results["eager"].config["work"] == 100
    assert "3 tuning results" in caches.run(ran.cache, "pack", tmp_path / "bundle")
    caches.run(cache, "unpack", tmp_path / "bundle")
    for part in ("0.1.16", "tlpool/trials-v1"):
        assert caches.contents(cache / part) == caches.contents(ran.cache / part) != {}
    stock.assert_hits(
        cache,
        f"""
        import tunable
        from tilelang.autotuner import AutoTuner
        AutoTuner._prepare_compile_execution = None  # tuning would fail
        kernel = tunable.tuned(64)
        assert kernel.config == tunable.SPEEDS[1] and kernel.latency == {ran.results["tuned"].latency_ms}
        assert tunable.tuned(65).config == dict(work=7)
        x = torch.rand(64)
        assert torch.equal(kernel(x), x * 2) and torch.equal(tunable.eager(x[:48]), x[:48] * 2)
        tunable.double(256, **{ran.results["hostile"].config})
        """,
        arch="cpu",
        cwd=cache,
    )


def test_per_config_pass_configs_give_the_key_that_tilelang_gives(ran):
    keys = {"pass_configs" in trial.config: trial.key for trial in ran.results["passes"].trials}
    assert keys[True] == ran.results["tuned"].trials[0].key != keys[False]


def test_an_autotune_kernel_brings_its_reference_supplier_and_tolerances(ran):
    tuned = ran.results["own checks"]
    assert statuses(tuned, [{"factor": 2.5}, {"factor": 3.0}]) == ["ok", "wrong"]
    assert "will tune again" in tuned.notes[0] and "ref_prog or supply_prog" in tuned.notes[0]


def test_inputs_that_a_kernel_writes_are_checked_and_restored(ran):
    assert statuses(ran.results["in place"], [{"factor": 2.0}, {"factor": 3.0}]) == ["ok", "wrong"]
    assert statuses(ran.results["judged in place"], [{"factor": 2.0}, {"factor": 3.0}]) == ["ok", "wrong"]
    assert statuses(ran.results["output passed in"], [{}, {"vice": "unwritten"}]) == ["ok", "wrong"]


def test_a_kernel_under_tlpool_jit_is_checked_and_timed(ran):
    assert ran.results["deferred"].ok and ran.results["deferred"].checked


def test_with_no_reference_it_says_that_nothing_was_checked(ran):
    tuned = ran.results["passes"]
    assert tuned.ok and not tuned.checked and "No output was checked" in tuned.notes[-1]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("bad reference", "no such reference"),
        ("no such reference", "Did you mean 'doubled'?"),
        ("symbolic", "Give `inputs`"),
    ],
)
def test_a_case_that_cannot_be_measured_fails_with_the_reason(ran, case, words):
    tuned = ran.results[case]
    assert (tuned.status, tuned.config) == ("failed", None) and words in tuned.error
    with pytest.raises(tlpool.JobsFailed):
        tuned.load()


def test_a_supplier_feeds_a_kernel_of_any_length(ran):
    assert ran.results["supplied"].ok and ran.results["supplied"].checked


def test_a_spent_budget_gives_the_best_so_far_and_no_tuning_result(ran):
    tuned = ran.results["partial"]
    assert (tuned.ok, tuned.partial, tuned.config, tuned.untried) == (True, True, {"work": 100}, 1)
    assert "not written for a partial sweep" in tuned.notes[1]
    assert len(list(ran.cache.glob("*/*/autotuner/*"))) == 3  # those that the stock calls hit
    assert (ran.results["no time"].status, ran.results["no time"].partial) == ("timeout", True)


def test_the_same_sweep_runs_through_ray_on_two_nodes(ran, tmp_path):
    # A copy of the built kernels keeps this quick, and one config is new.
    shutil.copytree(ran.cache, cache := tmp_path / "cache", ignore=shutil.ignore_patterns("trials-*"))
    configs = [*CONFIGS, {"tag": 30, "work": 9000}]
    with loopback.cluster() as cluster:
        for node in "ab":
            cluster.add(env={"LAUNCH_LOG": str(tmp_path / node)})
        with tlpool.Pool("cpu", cache, cluster.address, workers=1) as pool:
            with pytest.raises(tlpool.SetupError, match="needs a node of that type"):
                pool.tune(job("double", 256), configs, gpu="H100")
            tuned = pool.tune(job("double", 256), configs, reference=DOUBLED, trial_timeout=4)
    assert statuses(tuned, configs) == [*STATUSES, "ok"]
    assert tuned.config == CONFIGS[8] and not any(trial.resumed for trial in tuned.trials)
    launches = [Counter((tmp_path / node).read_text().split()) for node in "ab"]
    assert all(launches)  # they shared the trials
    assert max(each["9"] for each in launches) >= tuned.trials[0].launches  # and one held the final
