"""`ls`, `verify` and `prune`."""

import multiprocessing
import os
import signal
from pathlib import Path

import msgspec
import pytest

from tests.support import caches, commands, stock
from tests.support.caches import binary, fill, kernel, key, note, one_of_each, run, tree, trial, tuned
from tlpool import SetupError
from tlpool.cache.admin import parallel, pruning
from tlpool.cache.lookup import Finding
from tlpool.cache.store import Cache
from tlpool.cli import units
from tlpool.commands import check
from tlpool.core import recording, retry
from tlpool.core.messages import Entry

pytestmark = pytest.mark.usefixtures("no_waiting")

SOURCES = {"device_kernel.cu": b"__global__ void __launch_bounds__(1, 1) f_kernel(", "host_kernel.cu": b"h"}
BACKENDS = {
    "cython": ({**SOURCES, "kernel_lib.so": caches.elf("-arch sm_90a -arch sm_80 ")}, "sm_80+sm_90a"),
    "nvrtc": ({**SOURCES, "kernel.cubin": caches.elf(".target sm_89\n"), "kernel.py": b"p"}, "sm_89"),
    "hip": ({**SOURCES, "executable.so": caches.elf("amdgcn-amd-amdhsa--gfx942:")}, "gfx942"),
    "cpu": ({**SOURCES, "device_kernel.cu": b"int32_t f(", "kernel_lib.so": caches.elf("")}, "cpu"),
    "cutedsl": (
        {
            "device_kernel.py": b"import cutlass\n@cute.kernel\ndef f_kernel(",
            "host_kernel.py": b"h",
            "kernel.py": b"p",
            "launcher_lib.so": caches.elf(""),
        },
        "cuda",
    ),
}


def held(root, entries):
    return [entry.path for entry in entries if (root / entry.path).exists()]


def paths(*entries):
    return [entry.path for entry in entries]


def test_ls_names_each_kernel_with_a_note_or_without(cache):
    fill(cache, [kernel("stock")], days=3)
    fill(cache, [kernel("b", old=True), kernel("alias", old=True), note("b", True, ["alias"])], days=2)
    fill(cache, [tuned("stock", marked=True), trial("stock"), binary("stock")])
    _, *rows, _, totals = (" ".join(line.split()) for line in run(cache, "ls").splitlines())
    size = sum(map(len, kernel("stock").files.values()))
    assert rows[0] == f"kstock sm_90a 0.1.16 {size} B 3 d {key('stock')[:12]}"
    assert {row.partition(" H100 0.1.12")[0] for row in rows[1:3]} == {
        "add(float32[8], float32[8])",
        "add(float32[8], float32[8]), second key",
    }
    assert rows[3].startswith("tuned kstock NVIDIA H100") and len(rows) == 4
    everything = units.size(sum(len(data) for data, _ in tree(cache).values()))
    assert (
        totals
        == f"{cache}: 3 kernels, 1 tuning result, 1 saved trial, 1 device binary, 1 note ({everything})"
    )
    assert run(cache, "ls", "--totals") == f"{totals}\n"


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backends_files_are_listed_and_moved(tmp_path, cache, backend, old):
    files, gpu = BACKENDS[backend]
    fill(cache, [kernel("a", old, {**files, "params.pkl" if old else "params.json": b"p."})])
    assert run(cache, "ls").splitlines()[1].split()[:2] == ["f", gpu]
    run(cache, "pack", tmp_path / "bundle")
    run(tmp_path / "copy", "unpack", tmp_path / "bundle")
    assert tree(tmp_path / "copy") == tree(cache)


def test_a_cubin_that_was_added_at_the_first_launch_is_checked(cache):
    entry = kernel("a", files={**BACKENDS["cutedsl"][0], "params.json": b"{}"})
    fill(cache, [Entry(entry.path, {**entry.files, "kernel.cubin": caches.cubin("a")})])
    run(cache, "verify")
    os.truncate(cache / entry.path / "kernel.cubin", 9)
    assert "kernel.cubin is cut short" in run(cache, "verify", status=1)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: os.truncate(file, 0)], ids=["gone", "emptied"])
def test_verify_finds_harm_to_any_file_and_repair_moves_only_its_entry(tmp_path, harm):
    for number, name in enumerate(tree(fill(tmp_path / "whole", one_of_each()))):
        (entry,) = [entry for entry in one_of_each() if name.startswith(entry.path)]
        other = kernel("other")
        if name == entry.path and harm is Path.unlink:
            continue
        cache = fill(tmp_path / str(number), [entry, other])
        harm(cache / name)
        before = tree(cache)
        assert f"damaged {cache / entry.path}" in run(cache, "verify", status=1)
        assert tree(cache) == before
        assert "1 moved aside" in run(cache, "verify", "--repair")
        assert held(cache, [entry, other]) == [other.path]
        assert len(tree(cache)) == len(before) and "all whole" in run(cache, "verify")


