"""pytest's plugin under a simulated GPU. It counts the tests, and leaves no verdict behind."""

from collections.abc import Generator
from typing import Any

import pytest
from _pytest.assertion import rewrite

from tlpool.adapter.simulated_gpu import invented
from tlpool.intercept import expected_errors, policies, progress
from tlpool.intercept.boot import assertions
from tlpool.intercept.testing import spreading
from tlpool.process import capacity
from tlpool.process.coverage import Site
from tlpool.results import headline

_OPTIONS = {
    "maxfail": 0,
    "stepwise": False,
    "doctest_continue_on_failure": True,
    "continue_on_collection_errors": True,
    # These would save verdicts or timings: pytest's own, then pytest-benchmark's and pytest-split's.
    "xmlpath": None,
    "benchmark_disable": True,
    "benchmark_json": None,
    "store_durations": False,
}

_inventing_fixtures: set[str] = set()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    stock = rewrite.rewrite_asserts

    def rewrite_asserts(module: Any, *args: Any, **kwargs: Any) -> None:
        assertions.rewrite(module)
        stock(module, *args, **kwargs)

    # The real run must not find this code in its bytecode, nor this run the real one's.
    vars(rewrite).update(rewrite_asserts=rewrite_asserts, _read_pyc=_nothing, _write_pyc=_nothing)


def _nothing(*_: Any, **__: Any) -> None:
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    progress.runs_tests = True
    expected_errors.watch(type(pytest.raises(AssertionError)))
    vars(config.option).update(_OPTIONS)
    pytest.Cache.set = _nothing  # type: ignore[method-assign]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.skipped:
        progress.tell(
            "test file", report.nodeid, "skipped", Site(f"all of {report.nodeid}: {_reason(report)}")
        )


def _reason(report: pytest.CollectReport | pytest.TestReport) -> str:
    return (
        headline(report.longrepr[2].removeprefix("Skipped: ")) if isinstance(report.longrepr, tuple) else ""
    )


def pytest_collection_finish(session: pytest.Session) -> None:
    if not session.config.option.collectonly:
        for item in session.items:
            progress.tell("test", item.nodeid, "expected")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    config = session.config
    has_xdist = config.pluginmanager.has_plugin("dsession") or hasattr(config, "workerinput")
    if has_xdist or config.option.collectonly or config.getoption("usepdb", False):
        return None
    limits = [each.processes for each in policies.sessions if each.processes]
    spreading.run(session, min([capacity.default_cores(), *limits]))
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    invented.start_afresh()
    invented.count += not _inventing_fixtures.isdisjoint(getattr(item, "fixturenames", ()))
    progress.test = item.nodeid
    result = yield
    progress.test = None
    progress.tell("test", item.nodeid, "ended")
    return result


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
    """A shared fixture gives its invented values to later tests too."""
    before = invented.count
    result = yield
    if invented.count > before and fixturedef.scope != "function":
        _inventing_fixtures.add(fixturedef.argname)
    return result


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
    report = yield
    if report.skipped:
        reason = _reason(report)
        if hasattr(report, "wasxfail") and call.excinfo:
            reason = f"xfail: {progress.cause_of(call.excinfo.value).what}"
        progress.tell("test", item.nodeid, "skipped", Site(reason))
    elif report.failed and not call.excinfo and str(report.longrepr).startswith("[XPASS(strict)]"):
        report.outcome, report.longrepr = "passed", None  # its comparison passed on invented values
    return report


def pytest_exception_interact(node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any]) -> None:
    assert call.excinfo is not None
    error = call.excinfo.value
    if isinstance(node, pytest.Item):
        progress.tell("test", node.nodeid, "stopped", progress.cause_of(error))
    else:
        progress.tell("test file", node.nodeid, "stopped", progress.cause_of(error.__cause__ or error))
