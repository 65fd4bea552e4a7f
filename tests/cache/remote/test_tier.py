"""What a job sees of a real S3 server that fails."""

import os
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.support import caches
from tests.support import s3 as servers
from tlpool.cache import entries, inspection
from tlpool.cache.remote import runtimes, settings
from tlpool.cache.remote.tier import Remote
from tlpool.cache.store import Cache
from tlpool.core import gpus, retry
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Upload
from tlpool.core.recording import RecordedKernel
from tlpool.intercept import live
from tlpool.process.session import Live
from tlpool.worker import uploads

KERNELS = [caches.kernel(name) for name in "abc"]
PATHS = [entry.path for entry in KERNELS]
REQUESTS = [msgspec.structs.replace(caches.RECORDED[0], key=path[-64:], entry=path) for path in PATHS]


class Machine:
    def __init__(self, root, url, held=(), **changes):
        self.cache = Cache([caches.fill(root, held)])
        self.remote = Remote(msgspec.structs.replace(settings.current(url), **changes))
        self.warnings = set()

    def push(self):
        self.remote.push(self.cache, PATHS, self.warnings.add)
        return self

    def pull(self):
        pulled = [each.entry for each in self.remote.pull(self.cache, "H100", REQUESTS, self.warnings.add)]
        assert entries.read_all(self.cache.root) == [] or pulled
        assert all(entries.read(self.cache.root, path) in KERNELS for path in pulled)
        return len(pulled)


@pytest.fixture
def url(s3, tmp_path, no_waiting):
    """A remote that holds the kernels."""
    url = s3.url()
    assert not Machine(tmp_path / "first", url, KERNELS).push().warnings
    return url


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("503", "answered 503"),
        ("hang", "took over 0.5 s"),
        ("drop", "cannot be read"),
        ("cut", "cannot be read"),
        ("alter", "damaged"),
    ],
)
def test_a_fault_is_a_miss_with_one_warning(url, proxy, cache, fault, why):
    proxy.fault = lambda *_: fault
    machine = Machine(cache, url, seconds=0.5)
    assert machine.pull() == machine.pull() == 0
    (warning,) = machine.warnings
    assert why in warning


def test_a_remote_that_is_down_is_left_alone_and_then_tried_again(url, proxy, cache, tmp_path, monkeypatch):
    proxy.fault = lambda *_: "503"
    machine = Machine(cache, url, seconds=1)
    assert machine.pull() == 0
    proxy.fault = lambda *_: None
    machine.cache = Cache([tmp_path / "first"])
    machine.push()
    machine.cache = Cache([cache])
    assert machine.pull() == 0 and len(machine.warnings) == 1
    assert "PUT" not in dict(proxy.seen)
    monkeypatch.setattr(retry, "REMOTE_REST_SECONDS", 0)
    assert machine.pull() == 3


def test_a_miss_ends_with_the_request_that_passes_the_limit(s3, proxy, cache, monkeypatch):
    monkeypatch.setattr(runtimes, "names_here", lambda: [f"runtime{number}" for number in range(4)])
    proxy.delay = 0.3
    machine = Machine(cache, s3.url(), seconds=0.5)
    assert machine.pull() == 0 and "took over" in machine.warnings.pop()
    assert len(proxy.seen) <= 2 * len(REQUESTS)


def test_a_passing_fault_is_tried_again_in_silence(s3, proxy, cache, tmp_path):
    proxy.fault = lambda *asked: "503" if proxy.seen.count(asked) < 3 else None
    first = Machine(tmp_path / "first", url := s3.url(), KERNELS).push()
    second = Machine(cache, url)
    assert second.pull() == 3 and not first.warnings | second.warnings


