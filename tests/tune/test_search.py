"""The guided search by itself, on made-up latencies."""

import math
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.search import replay
from tlpool import Artifact, Status, Trial
from tlpool.results import TrialStatus
from tlpool.sources.space import Space, text
from tlpool.tune.pacing import Pacer
from tlpool.tune.search import GuidedSearch

SIZES = [16, 32, 64, 128, 256]
TILES = Space(
    grid={"bm": SIZES, "bn": SIZES, "bk": SIZES, "stages": [1, 2, 3, 4], "layout": ["row", "col", None]}
)


def bowl(bm, bn, bk, stages, layout, best_bm=128):
    apart = math.log2(bm / best_bm) ** 2 + math.log2(bn / 64) ** 2 + math.log2(bk / 32) ** 2
    return (1 + apart / 10) * (1 + abs(stages - 3) / 20) * (1 if layout == "col" else 1.1)


def run(search, trials, latency=bowl, shared_memory=lambda **_: None, batch=6):
    tried = []
    while len(tried) < trials and (configs := search.ask(batch)):
        for config in configs:
            ms = latency(**config)
            artifact = Artifact(status=Status.BUILT, name="f", shared_memory=shared_memory(**config))
            status = TrialStatus.OK if ms else TrialStatus.PRUNED
            search.tell(Trial(config=config, status=status, latency_ms=ms), artifact)
        tried += configs
    return tried


def test_it_finds_the_best_in_a_twentieth_of_the_space_and_a_seed_repeats_it():
    first, again, other = (run(GuidedSearch(TILES, seed), 72) for seed in (0, 0, 1))
    assert first == again != other
    assert [min(bowl(**config) for config in tried) for tried in (first, other)] == [1, 1]


def test_it_learns_to_avoid_what_does_not_fit():
    def shared_memory(bm, bn, bk, stages, layout):
        return (bm + bn) * bk * stages

    def latency(**config):
        return bowl(**config) if shared_memory(**config) < 12_000 else None

    assert sum(latency(**config) is None for config in TILES) > TILES.size / 2
    tried = run(GuidedSearch(TILES, 0), 48, latency, shared_memory)
    failures = sum(latency(**config) is None for config in tried[18:])
    assert failures <= 12  # of 30, though the latencies lead towards them


def test_a_case_starts_from_the_nearest_earlier_one():
    earlier = []
    for size in (16, 256):
        earlier.append(GuidedSearch(TILES, 0, [math.log2(size) * 3]))
        run(earlier[-1], 48, lambda size=size, **config: bowl(**config, best_bm=size))
    for size in (16, 256):
        first = GuidedSearch(TILES, 0, [math.log2(size) * 3 + 1], earlier).ask(4)
        assert min(bowl(**config, best_bm=size) for config in first) <= 1.05


def test_a_later_case_tries_the_nearest_winner_first_and_then_its_neighbours():
    earlier = [GuidedSearch(TILES, 0, [4])]
    winner = min(run(earlier[0], 72), key=lambda config: bowl(**config))
    first, *others = GuidedSearch(TILES, 0, [5], earlier).ask(6)
    assert first == winner
    assert [sum(config[name] != winner[name] for name in winner) for config in others] == [1] * 5


def test_on_latencies_measured_on_an_h100_it_comes_within_two_percent():
    *_, smaller, larger = replay.surfaces("gemm")
    earlier = []
    assert smaller.gap(replay.guided(smaller, 0, earlier)) <= 0.02
    assert larger.gap(replay.guided(larger, 0, earlier, trials=20)) <= 0.02
    assert larger.gap(replay.at_random(larger, 0)[:20]) > 0.02


def test_a_space_of_a_trillion_is_searched_without_being_listed():
    looked_at = []

    def allows(config):
        looked_at.append(None)
        return config["a"] <= config["b"]

    def latency(a, b, c, d):
        return 1 + sum(
            math.log(value / best) ** 2 for value, best in [(a, 100), (b, 300), (c, 500), (d, 700)]
        )

    search = GuidedSearch(Space(grid=dict.fromkeys("abcd", range(1, 1001)), allows=allows), 0)
    tried = run(search, 60, latency)
    assert search.size == 10**12 and len(looked_at) < 100_000
    assert all(map(allows, tried)) and min(latency(**config) for config in tried) < 1.1
    assert median(latency(**config) for config in tried[:6]) > 2


values = st.sampled_from([0, 1, 2, 64, -3, 0.5, math.inf, True, None, "a", (1, 2), {"tl.x": True}])


@settings(max_examples=15)
@given(
    st.lists(st.dictionaries(st.sampled_from("xy"), values), min_size=1, max_size=4),
    st.dictionaries(st.sampled_from("ab"), st.lists(values, min_size=1, max_size=4)),
)
def test_it_asks_once_for_each_allowed_config_whatever_the_values(listed, grid):
    space = Space(listed, grid, lambda config: config.get("a") != "a")
    tried = run(GuidedSearch(space, 0), math.inf, lambda **config: len(text(config)) % 5 or None, batch=5)
    assert sorted(map(text, tried)) == sorted(set(map(text, space)))


@pytest.mark.parametrize(
    ("hint", "wanted"),
    [({"bm": 100, "other": 1}, {"bm": 128}), ({"bm": 256, "bn": 256}, {"bm": 128, "bn": 128})],
)
def test_a_hint_leads_to_the_nearest_allowed_config(hint, wanted):
    space = Space(grid=TILES.grid, allows=lambda config: max(config["bm"], config["bn"]) <= 128)
    assert GuidedSearch(space, 0).nearest(hint).items() >= wanted.items()


class PacedCase:
    """Each config takes a second."""

    trials, is_ready, under_way, done = math.inf, True, 0, False

    def __init__(self, kernel, size=math.inf):
        self.kernel, self.left = kernel, size

    @property
    def wants_more(self):
        return self.left > 0 and not self.done

    def ask(self, n):
        self.under_way, self.left = self.under_way + n, self.left - n

    def seconds_to_finish(self):
        return 3

    def wrap_up(self):
        self.done = True


def seconds_spent(cases, budget):
    pacer, spent = Pacer(cases, 4, 0, budget), dict.fromkeys(cases, 0)
    for now in range(budget):
        pacer.step(now)
        for case in cases:
            spent[case] += bool(case.under_way)
            case.under_way = 0
    assert all(case.done for case in cases)
    return list(spent.values())


def test_a_kernels_first_case_gets_most_of_a_budget_and_time_is_kept_for_the_finals():
    first, second, other = seconds_spent([PacedCase("f"), PacedCase("f"), PacedCase("g")], 710)
    assert first == pytest.approx(3 * second, rel=0.05) and other == pytest.approx(first, rel=0.05)
    assert first + second + other == 700


def test_time_that_a_small_case_does_not_need_goes_to_the_others():
    assert seconds_spent([PacedCase("f"), PacedCase("g", size=6)], 100) == [92, 1]
