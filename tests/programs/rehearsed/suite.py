"""An ordinary GPU test suite, which knows nothing of tlpool. Each test ends by asking for a kernel."""

import math
import os
import signal
import threading
import unittest

import numpy as np
import pytest
import torch
from kernels import count_into, plus_one, run, tuned


def test_comparisons():
    x, y = run(1)
    torch.testing.assert_close(y, x + 1)
    assert torch.allclose(y, x + 1)
    assert (y - x).mean().item() == pytest.approx(1)
    assert math.isclose(float((y - x).sum()), 1, rel_tol=1e-3)
    np.testing.assert_allclose(y.cpu().numpy(), x.cpu().numpy() + 1, rtol=1e-6)
    if (y - x).min() < 0.5:
        raise RuntimeError("wrong")
    similarity = torch.cosine_similarity(y, x + 1, dim=0).item()
    if 1 - similarity > 1e-3:
        pytest.fail("wrong")
    if len((~torch.isclose(y, x + 1)).nonzero()):
        return
    plus_one(2)


def test_what_a_kernel_only_reads_stays_known():
    sizes = torch.tensor([1, 2], device="cuda", dtype=torch.int32)
    copied, total = sizes * 50, torch.full((1,), 50, device="cuda", dtype=torch.int32)
    count_into(2)(sizes, copied, total)
    plus_one(int(sizes.sum()))
    if total.item() == 50 or copied.tolist() == [50, 100]:
        plus_one(99)


def test_a_loop_that_waits_for_a_kernel_ends():
    x, _ = run(1)
    while x.item() < 20:
        x = plus_one(1)(x)
    plus_one(4)


def test_tuning_and_timing():
    kernel = tuned(5)
    print(kernel.get_kernel_source(), 1 / kernel.latency, 1 / kernel.get_profiler().do_bench())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        plus_one(6)


def refuse():
    assert 1 + 1 == 3


def test_an_expected_error_is_still_raised():
    run(1)[1].item()
    with pytest.raises(AssertionError):
        refuse()


def test_routing_by_a_kernels_output():
    experts = run(1)[1].long().expand(1 << 34)
    assert sum(map(len, experts.split(experts.bincount(minlength=4).tolist()))) == len(
        experts.unique(return_inverse=True)[1]
    )
    torch.empty(1, device="cuda").item()
    torch.randn(1 << 27)


def test_training_on_a_kernels_output():
    x, y = run(1)
    torch.autograd.gradcheck(lambda a: a * y, x.double().requires_grad_())
    optimizer, scaler, steps = torch.optim.SGD([x.requires_grad_()]), torch.amp.GradScaler(), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    scaler.scale(x * y).backward()
    scaler.step(optimizer)
    steps.pop()


@pytest.fixture(scope="module")
def reference():
    return round(run(1)[1].item())


@pytest.mark.parametrize("n", [5, 6, 7])
def test_a_shared_fixture(reference, n):
    assert reference == n


@pytest.mark.xfail(strict=True)
def test_known_to_be_wrong():
    torch.testing.assert_close(*run(1))


@pytest.mark.xfail
def test_known_to_raise():
    raise NotImplementedError


def test_a_thread_fails():
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()


class Case(unittest.TestCase):
    def test_unittest(self):
        x, y = run(1)
        self.assertAlmostEqual((y - x).item(), 1, 3)
        with self.assertRaises(AssertionError):
            refuse()
        plus_one(7)


@pytest.mark.parametrize("n", [1, 2])
def test_broken(n):
    run(n)
    assert n > 2, "its own mistake"


def test_crashes():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skip("needs eight cards")
def test_skipped():
    plus_one(98)
