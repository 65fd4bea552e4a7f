"""The file. tests/samples/v1.tlrec came from a real program, and holds three kernels."""

import hashlib
import json
import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from bench.fuzz.mutations import bomb
from tests.support import caches, commands, stock
from tlpool import Job, Result, SetupError, Status
from tlpool.core import gpus, recording
from tlpool.core.build_context import BuildContext
from tlpool.core.source_files import SourceFile
from tlpool.intercept import recorder
from tlpool.sources import job_groups

SAMPLE = stock.ROOT / "tests" / "samples" / "v1.tlrec"
DATA = SAMPLE.read_bytes()
KERNELS = recording.read(SAMPLE)
INCLUDING = replace(KERNELS[2], request=replace(KERNELS[2].request, compile_flags=["-include /absent/a.h"]))


def written(path, kernels):
    writer = recording.RecordingWriter(path)
    for kernel in kernels:
        writer.add(kernel)
    return path


def renamed(kernel, number):
    key = f"{number:064x}"
    entry = kernel.request.entry.replace(kernel.request.key, key)
    return replace(kernel, request=replace(kernel.request, key=key, entry=entry))


def carrying(kernel, content, source="1"):
    context = BuildContext({"/absent/a.h": hashlib.sha256(content).hexdigest()})
    files = (SourceFile("/absent/k.py", "k.py", source),)
    request = replace(kernel.request, context=context)
    return replace(kernel, request=request, headers={"/absent/a.h": content}, source_files=files)


def test_format_1_is_migrated_only_when_it_is_added_to(tmp_path):
    (path := tmp_path / "a.tlrec").write_bytes(DATA)
    assert recorded(path, KERNELS).read_bytes() == DATA
    added = [carrying(KERNELS[1], b"old"), carrying(renamed(KERNELS[0], 1), b"")]
    assert recording.read(recorded(path, added)) == [KERNELS[0], added[0], KERNELS[2], added[1]]
    assert path.read_bytes().startswith(b"tlpool recording 2\n\4\0\0\0" + DATA[DATA.index(b"\n") + 5 :])


def test_a_kernel_is_as_it_was_last_recorded(tmp_path):
    reader = recording.RecordingReader(path := tmp_path / "a.tlrec")
    first, edited, other = (carrying(KERNELS[0], *how) for how in [(b"a",), (b"a", "2"), (b"b", "2")])
    size = written(path, [first]).stat().st_size
    assert reader.unread() == [first]
    assert (recording.read(written(path, [edited])), reader.unread()) == ([edited], [])
    assert recording.read(written(path, [first, edited] * 50)) == [edited]
    assert path.stat().st_size < size + 500
    assert (recording.read(written(path, [other])), reader.unread()) == ([other], [other])


def test_a_damaged_header_is_reported_and_recording_again_mends_it(tmp_path):
    kernel = carrying(KERNELS[0], b"#define A")
    path = written(tmp_path / "a.tlrec", [kernel])
    path.write_bytes(path.read_bytes().replace(b"#define A", b"#define B"))
    kernels, damage = recording.salvage(path)
    assert (kernels, bool(damage)) == ([replace(kernel, headers={})], True)
    assert recording.read(recorded(path, [kernel])) == [kernel]


@pytest.mark.slow
def test_one_key_with_two_versions_of_a_carried_header_is_not_called_built_twice(tmp_path):
    paths = [written(tmp_path / name, [carrying(INCLUDING, name.encode())]) for name in "ab"]
    printed = commands.tlpool("warm", *paths, "--cache-dir", tmp_path / "cache", status=1).stdout
    assert printed.count("also recorded with another version of the header /absent/a.h") == 1


def test_replacing_keeps_a_link_and_the_old_kernels_until_the_end(tmp_path):
    (real := tmp_path / "real").write_bytes(DATA[:-1])
    (link := tmp_path / "link").symlink_to(real)
    with recorder.replacing(link) as file:
        written(file, KERNELS[1:2])
        assert real.read_bytes() == DATA[:-1]
    assert (recording.read(real), link.is_symlink(), file.exists()) == (KERNELS[1:2], True, False)


def test_a_recording_of_format_1_opens():
    assert [(k.gpu.name, k.request.name, k.request.params[0].shape) for k in KERNELS] == [
        ("H100", "add", (8,)),
        ("H100", "add", (9,)),
        ("cpu", "add", (10,)),
    ]


def test_cut_at_any_byte_it_gives_its_whole_records_and_says_so(tmp_path):
    path = tmp_path / "cut.tlrec"
    ends = [written(path, [kernel]).stat().st_size for kernel in KERNELS]
    with path.open("r+b") as file:
        for size in reversed(range(ends[-1])):
            file.truncate(size)
            if whole := sum(end <= size for end in ends):
                kernels, damage = recording.salvage(path)
                assert kernels == KERNELS[:whole]
                assert f"not all of its kernels are known: it has {whole} of 3" in damage
            else:
                with pytest.raises(SetupError, match=r"cut\.tlrec: the recording is cut short"):
                    recording.read(path)


