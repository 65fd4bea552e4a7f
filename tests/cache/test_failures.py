"""Saved failures, and the commands that name them."""

import os
import pickle
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from tests.support import caches, commands, stock
from tlpool import Artifact, Job, JobsFailed, Report, Result, SetupError, Status
from tlpool.adapter.user_code import pickling
from tlpool.cache import failures
from tlpool.cache.store import Cache
from tlpool.core import gpus
from tlpool.dispatch import repro
from tlpool.dispatch.calls import Packer


@pytest.fixture
def sample(tmp_path):
    (file := tmp_path / "v1.tlfail").write_bytes((caches.SAMPLES / "v1.tlfail").read_bytes())
    file.chmod(0o600)
    return file


def failed(root, job=None, started_with=None, **fields):
    root.mkdir(exist_ok=True)
    job = job or Job(f"{stock.SAMPLES}:gemm")
    result = Result(**{"job": job, "gpu": "H100", "status": Status.FAILED, "error": "why", **fields})
    env = started_with or dict(os.environ)
    repro.offer(Cache([root]), env, Packer(gpus.resolve("H100"), None, env).pack(job)[0], result)
    return result


def words_of(command):
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"])
    return [os.fsdecode(word) for word in printed.split(b"\0")[:-1]]


def test_the_sample_opens_whole(sample):
    failure = failures.read(sample)
    assert (failure.label, failure.error) == ("hostile:raises() for H100", "ValueError: no such tile")
    assert pickling.loads(failure.call.payload) == Job("hostile:raises")
    assert failure.call.environment.profile.arch == "sm_90a"


@pytest.mark.parametrize("name", ["it's a $(cache)", "line\nbreak \x1b[2J \udcff"])
def test_a_shell_reads_the_command_whatever_the_path(tmp_path, name):
    command = failed(tmp_path / name).repro_command()
    (file,) = (tmp_path / name / failures.FOLDER).iterdir()
    assert command.isprintable() and words_of(command)[-2:] == ["repro", str(file)]
    assert file.stat().st_mode & 0o777 == 0o600


def test_it_is_saved_only_when_asked_for_and_named_in_errors(cache):
    bad = Artifact(status=Status.FAILED, name="main", error="why", key="k", config="n=2")
    result = failed(cache, artifacts=(good := Artifact(status=Status.BUILT, name="main"), bad))
    assert not any(cache.iterdir()) and good.repro_command() is None
    with pytest.raises(JobsFailed) as caught:
        Report([result]).raise_for_failures()
    assert str(caught.value).endswith(f"in the foreground:\n  {bad.repro_command()}")
    (saved,) = map(failures.read, (cache / failures.FOLDER).iterdir())
    assert (saved.key, saved.config) == ("k", "n=2")
    copy = pickle.loads(pickle.dumps(result))
    assert copy == result and copy.repro_command() is None
    shutil.rmtree(cache)
    assert result.repro_command() is None and not cache.exists()


def test_it_keeps_the_programs_variables_and_no_credential(cache, monkeypatch):
    for name, value in {"MAX_TOKENS": "64", "MY_TOKEN": "hush", "MY_DB": "pg://me:hush@host"}.items():
        monkeypatch.setenv(name, value)
    failed(cache).repro_command()
    (file,) = (cache / failures.FOLDER).iterdir()
    assert failures.read(file).call.environment.env["MAX_TOKENS"] == "64" and b"hush" not in file.read_bytes()


def test_it_keeps_the_variables_as_they_were_when_the_job_was_submitted(cache, monkeypatch):
    for name in ("AT_START", "UNSET"):
        monkeypatch.setenv(name, "then")
    started_with = dict(os.environ)
    monkeypatch.delenv("UNSET")
    result = failed(cache, started_with=started_with)
    for name in ("AT_START", "UNSET", "LATER"):
        monkeypatch.setenv(name, "now")
    result.repro_command()
    (saved,) = map(failures.read, (cache / failures.FOLDER).iterdir())
    env = saved.call.environment.env
    assert env["AT_START"] == "then" and not {"UNSET", "LATER"} & env.keys()


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES"])
def test_the_oldest_make_room_and_prune_takes_the_rest(cache, sample, monkeypatch, limit):
    cache.mkdir()
    monkeypatch.setattr(failures, limit, 3 if limit == "MAX_FILES" else sample.stat().st_size * 3.5)
    files = []
    for number in range(5):
        files.append(failures.save(Cache([cache]), replace(failures.read(sample), key=str(number))))
        os.utime(files[-1], (number, number))
    assert [file.exists() for file in files] == [False, False, True, True, True]
    assert "Removed 3 saved failures" in commands.tlpool("cache", "prune", "--cache-dir", cache).stdout
    with pytest.raises(SetupError, match="Build the job again"):
        failures.read(files[-1])


def test_a_file_that_another_user_could_have_written_is_refused(sample, monkeypatch):
    sample.chmod(0o620)
    with pytest.raises(SetupError, match="others may write it"):
        failures.read(sample)
    sample.chmod(0o644)
    monkeypatch.setattr(os, "geteuid", lambda: sample.stat().st_uid + 1)
    with pytest.raises(SetupError, match="another user's"):
        failures.read(sample)


def test_a_damaged_or_newer_file_is_refused(sample):
    whole = sample.read_bytes()
    for cut in range(0, len(whole), 7):
        sample.write_bytes(whole[:cut])
        with pytest.raises(SetupError, match=r"not a saved failure|cut short"):
            failures.read(sample)
    sample.write_bytes(whole.replace(b"failure 1", b"failure 2"))
    with pytest.raises(SetupError, match="needs a newer tlpool"):
        failures.read(sample)
