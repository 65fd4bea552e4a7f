"""All that tlpool stores, or writes for programs to read. The samples are never regenerated.

Those in samples/15008c2 were written or read by that release's own code.
"""

import csv
import json
import re
import runpy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest

import tlpool
from tests.support import caches, commands
from tlpool import Artifact, Report, Result, SetupError, Status, Tensor, Trial, Tuned
from tlpool.cache import failures, inspection, notes
from tlpool.cache.admin import inventory, related
from tlpool.cache.remote import names, objects
from tlpool.cache.store import Cache
from tlpool.core import build_context, gpus, recording
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Entry
from tlpool.reports import files
from tlpool.server import counts
from tlpool.sources import sweep
from tlpool.tune import saved_trials, search_log, winner

SAMPLES, OLD = caches.SAMPLES, caches.SAMPLES / "15008c2"
TUNING = SAMPLES.parent / "tune" / "samples"


def is_within(old, new):
    """Whether `new` has all of `old`. A later release may add fields."""
    if isinstance(old, dict):
        return all(name in new and is_within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def a_recording(sample, _):
    assert len(recording.read(sample)) == {"v1": 3, "v2": 2}[sample.stem]


def a_bundle(sample, folder):
    added = re.search(r"Added (.*) to ", caches.run(folder / "cache", "unpack", sample))[1]
    assert f"Checked {added}: all whole" in caches.run(folder / "cache", "verify")
    assert all(kind in added for kind in ("kernels", "tuning result", "saved trial", "note"))


def name_of(stored):
    return names.parse(f"{names.LAYOUT}/{str(stored).partition(f'/{names.LAYOUT}/')[2]}")


def an_object(sample, _):
    assert objects.decode(name_of(sample), sample.read_bytes(), b"sample").entry.path == name_of(sample).path


def decoded_as(kind, codec=msgspec.json):
    def opens(sample, _):
        data = sample.read_bytes()
        assert is_within(codec.decode(data), codec.decode(codec.encode(codec.decode(data, type=kind))))

    return opens


def a_context(sample, _):
    context = build_context.decode(sample.read_bytes())
    assert all(msgspec.structs.astuple(context)) and context.encode() == sample.read_bytes()


def a_saved_failure(sample, folder):
    (own := folder / sample.name).write_bytes(sample.read_bytes())
    own.chmod(0o600)
    stored = msgspec.msgpack.decode(sample.read_bytes().partition(b"\n")[2])
    assert is_within(stored, msgspec.msgpack.decode(msgspec.msgpack.encode(failures.read(own))))


def a_profile(sample, _):
    card = gpus.resolve(sample)
    assert (card.name, card.arch, card.properties["multi_processor_count"]) == ("H100", "sm_90a", 132)


def a_sweep(sample, _):
    read = sweep.read(sample)
    assert ([each.name for each in read.profiles()], read.timeout) == (["A100", "H100"], 120)
    *gemms, norm = read.jobs()
    assert list(map(str, gemms)) == [
        f"kernels.py:gemm(dtype='float16', M={m}, stages={stages}, bm={bm})"
        for m in (64, 128)
        for stages, bm in [(2, 64), (2, 128), (3, 64)]
    ]
    first = read.kernels[0]
    assert (first.reference, first.inputs) == ("kernels.py:matmul", "kernels.py:inputs")
    assert (first.rtol, first.atol) == (0.01, 0.02)
    assert str(norm) == "mylib.norm:make_kernel(4096, T.bfloat16, eps=1e-06)(bfloat16[1, 4096], (1, 2))"
    assert (norm.out_idx, norm.pass_configs) == ([-1], {"tl.disable_tma_lower": True})
    assert (norm.compile_flags, norm.execution_backend) == (["-O3"], "tvm_ffi")


def written_again(sample, folder):
    """Today's report of the run that the sample tells of."""

    def result(status, artifacts, trials=None, **rest):
        rest["status"] = Status(status)
        rest["artifacts"] = tuple(Artifact(**without(each, "compile_remains")) for each in artifacts)
        return Tuned(**rest, trials=tuple(Trial(**each) for each in trials)) if trials else Result(**rest)

    def without(artifact, derived):
        return {name: value for name, value in artifact.items() if name != derived}

    run = json.loads(sample.with_suffix(".json").read_text())
    files.write(Report([result(**each) for each in run["results"]], run["seconds"]), folder / sample.name)
    return folder / sample.name


def a_json_report(sample, folder):
    assert is_within(json.loads(sample.read_text()), json.loads(written_again(sample, folder).read_text()))


def a_csv_report(sample, folder):
    old, new = (
        list(csv.reader(each.read_text().splitlines(True)))
        for each in (sample, written_again(sample, folder))
    )
    assert len(old) > 2 and old == [row[: len(old[0])] for row in new]
    assert [row[-1] for row in new[:2]] == ["version", str(FORMATS["CSV report"].version)]


def a_check_report(sample, folder):
    commands.tlpool("check", caches.RECORDING, "--cache-dir", folder, "--report", folder / "r.json", status=1)
    old, new = (json.loads(each.read_text()) for each in (sample, folder / "r.json"))
    assert old["version"] == new["version"] and old.keys() <= new.keys()
    assert old["counts"].keys() <= new["counts"].keys()
    for row in old["results"]:
        assert all(
            value is None or type(value) is type(new["results"][0][name]) for name, value in row.items()
        )


def a_shape_table(sample, _):
    lookup = runpy.run_path(sample)["lookup"]
    assert [lookup("norm", Tensor([n], "float16"), gpu="H100") for n in (100, 3000)] == [{"bm": 1}, {"bm": 8}]


class Format(NamedTuple):
    homes: str  # the files that state its version
    version: int
    samples: list[Path]
    opens: Callable


FORMATS = {
    "recording 1": Format("", 1, [SAMPLES / "v1.tlrec"], a_recording),
    "recording": Format("core/recording_frames.py", 2, [SAMPLES / "v2.tlrec"], a_recording),
    "bundle": Format("cache/admin/bundle.py", 1, [SAMPLES / "v1.tlpack", OLD / "kernels.tlpack"], a_bundle),
    "remote": Format(
        "cache/remote/objects.py", 1, sorted(SAMPLES.glob("remote/tlpool-v1/*/*/*/*/*")), an_object
    ),
    "note": Format(
        "cache/notes.py", 1, [*SAMPLES.glob("tlpool/notes-v1/*")], decoded_as(notes.Note, msgspec.msgpack)
    ),
    "saved trial": Format(
        "tune/saved_trials.py", 1, [*TUNING.glob("tlpool/trials-v1/*")], decoded_as(saved_trials.TrialRecord)
    ),
    "search log": Format(
        "tune/search_log.py", 1, [*TUNING.glob("tlpool/searches-v1/*")], decoded_as(search_log._LogRecord)
    ),
    "build context": Format("core/build_context.py", 1, [SAMPLES / "tlpool-context.json"], a_context),
    "winner's mark": Format(
        "cache/inspection.py", 1, [TUNING / "tlpool.json"], decoded_as(inspection.WinnerMark)
    ),
    "saved failure": Format("cache/failures.py", 1, [SAMPLES / "v1.tlfail"], a_saved_failure),
    "counts": Format("server/counts.py", 1, [SAMPLES / "counts-v1.json"], decoded_as(counts.Counts)),
    "JSON report": Format("reports/files.py", 1, [OLD / "warm.json", OLD / "tune.json"], a_json_report),
    "CSV report": Format("reports/files.py", 1, [OLD / "warm.csv", OLD / "tune.csv"], a_csv_report),
    "check's report": Format("cli/check.py", 1, [OLD / "check.json"], a_check_report),
    "GPU profile": Format("core/gpus.py", 1, [OLD / "card.toml"], a_profile),
    "sweep file": Format("sources/sweep.py", 1, [OLD / "sweep.toml"], a_sweep),
    "shape table": Format("reports/shape_lookup.py", 1, [SAMPLES / "shape-table-v1.txt"], a_shape_table),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_sample_opens_whole(name, tmp_path):
    assert FORMATS[name].samples
    for number, sample in enumerate(FORMATS[name].samples):
        (folder := tmp_path / str(number)).mkdir()
        FORMATS[name].opens(sample, folder)


def test_a_new_format_or_version_needs_a_row_and_a_sample():
    package = Path(tlpool.__file__).parent
    stated = {
        (str(file.relative_to(package)), int(version))
        for file in package.rglob("*.py")
        for version in re.findall(r"^\w+_VERSION = (\d+)", file.read_text(), re.M)
    }
    assert stated == {(home, each.version) for each in FORMATS.values() for home in each.homes.split()}


def newer(name, copy):
    """The format's sample, but for its version."""
    data, version = FORMATS[name].samples[0].read_bytes(), FORMATS[name].version
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(re.sub(rb'(^tlpool \w+ |version"?\s*[:=]\s*)%d' % version, rb"\g<1>9", data, count=1))
    return copy.read_bytes()


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("recording", lambda file: recording.RecordingWriter(file).prepare()),
        ("bundle", lambda file: caches.run(file.parent / "cache", "unpack", file)),
        ("GPU profile", gpus.resolve),
        ("saved failure", failures.read),
    ],
)
def test_a_users_file_of_a_newer_format_is_refused_by_its_number(name, read, tmp_path):
    data = newer(name, file := tmp_path / FORMATS[name].samples[0].name)
    with pytest.raises(SetupError, match=r"format 9 needs (a newer|another) tlpool"):
        read(file)
    assert caches.contents(tmp_path) == {file.name: data}


