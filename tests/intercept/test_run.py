"""`tlpool run` and `tlpool.enable()`, with real TileLang and nvcc. The tests share their servers."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

import tlpool
from tests.kernels import including
from tests.support import caches, commands, loopback, processes, stock
from tlpool.core import recording
from tlpool.server import counts, running
from tlpool.sources import job_groups

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("server")]
AT_ONCE = len(os.sched_getaffinity(0)) + 5


@pytest.fixture(autouse=True)
def fresh_counts(server, cache, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(cache))
    counts.read(zero=True)


def python(code):
    return sys.executable, "-c", stock.RARE_GC + textwrap.dedent(code)


def run(code, *flags, **options):
    return commands.tlpool("run", *flags, "--", *python(code), **options)


def entries(cache):
    return list(cache.glob("*/*/kernels/*"))


@pytest.mark.parametrize("version", commands.tested_releases())
def test_the_server_builds_each_form_and_the_tuner_hands_over_all_at_once(tmp_path, cache, server, version):
    code = "import served; served.in_each_way(); served.in_forks(3, [33, 34]); print('done')"
    done = run(code, "-v", "-g", "H100", cwd=tmp_path, version=version)
    for logged in (f"Its log is {server}/server.log", "DEBUG miss ", "is in nvcc batch", "ends as built"):
        assert logged in done.stderr
    found, built = counts.read(), 1 + 2 * AT_ONCE + 2
    assert (found.built, found.hits + found.shared, found.fallbacks) == (built, 4, 0), done.stderr
    assert done.stdout.endswith("done\n") and done.stderr.endswith(f"tlpool: {found}\n")
    if version != commands.NEWEST:
        env = commands.environment(version)
        stock.assert_hits(cache, "import forms; forms.lazy(34); forms.lazy(32)", env=env)
    else:
        assert len(entries(cache)) == built


def test_what_the_server_cannot_build_is_as_under_stock_and_a_hang_ends(tmp_path):
    os.mkfifo(header := tmp_path / "never.h")  # the compiler waits for ever to read it
    code = f"""
        import re, signal, sys, hostile, served, tilelang, tlpool
        from forms import program
        broken = lambda: tilelang.compile(hostile.invalid_cuda())
        ours = served.error_of(broken)

        tilelang.disable_cache()
        stocks = served.error_of(broken)
        tilelang.enable_cache()
        text = lambda error: re.sub(r"/tmp\\S+", "", str(error))
        assert type(ours) is type(stocks) and text(ours) == text(stocks) and "no_such_function" in text(ours)

        tlpool.enable(gpu="H100", timeout=1)
        flags = ["-include", "{header}"]
        hang = served.error_of(lambda: tilelang.compile(program(9), compile_flags=flags))
        assert type(hang) is TimeoutError and "deadline of 1 s" in str(hang), hang

        tlpool.enable(gpu="H100")  # with no deadline it is tried again, until the program's own alarm
        for own in (TimeoutError("alarm"), ValueError("alarm")):
            def ring(*_):
                raise own
            signal.signal(signal.SIGALRM, ring)
            signal.alarm(1)
            assert served.error_of(lambda: tilelang.compile(program(9), compile_flags=flags)) is own

        tilelang.register_cuda_postproc(lambda code, _: "// stamped\\n" + code)
        for _ in range(2):
            assert "// stamped" in tilelang.compile(program(8)).get_kernel_source()
        sys.exit(7)
    """
    done = run(code, "-g", "H100", "--timeout", 200, status=7, cwd=tmp_path)
    found = counts.read()
    assert (found.timeouts, found.fallback_reasons) == (1, {"failed": 1, "callback": 1, "bypass": 1})
    assert done.stderr.count("The program compiles by itself.") == 3


def test_each_client_gets_its_own_folder_and_cache_and_an_edited_header_is_noticed(tmp_path):
    for name, factor in (("a", 2.0), ("b", 3.0)):
        including.write(tmp_path / name, factor)
    code = """
        import os, tlpool
        tlpool.enable(gpu="cpu")
        import including, pathlib, scaled, served, shutil, tilelang, torch
        served.refuse_to_compile()

        def factor_in(folder):
            if not (pid := os.fork()):
                os.chdir(folder)
                tilelang.env.TILELANG_CACHE_DIR = "~/cache"  # to TileLang, a folder named ~
                kernel = tilelang.compile(scaled.program(1), compile_flags=["-include host.h"])
                kernel(x := torch.ones(64))
                os._exit(int(x[0]))
            return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        assert [ended() for ended in [factor_in("a"), factor_in("b")]] == [2, 3]
        including.write(pathlib.Path("a").absolute(), 5.0)
        assert [ended() for ended in [factor_in("a"), factor_in("b")]] == [5, 3]
        pathlib.Path("a/host.h").write_text("#error broken")
        assert factor_in("a")() == 5

        for _ in range(2):
            tilelang.compile(scaled.program(1), compile_flags=["-include b/host.h"])
            shutil.rmtree(tilelang.env.TILELANG_CACHE_DIR)
            served.forget_kernels()
        tilelang.env.TILELANG_CACHE_DIR = ":other"  # the empty path is not the working folder
        assert type(served.error_of(lambda: tilelang.compile(scaled.program(1)))) is ValueError
    """
    done = subprocess.run(
        python(code), cwd=tmp_path, env=commands.environment(), capture_output=True, text=True
    )
    assert done.returncode == 0 and "TileLang loads the stale entry" in done.stderr, done.stderr
    found = counts.read()
    assert (found.built, found.hits, found.fallback_reasons) == (5, 1, {"stale": 1, "error": 1})


def test_a_recording_is_built_ahead_and_on_miss_names_or_stops(tmp_path, cache):
    file, code = tmp_path / "app.tlrec", "import forms; forms.lazy(5); forms.lazy(6)"
    done = run(code, "-g", "cpu", "--record", file, "--on-miss", "warn")
    assert len(re.findall(r"add\(float32\[[56]\].* was not in the cache", done.stderr)) == 2
    assert len(recording.read(file)) == 2

    other = tmp_path / "other"
    code = f"""
        import glob, time
        while len(glob.glob("{other}/*/*/kernels/*")) < 2:
            time.sleep(0.05)
        {code}; forms.lazy(7); print("not reached")
    """
    done = run(code, "-g", "cpu", "--ahead", file, "--on-miss", "fail", status=1, TILELANG_CACHE_DIR=other)
    assert "stopped the program: miss add(float32[7]" in done.stderr and "not reached" not in done.stdout
    assert (counts.read().built_ahead, len(entries(other))) == (2, 2)


def test_enable_builds_a_sweep_ahead_while_the_program_imports_tilelang(tmp_path, cache):
    sweep = f'[[kernel]]\nname = "{stock.KERNELS}/forms.py:lazy"\ngrid = {{ n = [1, 2] }}'
    (tmp_path / "s.toml").write_text(sweep)
    code = """
        import tlpool
        tlpool.enable(gpu="cpu", ahead="s.toml")
        import forms
        from tests.support import processes
        from tlpool.server import counts
        processes.until(lambda: counts.read().built_ahead == 2)
        forms.lazy(n=2)
    """
    subprocess.run(python(code), cwd=tmp_path, env=commands.environment(), check=True)
    assert counts.read() == counts.Counts(hits=1, built_ahead=2)


def test_warm_check_and_a_pool_use_the_server_that_is_up(tmp_path, cache):
    (tmp_path / "k.py").write_text(
        "import os, psutil, forms\n"
        "EXTRA = len(os.listdir(os.path.dirname(__file__) + '/extra'))\n"
        "def k(n):\n"
        "    assert any('tlpool.server.main' in each.cmdline() for each in psutil.Process().parents())\n"
        "    return forms.lazy(n + EXTRA + sum(int(os.getenv(x, 0)) for x in ('MORE', 'CUDA_MORE')))\n"
    )
    (tmp_path / "extra").mkdir()
    (tmp_path / "s.toml").write_text('gpus = ["cpu"]\n[[kernel]]\nname = "k.py:k"\ngrid = { n = [1, 2] }')
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(stock.KERNELS)
        patch.setenv("MORE", "4")
        patch.setenv("CUDA_MORE", "6")
        with tlpool.Pool("cpu", server=True) as pool:
            result = pool.submit(tlpool.Job(f"{tmp_path}/k.py:k", [1])).result()
    assert result.artifacts[0].params[0].shape == (11,) and result.artifacts[0].path.is_relative_to(cache)
    assert "2 miss" in commands.tlpool("check", "s.toml", cwd=tmp_path, status=1).stdout
    assert "1 built" in commands.tlpool("warm", "s.toml", "-k", "N=2", cwd=tmp_path).stdout
    (tmp_path / "extra" / "one").touch()  # no file that the module read has changed
    checked = commands.tlpool("check", "s.toml", cwd=tmp_path, status=1).stdout
    assert "1 hit, 1 miss" in checked and re.search(r"^miss .*n=2", checked, re.M), checked
    assert len(entries(cache)) == 2


def waiting_compilers(header):
    return [each for each in processes.ours() if any(str(header) in word for word in words_of(each))]


def words_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_a_killed_clients_build_is_dropped_and_a_killed_server_costs_only_time(tmp_path, cache):
    """The compiler waits to read a header that is a pipe, so the build is sure to be under way."""
    os.mkfifo(header := tmp_path / "slow.h")
    code = f"""
        import os, sys, forms, tilelang, torch
        compile = lambda: tilelang.compile(forms.program(4), [1], compile_flags=["-include {header}"])
        if not (pid := os.fork()):
            compile()
        print(pid, flush=True)
        sys.stdin.readline()
        assert compile()(torch.zeros(4)).tolist() == [1] * 4
        forms.lazy(5)
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [*commands.TLPOOL, "run", "-g", "cpu", "--", *python(code)]
    with subprocess.Popen(command, env=commands.environment(), text=True, **pipes) as program:
        try:
            fork = int(program.stdout.readline())
            processes.until(lambda: waiting_compilers(header))
            os.kill(fork, signal.SIGKILL)
            processes.until(lambda: not waiting_compilers(header))

            print(file=program.stdin, flush=True)
            processes.until(lambda: waiting_compilers(header))
            (tmp_path / "plain.h").touch()
            (tmp_path / "plain.h").replace(header)
            for each in running.servers():
                each.process.kill()
            errors = program.communicate(timeout=300)[1]
        finally:
            program.kill()
    assert program.returncode == 0 and errors.count("The program compiles by itself.") == 1, errors
    assert json.loads(commands.tlpool("stats", "--json").stdout)["fallback_reasons"] == {"server": 2}
    processes.assert_none_left()


def test_a_pool_goes_on_by_itself_when_the_server_is_stopped(cache, caplog):
    with tlpool.Pool("H100", server=True) as pool:
        (server,) = processes.until(running.servers)
        assert f"Server {server.process.pid}" in commands.tlpool("server", "status").stdout
        server.process.suspend()  # so that the job is surely with it
        future = pool.submit(job_groups.read([caches.RECORDING], [])[0].jobs[0])
        assert commands.tlpool("server", "stop").stdout == "Stopped 1 server.\n"
        assert future.result().status == "built"
    assert caplog.text.count("goes on with its own workers") == 1
    assert commands.tlpool("server", "status").stdout == "No server is running.\n"


def test_with_an_address_the_cluster_builds(cache):
    code = "import forms, served; served.refuse_to_compile(); forms.lazy(3)"
    with loopback.cluster() as cluster:
        cluster.add()
        try:
            run(code, "-g", "cpu", "--address", cluster.address)
            (server,) = [each for each in running.servers() if each.described["address"]]
            assert not any("tlpool.worker.main" in words_of(each) for each in server.family())
        finally:
            commands.tlpool("server", "stop")
    assert (counts.read().built, len(entries(cache))) == (1, 1)
