"""Which of the caller's variables a job carries."""

import pytest

from tlpool import Job
from tlpool.core import gpus
from tlpool.dispatch.calls import Packer
from tlpool.server.client import ServerDispatcher

CREDENTIALS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_BEARER_TOKEN", "TLPOOL_REMOTE_KEY")


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Its file names TILE and the credentials, and not HF_TOKEN."""
    for name in ("TILE", "HF_TOKEN", *CREDENTIALS):
        monkeypatch.setenv(name, "given")
    (tmp_path / "kernel.py").write_text(f"NAMES = {('TILE', *CREDENTIALS)}\ndef make(): ...\n")
    return Job(f"{tmp_path}/kernel.py:make")


def carried(job, started_with, on_cluster):
    call, _ = Packer(gpus.resolve("cpu"), {} if on_cluster else None, started_with).pack(job)
    return {name for name, value in call.environment.env.items() if value == "given"}


@pytest.mark.parametrize("address", [None, "127.0.0.1:1"])
def test_through_the_server_a_node_is_sent_only_the_variables_that_the_code_names(job, address, monkeypatch):
    monkeypatch.setattr(ServerDispatcher, "_listen", lambda *_: None)  # so that no server starts
    sent = carried(job, ServerDispatcher(address, None).env, bool(address))
    assert sent == {"TILE"} if address else {"TILE", "HF_TOKEN"} <= sent


def test_a_node_is_sent_no_credential_of_a_remote_though_it_has_changed(job):
    assert carried(job, {}, on_cluster=True) == {"TILE", "HF_TOKEN"}
