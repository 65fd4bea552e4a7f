"""Sweeps with `trials` or a `budget`: on simulated cards, and then for real on the `cpu` type."""

import json
import math
import runpy
from pathlib import Path

import pytest

from tests.support import caches, commands, stock
from tests.support.cards import SimulatedCard, simulated_sweep
from tlpool import Job, Pool, SetupError
from tlpool.cache.admin import inventory, related
from tlpool.cache.store import Cache
from tlpool.sources import sweep
from tlpool.tune import spec, winner
from tlpool.tune.search import GuidedSearch
from tlpool.tune.search_log import Asked, SearchLog
from tlpool.tune.spec import TuneSpec

GRID = {"a": range(1, 21), "b": range(1, 21)}


def latency(a, b, n=1):
    return None if a == 20 else n * (1 + math.log(a / 7) ** 2 + math.log(b / 12) ** 2)


def case(grid=GRID, constraints=(), hints=(), **kwargs):
    whole = TuneSpec.checked(Job("k:f", kwargs=kwargs), None, None, None, None, None, hints)
    return whole.on_grid(grid, constraints, is_sampled=True)


def tune(cache, *cases, **options):
    card = SimulatedCard("node")
    return *simulated_sweep(cache, cases or [case()], [card], latency, **options), card


def test_it_tries_so_many_times_the_finalists_again_and_says_that_it_is_partial(cache):
    tuned, card = tune(cache, case(constraints=["a <= b", lambda config: config["b"] > 1]), trials=30)
    assert (len(tuned.trials), tuned.untried, tuned.partial) == (30, 209 - 30, True)
    assert all(trial.config["a"] <= trial.config["b"] for trial in tuned.trials)
    assert tuned.latency_ms < 1.03 and tuned.trials[0].finalist and tuned.config in card.timed_again
    assert "best of 30 configs that a guided search tried, in a space of 209" in tuned.notes[0]


def test_enough_trials_for_the_whole_space_give_a_whole_result(cache):
    for limits in ({"trials": 4}, {"budget": 600}):
        tuned, _ = tune(cache, case({"a": [6, 7], "b": [12, 20]}), **limits)
        assert (tuned.config, tuned.partial, tuned.untried, tuned.notes) == ({"a": 7, "b": 12}, False, 0, ())


def test_a_rerun_resumes_and_an_edit_starts_anew(cache):
    first, _ = tune(cache, trials=20)
    again, card = tune(cache, trials=20)
    assert (again.config, card.screened, card.timed_again) == (first.config, [], [])
    longer, card = tune(cache, trials=26)
    assert len(longer.trials) == 26 and 0 < len(card.screened) <= 6
    _, card = tune(cache, trials=12, fresh=True)
    assert len(card.screened) > 8

    log = SearchLog(Cache([cache]))
    (log._path,) = (str(file.relative_to(cache)) for file in cache.glob("tlpool/searches-v1/*"))
    log.write([Asked({"a": "19", "b": str(b)}, "old key") for b in range(1, 21)])
    edited, _ = tune(cache, trials=20, version="edited")
    assert sum(trial.config["a"] == 19 for trial in edited.trials) < 10


def test_version_1_of_the_search_log_opens():
    log = SearchLog(Cache([Path(__file__).with_name("samples")]), "H100", 0)
    assert log.read() == [
        Asked({"bm": "64", "layout": "'row'"}, "key"),
        Asked({"bm": "128", "layout": "None"}),
    ]


def test_hints_go_first_and_a_later_case_starts_from_the_earlier(cache):
    first, second, card = tune(cache, case(hints=[{"a": 3, "b": 99}], n=1), case(n=2), trials=24)
    assert card.screened[0] == {"n": 1, "a": 3, "b": 20}
    starts = [each for each in card.screened if each["n"] == 2][:3]
    assert min(latency(**each) for each in starts) / 2 <= first.latency_ms * 1.05
    assert len(first.trials) == len(second.trials) == 24


def test_the_cases_of_a_kernel_share_their_listed_points():
    first = GuidedSearch(case().space, 0)
    second = GuidedSearch(case(constraints="a > 1").space, 1, earlier=[first])
    assert second.size == 380 and set(map(id, second._all)) < set(map(id, first._all))


def test_a_budget_holds_the_final_without_a_build_that_never_ends(cache):
    tuned, _ = tune(cache, case({"a": [6, 7], "b": [12]}), budget=2, stalls=lambda a, b: a == 7)
    assert (tuned.config, tuned.untried, tuned.partial) == ({"a": 6, "b": 12}, 1, True)
    assert tuned.trials[0].finalist


def test_the_winner_of_a_part_does_not_replace_that_of_the_whole(cache):
    cache.mkdir()

    def publish(key, **claim):
        note = winner.publish(Cache([cache]), caches.tuned("a"), "H100", key, winner.Claim(**claim))
        return winner._mark_in(cache / caches.tuned("a").path).key, note

    assert [publish("a", tried=5)[0], publish("b", tried=9)[0], publish("whole")[0]] == ["a", "b", "whole"]
    kept, note = publish("c", tried=9)
    assert kept == "whole" and "--fresh" in note and publish("c", tried=9, fresh=True)[0] == "c"
    assert publish("c", tried=9, identity="one job")[0] == publish("c", identity="another")[0] == "c"
    assert publish("d", tried=9, identity="one job")[0] == "c"  # the other job has shown it to be whole


