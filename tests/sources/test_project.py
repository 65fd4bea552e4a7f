"""Settings in pyproject.toml: where they are found, what beats them, and who gets them."""

import json
import os
import sys

import pytest

from tests.support import caches, commands, stock
from tlpool import Pool, SetupError
from tlpool.cache.remote import settings
from tlpool.cli import tune
from tlpool.core import gpus
from tlpool.intercept import enabling, recorder
from tlpool.intercept.rehearsal import Rehearsal
from tlpool.pool import executor_of, uses_cluster
from tlpool.sources import job_groups, project

VARIABLES = """TILELANG_CACHE_DIR TILELANG_DEFAULT_TARGET TLPOOL_REMOTE TLPOOL_REMOTE_READ_ONLY RAY_ADDRESS
    CUDA_VISIBLE_DEVICES"""
H100 = gpus.LocalCard("0", "GPU-0", "NVIDIA H100 80GB HBM3", "9.0")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the table two folders above the current one, with no variable set."""
    for name in VARIABLES.split():
        monkeypatch.setenv(name, "")  # so that what tlpool sets is undone too
        monkeypatch.delenv(name)
    monkeypatch.setattr(project, "handed_over", {})
    monkeypatch.setattr(project, "has_joined_ray", lambda: False)
    (inner := tmp_path / "src" / "pkg").mkdir(parents=True)
    monkeypatch.chdir(inner)

    def write(text, heading="[tool.tlpool]\n"):
        (tmp_path / "pyproject.toml").write_text(heading + text, newline="")
        return tmp_path / "pyproject.toml"

    return write


def names(profiles):
    return [profile.name for profile in profiles]


def test_an_argument_beats_a_variable_which_beats_the_file(write, tmp_path, monkeypatch):
    file = write('cache_dir = "c"\nremote = "r"\nremote_read_only = true\naddress = "a:1"\ntimeout = 7')
    cases = [
        (project.cache_dir, str(tmp_path / "c"), "TILELANG_CACHE_DIR", "/v", "/v", "/g"),
        (project.remote_url, str(tmp_path / "r"), "TLPOOL_REMOTE", "", "", "/g"),
        (project.remote_read_only, True, "TLPOOL_REMOTE_READ_ONLY", "0", False, True),
        (project.address, "a:1", "RAY_ADDRESS", "v:1", "v:1", "g:1"),
    ]
    for setting, in_file, variable, text, meant, given in cases:
        assert setting() == (in_file, file)
        monkeypatch.setenv(variable, text)
        assert (setting(), setting(given)) == ((meant, variable), (given, project.GIVEN))
    assert (project.timeout(), project.timeout(3).value) == ((7, file), 3)


def test_the_nearest_file_with_the_table_counts_alone(write, tmp_path):
    write('timeout = 7\ncache_dir = "outer"')
    (tmp_path / "src" / "pyproject.toml").write_text('[project]\ndependencies = ["tlpool"]')
    assert project.timeout().value == 7
    (tmp_path / "src" / "pyproject.toml").write_text("[tool.tlpool]\n")
    assert (project.timeout().value, project.cache_dir().origin) == (None, project.DEFAULT)


def test_a_file_as_people_type_it(write, tmp_path):
    (tmp_path / "card.toml").write_text(gpus.resolve("L4").to_toml())
    write('Cache-Dir = "~/c"\r\n\r\nGPUS = "card.toml"\r\n', heading="\ufeff[tool.TLPool]\r\n")
    assert project.cache_dir().value == os.path.expanduser("~/c")
    assert names(project.gpus().value) == ["L4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('gpu = "H100"', "unknown key 'gpu'. Did you mean 'gpus'?"),
        ('gpus = "H1000"', "Unknown GPU 'H1000'. Did you mean 'H100'?"),
        ('timeout = "60"', "timeout must be a number of seconds"),
        ("timeout = 0", "must be a positive number"),
        ('remote-read-only = "yes"', "remote-read-only must be true or false"),
        ('cache_dir = "a:b"', "cache_dir must be one folder"),
        ('cache_dir = "a"\ncache-dir = "b"', "cache_dir is given twice"),
        ('remote = "s3://me:hush@bucket"', "Credentials go in variables"),
        ('remote = "https://me:hush@host/x', "not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_file(write, text, message):
    file = write(text)
    with pytest.raises(SetupError) as caught:
        Pool()
    assert message in str(caught.value) and str(file) in str(caught.value) and "hush" not in str(caught.value)


@pytest.mark.parametrize(
    "data",
    [b"[project", b'dependencies = ["tlpool"\n[tool.tlpool-x]', b"\xff\xfetlpool", b"# [tool.tlpool]\n="],
)
def test_a_broken_file_without_the_table_is_passed_over(write, tmp_path, data):
    write("timeout = 7")
    (tmp_path / "src" / "pyproject.toml").write_bytes(data)
    assert project.timeout().value == 7


def test_a_file_saved_as_utf_16_is_not_passed_over(write):
    write("").write_text("[tool.tlpool]\ntimeout = 7", encoding="utf-16")
    with pytest.raises(SetupError, match="Save it as UTF-8"):
        project.timeout()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_strangers_file_in_a_folder_like_tmp_is_passed_over(write, tmp_path):
    os.chown(write("timeout = 7"), 12345, -1)
    assert project.timeout().value == 7
    tmp_path.chmod(0o1777)
    assert project.timeout().value is None


def test_a_workers_processes_read_no_file(write, monkeypatch):
    write("nonsense = 1")
    monkeypatch.setenv("TLPOOL_WORKER", "tlpool-worker-1")
    assert project.cache_dir().origin == project.DEFAULT


def test_a_rehearsed_program_reads_the_file_as_the_real_one_does(write, tmp_path):
    write("timeout = 7")
    program = [sys.executable, "-c", "from tlpool.sources import project; print(project.timeout().value)"]
    with (
        (tmp_path / "printed").open("w") as printed,
        Rehearsal(program, gpus.resolve("H100"), commands.environment(), None, stdout=printed) as rehearsal,
    ):
        rehearsal.follow(list, print)
    assert (tmp_path / "printed").read_text() == "7.0\n"


def test_a_sweeps_own_types_and_the_variable_beat_the_files(write, tmp_path, monkeypatch):
    write('gpus = ["H100", "A100"]')
    kernel = f'[[kernel]]\nname = "{stock.SAMPLES}:gemm"'
    (plain := tmp_path / "plain.toml").write_text(kernel)
    (own := tmp_path / "own.toml").write_text(f'gpus = "L4"\n{kernel}')

    def types(path, *flags, **options):
        return names(group.gpu for group in job_groups.read([path], flags, **options))

    assert (types(plain), types(own), types(own, "T4")) == (["H100", "A100"], ["L4"], ["T4"])
    assert types(caches.SAMPLES / "v2.tlrec") == ["H100", "B200"]
    monkeypatch.setattr(gpus, "local_cards", lambda: [H100])
    assert types(plain, for_this_machine=True) == names(tune._unnamed(None)) == ["H100"]
    for target, expected in (("c", "cpu"), ('{"kind": "cuda", "arch": "sm_80"}', "A100")):
        monkeypatch.setenv("TILELANG_DEFAULT_TARGET", target)
        assert types(plain) == [expected]


def test_the_files_cluster_can_be_turned_off_and_is_named_in_errors(write, cache):
    file = write('address = "no-port"')
    assert uses_cluster(None) and not uses_cluster("")
    with (
        pytest.raises(SetupError, match=f"That address is from {file}"),
        project.naming_the_file(project.address()),
    ):
        raise SetupError("No such cluster.")


def test_a_pool_takes_the_file_and_says_once_what_a_program_needs(write, tmp_path, caplog):
    write('gpus = "cpu"\ncache_dir = "my cache"\ntimeout = 7')
    for _ in range(2):
        with Pool() as pool:
            executor = executor_of(pool)
            assert (executor.cache.root, executor.timeout) == (tmp_path / "my cache", 7)
            assert executor.destination.variable() == str(tmp_path / "my cache")
            assert executor.destination.objection("/elsewhere") and not executor.destination.is_named
    (warning,) = caplog.messages
    assert f"TILELANG_CACHE_DIR='{tmp_path}/my cache'" in warning


def test_enable_hands_over_the_cache_and_never_the_gpus(write, tmp_path, monkeypatch):
    write('gpus = "H100"\ncache_dir = "c"\nremote = "r"\ntimeout = 7\naddress = "a:1"')
    live = enabling.checked(None, None, None, "build")
    assert (live.gpu, live.timeout, live.address) == (None, 7, "a:1")
    assert os.environ["TLPOOL_REMOTE"] == str(tmp_path / "r")
    # A recording must not take that cache for one that the program's own code chose.
    assert (
        os.environ["TILELANG_CACHE_DIR"]
        == recorder.given_settings()["TILELANG_CACHE_DIR"]
        == str(tmp_path / "c")
    )
    write("")
    monkeypatch.setenv("RAY_ADDRESS", "the-programs-own:1")
    assert enabling.checked(None, None, None, "build").address is None


def test_read_only_holds_for_a_remote_that_the_program_names(write, tmp_path):
    write("remote_read_only = true")
    enabling.checked(None, None, None, "build")
    assert settings.current(tmp_path / "its own").read_only


@pytest.mark.parametrize(
    ("words", "status"), [("run --on-miss fail", 0), ("record -o a.tlrec", 2), ("check", 2)]
)
def test_a_launched_program_gets_the_cache_and_keeps_its_gpu(write, tmp_path, words, status):
    write('gpus = "H100"\ncache_dir = "c"')
    program = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    done = commands.tlpool(*words.split(), "--", *program, status=status)
    env = json.loads(done.stdout)
    assert env["TILELANG_CACHE_DIR"] == str(tmp_path / "c")
    assert "H100" not in env["TLPOOL_SESSIONS"] and "CUDA_VISIBLE_DEVICES" not in env
    assert done.stderr.count("TileLang does not read the cache_dir") == (words == "check")