@given(at=st.integers(0, len(DATA) - 1), bit=st.integers(0, 7))
def test_a_flipped_bit_costs_at_most_one_record(tmp_path_factory, at, bit):
    path = tmp_path_factory.getbasetemp() / "flipped.tlrec"
    path.write_bytes(DATA[:at] + bytes([DATA[at] ^ 1 << bit]) + DATA[at + 1 :])
    if at <= DATA.index(b"\n"):
        with pytest.raises(SetupError):
            recording.read(path)
    else:
        found, _ = recording.salvage(path)
        assert len(found) >= 2
        assert all(kernel in KERNELS for kernel in found)


def recorded(path, kernels):
    with recorder.appending(path):
        return written(path, kernels)


@given(at=st.integers(DATA.index(b"\n") + 5, len(DATA) - 1), cut=st.booleans())
def test_recording_the_program_again_mends_its_recording(tmp_path_factory, at, cut):
    path = tmp_path_factory.getbasetemp() / "mended.tlrec"
    path.write_bytes(DATA[:at] if cut else DATA[:at] + bytes([DATA[at] ^ 1]) + DATA[at + 1 :])
    assert sorted(recording.read(recorded(path, KERNELS)), key=KERNELS.index) == KERNELS
    assert recording.RecordingWriter(path).prepare() == 0


def test_a_run_that_does_not_make_up_for_the_loss_leaves_the_recording_damaged(tmp_path, caplog):
    path = tmp_path / "a.tlrec"
    path.write_bytes(DATA[: len(DATA) // 2])
    for asked, lacks in [(0, 2), (1, 2), (2, 1)]:
        caplog.clear()
        with caplog.at_level(logging.WARNING), pytest.raises(SetupError, match="cut short or damaged"):
            recording.read(recorded(path, KERNELS[:asked]))
        assert f"It still lacks {lacks}." in caplog.text
    assert recording.read(recorded(path, KERNELS)) == KERNELS
    assert "had lost 1 kernel. This run added as many." in caplog.text


def test_a_killed_writers_record_counts_as_lost_until_a_later_run_adds_one(tmp_path):
    path = written(tmp_path / "a.tlrec", KERNELS[:1])
    record = path.read_bytes()[DATA.index(b"\n") + 5 :]
    with path.open("ab") as file:
        file.write(record[:-100])
    written(path, KERNELS[2:])  # another process of the same run
    for run in (written, recorded):
        kernels, damage = recording.salvage(run(path, []))
        assert (kernels, bool(damage)) == (KERNELS[::2], True)
    assert len(recording.read(recorded(path, KERNELS))) == 3


@pytest.fixture
def halved(tmp_path):
    """A recording that has lost its second kernel, and a cache with its first."""
    path = written(tmp_path / "cut.tlrec", [KERNELS[2], renamed(KERNELS[2], 1)])
    path.write_bytes(path.read_bytes()[:-100])
    caches.fill(tmp_path / "cache", [caches.kernel(KERNELS[2].request.key)])
    return path


@pytest.mark.parametrize(
    ("words", "done"),
    [
        ("check cut.tlrec --report r.json", "1 hit, 1 failed"),
        ("warm cut.tlrec --report r.json --report r.html --report r.csv", "1 cached, 1 failed"),
        ("cache pack a.tlpack cut.tlrec", "Packed 1 kernel"),
    ],
)
def test_a_command_does_what_is_whole_and_does_not_report_success(tmp_path, halved, words, done):
    printed = commands.tlpool(*words.split(), "--cache-dir", "cache", cwd=tmp_path, status=1).stdout
    assert done in printed
    assert "cut.tlrec is cut short or damaged" in printed
    if "r.json" in words:
        assert json.loads((tmp_path / "r.json").read_text())["counts"]["failed"] == 1
    assert all("cut short or damaged" in report.read_text() for report in tmp_path.glob("r.*"))


def test_writers_share_a_file_and_note_each_kernel_once(tmp_path, caplog):
    kernels = [renamed(KERNELS[0], number) for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(written, [tmp_path / "shared"] * 8, [kernels, kernels[::-1]] * 4))
    assert sorted(recording.read(tmp_path / "shared"), key=lambda k: k.request.key) == kernels
    assert (tmp_path / "shared").stat().st_size == written(tmp_path / "alone", kernels).stat().st_size
    assert not caplog.text


def test_a_reader_gets_each_kernel_once_as_it_is_added(tmp_path):
    reader = recording.RecordingReader(path := tmp_path / "growing")
    assert (reader.unread(), path.exists()) == ([], False)
    path.touch()
    assert reader.unread() == []
    for added in (KERNELS[:2], [], KERNELS[2:]):
        written(path, added)
        assert reader.unread() == added
    groups = job_groups.of_recorded(path, KERNELS)
    assert [(group.gpu.name, len(group.jobs)) for group in groups] == [("H100", 2), ("cpu", 1)]


@pytest.mark.parametrize("words", ["warm FILE", "check FILE", "record -o FILE true"])
def test_a_newer_format_is_refused_by_name_and_left_alone(tmp_path, words):
    newer = DATA.replace(b"recording 1\n", b"recording 3\n", 1)
    (path := tmp_path / "newer").write_bytes(newer)
    command = [path if word == "FILE" else word for word in words.split()]
    assert "recording format 3 needs a newer tlpool" in commands.tlpool(*command, status=2).stderr
    assert path.read_bytes() == newer


def test_a_record_cannot_point_outside_the_cache(tmp_path):
    request = replace(KERNELS[0].request, entry=f"../../kernels/{KERNELS[0].request.key}")
    with pytest.raises(SetupError, match="not its cache entry"):
        written(tmp_path / "a", [replace(KERNELS[0], request=request)])
        recording.read(tmp_path / "a")


def asking(**changes):
    return replace(KERNELS[0], request=replace(KERNELS[0].request, **changes))


@pytest.mark.parametrize(
    ("kernel", "why"),
    [
        (replace(KERNELS[0], gpu=replace(KERNELS[0].gpu, arch="sm_")), "unknown architecture"),
        (replace(KERNELS[0], cache_dir="/a\0"), "a path or a variable"),
        (replace(KERNELS[0], env={"NVCC_APPEND_FLAGS": "\0"}), "a path or a variable"),
        (replace(KERNELS[0], cache_dir="/a" * 3000), "a path or a variable"),
        (asking(pass_configs={"a": {(): 1}}), "options"),
        (asking(out_idx=json.loads("[" * 100 + "]" * 100)), "options"),
        (asking(out_idx=b"bytes"), "options"),
    ],
)
def test_a_record_that_no_program_makes_is_refused(tmp_path, kernel, why):
    with pytest.raises(SetupError, match=why):
        recording.read(written(tmp_path / "a", [kernel]))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda: {"tir": bomb()}, "limit of 128 MiB of TIR"),
        (lambda: {"script": bomb()}, "limit of 128 MiB of TIR"),
        (lambda: {"out_idx": msgspec.Raw(b"\xdd\0\1\0\0" * 500 + bytes(1 << 16))}, "cannot be understood"),
    ],
)
def test_a_small_record_cannot_take_much_memory(tmp_path, change, why):
    path = written(tmp_path / "a", [asking(**change())])
    tracemalloc.start()
    with pytest.raises(SetupError, match=why):
        recording.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


