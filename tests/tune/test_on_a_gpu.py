"""On a real card: a device fault and an overrun cost only themselves, and the stock call hits."""

import subprocess
import sys

import pytest

import tlpool
from tests.support import commands, stock
from tlpool import Job

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

FILE = stock.KERNELS / "tunable_gpu.py"
N = 1 << 24


def test_bad_configs_cost_only_themselves_and_the_stock_call_hits(cache):
    expected = [
        ({"threads": 32, "padding": 8}, "ok"),
        ({"vice": "unwritten"}, "wrong"),
        ({"vice": "fault"}, "crashed"),
        ({"threads": 64, "padding": 8}, "ok"),
        ({"vice": "overrun"}, "timeout"),
        ({"vice": "wrong"}, "wrong"),
        ({"padding": 16}, "pruned"),
        ({"threads": 256}, "ok"),
    ]
    configs = [config for config, _ in expected]
    with tlpool.Pool(cache_dir=cache) as pool:
        pool.warm([Job(f"{FILE}:double", (N,), config) for config in configs])  # good and bad then mingle
        tuned = pool.tune(Job(f"{FILE}:tuned", (N,)), configs, reference=f"{FILE}:doubled", trial_timeout=2)
    trials = [next(trial for trial in tuned.trials if trial.config == config) for config in configs]
    print(tuned.card, *trials, *tuned.notes, sep="\n")
    assert [trial.status for trial in trials] == [status for _, status in expected]
    assert "unwritten" in trials[1].error and "shared memory" in trials[6].error
    assert tuned.config == {"threads": 256}
    stock.assert_hits(
        cache,
        f"""
        import tunable_gpu
        kernel, x = tunable_gpu.tuned({N}), torch.rand({N}, device="cuda")
        assert kernel.config == dict(threads=256) and torch.equal(kernel(x), x * 2)
        """,
        arch=None,
        cwd=cache,
    )


def test_a_callers_cuda_tensors_arrive_with_their_data(cache):
    stock.python(
        f"""
        import tlpool, torch
        from tilelang.autotuner import set_autotune_inputs

        x = torch.rand(4096, device="cuda")
        y, on_cpu = x * 2, x.cpu()
        job, configs = tlpool.Job("{FILE}:double", (4096,)), [dict(threads=128), dict(vice="wrong")]
        with tlpool.Pool(cache_dir="{cache}") as pool:
            results = [
                pool.tune(job, configs, reference=lambda _: y + 0, inputs=lambda params: [x]),
                pool.tune(job, configs, reference=lambda _: y + 0, inputs=lambda params: [on_cpu]),
            ]
            with set_autotune_inputs(x):
                results.append(pool.tune(job, configs, reference=lambda _: y + 0))
        for tuned in results:
            assert [trial.status for trial in tuned.trials] == ["ok", "wrong"], (tuned.error, tuned.trials)
        """
    )


# Takes all of the card's free memory but 4 GiB when it is told to, and lets go after 25 s at the latest.
NEIGHBOUR = """
import select, sys, torch
torch.zeros(1, device="cuda")
print("ready", flush=True)
sys.stdin.readline()
held = torch.empty(torch.cuda.mem_get_info()[0] - (4 << 30), dtype=torch.uint8, device="cuda")
print("holding", flush=True)
select.select([sys.stdin], [], [], 25)
"""


def test_memory_that_another_process_holds_is_not_held_against_a_config(cache):
    # The input and its copies take 2 GiB, and fit. The output takes 8 GiB, so it is the launch that fails.
    job, configs = Job(f"{FILE}:spread", (1 << 27, 8)), [{"threads": 256}]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tlpool.Pool(cache_dir=cache) as pool:
        pool.warm([Job(job.kernel, job.args, configs[0])]).raise_for_failures()
        with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
            assert neighbour.stdout.readline() == "ready\n"
            print(file=neighbour.stdin, flush=True)
            assert neighbour.stdout.readline() == "holding\n"
            crowded = pool.tune(job, configs)
            assert neighbour.poll() is None, "the sweep outlasted the neighbour"
        alone = pool.tune(job, configs)
    print(*crowded.trials, *alone.trials, sep="\n")
    assert not crowded.ok and "memory" in crowded.error.lower()
    assert "Before the kernel was launched" not in crowded.error
    assert alone.ok and not alone.partial and not alone.trials[0].resumed
    assert crowded.partial


def test_a_slow_host_does_not_skew_the_timer():
    stock.python(
        """
        import statistics, time, torch
        from tlpool.adapter.benchmark import timing

        x = torch.ones(1 << 20, device="cuda")
        def late():
            time.sleep(0.002)
            x.neg_()
        samples = timing.on_gpu(late, lambda: None, 10)
        assert samples and statistics.median(samples) < 1, samples  # less than half the host's delay
        """
    )


def test_a_guided_search_starts_from_the_carvers_hints(cache):
    def hints(M, N, K):
        from tilelang.carver import MatmulTemplate

        return MatmulTemplate(M=M, N=N, K=K, accum_dtype="float32")

    grid = {
        "bm": [64, 128, 256],
        "bn": [64, 128, 256],
        "bk": [32, 64],
        "stages": [1, 2, 3],
        "threads": [128, 256],
    }
    with tlpool.Pool(cache_dir=cache) as pool:
        tuned = pool.tune(
            Job(f"{stock.SAMPLES}:gemm", (2048, 2048, 2048)),
            reference=f"{stock.SAMPLES}:matmul",
            grid=grid,
            constraints="bm * bn <= 128 * threads",
            hints=hints,
            trials=16,
        )
    print(tuned.error, *tuned.trials, *tuned.notes, sep="\n")
    assert tuned.ok and tuned.partial and len(tuned.trials) == 16 and tuned.trials[0].finalist
    assert not any("hints were not used" in note for note in tuned.notes)


def test_run_with_trials_keeps_a_device_fault_out_of_the_program(server, cache):
    code = f"""
import sys, tilelang, torch
sys.path.insert(0, "{stock.KERNELS}")
from tunable_gpu import double, doubled

configs = [dict(vice="fault"), dict(vice="wrong"), dict(threads=32, padding=8), dict(threads=256)]
kernel, x = tilelang.autotune(configs=configs, ref_prog=doubled)(double)({N}), torch.rand({N}, device="cuda")
assert kernel.config == dict(threads=256) and torch.equal(kernel(x), x * 2)
"""
    command = "run", "--trials", "4", "--", sys.executable, "-c", code
    done = commands.tlpool(*command, cwd=server, TILELANG_CACHE_DIR=str(cache))
    assert "tuned on 4 of 4 configs" in done.stderr, done.stderr
