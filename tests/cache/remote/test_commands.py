"""`push`, `pull`, `ls`, `verify` and `prune`, on each kind of remote."""

import contextlib
import functools
import hashlib
import http.server
import json
import shutil
import ssl
import subprocess
import sys
import threading

import msgspec
import pytest

from tests.support import caches, commands
from tests.support import s3 as servers
from tlpool import SetupError
from tlpool.adapter import environment, toolchain
from tlpool.cache import entries, inspection
from tlpool.core import recording
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Entry
from tlpool.intercept import live
from tlpool.process.session import Live

SHARED = [caches.kernel("a"), caches.note("a"), caches.tuned("a", marked=True), caches.kernel("b")]
RECORDED = recording.read(caches.RECORDING)[0]


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    return str(tmp_path / "a remote #1") if request.param == "folder" else request.getfixturevalue("s3").url()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TLPOOL_REMOTE", str(tmp_path / "remote"))
    return tmp_path / "remote"


@pytest.fixture
def push(run, tmp_path):
    def push(held, *words, status=0):
        shutil.rmtree(tmp_path / "first", ignore_errors=True)
        return run("push", "--cache-dir", caches.fill(tmp_path / "first", held), *words, status=status)

    return push


def objects_in(folder, name=""):
    return sorted(path for path in folder.rglob("*_glibc*") if not name or caches.key(name) in str(path))


def recorded(path, *names, **fields):
    """A recording of `caches.kernel`s, made with this machine's toolchain."""
    for name in names:
        request = msgspec.structs.replace(
            RECORDED.request, key=caches.key(name), entry=caches.kernel(name).path
        )
        request = toolchain.describe().would_ask(request)
        recording.RecordingWriter(path).add(msgspec.structs.replace(RECORDED, request=request, **fields))
    return path


def built_with(name, context):
    return inspection.with_context(caches.kernel(name), context)


def test_what_is_pushed_is_pulled_and_neither_is_done_twice(run, push, url, cache, tmp_path):
    local = [caches.binary("a"), caches.trial("a")]
    assert "Pushed 2 kernels, 1 tuning result to" in push(SHARED + local, "--remote", url)
    assert "Pushed nothing" in push(SHARED, "--remote", url)
    assert "Added 2 kernels, 1 tuning result" in run("pull", "--remote", url, "--cache-dir", cache)
    assert caches.tree(cache) == caches.tree(caches.fill(tmp_path / "expected", SHARED))
    assert "already had 2 kernels, 1 tuning result" in run("pull", "--remote", url, "--cache-dir", cache)
    listed = run("ls", "--remote", url)
    assert all(text in listed for text in ("tuned ka", "NVIDIA H100", "kb ", "2 kernels, 1 tuning result ("))
    assert "all whole" in run("verify", "--remote", url)
    assert "Would remove 2 kernels" in run("prune", "--remote", url, "--max-size", "1B", "--dry-run")
    assert "Removed 2 kernels, 1 tuning" in run("prune", "--remote", url, "--max-size", "1B")
    assert run("ls", "--remote", url) == f"{url}: empty\n"


def test_the_first_layout_opens_whole(run, cache, monkeypatch):
    monkeypatch.setenv("TLPOOL_REMOTE_KEY", "sample")
    sample = caches.SAMPLES / "remote"
    assert "Checked 3 kernels, 1 tuning result: all whole" in run("verify", "--remote", sample)
    monkeypatch.setattr(toolchain, "version_of", lambda _: None)
    monkeypatch.setattr("tlpool.adapter.context._nvcc", lambda: None)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "")
    assert "Added 2 kernels, 1 tuning result" in run("pull", "--remote", sample, "--cache-dir", cache)
    for entry in (caches.kernel("a"), caches.kernel("b", old=True), caches.tuned("a", marked=True)):
        assert entries.read(cache, entry.path) == entry


def test_a_recording_takes_only_its_own_and_names_what_is_missing(run, push, folder, cache, tmp_path):
    push([*SHARED, caches.tuned("b")])
    printed = run("pull", recorded(tmp_path / "app.tlrec", "a", "c"), "--cache-dir", cache, status=1)
    assert "Added 1 kernel, 1 tuning result" in printed and f"{caches.key('c')[:12]} for" in printed
    assert {path.name for path in cache.glob("*/*/kernels/*")} == {caches.key("a")}
    run("pull", recorded(tmp_path / "tuned.tlrec", "a", "c", tuner="one call"), "--cache-dir", cache)


