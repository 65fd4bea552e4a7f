"""Real kernels from one machine to another, through pools, the server, `run`, `tune` and Ray's nodes."""

import sys

import pytest

from tests.support import commands, loopback, stock
from tlpool import Job, Pool
from tlpool.server import counts

pytestmark = pytest.mark.slow

PROGRAM = f"{stock.RARE_GC}from forms import lazy; lazy(1); lazy(2)"


def lazy(*sizes):
    return [Job(f"{stock.KERNELS}/forms.py:lazy", (size,)) for size in sizes]


def sweep_of(folder, kernel, calls):
    name = stock.KERNELS / kernel
    (folder / "sweep.toml").write_text(f'gpus = ["cpu"]\n[[kernel]]\nname = "{name}"\n{calls}')
    return folder / "sweep.toml"


def held(s3, url):
    return [each["path"] for each in s3.store(url).list().collect()]


@pytest.fixture
def warm(server, tmp_path, caplog):
    """On a machine with an empty cache. Returns where each kernel came from, and the warnings."""

    def warm(machine, jobs, **options):
        caplog.clear()
        with Pool("H100", tmp_path / machine, server=True, **options) as pool:
            results = pool.warm(jobs).results
        assert [each.error for each in results if not (each.ok and each.artifacts[0].threads)] == []
        return ["pulled" if "pull" in each.seconds else each.status for each in results], caplog.messages

    return warm


def test_a_second_machine_builds_only_what_the_first_has_not(warm, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("TLPOOL_REMOTE", url := s3.url())
    monkeypatch.setenv("TLPOOL_REMOTE_KEY", "hush")
    assert warm("first", lazy(1)) == (["built"], [])
    assert warm("second", lazy(1, 2), remote_read_only=True) == (["pulled", "built"], [])
    (name,) = held(s3, url)
    s3.store(url).put(name, b"damaged")
    found, (warning,) = warm("third", lazy(1, 2))
    assert found == ["built", "built"] and "damaged" in warning

    counts.read(zero=True)
    flags = ["-g", "H100", "--remote", url, "--record", tmp_path / "app.tlrec"]
    settings = {"TILELANG_CACHE_DIR": tmp_path / "fourth", "TLPOOL_REMOTE": ""}
    done = commands.tlpool("run", *flags, "--", sys.executable, "-c", PROGRAM, **settings)
    assert "0 built, 0 shared, 2 pulled, 0 fallbacks" in done.stderr
    commands.tlpool("cache", "pull", tmp_path / "app.tlrec", "--cache-dir", tmp_path / "fifth")
    stock.assert_hits(tmp_path / "fifth", PROGRAM)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(secret.encode() in written for secret in ("hush", *s3.keys["writer"]))


def test_the_server_keeps_each_clients_remote_and_credentials_apart(warm, s3, server, monkeypatch):
    ours, theirs = s3.url(), s3.url()
    assert warm("first", lazy(3), remote=ours) == (["built"], [])
    assert warm("none", lazy(3, 4)) == warm("other", lazy(3, 4), remote=theirs) == (["built"] * 2, [])
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
        found, (warning,) = warm("wrong", lazy(3, 4), remote=ours)
        assert found == ["built"] * 2 and "403" in warning
    assert warm("right", lazy(3), remote=ours) == (["pulled"], [])
    assert (len(held(s3, ours)), len(held(s3, theirs))) == (1, 2)
    assert len(list(server.glob("*.sock"))) == 1
    assert not any(secret in (server / "server.log").read_text() for secret in ("hush", *s3.keys["writer"]))


def test_each_version_of_a_header_has_its_own_object(warm, tmp_path):
    (header := tmp_path / "scale.h").write_text("#define BY 2\n")
    jobs = [
        Job(f"{stock.KERNELS}/forms.py:program", (5, "float32", 1.0), compile_flags=["-include", str(header)])
    ]
    assert warm("first", jobs, remote=tmp_path / "remote")[0] == ["built"]
    header.write_text("#define BY 3\n")
    assert warm("first", jobs, remote=tmp_path / "remote")[0] == ["built"]
    assert warm("second", jobs, remote=tmp_path / "remote")[0] == ["pulled"]
    header.write_text("#define BY 2\n")
    assert warm("second", jobs, remote=tmp_path / "remote")[0] == ["pulled"]


def test_a_winner_goes_up_and_a_sweep_pulls_it(server, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TLPOOL_REMOTE", str(tmp_path / "remote"))
    sweep = sweep_of(tmp_path, "tunable.py:tuned", "args = [64]")
    commands.tlpool("tune", sweep, "--cache-dir", tmp_path / "first")
    assert "1 tuning result" in commands.tlpool("cache", "pull", sweep, "--cache-dir", cache).stdout
    code = """
        import tunable
        tilelang.autotuner.AutoTuner._prepare_compile_execution = None  # tuning would fail
        assert tunable.tuned(64).config in tunable.SPEEDS
    """
    stock.assert_hits(cache, code, "cpu")


def test_a_node_uploads_for_itself_and_where_it_fails_the_caller_does(s3, proxy, server, cache, tmp_path):
    def uploads():
        return [path for method, path in proxy.seen if method == "PUT"]

    # The first kernel goes up at once. The node's six tries of the second fail.
    proxy.fault = lambda method, _: "503" if method == "PUT" and 1 < len(uploads()) <= 7 else None
    url, sweep = s3.url(), sweep_of(tmp_path, "forms.py:lazy", "grid = { n = [1, 2] }")
    with loopback.cluster() as cluster:
        cluster.add(env={"PYTHONPATH": commands.environment()["PYTHONPATH"]})
        flags = ["--address", cluster.address, "--cache-dir", cache, "--remote", url]
        done = commands.tlpool("warm", sweep, *flags, TLPOOL_REMOTE_SECONDS=30)
    assert done.stderr.count("warning") == done.stderr.count("could not upload for itself") == 1
    assert (len(uploads()), len(held(s3, url))) == (8, 2)
