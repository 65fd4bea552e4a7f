"""A bundle gives back what was packed, or is refused with the cache as it was."""

import hashlib
import os
import struct
import tempfile
import tracemalloc
import zlib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import caches
from tests.support.caches import binary, fill, kernel, note, one_of_each, run, tree, trial, tuned
from tlpool import SetupError
from tlpool.adapter import context, toolchain
from tlpool.cache import notes
from tlpool.cache.admin import bundle, packing, records
from tlpool.cache.store import Cache
from tlpool.core.messages import Entry

pytestmark = pytest.mark.usefixtures("no_waiting")

KEY = "f" * 64


@pytest.fixture
def packed(tmp_path):
    run(fill(tmp_path / "source", one_of_each()), "pack", tmp_path / "all.tlpack")
    return tmp_path / "all.tlpack"


def record(value, size=None):
    data = value if isinstance(value, bytes) else msgspec.msgpack.encode(value)
    stored = zlib.compress(data, 1)
    return struct.pack("<II", len(stored), len(data) if size is None else size) + stored


def member(entry, **changes):
    return record({"type": "member", "path": entry.path, "files": list(entry.files.items()), **changes})


SUMMARY = record({"type": "summary", "needs": []})


def forge(path, *records):
    """With a right checksum, and a good member before the records."""
    body = b"".join([b"tlpool bundle 1\n", member(binary("first", old=True)), *records])
    path.write_bytes(body + hashlib.sha256(body).digest())
    return path


STEMS = st.text("abcxyz019_", min_size=1, max_size=8)
EXTRAS = st.dictionaries(STEMS.map("x{}.bin".format), st.binary(max_size=300), max_size=4)


@settings(max_examples=15)
@given(
    st.dictionaries(
        STEMS,
        st.tuples(EXTRAS, st.sets(st.sampled_from([binary, tuned, note, trial]))),
        min_size=1,
        max_size=4,
    )
)
def test_any_cache_comes_back_byte_for_byte(contents):
    with tempfile.TemporaryDirectory() as scratch:
        source, target, file = (Path(scratch, name) for name in ("source", "target", "bundle"))
        for name, (extras, makers) in contents.items():
            files = {**kernel(name).files, **extras}
            del files["manifest.json"]
            fill(source, [kernel(name, files=files), *(make(name) for make in makers)])
        run(source, "pack", file)
        run(target, "unpack", file)
        assert tree(target) == tree(source)
        run(target, "pack", file.with_name("again"))
        assert file.with_name("again").read_bytes() == file.read_bytes()


def test_a_cut_or_a_flipped_bit_at_any_byte_is_refused(tmp_path, cache):
    file = tmp_path / "bundle"
    run(fill(tmp_path / "source", [kernel("a")]), "pack", file)
    whole = file.read_bytes()
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
        for broken in (whole[:at], flipped):
            file.write_bytes(broken)
            with pytest.raises(SetupError, match="cut short or damaged" if at >= 16 else "bundle"):
                packing.unpack(Cache([cache]), file, context.counterpart)
    assert not cache.exists()


@settings(max_examples=100)
@given(st.data())
def test_any_change_under_a_right_checksum_is_refused_or_gives_whole_entries(data):
    members = [member(entry) for entry in sorted(one_of_each(), key=lambda entry: entry.path)[1:]]
    pick = data.draw(st.integers(0, len(members) - 1))
    inflate = data.draw(st.booleans())
    raw = bytearray(zlib.decompress(members[pick][8:]) if inflate else members[pick])
    raw[data.draw(st.integers(0, min(len(raw), 600) - 1))] ^= data.draw(st.integers(1, 255))
    members[pick] = record(bytes(raw)) if inflate else bytes(raw)
    with tempfile.TemporaryDirectory() as scratch:
        file, cache = forge(Path(scratch, "bundle"), *members, SUMMARY), Path(scratch, "cache")
        try:
            assert not packing.unpack(Cache([cache]), file, context.counterpart).left_out
        except SetupError:
            assert os.listdir(scratch) == ["bundle"]
        else:
            assert "all whole" in run(cache, "verify")
            assert sorted(os.listdir(scratch)) == ["bundle", "cache"]


