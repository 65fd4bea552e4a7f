"""Each place where a kernel can state a layout of its own."""

import tilelang
import tilelang.language as T

ROWS, COLUMNS = 32, 64


def by_rows(i, j):
    return i * 4 + j // 16, j % 16


def replicated(i, replica):
    return i * 4 + replica


@tilelang.jit
def transposing(kind):
    _j = T.dynamic("_j")  # as TileLang names a layout's second index

    @T.prim_func
    def main(x: T.Tensor((_j, COLUMNS), "float16"), y: T.Tensor((COLUMNS, ROWS), "float16")):
        with T.Kernel(1, threads=128):
            staged = T.alloc_shared((ROWS, COLUMNS), "float16")
            held = T.alloc_fragment((ROWS, COLUMNS), "float16")
            scale = T.alloc_fragment((ROWS,), "float16")
            rows = T.Fragment((ROWS, COLUMNS), forward_fn=by_rows)
            if kind == "swizzled":
                T.annotate_layout({staged: tilelang.layout.make_swizzled_layout(staged)})
            elif kind == "shared":
                T.annotate_layout({staged: T.Layout((ROWS, COLUMNS), lambda i, j: [j, i])})
            elif kind == "fragment":
                each = T.Fragment((ROWS,), forward_thread_fn=replicated, replicate=4)
                T.annotate_layout({held: rows, scale: each})
            T.fill(scale, 2)
            T.copy(x[0, 0], held, loop_layout=rows if kind == "copy" else None)
            for i, j in T.Parallel(ROWS, COLUMNS, loop_layout=rows if kind == "loop" else None):
                staged[i, j] = held[i, j] * scale[i]
            for _i, j in T.Parallel(COLUMNS, ROWS):
                y[_i, j] = staged[j, _i]

    return main


def compile_all():
    return [transposing(kind) for kind in ("swizzled", "shared", "fragment", "copy", "loop")]
