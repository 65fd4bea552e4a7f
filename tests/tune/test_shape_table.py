"""The table from shape to config that `--table` writes."""

import runpy
from types import SimpleNamespace

import numpy
import pytest

from tlpool import Job, SetupError, Status, Tensor, Tuned
from tlpool.jobs import DType
from tlpool.reports import shape_table


def tuned(job, config, gpu="H100"):
    return Tuned(job=job, gpu=gpu, status=Status.BUILT, config=config, latency_ms=config and 1.0)


def lookup_of(folder, *results):
    shape_table.write(results, folder / "table.py")
    assert "import tlpool" not in (folder / "table.py").read_text()
    return runpy.run_path(folder / "table.py")["lookup"]


def test_an_untuned_shape_gets_the_nearest_by_ratio_among_those_like_it(tmp_path):
    def gemm(m, dtype="float16"):
        return Job("lib/k.py:gemm", (4096,), {"M": m, "dtype": DType(dtype)})

    lookup = lookup_of(
        tmp_path,
        tuned(gemm(16), {"bm": 16}),
        tuned(gemm(1024), {"bm": 128}),
        tuned(gemm(200), None),
        tuned(gemm(200, "int8"), {"bm": 64, "name": "\"'\n\u00e9", "warps": (2, 2)}),
    )
    assert [lookup("gemm", 4096, M=m, dtype="float16")["bm"] for m in (0, 16, 100, 200, 10**6)] == [
        16,
        16,
        16,
        128,
        128,
    ]
    assert lookup("gemm", M=1, dtype="int8") == {"bm": 64, "name": "\"'\n\u00e9", "warps": (2, 2)}
    for name, keywords in [
        ("gemm", {"dtype": "float32"}),
        ("gemm", {"m": 1}),
        ("gemm", {"gpu": "A100"}),
        ("f", {}),
    ]:
        with pytest.raises(LookupError):
            lookup(name, **keywords)


def test_tensors_factories_and_gpu_types_tell_calls_apart(tmp_path):
    def norm(width, rows):
        return Job(Job("k:make", (width,)), (Tensor((rows, width), "float16"),))

    results = [tuned(norm(width, rows), {"n": width + rows}) for width in (64, 4096) for rows in (1, 512)]
    lookup = lookup_of(tmp_path, *results, tuned(norm(64, 1), {"n": 0}, "A100"))
    assert lookup("make", 4096, SimpleNamespace(shape=(300, 4096), dtype="torch.float16"), gpu="H100") == {
        "n": 4608
    }
    with pytest.raises(LookupError, match="tuned for A100, H100"):
        lookup("make", 64)


def test_kernels_of_one_name_in_two_files_are_kept_apart(tmp_path):
    results = (tuned(Job(name, (8,)), {"of": name}) for name in ("fwd.py:main", "bwd.py:main", "k.py:f"))
    lookup = lookup_of(tmp_path, *results)
    assert (lookup("bwd.py:main", 8), lookup("f", 8)) == ({"of": "bwd.py:main"}, {"of": "k.py:f"})
    with pytest.raises(LookupError):
        lookup("main", 8)


def test_a_numpy_integer_is_a_size(tmp_path):
    lookup = lookup_of(tmp_path, *(tuned(Job("k:f", (m,)), {"bm": m}) for m in (16, 1024)))
    assert lookup("f", numpy.int64(900)) == {"bm": 1024}


def test_only_a_table_is_overwritten_and_only_by_winners(tmp_path):
    lookup_of(tmp_path, tuned(Job("k:f"), {"n": 1}))
    shape_table.check_destination(tmp_path / "table.py")
    assert lookup_of(tmp_path, tuned(Job("k:f"), None))("f") == {"n": 1}
    (tmp_path / "kernels.py").write_text("import tilelang")
    for name, words in [
        ("kernels.py", "not a table"),
        ("t.json", "end in .py"),
        ("no/t.py", "cannot be written"),
    ]:
        with pytest.raises(SetupError, match=words):
            shape_table.check_destination(tmp_path / name)