def test_pulling_a_recording_imports_neither_tilelang_nor_torch(push, folder, cache, tmp_path):
    push(SHARED)
    code = "import sys; sys.modules.update(tilelang=None, torch=None, ray=None); import tlpool.__main__"
    words = ["cache", "pull", recorded(tmp_path / "app.tlrec", "a"), "--cache-dir", cache]
    subprocess.run([sys.executable, "-c", code, *words], env=commands.environment(), check=True)
    assert (cache / caches.kernel("a").path).is_dir()


def test_a_recording_from_another_toolchain_is_no_success(run, push, folder, cache, tmp_path, monkeypatch):
    push(SHARED)
    source = recorded(tmp_path / "app.tlrec", "a")
    monkeypatch.setattr(toolchain, "describe", lambda: toolchain.Toolchain("0.1.12", None, "x86_64", "2.36"))
    assert "a program here misses" in run("pull", source, "--cache-dir", cache, status=1)


def test_a_library_that_would_not_load_here_is_never_published(run, push, folder, cache, tmp_path):
    files = {name: data for name, data in caches.kernel("a").files.items() if name != "manifest.json"}
    push([caches.kernel("a", files=files | {"executable.so": caches.elf("\0GLIBC_ABI_FUTURE\0")})])
    assert "needs GLIBC_ABI_FUTURE" in run("pull", "--cache-dir", cache)
    run("pull", recorded(tmp_path / "app.tlrec", "a"), "--cache-dir", cache, status=1)
    assert not list(cache.glob("*/*/kernels/*"))


def test_with_no_source_only_a_context_that_is_known_to_hold_is_taken(run, push, folder, cache, tmp_path):
    header = tmp_path / "a.h"
    versions = {
        text: built_with("a", BuildContext({str(header): hashlib.sha256(text).hexdigest()}))
        for text in (b"1", b"2")
    }
    others = [
        built_with("b", BuildContext(callbacks={"post": "1"})),
        built_with("c", BuildContext(variables={"NVCC_APPEND_FLAGS": "-G"})),
    ]
    for entry in (*versions.values(), *others):
        push([entry])
    assert "Not for this machine (3)" in run("pull", "--cache-dir", cache)
    for text, entry in versions.items():
        header.write_bytes(text)
        assert "Added 1 kernel" in run("pull", "--cache-dir", cache)
        assert entries.read(cache, entry.path) == entry


def tuned_on(model, latency=1, **fields):
    entry = caches.tuned("a", marked=True)
    mark = json.dumps({"version": 1, "model": model, "key": caches.key("a"), **fields}).encode()
    return Entry(entry.path, entry.files | {"tlpool.json": mark, "latency.json": b"%d" % latency})


def test_a_tuning_result_is_the_newest_of_the_card_that_is_named(run, push, folder, cache):
    older, newer = (tuned_on("NVIDIA H100 80GB HBM3", latency) for latency in (2, 1))
    push([caches.kernel("a"), older])
    for path in objects_in(folder):
        caches.backdate(path, 1)
    push([newer])
    push([tuned_on("NVIDIA H200")])
    assert "Choose with -g" in run("pull", "--cache-dir", cache)
    assert "Added nothing" in run("pull", "--cache-dir", cache, "-g", "A100")
    assert "Added 1 tuning result" in run("pull", "--cache-dir", cache, "-g", "H100")
    assert entries.read(cache, newer.path) == newer


def test_the_winner_of_a_whole_space_is_pulled_before_a_newer_one_of_a_part(run, push, folder, tmp_path):
    whole, part, later_part = (tuned_on("NVIDIA H100", tried=tried) for tried in (0, 5, 9))
    for number, (pushed, pulled) in enumerate([(part, part), (whole, whole), (later_part, whole)]):
        push([caches.kernel("a"), pushed])
        run("pull", "--cache-dir", cache := tmp_path / f"pulled{number}")
        assert entries.read(cache, pulled.path) == pulled
        for path in objects_in(folder):
            caches.backdate(path, 1)


def test_a_tuning_result_of_another_header_is_left(run, push, folder, cache, tmp_path):
    push([built_with("a", BuildContext({"a.h": "1"})), caches.tuned("a", marked=True)])
    push([caches.kernel("a")])
    assert "built in another context" in run("pull", "--cache-dir", cache)
    assert not list(cache.glob("*/*/autotuner/*"))


