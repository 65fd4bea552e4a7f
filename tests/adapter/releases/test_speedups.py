"""A speed-up is on only where TileLang's code is as it was read, and its switch is not set."""

import os
import shutil

import pytest

import tlpool
from tests.support import commands, copies, loopback, machine_code, stock
from tlpool import Job
from tlpool.adapter.releases import known, speedups
from tlpool.errors import SetupError
from tlpool.process import limits

POOLING = {"pooled_nvcc", "primed_nvcc", "host_link"}


def off():
    return {name: why for name, why in speedups.why_off(speedups.obstacles()).items() if why}


@pytest.mark.parametrize(
    ("version", "edits", "expected"),
    [
        (f"{commands.NEWEST}+cu128", {}, set()),
        (f"{commands.NEWEST}.post1", {}, set(limits.SPEEDUPS)),
        (commands.NEWEST, {"language/eager/ast.py": {"__tb_fl": "__f"}}, {"ast_cache"}),
        (commands.NEWEST, {"cuda/backend.py": {"--use_fast_math": "--ftz=true"}}, POOLING),
    ],
)
def test_other_code_turns_off_what_relies_on_it(tmp_path, monkeypatch, version, edits, expected):
    monkeypatch.syspath_prepend(copies.make(tmp_path, version, edits))
    assert off().keys() == expected
    assert all(file in off()[min(expected - {"host_link", "primed_nvcc"})] for file in edits)


@pytest.mark.parametrize("name", limits.SPEEDUPS)
def test_each_file_that_a_speedup_relies_on_exists(name):
    assert all(any(known.package_folder().glob(pattern)) for pattern in speedups.RELIES_ON[name])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" , ", set()),
        (" Z3_Cache ,host_link,", {"z3_cache", "host_link"}),
        ("pooled_nvcc", POOLING),
        ("ALL", set(limits.SPEEDUPS)),
    ],
)
def test_the_switch_is_read_loosely_and_sent_to_nodes(monkeypatch, text, expected):
    monkeypatch.setenv(limits.SPEEDUPS_OFF, text)
    assert off().keys() == expected
    monkeypatch.setenv(limits.SPEEDUPS_OFF, limits.settings()[limits.SPEEDUPS_OFF])
    assert off().keys() == expected


def test_an_unknown_name_is_refused_before_any_work(monkeypatch, cache):
    monkeypatch.setenv(limits.SPEEDUPS_OFF, "z3")
    with pytest.raises(SetupError, match="TLPOOL_SPEEDUPS_OFF names 'z3'"):
        tlpool.Pool("cpu", cache)


@pytest.mark.slow
def test_doctor_says_what_is_off_and_why_and_where_settings_come_from(tmp_path):
    (tmp_path / "g++").write_text(
        f'#!/bin/sh\ncase "$*" in *layout_cache.cc*) echo "error: no <map>" >&2; exit 1;; esac\n'
        f'exec {shutil.which("g++")} "$@"'
    )
    (tmp_path / "g++").chmod(0o755)
    (tmp_path / "pyproject.toml").write_text('[tool.tlpool]\ngpus = "cpu"\nremote = "https://me:hush@host/x"')
    settings = {"TLPOOL_SPEEDUPS_OFF": "host_link", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = commands.tlpool("doctor", version="0.1.12", cwd=tmp_path, **settings).stdout
    assert "TileLang 0.1.12: a known release\n  ast_cache: on\n  z3_cache: on\n" in printed
    assert "layout_cache: off, since g++ could not build its library: error: no <map>\n" in printed
    assert "primed_nvcc: on\n  host_link: off, since TLPOOL_SPEEDUPS_OFF turns it off" in printed
    rows = [line.split() for line in printed.splitlines()]
    for row in (["gpus", "cpu"], ["remote", "https://host/x"]):
        assert [*row, str(tmp_path / "pyproject.toml")] in rows
    assert ["cache_dir", os.environ["TILELANG_CACHE_DIR"], "TILELANG_CACHE_DIR"] in rows


@pytest.mark.slow
def test_the_switch_reaches_the_worker_and_changes_no_machine_code(tmp_path, monkeypatch):
    (tmp_path / "k.py").write_text(
        "import forms\n"
        "def build(n):\n"
        "    print(type(forms.lazy.func.ir_gen).__name__, 'z3_cache' in open('/proc/self/maps').read())\n"
        "    forms.lazy(n)\n"
    )
    monkeypatch.syspath_prepend(stock.KERNELS)

    def build(switch):
        monkeypatch.setenv(limits.SPEEDUPS_OFF, switch)
        with tlpool.Pool("H100", tmp_path / switch, workers=1) as pool:
            report = pool.warm([Job(f"{tmp_path}/k.py:build", (n,)) for n in (32, 33)])
        report.raise_for_failures()
        return report.results[0], {phase for result in report.results for phase in result.seconds}

    (plain, plain_phases), (pooled, phases) = build("all"), build("primed_nvcc,host_link")
    assert "IRGenerator False" in plain.log and "_Rewrite True" in pooled.log
    assert "nvcc" not in plain_phases and "ptxas" in phases and "headers" not in phases
    ours, theirs = plain.artifacts[0], pooled.artifacts[0]
    assert machine_code.sections(ours.path) == machine_code.sections(theirs.path)
    assert (ours.registers, ours.threads) == (theirs.registers, 32)
    assert b".note.gnu.gold-version" not in (theirs.path / "executable.so").read_bytes()


@pytest.mark.slow
def test_the_callers_switch_holds_on_a_node_and_doctor_lists_that_node(cache, monkeypatch, caplog):
    caplog.set_level("DEBUG", "tlpool")
    with loopback.cluster() as cluster:
        node = cluster.add()
        monkeypatch.setenv(limits.SPEEDUPS_OFF, "pooled_nvcc")  # after the node has started without it
        with tlpool.Pool("H100", cache, cluster.address) as pool:
            result = pool.submit(Job(f"{stock.KERNELS}/forms.py:lazy", (32,))).result()
        printed = commands.tlpool("doctor", "--address", cluster.address, "-g", "cpu").stdout
    assert result.ok and "link" not in result.seconds
    assert f"on {node.id} joins" in caplog.text and "begins phase lower" in caplog.text
    listed = printed.partition("\nOn ")[2]
    assert (
        node.id[:8] in listed and "layout_cache: on\n  pooled_nvcc: off, since TLPOOL_SPEEDUPS_OFF" in listed
    )
