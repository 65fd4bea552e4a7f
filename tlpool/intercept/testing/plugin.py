"""`pytest --tlpool`. pytest loads this file in every run, so it imports nothing more until it is asked to."""

import os
from collections.abc import Generator
from typing import Any

import pytest

from tlpool.errors import SetupError

# A rehearsal spreads the tests itself, has no terminal, and must not touch the real run's files.
_IN_A_REHEARSAL = {
    "numprocesses": 0,
    "no_cov": True,
    "log_file": os.devnull,
    **dict.fromkeys(("usepdb", "trace", "cacheclear", "json_report"), False),
    **dict.fromkeys(("basetemp", "pastebin", "report_log", "htmlpath", "allure_report_dir")),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tlpool", "tlpool, which compiles TileLang kernels").addoption
    add(
        "--tlpool",
        action="store_true",
        help="Rehearse the tests, and have tlpool's server build their kernels.",
    )
    add("--tlpool-no-rehearsal", action="store_true", help="Build each kernel only when a test asks for it.")
    add(
        "--tlpool-address",
        metavar="HOST:PORT",
        help="A Ray cluster to build on, or 'auto'. Default: `address` in [tool.tlpool].",
    )
    add(
        "--tlpool-timeout",
        metavar="SECONDS",
        type=float,
        help="Each kernel's deadline. Default: `timeout` in [tool.tlpool], else none.",
    )
    add("--tlpool-gpu", metavar="GPU", help="Compile for this GPU type, on a machine that has none.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest imports TileLang, so that the server and the rehearsal start meanwhile."""
    options = early_config.known_args_namespace
    runs_nothing = options.help or options.version or options.collectonly
    if (
        not options.tlpool
        or runs_nothing
        or _is_simulated(early_config)
        or "PYTEST_XDIST_WORKER" in os.environ
    ):
        return
    from tlpool.intercept.testing.served import ServedRun

    try:
        early_config.pluginmanager.register(ServedRun(early_config), "tlpool-run")
    except SetupError as error:
        raise pytest.UsageError(f"tlpool: {error}") from None


@pytest.hookimpl(hookwrapper=True)  # an old pluggy lacks `wrapper`, and would fail in every run
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, None]:
    if config.option.tlpool and _is_simulated(config):
        vars(config.option).update(_IN_A_REHEARSAL)
    yield


def pytest_configure(config: pytest.Config) -> None:
    if link := getattr(config, "workerinput", {}).get("tlpool_rehearsal"):
        from tlpool.intercept.testing.waiting import WaitingTests

        config.pluginmanager.register(WaitingTests(link), "tlpool-waiting")


def _is_simulated(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("tlpool.intercept.testing.simulated")
