"""The kernels whose spaces are measured, with their references."""

import tilelang
import tilelang.language as T
import torch

HALF = "float16"


@tilelang.jit(out_idx=[-1])
def gemm(N, K, bm=128, bn=128, bk=64, stages=3, threads=128, swizzle=0, staged_output=False):
    """A linear layer as a server runs it: the weight's shape is fixed, and the number of tokens is not."""
    M = T.dynamic("M")

    @T.prim_func
    def main(X: T.Tensor((M, K), HALF), W: T.Tensor((N, K), HALF), Y: T.Tensor((M, N), HALF)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            x = T.alloc_shared((bm, bk), HALF)
            w = T.alloc_shared((bn, bk), HALF)
            total = T.alloc_fragment((bm, bn), "float32")
            T.use_swizzle(panel_size=swizzle, enable=bool(swizzle))
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(X[row * bm, k * bk], x)
                T.copy(W[col * bn, k * bk], w)
                T.gemm(x, w, total, transpose_B=True)
            if staged_output:
                y = T.alloc_shared((bm, bn), HALF)
                T.copy(total, y)
                T.copy(y, Y[row * bm, col * bn])
            else:
                T.copy(total, Y[row * bm, col * bn])

    return main


def gemm_reference(x, w):
    return (x.float() @ w.float().T).half()  # in half precision, cuBLAS may round its partial sums


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention(
    batch,
    heads,
    length,
    dim,
    bm=64,
    bn=64,
    stages=1,
    threads=128,
    q_in_registers=False,
    staged_weights=False,
    staged_output=False,
):
    shape = (batch, heads, length, dim)
    scale = dim**-0.5 * 1.44269504  # log2(e), since the kernel uses exp2
    by_rows = T.GemmWarpPolicy.FullRow
    alloc_q = T.alloc_fragment if q_in_registers else T.alloc_shared
    alloc_weights = T.alloc_shared if staged_weights else T.alloc_fragment

    @T.prim_func
    def main(
        Q: T.Tensor(shape, HALF), K: T.Tensor(shape, HALF), V: T.Tensor(shape, HALF), Y: T.Tensor(shape, HALF)
    ):
        with T.Kernel(T.ceildiv(length, bm), heads, batch, threads=threads) as (block, h, b):
            q, weights = alloc_q((bm, dim), HALF), alloc_weights((bm, bn), HALF)
            k = T.alloc_shared((bn, dim), HALF)
            v = T.alloc_shared((bn, dim), HALF)
            scores = T.alloc_fragment((bm, bn), "float32")
            out = T.alloc_fragment((bm, dim), "float32")
            peak = T.alloc_fragment((bm,), "float32")
            decay = T.alloc_fragment((bm,), "float32")
            part = T.alloc_fragment((bm,), "float32")
            total = T.alloc_fragment((bm,), "float32")

            T.copy(Q[b, h, block * bm : (block + 1) * bm, :], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv(length, bn), num_stages=stages):
                T.copy(K[b, h, step * bn : (step + 1) * bn, :], k)
                T.gemm(q, k, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(bm):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                for i, j in T.Parallel(bm, bn):
                    scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(bm):
                    total[i] = total[i] * decay[i] + part[i]
                for i, j in T.Parallel(bm, dim):
                    out[i, j] *= decay[i]
                T.copy(scores, weights)
                T.copy(V[b, h, step * bn : (step + 1) * bn, :], v)
                T.gemm(weights, v, out, policy=by_rows)
            for i, j in T.Parallel(bm, dim):
                out[i, j] /= total[i]
            if staged_output:
                y = T.alloc_shared((bm, dim), HALF)
                T.copy(out, y)
                T.copy(y, Y[b, h, block * bm : (block + 1) * bm, :])
            else:
                T.copy(out, Y[b, h, block * bm : (block + 1) * bm, :])

    return main


def attention_reference(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


@tilelang.jit(out_idx=[-1], pass_configs={"tl.disable_warp_specialized": True})
def row_norms(M, N, rows=1, chunk=1024, stages=0, threads=128, reduce_each_step=False):
    """With no stages, it reads straight from global memory."""

    @T.prim_func
    def main(X: T.Tensor((M, N), HALF), Y: T.Tensor((M,), "float32")):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as block:
            x = T.alloc_shared((rows, chunk), HALF) if stages else T.alloc_fragment((rows, chunk), HALF)
            squares = T.alloc_fragment((rows, chunk), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.clear(total if reduce_each_step else squares)
            for step in T.Pipelined(T.ceildiv(N, chunk), num_stages=stages):
                T.copy(X[block * rows, step * chunk], x)
                for i, j in T.Parallel(rows, chunk):
                    value = T.cast(x[i, j], "float32")
                    squares[i, j] = value * value if reduce_each_step else squares[i, j] + value * value
                if reduce_each_step:
                    T.reduce_sum(squares, total, dim=1, clear=False)
            if not reduce_each_step:
                T.reduce_sum(squares, total, dim=1)
            for i in T.Parallel(rows):
                Y[block * rows + i] = T.sqrt(total[i])

    return main


def row_norms_reference(x):
    return x.float().norm(dim=1)