GOOD = kernel("a")
ESCAPING_NOTE = Entry(
    note("a").path,
    {name: data.replace(b"0.1.16/linux", b"../../../../") for name, data in note("a").files.items()},
)
REFUSED = {
    **{
        f"the path {path!r}": ([member(GOOD, path=path)], "not a place in a cache")
        for path in (
            f"../{caches.NEW}/kernels/{KEY}",
            f"/{GOOD.path}",
            f"0.1.16/../kernels/{KEY}",
            f"{caches.NEW}/kernels/..",
            f"{GOOD.path}/../../../../../out",
            f"{GOOD.path}\n",
            f"tlpool/damaged/{KEY}.0",
            "py-cache/module.py",
        )
    },
    **{
        f"the file {name!r}": ([member(Entry(GOOD.path, {**GOOD.files, name: b"x"}))], "plain file name")
        for name in ("../out", "/out", "..", "", "a\0b", "a/b", "x" * 300)
    },
    "a link": ([member(GOOD, link="/")], "unknown field"),
    "a file that is a link": ([member(GOOD, files=[("executable.so", {"link": "/"})])], "understood"),
    "a member twice": ([member(GOOD), member(GOOD)], "twice"),
    "a member twice, apart": ([member(GOOD), member(trial("a")), member(GOOD)], "twice"),
    "a file twice": ([member(GOOD, files=[*GOOD.files.items(), ("params.json", b"{}")])], "twice"),
    "too many files": ([member(GOOD, files=[(f"f{n}", b"") for n in range(65)])], "length <= 64"),
    "a damaged entry": ([member(Entry(GOOD.path, {**GOOD.files, "executable.so": b"x"}))], "recorded size"),
    "a deep manifest": ([member(Entry(GOOD.path, {"manifest.json": b"[" * 10**5}))], "understood"),
    "a misnamed lone file": ([member(binary("z", old=True), files=[("x", b"x")])], "not one file"),
    "a note that points outside": ([member(ESCAPING_NOTE)], "cannot be understood"),
    "a note under another key": (
        [member(note("a"), files=[(caches.key("a"), *note("b").files.values())])],
        "another entry",
    ),
    "a stated size past the limit": ([record(b"x", size=(256 << 20) + 1)], "limit of 256 MiB"),
    "a size that is understated": ([record(bytes(1 << 20), size=9000)], "size that it states"),
    "a size that is overstated": ([record(b"x", size=9000)], "size that it states"),
    "a bomb of many members": ([record(b"x", size=200 << 20)] * 2, "100 times its size"),
    "a summary too early": ([SUMMARY], "understood"),
}


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[:48])
def test_a_bad_member_is_refused_and_the_cache_is_unchanged(tmp_path, cache, case):
    records, words = REFUSED[case]
    fill(cache, [kernel("there")])
    file = forge(tmp_path / "bad", *records, SUMMARY)
    before = tree(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(SetupError, match=words):
        run(cache, "unpack", file)
    assert (tree(tmp_path), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize(
    ("limit", "value", "words"), [("MAX_MEMBERS", 3, "limit of 3 members"), ("MAX_BYTES", 3000, "GiB")]
)
def test_pack_and_unpack_keep_the_same_limits(packed, cache, monkeypatch, limit, value, words):
    before = tree(packed.parent)
    monkeypatch.setattr(bundle if hasattr(bundle, limit) else records, limit, value)
    for root, command in ((cache, "unpack"), (packed.parent / "source", "pack")):
        with pytest.raises(SetupError, match=words):
            run(root, command, packed)
    assert tree(packed.parent) == before


def test_a_file_past_the_limit_is_refused_unread(packed, cache):
    os.truncate(packed, 65 << 30)  # sparse
    with pytest.raises(SetupError, match="limit of 64 GiB"):
        run(cache, "unpack", packed)


def test_a_bundle_that_does_not_fit_is_refused(packed, cache, monkeypatch):
    monkeypatch.setattr(packing.shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=100))
    with pytest.raises(SetupError, match="are free"):
        run(cache, "unpack", packed)
    assert not cache.exists()


@pytest.mark.parametrize("kept", [0.5, 1])
def test_a_bundle_that_is_overwritten_in_mid_unpack_says_so_and_adds_only_whole_entries(
    packed, cache, monkeypatch, kept
):
    whole = packed.read_bytes()
    caches.backdate(packed, 1)
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="overwritten while it was read"):
        patch.setattr(
            packing, "_require_space", lambda *_: packed.write_bytes(whole[: int(len(whole) * kept)])
        )
        run(cache, "unpack", packed)
    run(cache, "verify")
    packed.write_bytes(whole)
    run(cache, "unpack", packed)
    assert tree(cache) == tree(packed.parent / "source")


