"""On a real card: what was built with no GPU in sight is hit, and is right."""

import subprocess
import sys

import pytest

import tlpool
from tests.support import stock
from tlpool import Job
from tlpool.core import gpus

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


def test_unmodified_calls_hit_and_match_pytorch(cache):
    rows = [
        ("gemm", (512, 1024, 256)),
        ("gemm", (512, 512, 512)),
        ("rms_norm", (64, 4096)),
        ("attention", (2, 4, 512, 64)),
    ]
    jobs = [Job(f"{stock.SAMPLES}:{name}", args) for name, args in rows]
    jobs += [Job(f"{stock.KERNELS}/forms.py:asks_the_device")]
    jobs += [Job(f"{stock.ROOT}/bench/real.py:build_row", (row,)) for row in range(14)]
    with tlpool.Pool(cache_dir=cache, workers=2) as pool:  # workers never see the card
        pool.warm(jobs).raise_for_failures()
    stock.assert_hits(
        cache,
        """
        from kernels import *
        def rand(*shape): return torch.randn(shape, device="cuda", dtype=torch.float16)
        for kernel, reference, inputs in [
            (gemm(512, 1024, 256), matmul, (rand(512, 256), rand(256, 1024))),
            (rms_norm(64, 4096), rms_norm_reference, (rand(64, 4096), rand(4096))),
            (attention(2, 4, 512, 64), attention_reference, [rand(2, 4, 512, 64) for _ in range(3)]),
        ]:
            torch.testing.assert_close(kernel(*inputs), reference(*inputs), rtol=1e-2, atol=1e-2)
        import forms
        card = torch.cuda.get_device_properties(0)
        forms.lazy(card.multi_processor_count, step=float(card.major))
        from bench import real
        tilelang.JITKernel.__call__ = lambda *_: None
        for row in range(14):
            real.build_row(row)
        """,
        arch=None,
    )


def test_the_shipped_profile_equals_the_dumped_one(tmp_path):
    dumped = subprocess.run(
        [sys.executable, "-m", "tlpool", "gpus", "--dump"], check=True, capture_output=True
    )
    (tmp_path / "card.toml").write_bytes(dumped.stdout)
    card = gpus.resolve(tmp_path / "card.toml")
    shipped = gpus.resolve(card.name)
    assert (shipped.arch, shipped.properties, shipped.attributes) == (
        card.arch,
        card.properties,
        card.attributes,
    )