def test_what_only_a_build_can_refuse_is_no_error_before_it():
    request = asking(tir=b"not deflated", pass_configs={"tl.device_compile_flags": 5}).request
    assert (request.flaw(), request.flags, request.holds("/a")) == (None, ["5"], False)


def test_it_carries_its_gpu_type_and_refuses_another(tmp_path):
    assert recording.read(SAMPLE, [gpus.resolve("h100")]) == KERNELS
    with pytest.raises(SetupError, match="recorded for H100, cpu, not H200"):
        recording.read(SAMPLE, [gpus.resolve("H200")])
    bare = written(tmp_path / "bare", [replace(KERNELS[0], gpu=gpus.resolve("sm_90a"))])
    assert [kernel.gpu.name for kernel in recording.read(bare, [gpus.resolve("H200")])] == ["H200"]


@pytest.mark.parametrize(("tuners", "well"), [("aa", True), ("ab", False), ((None, None), False)])
def test_a_good_config_excuses_only_the_bad_ones_of_its_own_tuner(tuners, well):
    jobs = [Job(recording.Recorded(SAMPLE, replace(KERNELS[0], tuner=tuner))) for tuner in tuners]
    ends = zip(jobs, (Status.BUILT, Status.FAILED), strict=True)
    assert job_groups.all_well([Result(job=job, gpu="H100", status=status) for job, status in ends]) is well


@given(st.lists(st.lists(st.integers(0, 9), max_size=6), min_size=1, max_size=4).filter(any))
def test_runs_add_up_to_each_kernel_once_in_the_order_first_asked(tmp_path_factory, runs):
    path = tmp_path_factory.mktemp("runs") / "app.tlrec"
    for numbers in runs:
        written(path, [renamed(KERNELS[number % 3], number) for number in numbers])
    first_asked = dict.fromkeys(number for numbers in runs for number in numbers)
    assert recording.read(path) == [renamed(KERNELS[number % 3], number) for number in first_asked]


def test_check_says_that_a_machine_without_nvcc_can_hit_no_cuda_kernel(tmp_path):
    printed = commands.tlpool("check", SAMPLE, "--cache-dir", tmp_path, status=1, CUDA_HOME=tmp_path).stdout
    assert (printed.count("This machine has no nvcc"), printed.splitlines()[-1]) == (2, "3 kernels: 3 miss")


@pytest.mark.slow
def test_check_refuses_a_list_of_caches_that_this_tilelang_cannot_read(tmp_path):
    roots = f"{tmp_path}/a:{tmp_path}/b"
    done = commands.tlpool(
        "check", caches.SAMPLES / "v1.tlrec", version="0.1.12", status=2, TILELANG_CACHE_DIR=roots
    )
    assert "list of folders" in done.stderr
