"""No report repeats a credential that a job has printed or raised."""

import pytest

from tlpool import Artifact, Job, Report, Result, Status, Trial, Tuned
from tlpool.cache.lookup import Finding
from tlpool.cli import check
from tlpool.commands.check import Checked
from tlpool.process.coverage import Coverage, Rehearsed, Site
from tlpool.reports import files
from tlpool.results import TrialStatus, set_repro

SAID = "401 for hush-hush at https://me:hush@host/x?sig=hush"
SHOWN = "401 for *** at https://host/x"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush-hush")


@pytest.mark.parametrize("suffix", ["json", "csv", "html", "xml"])
def test_a_report_of_jobs(tmp_path, suffix):
    job = {"job": Job("k.py:f"), "gpu": "H100", "log": SAID}
    failed = Result(**job, status=Status.FAILED, error=SAID)
    set_repro(failed, lambda: "tlpool repro it")
    results = [
        failed,
        Result(**job, status=Status.BUILT, artifacts=(Artifact(status=Status.FAILED, name="k", error=SAID),)),
        Tuned(**job, status=Status.FAILED, trials=(Trial(config={}, status=TrialStatus.FAILED, error=SAID),)),
    ]
    coverage = Coverage()
    coverage.stops[Site(SAID)].append("test_it")
    coverage.skipped[SAID] += 1
    files.write(Report(results), file := tmp_path / f"r.{suffix}", [Rehearsed("H100", coverage, [SAID])])
    text = file.read_text()
    assert SHOWN in text and "hush" not in text and failed.error == SAID
    assert ("tlpool repro it" in text) == (suffix in ("json", "xml"))


def test_a_report_of_check():
    results = [Checked("k", "H100", None, Finding("failed", (SAID,)))]
    for text in (check._json({}, results), check._junit(results, 0)):
        assert SHOWN in text and "hush" not in text
