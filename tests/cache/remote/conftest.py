import contextlib
import io

import pytest
import typer

from tests.support import s3 as servers
from tlpool.cli.cache import app

_COMMAND = typer.main.get_command(app)


@pytest.fixture(scope="package")
def s3_server():
    if not servers.WEED.exists():
        pytest.skip(servers.MISSING)
    with servers.server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The server, with a writer's keys in this process's variables."""
    for name, value in s3_server.variables().items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def proxy(s3, monkeypatch):
    with servers.Proxy(s3.port) as faulty:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{servers.HOST}:{faulty.port}")
        yield faulty


@pytest.fixture
def run(no_waiting):
    """A cache command in this process. Returns what it printed; bad input raises SetupError."""

    def run(*words, status=0):
        with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as exited:
            _COMMAND.main([*map(str, words)])
        assert (exited.value.code or 0) == status, printed.getvalue()
        return printed.getvalue()

    return run
