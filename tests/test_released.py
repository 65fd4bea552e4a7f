"""Programs, pickles and recordings of earlier releases keep working. The samples are never regenerated."""

import dataclasses
import pickle
import subprocess
import sys

import pytest

import tlpool
from tests.support import caches, commands
from tlpool.core import recording

JOBS, REPORT, TUNED = pickle.loads((caches.SAMPLES / "v1.pickle").read_bytes())


def test_pickled_results_open_whole():
    assert tlpool.grid("v1_program:fill", {"value": [1, 2]}, args=[tlpool.Tensor([3], "float32")]) == JOBS
    assert (REPORT.counts["built"], REPORT.counts["cached"], TUNED.trials[0].latency_ms) == (1, 1, 0.5)
    (artifact,) = REPORT.results[1].artifacts
    assert (artifact.name, artifact.params[0].shape, artifact.backend) == ("main", (3,), "cython")
    assert pickle.loads(pickle.dumps(dataclasses.replace(artifact))) == artifact
    with pytest.raises(tlpool.JobsFailed, match=f"{artifact.key} is no longer in the cache"):
        REPORT.results[1].load()


def test_a_recording_of_format_2_opens_whole():
    """Its program was recorded for two GPU types, and for the first again after an edit."""
    kernels = recording.read(caches.SAMPLES / "v2.tlrec")
    assert [kernel.gpu.name for kernel in kernels] == ["H100", "B200"]
    headers = {"scale.h": b'#include "inner.h"\n#define scale(x) (x * BY)\n', "inner.h": b"#define BY 2\n"}
    assert [kernel.headers for kernel in kernels] == [headers, headers]
    (edited,), (first,) = (kernel.source_files for kernel in kernels)
    assert (first.path, first.from_recording) == (edited.path, "v2_scaled.py")
    assert first.digest != edited.digest


@pytest.mark.slow
def test_the_program_runs_and_the_pickled_jobs_are_its_own(cache, tmp_path, monkeypatch):
    program = [sys.executable, caches.SAMPLES / "v1_program.py", cache, tmp_path / "now.pickle"]
    subprocess.run(program, env=commands.environment(), check=True)
    monkeypatch.syspath_prepend(caches.SAMPLES)
    with tlpool.Pool("cpu", cache) as pool:
        results = pool.warm(JOBS).results
    assert [result.status for result in results] == ["cached", "cached"]
