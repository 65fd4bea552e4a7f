"""Ranges, constraints and a search's settings in sweep files."""

import pytest

from tlpool import SetupError
from tlpool.sources import quantities, sweep
from tlpool.tune import spec

BILLION = "[kernel.grid]\n" + "".join(f"{name} = {{ from = 1, to = 1000 }}\n" for name in "abc")


@pytest.fixture
def read(tmp_path):
    def reader(table, top="", sampled="never"):
        (tmp_path / "s.toml").write_text(f'{top}\n[[kernel]]\nname = "k:f"\n{table}')
        return sweep.read(tmp_path / "s.toml", sampled)

    return reader


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("{ from = 2, to = 4 }", [2, 3, 4]),
        ("{ From = 32, TO = 100, Step = 32 }", [32, 64, 96]),
        ("{ from = 32, to = 256, times = 2 }", [32, 64, 128, 256]),
        ("{ from = -1, to = -1 }", [-1]),
    ],
)
@pytest.mark.parametrize("key", ["grid", "cases"])
def test_a_range_includes_its_end(read, key, written, values):
    assert [job.kwargs["n"] for job in read(f"{key} = {{ n = {written} }}").jobs()] == values


def test_cases_as_one_table_are_a_grid_and_as_an_array_are_as_written(read, caplog):
    jobs = read('cases = { M = [1, 2], N = 8, kind = { dtype = "int8" } }').jobs()
    assert list(map(str, jobs)) == ["k:f(M=1, N=8, kind=T.int8)", "k:f(M=2, N=8, kind=T.int8)"]
    (job,) = read("cases = [{ M = { from = 1, to = 2 } }]").jobs()
    assert job.kwargs == {"M": {"from": 1, "to": 2}} and "write `cases` as one table" in caplog.text


def test_constraints_see_the_case_the_config_and_kwargs(read, caplog):
    jobs = read("""
        kwargs = { most = 4, split = true }
        cases = { M = [1, 4, 8] }
        grid = { bm = [2, 4, 8] }
        constraints = ["M % bm == 0", "min(bm, 99) <= most and split == true"]
    """).jobs()
    assert [(job.kwargs["M"], job.kwargs["bm"]) for job in jobs] == [(4, 2), (4, 4), (8, 2), (8, 4)]
    assert "`constraints` removes every job of 1 case" in caplog.text


def test_a_constraint_can_tell_dtypes_and_arrays(read):
    (job,) = read("""
        grid = { dtype = [{ dtype = "float16" }, { dtype = "int8" }], warps = [[2, 2], [4, 1]] }
        constraints = ["dtype != 'int8'", "warps not in [[4, 1], [1, 4]]"]
    """).jobs()
    assert str(job) == "k:f(dtype=T.float16, warps=(2, 2))"


def test_a_billion_configs_are_for_a_guided_search_only(read):
    table = f'constraints = "a < b"\nexclude = [{{ c = 1 }}]\n{BILLION}'
    for top, sampled in [("", "always"), ("trials = 9", "if it says so"), ('budget = "2m"', "if it says so")]:
        (case,) = spec.of_sweep(read(table, top, sampled))
        assert (case.space.size, case.configs) == (10**9, None)
    for top, sampled in [("", "if it says so"), ("trials = 9", "never")]:
        with pytest.raises(SetupError, match=r"limit is 1,000,000.*--trials"):
            read(table, top, sampled)


def test_a_kernels_trials_outrank_the_files(read):
    found = read('trials = 3\n[[kernel]]\nname = "k:g"', 'trials = 9\nseed = 4\nbudget = "1.5 Min"', "always")
    assert ([case.trials for case in spec.of_sweep(found)], found.seed, found.budget) == ([3, 9], 4, 90)


def test_durations():
    assert [quantities.seconds(each) for each in (9, "9", "1e2", " 30s", "2M", "1h")] == [
        9,
        9,
        100,
        30,
        120,
        3600,
    ]
    for bad in ("", "m", "nan", "-2m", "2 months", "1m30s", None):
        with pytest.raises(SetupError, match="budget must be"):
            quantities.seconds(bad)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("grid.n = { from = 1 }", "a range of whole numbers"),
        ("grid.n = { from = 1, to = 4, step = 0.5 }", "a range of whole numbers"),
        ("grid.n = { from = 1, to = 4, step = 1, times = 2 }", "a range of whole numbers"),
        ("cases.n = { from = 1, too = 4 }", "a range of whole numbers"),
        ("grid.n = { from = 4, to = 1 }", "must go up"),
        ("grid.n = { from = 0, to = 4, times = 2 }", "must go up"),
        ("grid.n = { from = 0, to = 9000000000000000000 }", "more than 1,000,000 values"),
        (
            "grid = { a = { from = 1, to = 600000 }, b = { from = 1, to = 600000 } }",
            "1,000,000 values in all",
        ),
        ("cases = { a = { from = 1, to = 2000 }, b = { from = 1, to = 2000 } }", "limit is 1,000,000"),
        (f"grid.n = {{ from = 1, to = {2**63:#x}, times = 2 }}", "64 bits"),
        ("trials = 0", "trials must be"),
        *(
            (f'grid.stages = [0, 2]\nconstraints = ["{constraint}"]', words)
            for constraint, words in [
                ("stages = 2", "is not an expression"),
                ("stage < 2", "Did you mean 'stages'"),
                ("stages.real < 2", "may use only"),
                ("print(stages)", "may use only"),
                ("stages is 2", "may use only"),
                ("'x' * 99999999 == stages", "'x' is not a number"),
                ("'%99999999d' % stages == ''", "is not a number"),
                ("4 % stages == 0", "fails for stages=0"),
                ("stages % 2", "not true or false"),
                ("stages > 2", "`constraints` removes every one"),
            ]
        ),
    ],
)
def test_a_bad_space_is_refused_with_the_cause(read, table, words):
    with pytest.raises(SetupError, match=words):
        read(table, sampled="always")
