import pytest

from tests.support import stock

pytestmark = pytest.mark.slow


def test_a_rewrite_is_reused_only_while_its_source_and_names_are_alike(tmp_path):
    (tmp_path / "k.py").write_text(
        """
import tilelang.language as T

def make(launch, n):
    def fill(x: T.Tensor((n,), "float32")):
        with launch(1):
            x[0] = 1
    return fill

def eager(x, scale, n=1):
    x: T.Tensor((n,), "float32")
    scale: T.float32
    with Launch(1):
        x[0] = scale

Launch = T.Kernel
"""
    )
    stock.python(
        """
        import copy, importlib, linecache, pathlib, sys
        from tilelang.language.eager import ast, builder
        import tilelang.language as T
        from tlpool.adapter.speedups import ast_cache
        sys.dont_write_bytecode = True
        import k

        stock_mutate = builder.mutate
        ast_cache.install(pathlib.Path("shelf"))
        stock_visit, visits = ast.DSLMutator.visit_FunctionDef, []
        ast.DSLMutator.visit_FunctionDef = lambda *args: visits.append(1) or stock_visit(*args)

        def is_reused(function):
            visits.clear()
            ours = builder.mutate(function)
            assert not visits  # nothing is rewritten until it is run
            code, reused, theirs = ours.gen.__code__, not visits, stock_mutate(function)
            assert code == theirs.gen.__code__
            assert (ours.source, ours.extra_type_hints) == (theirs.source, theirs.extra_type_hints)
            return reused

        assert not is_reused(k.make(T.Kernel, 1))
        assert is_reused(k.make(T.Kernel, 2))
        assert "(3,)" in T.prim_func(k.make(T.Kernel, 3)).script()
        assert not is_reused(k.make(lambda *args: T.Kernel(*args), 2))
        assert not is_reused(k.eager) and is_reused(k.eager)
        decorated, expected = builder.mutate(k.eager), stock_mutate(k.eager)
        k.Launch = None
        pathlib.Path("k.py").write_text(pathlib.Path("k.py").read_text().replace("= scale", "= -scale"))
        assert copy.deepcopy(decorated).source == expected.source
        assert decorated.gen.__code__ == expected.gen.__code__ and len(decorated.extra_type_hints) == 2
        pathlib.Path("k.py").write_text(pathlib.Path("k.py").read_text().replace("] = 1", "] = 22"))
        linecache.clearcache()
        assert "22" in T.prim_func(importlib.reload(k).make(lambda *args: T.Kernel(*args), 2)).script()
        """,
        cwd=tmp_path,
    )