def test_a_sweep_file_may_state_its_format_and_a_newer_one_is_refused_by_its_number(tmp_path):
    def read(start):
        (tmp_path / "sweep.toml").write_text(f"{start}\n{(OLD / 'sweep.toml').read_text()}")
        return sweep.read(tmp_path / "sweep.toml").jobs()

    assert read("version = 1") == read("")
    for start, why in [
        ("Version = 9\nlater = 1", "format 9 needs a newer"),
        ('version = "1"', "Leave it out"),
    ]:
        with pytest.raises(SetupError, match=why):
            read(start)


def test_a_newer_object_or_layout_is_neither_replaced_nor_removed(tmp_path, cache):
    entry, remote = caches.kernel("a"), tmp_path / "remote"
    caches.run(caches.fill(cache, [entry]), "push", "--remote", remote)
    (stored,) = remote.glob(f"tlpool-v1/{entry.path}/*")
    stored.write_bytes(b"tlpool object 9\nof another shape")
    shutil.copytree(remote / "tlpool-v1", remote / "tlpool-v9")
    before = caches.contents(remote)
    for where, command in [(cache, "push"), (tmp_path / "empty", "pull")]:
        assert "format 9 needs a newer tlpool" in caches.run(where, command, "--remote", remote, status=1)
    printed = commands.tlpool("cache", "verify", "--repair", "--remote", remote, status=1).stdout
    assert printed.count("format 9 needs a newer tlpool") == 1 and caches.contents(remote) == before


