"""A bundle that was packed with no GPU is hit on a real card, and its kernels are right.

SAMPLE_BUNDLE may name a bundle of configs/sample.toml from another machine. Else one is made here.
"""

import os

import pytest

from tests.support import commands, stock
from tlpool.core import gpus
from tlpool.sources import sweep

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

SWEEP = stock.ROOT / "configs" / "sample.toml"
CHECK = """
import kernels
for name, keywords in {calls}:
    kernel = getattr(kernels, name)(**keywords)
    dtype = getattr(torch, keywords.get("dtype", "float16"))
    inputs = [torch.randn(*map(int, param.shape), dtype=dtype, device="cuda") for param in kernel.params[:-1]]
    expected = getattr(kernels, "matmul" if name == "gemm" else name + "_reference")(*inputs)
    scale = expected.float().abs().mean().item()
    torch.testing.assert_close(kernel(*inputs), expected, rtol=0.02, atol=0.05 * scale)
    print("hit and right:", name, keywords)
"""


def test_an_unpacked_bundle_is_hit_and_matches_pytorch(tmp_path, cache):
    file = os.environ.get("SAMPLE_BUNDLE")
    if not file:
        file, flags = (
            tmp_path / "sample.tlpack",
            ("-g", gpus.default().name, "--cache-dir", tmp_path / "made"),
        )
        commands.tlpool("warm", SWEEP, *flags, CUDA_VISIBLE_DEVICES="")
        commands.tlpool("cache", "pack", file, SWEEP, *flags, CUDA_VISIBLE_DEVICES="")
    unpacked = commands.tlpool("cache", "unpack", file, "--cache-dir", cache)
    assert "warning" not in unpacked.stderr
    calls = [(str(job.kernel).rpartition(":")[2], dict(job.kwargs)) for job in sweep.read(SWEEP).jobs()]
    printed = stock.assert_hits(cache, CHECK.format(calls=calls), arch=None)
    print(unpacked.stdout + printed)
    assert printed.count("hit and right") == len(calls) > 0
