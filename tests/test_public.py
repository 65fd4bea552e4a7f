"""All that is public. It is kept for ever: add to these lists with care, and take nothing from them."""

import inspect
import json
import operator
import re

import pytest

import tlpool
from tests.support import commands, stock
from tlpool import Artifact, Job, Report, Result, SetupError, Status, Trial, Tuned
from tlpool.reports import files
from tlpool.results import Param, TrialStatus
from tlpool.sources import sweep

ARTIFACT = "status name error key path params config registers shared_memory spills threads"
ARTIFACT += " arch backend compile_remains"
RESULT = "job gpu status artifacts error log node seconds"
TUNED = "config latency_ms trials partial untried checked card notes"
TRIAL = "config status latency_ms spread_ms launches error key finalist resumed"
MEMBERS = {
    "Artifact": f"{ARTIFACT} ok source host_source load repro_command",
    "Job": "kernel args kwargs out_idx pass_configs compile_flags execution_backend",
    "JobsFailed": "",
    "Pool": "submit warm tune close",
    "Report": "results seconds counts ok raise_for_failures",
    "Result": f"{RESULT} ok load repro_command",
    "SetupError": "",
    "Status": "BUILT CACHED FAILED TIMEOUT CRASHED CANCELLED ok",
    "Tensor": "shape dtype strides",
    "Trial": f"{TRIAL} repro_command",
    "Tuned": f"{RESULT} {TUNED} ok load repro_command",
}
SIGNATURES = {
    "Job": "kernel, args=(), kwargs=<factory>, *, out_idx=None, pass_configs=None, compile_flags=None, "
    "execution_backend=None",
    "Tensor": "shape, dtype, *, strides=None",
    "enable": "*, gpu=None, address=None, timeout=None, ahead=(), record=None, on_miss='build', trials=None",
    "grid": "kernel, axes, args=(), kwargs=None, **options",
    "jit": "func=None, /, **options",
    "record": "path, *, replace=False",
    "Pool": "gpus=None, cache_dir=None, address=None, workers=None, timeout=None, *, batch=True, "
    "placement='default', wait=0, replicate=False, server=False, remote=None, remote_read_only=False",
    "Pool.submit": "self, job, gpu=None, timeout=None, priority=0",
    "Pool.warm": "self, jobs, gpus=None, timeout=None, priority=0, *, on_result=None",
    "Pool.tune": "self, job, configs=None, gpu=None, reference=None, *, inputs=None, rtol=None, atol=None, "
    "budget=None, fresh=False, timeout=None, trial_timeout=None, trials=None, seed=0, grid=None, "
    "constraints=(), hints=()",
    "Pool.close": "self, cancel=False",
}
SHARED = "-g --gpu --cache-dir --address -j --workers --timeout"
REMOTE = "--remote --remote-read-only"
FLAGS = {
    "": "--version --install-completion --show-completion",
    "warm": f"{SHARED} {REMOTE} --report --batch --no-batch --placement --wait --replicate -k --watch",
    "tune": f"{SHARED} {REMOTE} --report --batch --no-batch --placement --budget --fresh --trial-timeout "
    "--trials --seed --table",
    "run": f"{REMOTE} -g --gpu --address --timeout --ahead --record --on-miss --trials",
    "server": "",
    "server status": "",
    "server stop": "",
    "stats": "--json --zero",
    "record": "-o --output -g --gpu --replace",
    "check": f"{SHARED} --report",
    "cache": "",
    "cache ls": "--cache-dir --totals --remote",
    "cache verify": "--cache-dir --repair --remote",
    "cache prune": f"{SHARED} --older-than --max-size --not-in --dry-run --remote",
    "cache pack": SHARED,
    "cache unpack": "--cache-dir --dry-run",
    "cache push": f"{SHARED} --remote",
    "cache pull": f"{SHARED} --remote",
    "repro": "-o --output --pdb",
    "gpus": "--dump",
    "doctor": "-g --gpu --cache-dir --address --placement",
}
SWEEP_KEYS = {
    "": "gpus timeout trials budget seed kernel version",
    "[[kernel]]": "name args kwargs cases grid configs exclude factory reference inputs rtol atol out_idx "
    "pass_configs compile_flags execution_backend constraints hints trials",
    '[[kernel]]\nname = "k.py:f"\n[kernel.factory]': "args kwargs",
}


