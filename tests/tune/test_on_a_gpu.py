"""On a real card: a device fault and an overrun cost only themselves, and the stock call hits."""

import pytest

import tlpool
from tests.support import stock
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


def test_a_slow_host_does_not_skew_the_timer():
    stock.python(
        """
        import statistics, time, torch
        from tlpool.compiler import timing

        x = torch.ones(1 << 20, device="cuda")
        def late():
            time.sleep(0.002)
            x.neg_()
        samples = timing.on_gpu(late, lambda: None, 10)
        assert samples and statistics.median(samples) < 1, samples  # less than half the host's delay
        """
    )