def test_a_result_of_tilelangs_own_tuner_gets_its_winners_context(run, push, folder, cache, tmp_path):
    (header := tmp_path / "a.h").write_bytes(b"1")
    push([built_with("a", BuildContext({str(header): hashlib.sha256(b"1").hexdigest()})), caches.tuned("a")])
    header.write_bytes(b"2")
    assert "Added nothing" in run("pull", "--cache-dir", cache)
    header.write_bytes(b"1")
    assert "Added 1 kernel, 1 tuning result" in run("pull", "--cache-dir", cache)


def test_what_a_program_compiled_under_a_callback_is_not_pushed_as_plain(
    run, folder, cache, tmp_path, monkeypatch, server
):
    (kernel,) = recording.read(recorded(tmp_path / "app.tlrec", "a"))
    context = BuildContext(callbacks={"stamp": "1"})
    request = msgspec.structs.replace(kernel.request, callbacks=("stamp",), context=context)
    monkeypatch.setattr(environment, "cache_roots", lambda: (cache,))
    policy = live.LivePolicy(Live(), print, print)
    policy.provide([request.entry], lambda: msgspec.structs.replace(kernel, request=request))
    caches.fill(cache, [caches.kernel("a"), caches.tuned("a"), caches.kernel("b")])  # as TileLang then would
    printed = run("push", "--cache-dir", cache, status=1)
    assert "Pushed 1 kernel to" in printed and "has no record of" in printed and "is not known" in printed
    assert objects_in(folder) == objects_in(folder, "b")


def test_what_a_source_finds_stale_is_not_pushed_as_plain(push, folder, tmp_path):
    source = recorded(tmp_path / "app.tlrec", "a", env={"NVCC_APPEND_FLAGS": "--use_fast_math"})
    assert "has no record of" in push([caches.kernel("a")], source, status=1)
    assert not objects_in(folder)


def test_damage_is_named_and_mended_by_a_push_or_removed_by_a_repair(run, push, folder, cache):
    push(SHARED)
    for mend in (lambda: push(SHARED), lambda: run("verify", "--remote", folder, "--repair")):
        (path,) = objects_in(folder, "b")
        path.write_bytes(path.read_bytes()[:-1])
        assert f"{caches.key('b')}: the remote's object is refused" in run(
            "pull", "--cache-dir", cache, status=1
        )
        assert "cut short or altered" in run("verify", "--remote", folder, status=1)
        mend()
        run("verify", "--remote", folder)
    assert not (cache / caches.kernel("b").path).exists() and not objects_in(folder, "b")


def test_a_damaged_entry_is_not_pushed(run, folder, cache):
    (caches.fill(cache, SHARED) / caches.kernel("b").path / "host_kernel.cu").write_text("other")
    assert "was not uploaded: host_kernel.cu does not match" in run("push", "--cache-dir", cache, status=1)
    assert not objects_in(folder, "b")


def test_a_key_signs_what_is_unsigned_and_a_wrong_one_changes_nothing(run, push, folder, cache, monkeypatch):
    push(SHARED)
    monkeypatch.setenv("TLPOOL_REMOTE_KEY", "right\n")
    assert "is not signed" in run("pull", "--cache-dir", cache, status=1)
    assert "Pushed 2 kernels" in push(SHARED)
    before = caches.tree(folder)
    monkeypatch.setenv("TLPOOL_REMOTE_KEY", "wrong")
    assert "Added nothing" in run("pull", "--cache-dir", cache, status=1)
    push(SHARED, status=1)
    run("verify", "--remote", folder, "--repair", status=1)
    assert caches.tree(folder) == before
    monkeypatch.setenv("TLPOOL_REMOTE_KEY", "right")
    assert "Added 2 kernels" in run("pull", "--cache-dir", cache)


def test_prune_goes_by_age_and_by_source_and_touches_nothing_else(run, push, folder, cache, tmp_path):
    push([*SHARED, caches.kernel("c"), caches.tuned("c", marked=True)])
    (theirs := folder / "tlpool-v1" / "notes.txt").write_text("someone's")
    for path in (*objects_in(folder, "b"), theirs):
        caches.backdate(path, 40)
    assert "Removed 1 kernel (" in run("prune", "--remote", folder, "--older-than", "30d")
    with pytest.raises(SetupError, match="No kernel of"):
        run("prune", "--remote", folder, "--not-in", recorded(tmp_path / "other.tlrec", "z"))
    assert "Removed 1 kernel, 1 tuning" in run(
        "prune", "--remote", folder, "--not-in", recorded(tmp_path / "a.tlrec", "a")
    )
    run(
        "prune", "--max-size", "1B", "--cache-dir", caches.fill(cache, SHARED)
    )  # the variable does not count here
    assert len(objects_in(folder)) == 2 and theirs.exists()