def words(text):
    return set(text.split())


def test_names():
    assert set(tlpool.__all__) == {*MEMBERS, "enable", "grid", "jit", "record"}
    assert set(Status) == words("built cached failed timeout crashed cancelled")
    assert set(TrialStatus) == words("ok wrong pruned failed timeout crashed")
    assert issubclass(SetupError, ValueError) and issubclass(tlpool.JobsFailed, RuntimeError)


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    ours = [base for base in getattr(tlpool, name).__mro__ if base.__module__.startswith("tlpool")]
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    assert {member for member in members if not member.startswith("_")} == words(MEMBERS[name])


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(tlpool, owner), method) if method else getattr(tlpool, owner)
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if not each.name.startswith("_")]
    assert str(inspect.Signature(bare)) == f"({SIGNATURES[name]})"


def test_commands_and_flags():
    found = {
        name: {
            flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"
        }
        for name, command in commands.by_name().items()
    }
    assert found == {name: words(f"{flags} -v --verbose") for name, flags in FLAGS.items()}


@pytest.mark.parametrize("table", SWEEP_KEYS)
def test_sweep_keys(table, tmp_path):
    (tmp_path / "s.toml").write_text(f"{table}\nunknown = 1")
    with pytest.raises(SetupError) as caught:
        sweep.read(tmp_path / "s.toml")
    assert set(re.findall(r"\w+", str(caught.value).partition("The keys are")[2])) == words(SWEEP_KEYS[table])


def test_report_fields(tmp_path):
    artifact = Artifact(status=Status.BUILT, name="main", params=(Param("float16", (1, "n")),))
    common = {"job": Job("k.py:f"), "gpu": "H100", "status": Status.BUILT, "artifacts": (artifact,)}
    report = Report([Result(**common), Tuned(**common, trials=(Trial(config={}, status=TrialStatus.OK),))])
    for name in ("r.json", "r.csv"):
        files.write(report, tmp_path / name)
    document = json.loads((tmp_path / "r.json").read_text())
    built, tuned = document["results"]
    assert (document.keys(), document["version"]) == (words("version seconds counts results"), 1)
    assert document["counts"].keys() == set(Status)
    assert (built.keys(), tuned.keys()) == (words(f"{RESULT} repro"), words(f"{RESULT} {TUNED} repro"))
    assert built["artifacts"][0].keys() == words(f"{ARTIFACT} repro")
    assert tuned["trials"][0].keys() == words(f"{TRIAL} repro")
    assert built["artifacts"][0]["params"] == [{"dtype": "float16", "shape": [1, "n"]}]
    columns = (tmp_path / "r.csv").read_text().splitlines()[0].split(",")
    assert columns == f"job gpu {TRIAL} winner partial checked version".split()


def test_the_fields_of_checks_report(tmp_path):
    recording = stock.ROOT / "tests" / "samples" / "v1.tlrec"
    commands.tlpool("check", recording, "--cache-dir", tmp_path, "--report", tmp_path / "r.json", status=1)
    document = json.loads((tmp_path / "r.json").read_text())
    assert (document.keys(), document["version"]) == (words("version counts results"), 1)
    assert document["counts"].keys() == words("hit miss stale damaged failed unbuildable")
    assert document["results"][0].keys() == words("kernel gpu key status reasons")


@pytest.mark.parametrize("name", sorted({*SIGNATURES, *MEMBERS}))
def test_the_docstrings_explain_each_parameter_and_field(name):
    """The manual's reference is made from them."""
    thing = operator.attrgetter(name)(tlpool)
    if name in SIGNATURES:
        wanted = {each for each in inspect.signature(thing).parameters if each != "self"}
    else:
        wanted = {*inspect.get_annotations(thing), *getattr(thing, "__members__", ())}
    explained = re.findall(r"^    \**(\w+): ", inspect.getdoc(thing), re.M)
    assert {each for each in wanted if each[0] != "_"} == {*explained} - {"SetupError"}
    for member in words(MEMBERS.get(name, "")):
        value = inspect.getattr_static(thing, member) if hasattr(thing, member) else None
        assert not (inspect.isfunction(value) or isinstance(value, property)) or value.__doc__, member
