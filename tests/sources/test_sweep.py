import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tlpool
from tests.support import stock
from tlpool import Job, SetupError, Tensor
from tlpool.core import toml_files
from tlpool.jobs import DType
from tlpool.sources import sweep
from tlpool.tune import spec

KERNEL = '[[kernel]]\nname = "k.py:f"\n'


def jobs_of(text, encoding="utf-8"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "s.toml").write_bytes(text.encode(encoding))
        return sweep.read(Path(folder, "s.toml")).jobs()


def test_jobs_are_cases_times_grid_less_exclusions():
    text = (
        KERNEL + "kwargs = { d = 1 }\ncases = [{ m = 1 }, { m = 2, d = 5 }]\n"
        "grid = { a = [1, 2] }\nexclude = [{ m = 2, a = 1 }]"
    )
    assert [job.kwargs for job in jobs_of(text)] == [
        {"d": 1, "m": 1, "a": 1},
        {"d": 1, "m": 1, "a": 2},
        {"d": 5, "m": 2, "a": 2},
    ]


def test_values_keep_their_types():
    (job,) = jobs_of(
        KERNEL
        + 'factory = { args = [4, { dtype = "bfloat16" }] }\npass_configs = { tl.enable_fast_math = true }\n'
        'args = [{ tensor = [1, 8], dtype = "float16" }, [1, [2]], 1.0, true]'
    )
    assert job.kernel == Job("k.py:f", (4, DType("bfloat16")))
    assert repr(job.args) == repr((Tensor((1, 8), "float16"), (1, (2,)), 1.0, True))
    assert job.pass_configs == {"tl.enable_fast_math": True}