def test_memory_follows_a_member_and_not_the_bundle(tmp_path, cache):
    files = {**GOOD.files, "big.bin": bytes(1 << 18)}
    del files["manifest.json"]
    source = fill(tmp_path / "source", (kernel(str(n), files=files) for n in range(60)))
    bomb = forge(tmp_path / "bomb", record(bytes(30 << 20), size=1 << 18), SUMMARY)
    run(fill(tmp_path / "small", [GOOD]), "pack", tmp_path / "bundle")  # the imports
    tracemalloc.start()
    try:
        run(source, "pack", tmp_path / "bundle")
        packing.unpack(Cache([cache]), tmp_path / "bundle", context.counterpart)
        with pytest.raises(SetupError, match="size that it states"):
            packing.unpack(Cache([cache]), bomb, context.counterpart)
        assert tracemalloc.get_traced_memory()[1] < 6 << 20  # of 15 MiB
    finally:
        tracemalloc.stop()
    assert tree(cache) == tree(source)


def test_unpack_keeps_what_is_whole_and_replaces_what_is_damaged(packed, tmp_path, cache):
    rival = Entry(GOOD.path, kernel("rival").files)
    fill(cache, [rival, kernel("b", old=True), note("a", aliases=["mine"])])
    later = fill(tmp_path / "later", [tuned("a")])
    (cache / kernel("b", old=True).path / "executable.so").write_bytes(b"cut")
    before = tree(cache)
    assert "Would add 1 kernel" in run(f"{cache}:{later}", "unpack", packed, "--dry-run")
    assert tree(cache) == before
    assert "already had 1 kernel, 1 tuning result, 1 note" in run(f"{cache}:{later}", "unpack", packed)
    assert (cache / GOOD.path / "executable.so").read_bytes() == rival.files["executable.so"]
    assert notes.read(Cache([cache]), caches.key("a")).request.aliases
    assert not (cache / tuned("a").path).exists()
    assert "all whole" in run(cache, "verify") and "1 entry set aside" in run(cache, "ls")


def test_pack_takes_the_first_whole_copy_and_names_what_it_leaves_out(tmp_path, cache):
    rivals = [Entry(kernel(name).path, kernel("rival").files) for name in "ab"]
    first = fill(tmp_path / "first", [kernel("a"), kernel("b"), kernel("c"), note("unbuilt")])
    later = fill(tmp_path / "later", rivals)
    for name in "bc":
        (first / kernel(name).path / "executable.so").unlink()
    (first / GOOD.path / "__pycache__").mkdir()
    (first / GOOD.path / ".kernel.1_2.tmp.cubin").write_bytes(b"half")
    printed = run(f"{first}:{later}", "pack", tmp_path / "bundle", status=1)
    assert "Packed 2 kernels into" in printed and f"{caches.key('c')}: executable.so is missing" in printed
    run(cache, "unpack", tmp_path / "bundle")
    assert tree(cache) == tree(fill(tmp_path / "expected", [GOOD, rivals[1]]))