def test_the_cache_commands_know_a_searchs_log(cache, tmp_path):
    tune(cache, trials=4)
    (log,) = cache.glob("tlpool/searches-v1/*")
    caches.fill(cache, [caches.kernel("a")])
    assert "search log" not in caches.run(cache, "pack", tmp_path / "b.tlpack")
    caches.backdate(log, 9)
    assert "1 search log" in caches.run(cache, "prune", "--older-than", "1d") and not log.exists()


def test_a_searchs_log_goes_with_the_kernels_that_it_names(cache):
    caches.fill(cache, [])
    for name in "ab":
        SearchLog(Cache([cache]), name).write([Asked({"n": "1"}), Asked({"n": "2"}, caches.key(name))])
    items = inventory.scan(Cache([cache])).items
    (ours,), (other,) = related.split(Cache([cache]), items, {caches.key("a")})
    assert caches.key("a") in ours.location.read_text()
    other.location.write_text("{")
    assert [bool(inventory.examine(Cache([cache]), each)[1]) for each in (ours, other)] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"trials": 0}, "trials must be a whole number"),
        ({"trials": 2.5}, "trials must be a whole number"),
        ({"budget": "soon"}, "such as 2m"),
        ({"seed": "1"}, "seed must be"),
        ({"grid": [1]}, "grid must be a dictionary"),
        ({"grid": {"a": [1]}, "configs": [{"a": 2}]}, "in both"),
        ({"grid": dict.fromkeys("abc", range(1000))}, "limit is 1,000,000"),
        ({"grid": {f"a{n}": [1, 2] for n in range(101)}, "trials": 5}, "takes 100 parameters"),
        ({"grid": GRID, "constraints": "a > 20"}, "remove every one"),
        ({"grid": GRID, "constraints": 3}, "an expression or a function"),
        ({"constraints": "a > 20"}, "need `configs` or a `grid`"),
        ({"grid": GRID, "hints": [{"a": 1}] * 33}, "up to 32 hints"),
        ({"grid": {1: [1]}}, "grid must be a dictionary"),
        ({"grid": {"pass_configs": ["fast"]}}, "pass_configs must be a dictionary"),
        ({"grid": {"stages": [1]}, "hints": [{"stage": 1}]}, "Did you mean 'stages'"),
    ],
)
def test_pool_tune_refuses_a_bad_search(cache, arguments, words):
    with Pool("cpu", cache) as pool, pytest.raises(SetupError, match=words):
        pool.tune(Job("kernels:gemm"), **arguments)


@pytest.mark.slow
def test_the_command_searches_an_autotune_kernel_and_its_results_get_used(tmp_path, cache):
    (tmp_path / "s.toml").write_text(f"""
        gpus = ["cpu"]
        trials = 3
        [[kernel]]
        name = "{stock.KERNELS}/tunable.py:many"
        cases = {{ n = {{ from = 16, to = 64, times = 4 }} }}
        reference = "{stock.KERNELS}/tunable.py:doubled"
        hints = "{stock.KERNELS}/tunable.py:carved"
    """)
    reports = "--report", "r.json", "--report", "r.html", "--table", "tuned.py"
    commands.tlpool("tune", "s.toml", "--cache-dir", cache, "--budget", "9m", *reports, cwd=tmp_path)
    for result in json.loads((tmp_path / "r.json").read_text())["results"]:
        assert (len(result["trials"]), result["untried"], result["partial"]) == (3, 27, True)
        assert result["config"] == {"block_M": 128} and result["checked"]
    page = (tmp_path / "r.html").read_text()
    assert page.count("Best latency against time") == page.count("block_M = 128") == 2
    assert runpy.run_path(tmp_path / "tuned.py")["lookup"]("many", n=50) == {"block_M": 128}
    assert caches.run(cache, "ls").count("best of 3 tried") == 2
    stock.assert_hits(
        cache, "import tunable; assert tunable.many(n=64).config == dict(block_M=128)", arch="cpu"
    )


@pytest.mark.slow
def test_run_gives_an_unmodified_call_the_search_and_a_crash_costs_only_its_config(server, tmp_path, cache):
    (tmp_path / "program.py").write_text(f"""{stock.RARE_GC}
import sys, tilelang, torch
sys.path.insert(0, "{stock.KERNELS}")
import tunable

print(tunable.many(8).config)
x = torch.rand(4)
vices = [dict(vice="segfault"), dict(vice="wrong"), dict(vice="does not build"), dict(work=500)]
tuner = tilelang.autotune(configs=vices, ref_prog=lambda _: x * 2, supply_prog=lambda _: [x])
checked = tuner(tunable.double)
checked.jit_impl(4, work=500)
kernel = checked(4)
assert kernel.config == dict(work=500) and torch.equal(kernel(x), x * 2)
""")
    settings = {"TILELANG_CACHE_DIR": str(cache), "TILELANG_DEFAULT_TARGET": "c"}
    done = commands.tlpool(
        "run", "--trials", "4", "--", commands.TLPOOL[0], "program.py", cwd=tmp_path, **settings
    )
    assert "many was tuned on 4 of 30 configs" in done.stderr, done.stderr
    assert "double was tuned on 4 of 4 configs" in done.stderr and "7 built" in done.stderr
    (mark,) = (json.loads(file.read_text()) for file in cache.glob("*/*/autotuner/*/tlpool*.json"))
    (config,) = (json.loads(file.read_text()) for file in cache.glob("*/*/autotuner/*/best_config.json"))
    assert mark["tried"] == 4 and str(config) in done.stdout


def test_the_sample_sweep_opens():
    specs = spec.of_sweep(sweep.read(stock.ROOT / "configs" / "tune-guided.toml", "if it says so"))
    assert [(each.space.size, each.trials) for each in specs] == [(480, 40)] * 5
