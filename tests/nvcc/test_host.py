"""The host stubs of a sweep are compiled once, and each library still checks its own sizes."""

import re
from pathlib import Path

import pytest

import tlpool
from tests.support import stock
from tlpool.nvcc import host
from tlpool.nvcc.host import HostBuild


def generalized(stub):
    text, constants = HostBuild("g++", (), stub, b"").generalized()
    return text.partition("\n")[2], constants


def test_only_ints_that_are_plainly_values_go_into_the_table():
    lifted = 'if (n == 64) f((long long)(64), (int64_t)7); s = "a";'
    kept = 'char b[512]; f("\\" == 5)", p == 0, x == 1.5, y == 4294967296); // == 3)\n#if (A == 2)'
    text, constants = generalized(lifted + kept)
    table = "tlpool_constants"
    assert text == f'if (n == {table}[0]) f((long long)({table}[1]), (int64_t){table}[2]); s = "a";{kept}'
    assert constants == [64, 64, 7]


@pytest.mark.slow
def test_libraries_that_share_an_object_file_check_their_own_sizes(tmp_path):
    sizes = (64, 96, 4096)
    with tlpool.Pool("H100", tmp_path, workers=1) as pool:
        report = pool.warm(tlpool.Job(f"{stock.KERNELS}/forms.py:program", (n,)) for n in sizes)
    libraries = [str(result.artifacts[0].path / "executable.so") for result in report.results]
    said = stock.python(f"""
        import tilelang, torch, tvm_ffi
        for library in {libraries}:
            try:
                tvm_ffi.load_module(library).main(torch.empty(5), torch.empty(5))
            except RuntimeError as error:
                print(error)
    """)
    assert [set(re.findall(r"(?:expected|got): (\d+)", line)) for line in said.splitlines()] == [
        {"5", str(n)} for n in sizes
    ]
    assert all(b"tlpool_constants" in Path(library).read_bytes() for library in libraries)


def test_a_blank_library_takes_its_data_only_where_it_is_blank():
    blank = b"code" + host._BLANKS + bytes(40) + b"more code"
    data = host.table_of([7, 1 << 29]) + b"module"
    assert host.filled_in(blank, data) == b"code" + host._BLANKS + data + b"\0\0more code"
    for wrong in (blank.replace(bytes(10), bytes(9)), blank + host._BLANKS, b"code"):
        with pytest.raises(ValueError):
            host.filled_in(wrong, data)