def test_pack_of_sources_takes_their_kernels_and_tuning_results_only(tmp_path, cache):
    ours, also, absent = (request.key for request in caches.RECORDED)
    theirs = [kernel(ours), kernel(also), note(ours), trial(ours), tuned(ours), tuned(also, marked=True)]
    source = fill(tmp_path / "source", [*theirs, binary(ours), *one_of_each(), tuned("a", marked=True)])
    printed = run(source, "pack", tmp_path / "bundle", caches.RECORDING, status=1)
    assert f"{absent[:12]} for cpu is not in the cache" in printed and "NVIDIA H100 (tuned)" in printed
    run(cache, "unpack", tmp_path / "bundle")
    assert tree(cache) == tree(fill(tmp_path / "expected", theirs))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"tilelang": "0.1.16+cu128"}, "has TileLang 0.1.16+cu128"),
        ({"nvcc": "13.5.1"}, "has nvcc 13.5.1"),
        ({"nvcc": None, "tilelang": None}, "has no TileLang and no nvcc"),
        ({"machine": "aarch64"}, "has linux-aarch64"),
        ({"glibc": "2.9"}, "has glibc 2.9"),
    ],
)
def test_unpack_says_how_this_machine_differs(tmp_path, cache, monkeypatch, caplog, change, words):
    here = {"tilelang": "0.1.16", "nvcc": "13.0.88", "machine": "x86_64", "glibc": "2.36", **change}
    monkeypatch.setattr(toolchain, "describe", lambda: toolchain.Toolchain(**here))
    needs = "1 entry for sm_90a needs TileLang 0.1.16, nvcc 13.0.88, linux-x86_64, glibc 2.14 or later"
    assert needs in run(fill(tmp_path / "source", [GOOD]), "pack", tmp_path / "bundle")
    printed = run(cache, "unpack", tmp_path / "bundle")
    assert "Added 1 kernel" in printed
    assert (
        (needs in caplog.text and words in caplog.text) if words else (needs in printed and not caplog.text)
    )


def test_pack_overwrites_only_a_bundle(packed, tmp_path):
    source = tmp_path / "source"
    (tmp_path / "sweep").write_text("[[kernel]]")
    os.mkfifo(tmp_path / "pipe")
    for name in ("sweep", "pipe", "source"):
        with pytest.raises(SetupError, match="is not a bundle"):
            run(source, "pack", tmp_path / name)
    assert (tmp_path / "sweep").read_text() == "[[kernel]]"
    with pytest.raises(SetupError, match="named like a source"):
        run(source, "pack", tmp_path / "new.TOML")
    with pytest.raises(SetupError, match="folder exists"):
        run(source, "pack", tmp_path / "no" / "bundle")
    before = tree(tmp_path)
    with pytest.raises(SetupError, match="nothing to pack"):
        run(tmp_path, "pack", packed)
    run(source, "pack", packed)
    assert tree(tmp_path) == before


def test_unpack_names_what_is_no_bundle_of_its_format(tmp_path, cache):
    (tmp_path / "newer").write_bytes(b"tlpool bundle 2\n" + bytes(99))
    os.mkfifo(tmp_path / "pipe")
    for file, words in (
        (tmp_path / "newer", "format 2 needs another tlpool"),
        (caches.RECORDING, "not a bundle"),
        (tmp_path / "pipe", "plain file"),
        (tmp_path / "absent", "No such file"),
    ):
        with pytest.raises(SetupError, match=words):
            run(cache, "unpack", file)


def test_the_stored_sample_of_format_1_opens(cache):
    added = "2 kernels, 2 tuning results, 1 saved trial, 2 device binaries, 1 note"
    assert added in run(cache, "unpack", caches.SAMPLES / "v1.tlpack")
    assert f"{added}: all whole" in run(cache, "verify")
    assert tree(cache / GOOD.path).keys() == GOOD.files.keys()
    with bundle.reading(caches.SAMPLES / "v1.tlpack") as reader:
        assert reader.summary.needs[-1] == bundle.Needs("0.1.16", "linux-x86_64", {}, (2, 14), ("sm_90a",), 1)


def test_the_stored_sample_of_notes_v1_opens():
    (stored,) = notes.read_all(Cache([caches.SAMPLES]))
    assert (stored.version, stored.gpu, stored.usage.registers, stored.usage.threads) == (1, "H100", 8, 32)
    assert stored.request == caches.RECORDED[0]