@pytest.mark.parametrize("backend", BACKENDS)
def test_verify_misses_no_lost_file_where_there_is_no_manifest(tmp_path, backend):
    files = {**BACKENDS[backend][0], "params.pkl": b"p."}
    for name in files:
        entry = kernel("a", True, files)
        (fill(tmp_path / name, [entry]) / entry.path / name).unlink()
        assert "is missing" in run(tmp_path / name, "verify", status=1)


def test_a_cache_large_enough_for_forks_is_listed_and_mended_alike(cache, monkeypatch):
    kernels = [kernel(name) for name in "abcdef"]
    fill(cache, kernels, days=1)
    alone = run(cache, "ls")
    monkeypatch.setattr(parallel, "CHUNK", 1)
    assert os.getpid() not in parallel.in_forks(lambda _: os.getpid(), kernels)
    assert run(cache, "ls") == alone
    (cache / kernels[3].path / "host_kernel.cu").write_bytes(b"changed")
    assert "6 kernels: 1 moved aside" in run(cache, "verify", "--repair")
    assert held(cache, kernels) == paths(*kernels[:3], *kernels[4:])
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("fault", ["killed", "refused"])
def test_work_that_forks_cannot_do_is_done_by_the_caller(monkeypatch, fault):
    caller, forks = os.getpid(), [os.fork] * 2

    def fork():
        if not forks:
            raise BlockingIOError
        return forks.pop()()

    def work(number):
        if number == 7 and os.getpid() != caller:
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    monkeypatch.setattr(parallel, "CHUNK", 2)
    if fault == "refused":
        monkeypatch.setattr(os, "fork", fork)
    assert list(parallel.in_forks(work, range(20))) == list(range(20))
    assert not multiprocessing.active_children()


def test_repair_leaves_the_layout_of_another_tilelang_alone(cache):
    for version in ("0.2.0", "0.1.16_cu130"):
        (folder := cache / version / "linux-x86_64" / "autotuner" / key("a")).mkdir(parents=True)
        (folder / "result.bin").write_text("x")
    printed = run(cache, "verify", "--repair")
    assert "1 moved aside" in printed and "Not checked: 1 of TileLang 0.2.0" in printed
    assert [len(tree(cache / version)) for version in ("0.2.0", "0.1.16_cu130")] == [1, 0]


def test_verify_finds_a_flipped_bit_wherever_there_is_a_hash(cache):
    fill(cache, [kernel("a"), binary("a")])
    for name, (data, _) in tree(cache).items():
        at = data.find(b"binary-cache") if name.endswith("metadata.json") else len(data) - 1
        (cache / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        run(cache, "verify", status=1)
        (cache / name).write_bytes(data)


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("nowhere")])
def test_something_else_in_an_entrys_place_is_damage(cache, make):
    make(fill(cache, [kernel("a")]) / kernel("b").path)
    assert key("b")[:12] in run(cache, "ls")
    assert "wrong kind of file" in run(cache, "verify", "--repair")
    assert os.listdir(cache / caches.NEW / "kernels") == [key("a")]


@pytest.mark.parametrize("call", ["read_bytes", "listdir"])
def test_a_failed_read_is_reported_and_nothing_is_moved(cache, monkeypatch, caplog, call):
    before, owner = tree(fill(cache, [kernel("a")])), Path if call == "read_bytes" else os
    real = getattr(owner, call)

    def stale(path):
        if "/kernels" in str(path):
            raise OSError(116, "Stale file handle")
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(owner, call, stale)
        assert "Stale file handle" in run(cache, "verify", "--repair", status=1) + caplog.text
        run(cache, "ls")
    assert tree(cache) == before


def test_a_file_that_shows_late_in_a_new_entry_is_no_damage(cache, monkeypatch):
    file = fill(cache, [kernel("a")]) / kernel("a").path / "executable.so"
    hidden = file.rename(cache / "hidden")
    monkeypatch.setattr(retry.time, "sleep", lambda _: hidden.rename(file))
    assert "all whole" in run(cache, "verify", "--repair")


def test_every_root_is_read_and_only_the_first_is_changed(tmp_path, cache):
    later = fill(tmp_path / "later", [kernel("a"), kernel("b")], days=9)
    fill(cache, [kernel("c"), note("a")], days=9)
    (later / kernel("b").path / "params.json").unlink()
    roots, before = f"{cache}:{later}:{tmp_path / 'none'}", tree(later)
    listed = run(roots, "ls")
    assert f"{later}: 2 kernels" in listed and "none: not there" in listed and listed.count(str(later)) == 3
    assert "only the first root" in run(roots, "verify", "--repair", status=1)
    assert "Removed nothing" in run(roots, "prune")
    run(roots, "prune", "--max-size", "0")
    assert (tree(cache), tree(later)) == ({}, before)


