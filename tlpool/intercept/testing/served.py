"""A test run whose kernels the server builds, while a rehearsal of the same tests runs ahead of it."""

import contextlib
import logging
import logging.handlers
import os
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from tlpool.adapter import environment
from tlpool.core import gpus
from tlpool.errors import SetupError, log
from tlpool.intercept import enabling, recorder
from tlpool.intercept.rehearsal import Rehearsal
from tlpool.intercept.testing import waiting
from tlpool.process.coverage import Rehearsed
from tlpool.process.session import Live, Notice
from tlpool.server.ahead import Ahead
from tlpool.wording import counted, printable

_QUIET_SECONDS = 10  # after which the real tests no longer wait for the rehearsal
_START_SECONDS = 60  # in their place, until it has collected the tests


class ServedRun:
    def __init__(self, config: pytest.Config) -> None:
        options = config.known_args_namespace
        live = enabling.checked(options.tlpool_gpu, options.tlpool_address, options.tlpool_timeout, "build")
        self._held = contextlib.ExitStack()
        config.add_cleanup(self._held.close)
        self._warnings = logging.handlers.BufferingHandler(sys.maxsize)  # pytest would hide them
        self._warnings.setLevel(logging.WARNING)
        log.addHandler(self._warnings)
        self._held.callback(log.removeHandler, self._warnings)
        self._ahead: Ahead | None = None
        self._rehearsal: Rehearsal | None = None
        self._rehearsed: Rehearsed | None = None
        self._has_rehearsed = threading.Event()
        self._link: Path | None = None
        enabling.start(live, (), None)
        if not options.tlpool_no_rehearsal:
            try:
                self._rehearse(config, live)
            except SetupError as error:
                log.warning(f"The tests were not rehearsed. {error}")
        self._journal = self._held.enter_context(recorder.new_session(None, None, live=live))
        self._held.enter_context(enabling.served(self._journal.session))

    def _rehearse(self, config: pytest.Config, live: Live) -> None:
        try:
            gpu = live.gpu or gpus.default(environment.setting("TILELANG_DEFAULT_TARGET"))
        except SetupError:
            if gpus.local_card():
                raise
            raise SetupError("No GPU is visible. Name the type to compile for with --tlpool-gpu.") from None
        same_path = [] if os.getcwd() in sys.path else ["-P"]  # as `pytest`, and not `python -m pytest`
        command = [sys.executable, *same_path, "-m", "pytest", *map(os.fspath, config.invocation_params.args)]
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        rehearsal = self._rehearsal = self._held.enter_context(Rehearsal(command, gpu, {}, None, **silent))
        ahead = self._ahead = Ahead(live.address, live.timeout)
        self._held.callback(ahead.cancel)

        def follow() -> None:
            try:
                self._rehearsed = rehearsal.follow(ahead.add, lambda warning: None)
            except (SetupError, OSError) as error:
                log.warning(f"The rehearsal has stopped. {error}")
            finally:
                ahead.finish()
                self._has_rehearsed.set()

        threading.Thread(target=follow, name="tlpool-rehearsal", daemon=True).start()
        self._held.callback(self._has_rehearsed.wait)
        self._held.callback(rehearsal.stop)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self._rehearsal and waiting.runs_any_tests_together(node.config):
            if self._link is None:
                self._link = self._rehearsal.journal_file.with_name("waiting")
                with contextlib.suppress(OSError):  # on a full disk, nothing is rehearsed either
                    self._link.symlink_to(self._rehearsal.journal_file)
            node.workerinput["tlpool_rehearsal"] = str(self._link)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        if not self._link:
            self._wait_for_rehearsal()
            return (yield)
        # Each test waits for its own rehearsal alone.
        waiter = threading.Thread(target=self._wait_for_rehearsal, name="tlpool-waiting", daemon=True)
        waiter.start()
        result = yield  # raises after -x or Ctrl-C, which should not wait
        waiter.join()  # or the rehearsal would be killed before its own clean-up, and go unreported
        return result

    def _wait_for_rehearsal(self) -> None:
        began = time.monotonic()
        while self._rehearsal and not self._has_rehearsed.wait(0.1):
            patience = _QUIET_SECONDS if self._rehearsal.has_begun else _START_SECONDS
            if time.monotonic() > max(began, self._rehearsal.last_progress) + patience:
                break
        if self._link:
            self._link.unlink(missing_ok=True)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._journal.unread()
        warnings = [
            *(each.getMessage() for each in self._warnings.buffer),
            *self._journal.heard[Notice.WARNING],
        ]
        lines = [f"warning: {text}" for text in dict.fromkeys(warnings)]
        if self._rehearsed:
            ended, total = self._rehearsed.coverage.ended["test"], self._rehearsed.coverage.total["test"]
            lines.append(f"rehearsed {ended:,} of {counted(total, 'test')} to the end")
        for line in (*lines, enabling.total(self._journal, self._ahead)):
            terminalreporter.write_line(printable(f"tlpool: {line}"))
