"""A program as it ran on release 15008c2, where it wrote v1.pickle. It uses all of that release's classes."""

import pickle
import sys

import tlpool


@tlpool.jit(out_idx=[-1])
def fill(x, value=1):
    import tilelang.language as T

    n = x.shape[0]

    @T.prim_func
    def main(y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=1):
            for i in T.serial(n):
                y[i] = value

    return main


if __name__ == "__main__":
    jobs = tlpool.grid("v1_program:fill", {"value": [1, 2]}, args=[tlpool.Tensor([3], "float32")])
    with tlpool.Pool("cpu", sys.argv[1], None, 1, 120.0, batch=True) as pool:
        assert pool.submit(jobs[0], "cpu", 120, 1).result().status is tlpool.Status.BUILT
        report = pool.warm(jobs, "cpu", 120, 0)
    report.raise_for_failures()
    assert [result.status for result in report.results] == ["cached", "built"]
    trial = tlpool.Trial(config={"value": 1}, status="ok", latency_ms=0.5)
    tuned = tlpool.Tuned(job=jobs[0], gpu="cpu", status=tlpool.Status.BUILT, trials=(trial,))
    with open(sys.argv[2], "wb") as file:
        pickle.dump((jobs, report, tuned), file)