def test_an_entry_with_a_newer_build_context_is_stale_and_says_why(tmp_path):
    (reason,) = BuildContext().differences(build_context.decode(newer("build context", tmp_path / "newer")))
    assert "format 9 needs a newer tlpool" in reason


@pytest.mark.parametrize("mark", [b'{"version": 9}', b'{"version": 9, "model": "NVIDIA H100", "key": "k"}'])
def test_a_tuning_result_with_a_newer_mark_is_not_replaced(mark, cache):
    tuned = caches.tuned("a")
    before = caches.contents(caches.fill(cache, [Entry(tuned.path, tuned.files | {"tlpool.json": mark})]))
    assert "format 9 needs a newer tlpool" in winner.publish(Cache([cache]), tuned, "NVIDIA H100", "k")
    assert "format 9 needs a newer tlpool" in caches.run(cache, "ls")
    assert caches.contents(cache) == before


def test_newer_trials_searches_and_marks_are_neither_damaged_nor_called_unused(cache):
    tuned, name = caches.tuned("a"), f"{caches.key('a')}.json"
    later = [Entry(f"tlpool/{kind}-v9/{name}", {name: b"[]"}) for kind in ("trials", "searches")]
    caches.fill(cache, [*later, Entry(tuned.path, tuned.files | {"tlpool.json": b'{"version": 9}'})])
    assert "1 saved trial, 1 search log: all whole" in caches.run(cache, "verify", "--repair")
    assert not related.split(Cache([cache]), inventory.scan(Cache([cache])).items, {caches.key("b")}).others


def test_a_newer_releases_notes_and_counts_are_left_to_it(cache, monkeypatch):
    (sample,) = FORMATS["note"].samples
    note = msgspec.structs.replace(notes.decode(sample.read_bytes()), version=9)
    data = msgspec.msgpack.encode(note)
    assert notes.decode(data) is None
    notes.put(Cache([caches.fill(cache, [caches.kernel("a")])]), f"tlpool/notes-v9/{sample.name}", data)
    monkeypatch.setenv("TLPOOL_SERVER_DIR", str(cache / "server"))
    (cache / "server").mkdir(0o700)
    newer("counts", cache / "server" / "counts-v9.json")
    before = caches.contents(cache)
    assert (
        "all whole" in caches.run(cache, "verify", "--repair") and counts.read(zero=True) == counts.Counts()
    )
    assert before.items() <= caches.contents(cache).items()