def test_a_file_as_windows_saves_it_gives_the_same_jobs():
    clean = KERNEL + 'grid = { N = [1, 2] }\nargs = [{ dtype = "int8" }, { tensor = [1], dtype = "int8" }]\n'
    typed = "\n" + clean.replace("kernel]", "Kernel]").replace("grid", "GRID").replace("\n", "\r\n")
    typed = typed.replace("dtype", "DType").replace("tensor", "Tensor")
    assert jobs_of(typed, "utf-8-sig") == jobs_of(clean)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no jobs"),
        ("[[kernel]\n", "line 1"),
        (KERNEL + "args =\xa0[1]\n", r"'args =\xa0[1]'"),
        ("```toml\n" + KERNEL, "'```toml'"),
        ('[kernel]\nname = "k.py:f"', "two brackets"),
        ("[[kernel]]\nargs = []", "name"),
        ('[[kernel]]\nname = "k.py"', "file.py:attribute"),
        (KERNEL + "gird = {}", "Did you mean 'grid'?"),
        (KERNEL + "timeout = 3", "above the first"),
        ("timeout = 0\n" + KERNEL, "positive"),
        (KERNEL + "grid = { a = 1 }", "array"),
        (KERNEL + "grid = { a = [1] }\ncases = [{ a = 2 }]", "both"),
        (KERNEL + "grid = { bm = [1] }\nexclude = [{ bn = 1 }]", "'bn'"),
        (KERNEL + "grid = { a = [1] }\nexclude = [{ a = 1 }]", "no jobs"),
        (KERNEL + "args = [{ tensor = [1] }]", "a tensor is written"),
        (KERNEL + "args = " + "[" * 40 + "]" * 40, "nested"),
        (KERNEL + "args = " + "[" * 5000 + "]" * 5000, "nested"),
        (KERNEL + "[kernel.grid]\n" + "".join(f"a{n} = [1, 2]\n" for n in range(20)), "1,000,000"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_input_names_the_file_and_the_cause(text, words):
    with pytest.raises(SetupError, match=r"s\.toml") as caught:
        jobs_of(text)
    assert words in str(caught.value)


@pytest.mark.parametrize("levels", [33, 200])
@pytest.mark.parametrize(
    "place",
    ["pass_configs = @", "configs = [{ pass_configs = @ }]", "grid.pass_configs = [@]", "kwargs.a = @"],
)
def test_deep_nesting_is_refused_in_every_place(place, levels):
    def nested(levels):
        return KERNEL + place.replace("@", "{ a = " * levels + "1" + " }" * levels)

    assert len(jobs_of(nested(32))) == 1
    with pytest.raises(SetupError, match="nested more than 32 deep"):
        jobs_of(nested(levels))


def test_dotted_keys_cannot_nest_past_what_python_can_print():
    bottomless = f"{{ {'a.' * 30}b = " * 100 + "1" + " }" * 100
    with pytest.raises(SetupError, match="nested more than 32 deep"):
        jobs_of(KERNEL + f"args = [{{ dtype = {bottomless} }}]")


def test_keys_that_repeat_in_each_kernel_count_once(monkeypatch):
    monkeypatch.setattr(toml_files, "MAX_KEYS", 20)
    table = KERNEL + "kwargs.m = 1\ncases = [{ n = 1.5 }, { n = 2.5 }]\n[kernel.grid]\na = [1]\n"
    assert len(jobs_of(table * 100)) == 200


def test_other_encodings_are_refused_by_name():
    with pytest.raises(SetupError, match="UTF-8"):
        jobs_of(KERNEL, "utf-16")


@given(
    st.dictionaries(
        st.sampled_from("abcd"), st.lists(st.integers(0, 99), min_size=1, max_size=4, unique=True)
    )
)
def test_a_sweeps_grid_is_pythons(axes):
    jobs = jobs_of(
        KERNEL + "[kernel.grid]\n" + "".join(f"{name} = {values}\n" for name, values in axes.items())
    )
    assert jobs == tlpool.grid("k.py:f", axes)
    assert len(set(jobs)) == math.prod(map(len, axes.values()))


VALUES = st.lists(st.integers(0, 2), min_size=1, max_size=3, unique=True)


@given(
    VALUES, VALUES, VALUES, st.lists(st.dictionaries(st.sampled_from("kmca"), st.integers(0, 2), min_size=1))
)
def test_exclude_drops_just_the_jobs_that_match_a_whole_rule(cases, configs, axis, rules):
    def tables(rows):
        return (
            "[" + ", ".join("{" + ", ".join(f"{k} = {v}" for k, v in row.items()) + "}" for row in rows) + "]"
        )

    text = (
        f"{KERNEL}kwargs = {{ k = 1, m = 9 }}\ncases = {tables({'m': m} for m in cases)}\n"
        f"configs = {tables({'c': c} for c in configs)}\ngrid = {{ a = {axis} }}\nexclude = {tables(rules)}\n"
    )
    every = [{"k": 1, "m": m, "c": c, "a": a} for m in cases for c in configs for a in axis]
    if kept := [job for job in every if not any(rule.items() <= job.items() for rule in rules)]:
        assert [job.kwargs for job in jobs_of(text)] == kept
    else:
        with pytest.raises(SetupError, match="no jobs"):
            jobs_of(text)


GRID = KERNEL + "cases = [{ M = 1, K = 1 }, { M = 2, K = 2 }]\ngrid = { N = [64, 128] }\n"


@pytest.mark.parametrize(
    ("rules", "left", "words"),
    [
        ("{ N = 64 }, { N = 128 }", 0, "removes every job of k.py:f, so the table is left out."),
        ("{ M = 2 }", 2, "removes every job of 1 case, which leaves out k.py:f(M=2, K=2)."),
        ("{ N = 64 }, { M = 1, N = 128 }", 1, "which leaves out k.py:f(M=1, K=1)."),
        ("{ N = [128] }", 4, "matches no job. The jobs have N = 64, 128. Write a table for each value."),
        ('{ N = "128" }', 4, '{ N = "128" } in `exclude` matches no job. The jobs have N = 64, 128.'),
        ("{ N = 128.0 }", 4, "{ N = 128.0 } in `exclude` matches no job."),
        ("{ N = 64 }, { M = true }", 2, "{ M = true } in `exclude` matches no job. The jobs have M = 1, 2."),
        ("{ M = 1, K = 2 }", 4, "No job has all of these values."),
    ],
)
def test_an_exclude_that_takes_too_much_or_nothing_is_named_once(tmp_path, caplog, rules, left, words):
    (tmp_path / "s.toml").write_text(f"{KERNEL}{GRID}exclude = [{rules}]")
    read = sweep.read(tmp_path / "s.toml")
    assert len(read.jobs()) == 1 + left
    assert sum(len(each.configs or ()) for each in spec.of_sweep(read)) == left
    (warning,) = caplog.messages
    assert "s.toml, [[kernel]] 2: " in warning
    assert words in warning


def test_rules_that_overlap_are_not_warned_of(caplog):
    assert len(jobs_of(GRID + "exclude = [{ N = 64 }, { N = 64, M = 1 }, { M = 1, N = 64 }]")) == 2
    assert not caplog.messages


def test_a_flood_of_warnings_is_cut_short(caplog):
    jobs_of(GRID + f"exclude = [{''.join(f'{{ N = -{n} }},' for n in range(1, 99))}]")
    assert len(caplog.messages) == 11
    assert "more warnings" in caplog.messages[-1]


def test_a_table_in_a_rule_matches_in_any_order():
    text = "grid.pass_configs = [{ tl.a = 1, tl.b = 2 }, {}]\n"
    (job,) = jobs_of(KERNEL + text + 'exclude = [{ pass_configs = { "tl.b" = 2, "tl.a" = 1 } }]')
    assert job.passes == {}


def test_an_endless_axis_is_refused():
    with pytest.raises(SetupError, match="limit"):
        tlpool.grid("k.py:f", {"a": range(10**12)})


def test_the_shipped_sweeps_can_be_read():
    assert all(sweep.read(file).jobs() for file in stock.SAMPLES.parent.glob("*.toml"))