@contextlib.contextmanager
def serving(handler, context=None):
    with http.server.ThreadingHTTPServer((servers.HOST, 0), handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"{servers.HOST}:{server.server_port}"
        finally:
            server.shutdown()


def test_https_is_read_only_and_its_certificate_is_checked(run, push, folder, cache, tmp_path, monkeypatch):
    push(SHARED)
    pem, key = tmp_path / "server.pem", tmp_path / "server.key"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += f" -addext subjectAltName=IP:{servers.HOST} -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*make.split(), "-out", pem, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    with serving(
        functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path), context
    ) as host:
        monkeypatch.setenv("TLPOOL_REMOTE", f"https://me:hush@{host}/remote?token=hush")
        monkeypatch.setenv("TLPOOL_REMOTE_SECONDS", "0.3")
        source = recorded(tmp_path / "app.tlrec", "a")
        for why, words in {
            "Certificate": ["pull", source],
            "read-only": ["push"],
            "listed": ["pull"],
        }.items():
            with pytest.raises(SetupError, match=why) as caught:
                run(*words, "--cache-dir", cache)
            assert "hush" not in str(caught.value)
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        monkeypatch.setenv("TLPOOL_REMOTE_SECONDS", "5")
        assert "Added 1 kernel" in run("pull", source, "--cache-dir", cache)


def test_gs_sends_its_token_and_writes_only_what_is_absent(run, push, cache, tmp_path, monkeypatch):
    """Against as much of Google's XML API as a push needs."""
    held, asked = {}, set()

    class Storage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            data = held.get(self.path, b"")
            asked.add(
                (self.command, self.headers["Authorization"], self.headers["x-goog-if-generation-match"])
            )
            self.send_response(200 if data else 404)
            for name, value in {
                "Content-Length": len(data),
                "ETag": '"1"',
                "Last-Modified": self.date_time_string(),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def do_PUT(self):
            held[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

    with serving(Storage) as host:
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://{host}")
        monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "token")
        monkeypatch.setenv("HOME", str(tmp_path))
        push(SHARED, "--remote", "gs://bucket/prefix")
        with pytest.raises(SetupError, match="404"):  # the listing of tuning results
            run(
                "pull",
                recorded(tmp_path / "app.tlrec", "a"),
                "--remote",
                "gs://bucket/prefix",
                "--cache-dir",
                cache,
            )
    assert entries.read(cache, caches.kernel("a").path) == caches.kernel("a")
    assert asked == {("GET", "Bearer token", None), ("PUT", "Bearer token", "0")}


@pytest.mark.parametrize(
    ("words", "variables", "why"),
    [
        ("pull", {}, "Name a remote with --remote or TLPOOL_REMOTE"),
        ("pull --remote ftp://me:hush@host/x", {}, "no such remote"),
        ("pull --remote s3:/bucket", {}, "lacks its `//`"),
        ("pull --remote s3://me:hush@bucket", {}, "Credentials go in variables"),
        ("pull --remote s3://bucket/../x", {}, "not of the form"),
        ("pull --remote https://me:hush@:x/", {}, "not of the form"),
        ("pull --remote s3://bucket", {"AWS_ENDPOINT_URL": "host:9000"}, "AWS_ENDPOINT_URL is not"),
        ("pull --remote s3://bucket", {"AWS_ACCESS_KEY_ID": "hush\nhush"}, "AWS_ACCESS_KEY_ID holds"),
        ("push --remote r", {"TLPOOL_REMOTE_READ_ONLY": "Yes"}, "read-only"),
        ("push --remote r", {"TLPOOL_REMOTE_READ_ONLY": "maybe"}, "must be 1 or 0"),
        ("ls --remote r", {}, "No such file"),
        ("ls --remote r --cache-dir c", {}, "either --remote or --cache-dir"),
        ("prune --remote r", {}, "Say what to remove"),
    ],
)
def test_bad_input_is_named_and_no_secret_is(run, words, variables, why, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    nowhere = servers.S3(*servers.free_ports(1))  # in case a check lets one through
    for name, value in (nowhere.variables() | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=why) as caught:
        run(*words.split())
    assert "hush" not in str(caught.value) and not list(tmp_path.iterdir())