@pytest.mark.parametrize("wrong", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"])
def test_wrong_credentials_are_not_shown(url, s3, cache, monkeypatch, wrong):
    monkeypatch.setenv(wrong, "hush")
    machine = Machine(cache, url, key=b"hush")
    assert machine.pull() == 0
    (warning,) = machine.warnings
    assert "it answered 4" in warning
    assert not any(
        secret in f"{warning}{machine.remote.settings!r}" for secret in ("hush", *s3.keys["writer"])
    )


def test_with_no_credentials_and_no_metadata_nothing_is_asked(url, proxy, cache, monkeypatch):
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    machine = Machine(cache, url)
    assert (machine.pull(), proxy.seen) == (0, [])
    assert "there are no credentials" in machine.warnings.pop()


def test_keys_that_may_not_write_still_read(url, s3, cache, tmp_path, monkeypatch):
    for name, value in s3.variables("reader").items():
        monkeypatch.setenv(name, value)
    machine = Machine(tmp_path / "first", url).push()
    machine.cache = Cache([caches.fill(cache, [])])
    assert machine.pull() == 3
    (warning,) = machine.warnings
    assert "cannot be written: it answered 403" in warning
    assert not Machine(cache, url, read_only=True).push().warnings


def test_a_mistyped_bucket_and_a_closed_port_are_named(s3, cache, monkeypatch):
    missing = Machine(cache, "s3://no-such-bucket")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{servers.HOST}:{servers.free_ports(1)[0]}")
    closed = Machine(cache, s3.url(), seconds=1)
    assert missing.pull() == closed.pull() == 0
    assert "NoSuchBucket" in missing.warnings.pop() and "Connection refused" in closed.warnings.pop()


def test_of_many_writers_the_first_stands(url, s3, tmp_path):
    before = s3.store(url).list().collect()
    others = [entries.with_file(entry, "host_kernel.cu", b"another build") for entry in KERNELS]
    machines = [Machine(tmp_path / str(number), url, others) for number in range(3)]
    with ThreadPoolExecutor() as threads:
        assert not any(machine.warnings for machine in threads.map(Machine.push, machines))
    assert s3.store(url).list().collect() == before


def test_a_folder_that_hangs_is_a_miss(cache, tmp_path, no_waiting):
    Machine(tmp_path / "first", tmp_path / "remote", KERNELS).push()
    for path in (pipes := list((tmp_path / "remote").rglob("plain_*"))):
        path.unlink()
        os.mkfifo(path)
    machine = Machine(cache, tmp_path / "remote", seconds=0.3)
    assert machine.pull() == 0 and "took over" in machine.warnings.pop()
    for path in pipes:  # which ends the calls that were left behind
        os.close(os.open(path, os.O_RDWR))


@pytest.mark.parametrize(
    "name", ["TLPOOL_REMOTE_KEY", "AWS_ENDPOINT_URL", "TLPOOL_REMOTE_READ_ONLY", "NOTHING"]
)
def test_a_node_with_another_key_or_endpoint_leaves_the_upload_to_the_caller(name, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{servers.HOST}:1")
    asked = Upload("s3://bucket", settings.current("s3://bucket").fingerprint())
    monkeypatch.setenv(name, f"http://{servers.HOST}:2" if "URL" in name else "1")
    assert (uploads._remote.__wrapped__(asked) is None) == (name != "NOTHING")


def test_a_program_pulls_by_itself_what_the_server_cannot_build(cache, tmp_path, monkeypatch, no_waiting):
    monkeypatch.setenv("TLPOOL_REMOTE", str(tmp_path / "remote"))
    context = BuildContext(callbacks={"stamp": "1"})
    Machine(tmp_path / "first", None, [inspection.with_context(each, context) for each in KERNELS]).push()

    def ask(digest):
        wanted = BuildContext(callbacks={"stamp": digest})
        request = msgspec.structs.replace(REQUESTS[0], callbacks=("stamp",), context=wanted)
        kernel = RecordedKernel(request, gpus.resolve("H100"))
        return live.LivePolicy(Live(), pytest.fail, print)._build(request.entry, [cache], kernel)

    with pytest.raises(live.Fallback, match="cannot run the program's stamp"):
        ask("2")
    assert ask("1").pulled == 1 and (cache / PATHS[0]).is_dir()
