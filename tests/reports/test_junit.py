"""`--report x.xml`."""

from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from tests.support import caches, commands
from tlpool import Job, Report, Result, Status, Trial, Tuned
from tlpool.process.coverage import Coverage, Rehearsed
from tlpool.reports import files, junit
from tlpool.results import TrialStatus

# Of what Jenkins' junit-10.xsd allows: the required attributes, the other ones, and the children.
SCHEMA = {
    "testsuites": ("", "name time tests failures errors", "testsuite"),
    "testsuite": ("name tests failures errors", "time skipped", "testcase"),
    "testcase": ("name", "classname time", "failure skipped system-out"),
    "failure": ("", "type message", ""),
    "skipped": ("", "type message", ""),
    "system-out": ("", "", ""),
}


def verdicts(text):
    root = ElementTree.fromstring(text)
    for element in root.iter():
        required, optional, children = (set(words.split()) for words in SCHEMA[element.tag])
        assert required <= element.attrib.keys() <= required | optional
        assert {child.tag for child in element} <= children
        if element.tag.startswith("testsuite"):
            counts = [str(len([*element.iter(tag)])) for tag in ("testcase", "failure")]
            assert [element.get("tests"), element.get("failures")] == counts
    return {
        (case.get("classname"), case.get("name")): [(x.tag, x.get("type")) for x in case if x.get("type")]
        for case in root.iter("testcase")
    }


def test_each_job_is_a_case_of_its_gpu_type(tmp_path):
    job = Job("k.py:f")
    results = [Result(job=job, gpu="H100", status=status, error="why\nwhere") for status in Status]
    trial = Trial(config={"n": 1}, status=TrialStatus.WRONG, error="NaN")
    results.append(
        Tuned(job=job, gpu="L4", status=Status.BUILT, config={"n": 2}, latency_ms=1.5, trials=(trial,))
    )
    files.write(Report(results), tmp_path / "r.XML", [Rehearsed("L4", Coverage(), ["a gap"])])
    text = (tmp_path / "r.XML").read_text()
    assert verdicts(text) == {
        ("tlpool.warm.H100", "k.py:f()"): [],
        ("tlpool.warm.H100", "k.py:f() #2"): [],
        ("tlpool.warm.H100", "k.py:f() #3"): [("failure", "failed")],
        ("tlpool.warm.H100", "k.py:f() #4"): [("failure", "timeout")],
        ("tlpool.warm.H100", "k.py:f() #5"): [("failure", "crashed")],
        ("tlpool.warm.H100", "k.py:f() #6"): [("skipped", "cancelled")],
        ("tlpool.tune.L4", "k.py:f()"): [],
        ("tlpool.warm.L4", "the rehearsal reaches its end"): [("failure", "stopped")],
    }
    assert 'message="why">why\nwhere<' in text and "Best: n=2, 1.5 ms." in text and "n=1: wrong: NaN" in text


@given(st.text(st.characters() | st.sampled_from("<>&\"']\0\x1b\r\n\ufffe\uffff\udc80")))
def test_any_text_gives_well_formed_xml(text):
    case = junit.JUnitCase(text, text, "failure", "failed", text, text)
    assert [*verdicts(junit.document([case], 0).encode()).values()] == [[("failure", "failed")]]


def test_check_reports_a_miss_as_a_failure(tmp_path):
    reports = ["--report", tmp_path / "r.xml", "--report", tmp_path / "r.json"]
    commands.tlpool("check", caches.SAMPLES / "v1.tlrec", "--cache-dir", tmp_path, *reports, status=1)
    found = verdicts((tmp_path / "r.xml").read_bytes())
    assert found and all(verdict == [("failure", "miss")] for verdict in found.values())
    assert (tmp_path / "r.json").read_text().count('"status": "miss"') == len(found)