@pytest.mark.parametrize("command", ["ls", "verify", "prune"])
def test_a_mistyped_cache_is_no_healthy_one(cache, command):
    with pytest.raises(SetupError, match="There is no cache at"):
        run(cache, command)
    assert not cache.exists()
    for inner in list(Path(kernel("a").path).parents)[:-1]:
        with pytest.raises(SetupError, match="inside a cache"):
            run(fill(cache, [kernel("a")]) / inner, command)


def test_unpack_refuses_a_folder_inside_a_cache_and_not_one_that_is_only_named_so(tmp_path, cache):
    before = tree(fill(cache, [kernel("a")]))
    for inner in list(Path(kernel("a").path).parents)[:-1]:
        with pytest.raises(SetupError, match="inside a cache"):
            run(cache / inner, "unpack", caches.SAMPLES / "v1.tlpack")
    assert tree(cache) == before
    assert "empty" in run(fill(tmp_path / "kernels", []), "ls")
    assert "Added" in run(tmp_path / "kernels", "unpack", caches.SAMPLES / "v1.tlpack")


def test_prune_by_age_takes_a_kernel_with_its_note_and_aliases(cache):
    old = [*one_of_each(), kernel("alias", old=True), note("b", True, ["alias"])]
    young = [kernel("c"), note("c"), binary("c")]
    fill(fill(cache, old, days=31), young, days=29)
    caches.backdate(cache / note("a").path, 0)  # a hit may write it again
    before = tree(cache)
    preview = run(cache, "prune", "--older-than", "30d", "--dry-run")
    assert key("alias")[:12] in preview and key("c")[:12] not in preview and tree(cache) == before
    printed = run(cache, "prune", "--older-than", "30d")
    assert printed.splitlines()[0].replace("Removed", "Would remove") in preview
    assert held(cache, old + young) == paths(*young)


def test_prune_by_size_takes_device_binaries_then_the_oldest_and_no_more(cache):
    entries = [kernel(name) for name in "abcde"]
    for days, entry in enumerate(entries):
        fill(cache, [entry], days)
    fill(cache, [binary("youngest")])
    size = sum(map(len, entries[0].files.values()))
    for limit, count in ((5 * size, 5), (3 * size, 3), (3 * size - 1, 2), (0, 0)):
        run(cache, "prune", "--max-size", f"{limit}B")
        assert held(cache, [*entries, binary("youngest")]) == paths(*entries[:count])


def test_prune_keeps_all_that_the_sources_use(cache):
    ours = caches.RECORDED[0].key
    kept = [kernel(ours), note(ours), binary(ours), trial(ours), tuned(ours), tuned(ours, marked=True)]
    kept.append(tuned("whose kernel is not in the cache"))
    old, young = [*one_of_each(), tuned("a", marked=True)], [kernel("young")]
    fill(fill(cache, kept + old, days=9), young)
    run(cache, "prune", "--not-in", caches.RECORDING, "--older-than", "1w")
    assert held(cache, kept + old + young) == paths(*kept, *young)
    assert "That is over 0 B" in run(
        cache, "prune", "--not-in", caches.RECORDING, "--max-size", "0", "--dry-run"
    )
    run(cache, "prune", "--not-in", caches.RECORDING)
    assert held(cache, kept + old + young) == paths(*kept)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--not-in", caches.RECORDING], "No kernel of .*v1.tlrec"),
        (["--not-in", "absent.toml"], "absent.toml"),
        (["--not-in"], "Name the sources"),
        ([caches.RECORDING], "Name the sources"),
        (["--max-size", "0", "-g", "H100"], "apply to sources"),
        *((["--older-than", age], "a number and a unit") for age in ("30", "3m", "-1d", "nan", "")),
        *((["--max-size", size], "a number and a unit") for size in ("10", "1,5GB", "GB", "1e9")),
    ],
)
def test_prune_refuses_what_is_in_doubt(cache, words, complaint):
    before = tree(fill(cache, [kernel("a")], days=99))
    with pytest.raises(SetupError, match=complaint):
        run(cache, "prune", *words)
    assert tree(cache) == before


def test_prune_refuses_a_source_with_no_kernel_in_the_cache_though_another_has(tmp_path, cache):
    first = recording.read(caches.RECORDING)[0]
    request = msgspec.structs.replace(first.request, key=key("x"), entry=kernel("x").path, name="other")
    recording.RecordingWriter(tmp_path / "other.tlrec").add(msgspec.structs.replace(first, request=request))
    before = tree(fill(cache, [kernel(first.request.key), kernel("x, for the GPU that was meant")]))
    with pytest.raises(SetupError, match=r"No kernel of \S*other.tlrec is"):
        run(cache, "prune", "--not-in", caches.RECORDING, tmp_path / "other.tlrec")
    assert tree(cache) == before


