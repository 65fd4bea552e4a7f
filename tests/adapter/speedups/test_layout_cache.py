import textwrap

import pytest

from tests.support import commands, stock

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", commands.tested_releases())
def test_remembered_layouts_give_the_same_source_and_the_same_errors(tmp_path, version):
    (tmp_path / "check.py").write_text(  # TileLang reads a kernel's source
        textwrap.dedent(f"""
        import ctypes, pathlib, runpy
        import tilelang, tilelang.language as T
        from tlpool.adapter.speedups import layout_cache, native

        kernels = runpy.run_path({str(stock.KERNELS.parents[1] / "configs" / "kernels.py")!r})

        Lengths, Rows = T.Tensor((4,), "int32"), T.Tensor((4, 32), "float32")

        @T.prim_func
        def two_buffers_of_one_shape(m: Lengths, n: Lengths, a: Rows, b: Rows):
            with T.Kernel(4, threads=128) as block:
                for i in T.Parallel(m[block]):
                    a[block, i] = 1.0
                for i in T.Parallel(n[block]):
                    b[block, i] = 2.0

        def outcomes():
            with tilelang.tvm.target.Target({{"kind": "cuda", "arch": "sm_80"}}) as target:
                function = kernels["rms_norm"].get_tir(T.dynamic("m"), 512, 2)
                both = function, two_buffers_of_one_shape
                found = [tilelang.lower(each, target).kernel_source for each in both]
            for rows in (8, 8, 16, 32, T.dynamic("n"), T.dynamic("m")):
                for thread in (lambda i, j: i * 4 + j, lambda i, j: j * 16 + i, lambda i, j: i + j):
                    layout = T.Fragment((rows, 4), None, thread, forward_index_fn=lambda i, j: i * 0)
                    try:
                        found.append(repr(layout.inverse()))
                    except Exception as error:
                        found.append(str(error))
            return found

        expected = outcomes()
        with native.installed_after(pathlib.Path.cwd(), {{"layout_cache"}}):
            pass
        spared = ctypes.c_long.in_dll(layout_cache._library, "remembered_layouts")
        assert layout_cache._check()(T.Fragment((8, 4), lambda i, j: ((i * 4 + j) ^ 3, i // 2)))
        layout_cache.start()
        for ours, theirs in zip(outcomes(), expected, strict=True):
            assert ours == theirs, (ours, theirs)
        assert spared.value > 50, spared.value
        assert len(set(expected)) > 8 and "Layout" in expected[2], expected[2:]
        """)
    )
    stock.python("import check", commands.environment(version), tmp_path)
