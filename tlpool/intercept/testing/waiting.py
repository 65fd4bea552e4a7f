"""Holding a real test back until it has been rehearsed, since both runs may use one file or port."""

import contextlib
import time
from collections.abc import Generator
from typing import Any

import pytest

from tlpool.process import coverage
from tlpool.process.session import Journal, Notice, Session


def runs_any_tests_together(config: pytest.Config) -> bool:
    """If so, a test can bear the rehearsal of another beside it."""
    return config.getoption("dist", "no") in ("load", "worksteal") and len(config.option.tx) > 1


class WaitingTests:
    """The plugin in a process of pytest-xdist."""

    def __init__(self, link: str) -> None:
        """`link` leads to the rehearsal's journal, and is removed once no test need wait."""
        self._journal = Journal(Session(link, None, None))

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outside any time limit of the test
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        ended = coverage.encode(coverage.PartEvent("test", item.nodeid, "ended"))
        with contextlib.suppress(OSError):
            while ended not in self._journal.heard[Notice.COVERAGE]:
                if not self._journal.unread():
                    time.sleep(0.05)
        return (yield)
