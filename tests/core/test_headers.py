"""Finding the user's headers, with no compiler."""

import json
import zlib

import msgspec
import pytest

from tests.support.caches import RECORDED
from tlpool.core import build_context, headers
from tlpool.core.build_context import BuildContext
from tlpool.core.header_copies import HeaderCopies

FILES = {
    "a.h": '#pragma once\n# include "sub/b.h"\n#include <cuda.h>',
    "sub/b.h": '#include "../a.h"\n#define NEXT <c.h>\n#include NEXT',
    "inc/c.h": "",
    "my dir/d.h": "",
}


@pytest.fixture
def found(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def find(flags=None, env=None, prelude="", **changes):
        tir = zlib.compress(json.dumps({"nodes": [prelude]}).replace("/", "\\/").encode())
        request = msgspec.structs.replace(RECORDED[0], compile_flags=flags, tir=tir, **changes)
        return set(headers.digests(request, env or {}, str(tmp_path)))

    return find


@pytest.mark.parametrize(
    "flags",
    [
        ["-include", "a.h", "-Iinc"],
        "--pre-include=a.h --include-path inc",
        ["-Xcompiler", "-include,a.h", "-isystem", "other,inc"],
        ["-I=inc", "-DFIRST='\"a.h\"'"],
    ],
)
def test_includes_are_followed_from_any_spelling_of_the_flags(found, flags):
    assert found(flags) == {"a.h", "sub/b.h", "inc/c.h"}


def test_the_tir_the_pass_configs_and_nvccs_variables_name_headers_too(found, tmp_path):
    assert found(prelude=f'#include "{tmp_path}/inc/c.h"\n') == {f"{tmp_path}/inc/c.h"}
    assert found(pass_configs={"tl.device_compile_flags": ["-include 'my dir/d.h'"]}) == {"my dir/d.h"}
    assert found(env={"NVCC_PREPEND_FLAGS": "-Iinc"}, prelude="#include <c.h>") == {"inc/c.h"}
    assert found(["-O3", "-Iinc", "-include", "absent.h"]) == set()


def test_a_carried_header_stands_in_only_for_one_that_is_missing(found, tmp_path):
    def digests(carried):
        request = msgspec.structs.replace(RECORDED[0], compile_flags=["-Iold", "-Iinc", "-include", "c.h"])
        files = {f"{tmp_path}/{name}": b"carried" for name in carried}
        return headers.digests(request, {}, str(tmp_path), carried=files)

    todays = digests([])
    assert digests(["inc/c.h"]) == digests(["old/c.h"]) == todays  # edited, and moved
    assert digests(["old/c.h", "inc/c.h"]).keys() == {"old/c.h", "inc/c.h"}


def test_headers_past_the_limit_are_not_read(tmp_path):
    with (tmp_path / "big.h").open("wb") as file:
        file.truncate(headers.MAX_BYTES + 1)
    assert headers.contents({"big.h": ""}, str(tmp_path)) is None


def test_copies_stay_in_their_folder_and_each_spelling_of_a_flag_finds_them(tmp_path):
    copies = HeaderCopies(str(root := tmp_path / "scratch" / "copies"), "/absent/work")
    root.parent.mkdir()
    copies.write({"/absent/work/inc/c.h": b"", "../../../../a.h": b"", "/../../b.h": b""})
    assert {file.parent for file in tmp_path.rglob("*.h")} == {root, root / "absent/work/inc"}
    flags = "-I{inc} -isystem other,{inc} -include{a} -Xcompiler -include,{a} --pre-include={a} -DA=<{a}> -O3"
    moved = copies.flags(flags.format(inc="inc", a="/a.h").split())
    assert moved == flags.format(inc=root / "absent/work/inc", a=root / "a.h").split()


def test_only_paths_that_exist_are_anchored(found, tmp_path):
    flags = ["-Iinc", "-include", "a.h", "-include", "c.h", "-DX=a.h", "--include-path=/usr"]
    assert headers.anchored(flags, str(tmp_path)) == [
        f"-I{tmp_path}/inc",
        "-include",
        f"{tmp_path}/a.h",
        *flags[3:],
    ]


def test_a_stored_context_opens_and_one_that_does_not_equals_none():
    stored = (
        b'{"callbacks": {"f": "2"}, "headers": {"/a.h": "1"}, "nvcc": "13.0.88", '
        b'"variables": {"NVCC_APPEND_FLAGS": "-G"}, "version": 1}'
    )
    context = BuildContext({"/a.h": "1"}, {"f": "2"}, {"NVCC_APPEND_FLAGS": "-G"}, "13.0.88")
    assert (build_context.decode(stored), context.encode()) == (context, stored)
    for data in (stored[:-1], stored.replace(b'n": 1', b'n": 2'), b"[]"):
        assert BuildContext().differences(build_context.decode(data))
