"""An object's format and name, and the runtimes that it needs."""

import contextlib
import hashlib
import subprocess
import tracemalloc
import zlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import caches
from tlpool.cache import entries, inspection, notes
from tlpool.cache.admin import records
from tlpool.cache.remote import names, objects, runtimes
from tlpool.cache.remote.objects import ObjectDamaged, ObjectRefused, ObjectUnsigned, Packed
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Entry

PACKED = Packed(caches.kernel("a"), notes.decode(*caches.note("a").files.values()))
NAME = names.ObjectName(PACKED.entry.path, "plain", "glibc2.28-glibcxx3.4.25-cxxabi1.3.11")
SIGNED = objects.encode(NAME, PACKED, b"key")
BODY = zlib.decompress(SIGNED[88:])
EDITS = st.lists(
    st.tuples(st.integers(0, 1 << 16), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=4
)


def edited(data, edits):
    for at, gone, new in edits:
        at %= len(data)
        data = data[:at] + new + data[at + gone :]
    return data


def sealed(body, size=None, stored=None):
    """As one who may write to the remote can: any record, under a right checksum."""
    stored = stored or zlib.compress(body)
    rest = bytes(32) + records.SIZES.pack(len(stored), len(body) if size is None else size) + stored
    return b"tlpool object 1\n" + hashlib.sha256(rest).digest() + rest


def test_only_the_key_that_signed_an_object_accepts_it_and_no_key_accepts_any():
    assert objects.decode(NAME, SIGNED, b"key") == objects.decode(NAME, SIGNED, b"") == PACKED
    with pytest.raises(ObjectRefused, match="not with this TLPOOL_REMOTE_KEY"):
        objects.decode(NAME, SIGNED, b"other")
    with pytest.raises(ObjectUnsigned):
        objects.decode(NAME, objects.encode(NAME, PACKED, b""), b"key")


@pytest.mark.parametrize(
    "other", [{"path": caches.kernel("b").path}, {"variant": "0" * 32}, {"runtime": "x"}]
)
def test_a_signed_object_is_refused_under_another_name(other):
    with pytest.raises(ObjectDamaged, match="another name"):
        objects.decode(NAME._replace(**other), SIGNED, b"key")


def test_every_cut_and_every_flipped_byte_but_the_version_is_damage():
    for at in set(range(len(SIGNED))) - {SIGNED.index(b"1\n")}:
        for data in (SIGNED[:at], SIGNED[:at] + bytes([SIGNED[at] ^ 4]) + SIGNED[at + 1 :]):
            with pytest.raises(ObjectDamaged):
                objects.decode(NAME, data, b"key")


@settings(max_examples=400)
@given(EDITS, st.booleans())
def test_a_mutated_record_is_refused_or_is_a_whole_entry(edits, in_stream):
    data = (
        sealed(BODY, stored=edited(zlib.compress(BODY), edits)) if in_stream else sealed(edited(BODY, edits))
    )
    with contextlib.suppress(ObjectDamaged):
        entry = objects.decode(NAME, data, b"").entry
        assert (entry.path, entries.damage(entry)) == (NAME.path, None)


@pytest.mark.parametrize("stated", [100, objects.MAX_BYTES + 1])
def test_a_bomb_is_refused_and_not_inflated(stated):
    data = sealed(b"", stated, zlib.compress(bytes(objects.MAX_BYTES + 1), 1))
    tracemalloc.start()
    with pytest.raises(ObjectDamaged, match=r"size that it states|limit of 64 MiB"):
        objects.decode(NAME, data, b"")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize(
    ("files", "note", "why"),
    [
        ({"../x": b"x"}, None, "plain file name"),
        ({"executable.so": b"other"}, None, "does not match"),
        ({"tlpool-context.json": BuildContext({"a.h": "1"}).encode()}, None, "another context"),
        ({}, caches.note("b").files[caches.key("b")], "note"),
    ],
)
def test_what_a_checksum_cannot_tell_is_checked_too(files, note, why):
    member = records.Member.of(Entry(NAME.path, PACKED.entry.files | files))
    body = msgspec.msgpack.encode({"name": str(NAME), "entry": member, "note": note})
    with pytest.raises(ObjectDamaged, match=why):
        objects.decode(NAME, sealed(body), b"")


def test_a_name_covers_each_part_of_the_build_context():
    contexts = [
        BuildContext(),
        *(
            BuildContext(**{part: {"x": text}})
            for part in ("headers", "callbacks", "variables")
            for text in "12"
        ),
    ]
    variants = [names.variant_of(inspection.with_context(caches.kernel("a"), each)) for each in contexts]
    assert variants == [*map(names.variant_for, contexts)] and len({*variants}) == len(contexts)
    # This release's key lacks nvcc.
    assert names.variant_of(caches.kernel("a", old=True)) == names.variant_for(BuildContext(nvcc="13.0.88"))


def needing(*versions):
    return Entry("", {"a.so": "\0".join(["", *versions, ""]).encode()})


def machine(glibc, glibcxx, cxxabi):
    families = (("GLIBC_2.", glibc), ("GLIBCXX_3.4.", glibcxx), ("CXXABI_1.3.", cxxabi))
    return frozenset(f"{start}{number}" for start, newest in families for number in range(newest + 1))


@pytest.mark.parametrize(
    ("needs", "users"),
    [
        (["GLIBC_2.14"], "20.04 22.04 24.04"),
        (["GLIBC_2.34", "GLIBCXX_3.4.21"], "22.04 24.04"),
        (["GLIBC_2.14", "GLIBCXX_3.4.32"], "24.04"),
        (["CXXABI_1.3.15"], "24.04"),
    ],
)
def test_machines_find_what_loads_on_them_and_nothing_else(needs, users, monkeypatch):
    ubuntu = {"20.04": machine(31, 28, 12), "22.04": machine(35, 30, 13), "24.04": machine(39, 33, 15)}
    entry = needing(*needs)
    for builder in users.split():
        monkeypatch.setattr(runtimes, "provided", lambda: ubuntu[builder])  # noqa: B023
        name = runtimes.name_for(entry)
        for user, has in ubuntu.items():
            monkeypatch.setattr(runtimes, "provided", lambda: has)  # noqa: B023
            assert (name in runtimes.names_here()) == (not runtimes.lacking(entry)) == (user in users)


def test_a_library_between_two_levels_is_found_by_its_builders_kind(monkeypatch):
    monkeypatch.setattr(runtimes, "provided", lambda: machine(31, 28, 12))
    assert (
        runtimes.name_for(needing("GLIBC_2.29"))
        == runtimes.names_here()[-1]
        == "glibc2.31-glibcxx3.4.28-cxxabi1.3.12"
    )


def test_the_needs_of_a_real_library_are_those_that_its_linker_noted(tmp_path):
    from elftools.elf.elffile import ELFFile

    (tmp_path / "a.cc").write_text(
        "#include <new>\n#include <cstdlib>\nint* f(int n) { if (!n) abort(); return new int[n]; }"
    )
    subprocess.run(["g++", "-shared", "-fPIC", "a.cc", "-o", "a.so"], cwd=tmp_path, check=True)
    with (tmp_path / "a.so").open("rb") as file:
        table = ELFFile(file).get_section_by_name(".gnu.version_r")
        noted = {each.name for _, versions in table.iter_versions() for each in versions}
    entry = Entry("", {"a.so": (tmp_path / "a.so").read_bytes()})
    assert inspection.symbol_versions(entry) == noted and any("CXX" in name for name in noted)
    assert runtimes.lacking(entry) == []
    assert runtimes.lacking(needing("GLIBCXX_3.4.999", "GLIBC_ABI_NEW")) == [
        "GLIBCXX_3.4.999",
        "GLIBC_ABI_NEW",
    ]
