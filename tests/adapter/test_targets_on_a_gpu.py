"""On a real card: each backend, built with no GPU in sight, is hit and gives right results."""

import shutil

import pytest

import tlpool
from tests.support import stock, targets
from tests.support.targets import job
from tlpool.core import gpus

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

CHECK = """
import targets
def check(**options):
    x = torch.randn(5, 32, device="cuda")
    torch.testing.assert_close(targets.scale(**options)(x, 3.0), x * 3)
    a, b = torch.randn(2, 256, 256, device="cuda", dtype=torch.float16)
    torch.testing.assert_close(targets.matmul(**options)(a, b), a @ b, rtol=1e-2, atol=1e-2)
"""


def test_each_cuda_backend_is_hit_and_matches_pytorch(cache):
    arch = gpus.default().arch
    rows = [
        {},
        {"execution_backend": "cython"},
        {"execution_backend": "nvrtc"},
        targets.NVRTC_COMPILER,
        {"target": {"kind": "cuda", "arch": "sm_80", "code": sorted({"sm_80", arch.rstrip("a")})}},
    ]
    with targets.installed():
        with tlpool.Pool(cache_dir=cache) as pool:
            report = pool.warm([job("both", **options) for options in rows])
        assert report.ok, [(result.error, result.log) for result in report.results if not result.ok]
        stock.assert_hits(cache, f"{CHECK}for options in {rows}: check(**options)", arch=None)


@pytest.mark.skipif(not targets.CUTEDSL.is_dir(), reason="needs CuTeDSL")
def test_cutedsl_is_hit_and_launches_without_compiling(cache):
    with targets.with_cutedsl():
        with tlpool.Pool(cache_dir=cache) as pool:
            pool.warm(job("both", target="cutedsl")).raise_for_failures()
        stock.assert_hits(cache, f"{CHECK}check(target='cutedsl'); assert 'cutlass' not in sys.modules", None)


def test_cutedsl_cubins_from_a_machine_with_no_gpu_are_right(cache, tmp_path):
    """The samples are the cubins that tlpool made for these kernels with CuTeDSL 4.9.0.

    Empty folders pass for CuTeDSL here, so nothing can compile another.
    """
    if gpus.default().arch != "sm_90a":
        pytest.skip("the samples are for Hopper")
    (tmp_path / "cutlass" / "cute").mkdir(parents=True)
    (tmp_path / "cutlass" / "__init__.py").touch()
    with targets.installed(tmp_path):
        with tlpool.Pool(cache_dir=cache) as pool:
            result = pool.submit(job("both", target="cutedsl")).result()
        assert result.ok, result.error
        assert "CuTeDSL made no cubin" in result.log
        for artifact in result.artifacts:
            assert artifact.compile_remains
            sample = stock.ROOT / "tests" / "samples" / f"cutedsl-{artifact.name}.cubin"
            shutil.copy(sample, artifact.path / "kernel.cubin")
        stock.assert_hits(cache, f"{CHECK}check(target='cutedsl')", arch=None)


def test_a_job_that_starts_the_driver_finds_no_device_and_does_not_crash(cache):
    with tlpool.Pool(cache_dir=cache) as pool:
        pool.warm(job("after_starting_the_driver")).raise_for_failures()