def test_prune_refuses_a_recording_that_has_lost_records(tmp_path, cache):
    (tmp_path / "cut.tlrec").write_bytes(caches.RECORDING.read_bytes()[:-1])
    before = tree(fill(cache, [kernel(request.key) for request in caches.RECORDED]))
    with pytest.raises(SetupError, match="not all of its kernels are known"):
        run(cache, "prune", "--not-in", tmp_path / "cut.tlrec")
    assert tree(cache) == before


def test_ages_and_sizes_are_read_as_people_type_them():
    assert {units.parse_age("", text) for text in ("1.5d", "36H", " 36 hours ", "2160min")} == {129600}
    assert {units.parse_size("", text) for text in ("2GB", "2 gb", "2G", "2000MB", ".002T")} == {2 * 10**9}
    assert {units.parse_size("", text) for text in ("1GiB", "1024Mi")} == {1 << 30}


def test_prune_clears_leftovers_and_spares_work_in_progress_and_strangers(tmp_path, cache):
    def folders(days, *names):
        for name in names:
            (cache / name).mkdir(parents=True)
            (cache / name / "file").write_text("x")
            caches.backdate(cache / name, days)
        return [cache / name for name in names]

    def unfinished(digit):
        with Cache([fill(cache, [])]).staging() as staged:
            pass
        return (
            staged.relative_to(cache),
            f"{caches.NEW}/.staging/{digit * 64}_12_ab",
            f"0.1.16/.staging/cuda-binaries/{digit * 64}.12.ab",
            f"{caches.NEW}/kernels/.pruned-{digit * 32}",
        )

    gone = folders(1, *unfinished("1")) + folders(0, f"tlpool/damaged/{key('a')}.12345678")
    kept = folders(0, *unfinished("2")) + folders(
        99, "py-cache", "photos/a-b/kernels/x", f"{caches.NEW}/kernels/x"
    )
    fill(fill(cache, [note("never built")], days=2), [note("queued")], days=0.5)
    outside = fill(tmp_path / "outside", [kernel("linked")]) / kernel("linked").path
    (cache / kernel("linked").path).symlink_to(outside)
    run(cache, "prune", "--max-size", "0")
    assert [path for path in gone + kept if path.exists()] == kept
    assert held(cache, [note("never built"), note("queued"), kernel("linked")]) == paths(note("queued"))
    assert len(tree(outside)) == 5


def test_an_entry_vanishes_in_one_step_even_if_prune_is_stopped(cache, monkeypatch):
    def stopped(folder):
        next(folder.iterdir()).unlink()
        raise KeyboardInterrupt

    fill(cache, [kernel("a")], days=1)
    with monkeypatch.context() as patch:
        patch.setattr(pruning.shutil, "rmtree", stopped)
        run(cache, "prune", "--max-size", "0", status=130)
    assert not held(cache, [kernel("a")]) and "1 unfinished write" in run(cache, "ls")
    run(cache, "verify")


def test_another_users_entry_is_reported_and_the_rest_is_pruned(cache, monkeypatch):
    entries = [kernel("a"), note("a"), kernel("b")]
    fill(cache, entries)
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, _: key("a") not in str(path))  # root may write anything
        assert "Permission denied" in run(cache, "prune", "--max-size", "0", status=1)
    assert held(cache, entries) == paths(*entries[:2])


def test_the_commands_import_no_heavy_library_and_help_imports_no_more(tmp_path, cache):
    printed = stock.python(
        """
        import sys
        from tlpool.cli.cache import app
        for name in ("ls", "verify", "prune", "pack", "unpack"):
            app([name, "--help"], standalone_mode=False)
        assert "tlpool.cache" not in sys.modules
        for words in ("ls", "verify", "pack bundle", "prune --max-size 0", "unpack bundle"):
            assert not app(words.split(), standalone_mode=False)
        assert not {"tilelang", "torch", "ray"} & sys.modules.keys()
        """,
        {**commands.environment(), "TILELANG_CACHE_DIR": str(fill(cache, one_of_each()))},
        tmp_path,
    )
    assert printed.count("Example: tlpool cache") == 5 and "Added 2 kernels" in printed


def test_prune_removes_nothing_if_a_jobs_kernels_are_not_known(cache, monkeypatch):
    found = [
        check.Checked("good", "H100", key("a"), Finding("hit")),
        check.Checked("bad", "H100", None, Finding("failed", ("NameError",))),
    ]
    monkeypatch.setattr(check, "check", lambda *_: found)
    before = tree(fill(cache, [kernel("a"), kernel("b")]))
    assert "NameError" in run(cache, "prune", "--not-in", caches.RECORDING, status=1)
    assert tree(cache) == before
