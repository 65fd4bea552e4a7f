"""Input past a limit is refused by name, under a cap on memory and on time that it would otherwise pass."""

import resource
import subprocess
import sys

import pytest

from tests.support import commands

KERNEL = '[[kernel]]\nname = "kernels:gemm"\n'


def refusal(*command, **settings):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    env = commands.environment(**settings)
    done = subprocess.run(command, preexec_fn=cap, env=env, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr[-2000:]
    return " ".join(done.stderr.split())


SWEEPS = {
    "a huge grid": (
        "[kernel.grid]\n" + "".join(f"a{n} = [1, 2]\n" for n in range(999)),
        "limit is 1,000,000",
    ),
    "many wide cases": (
        f"cases = [{'{},' * 20_000}]\ngrid.b = {list(range(100))}\n[kernel.kwargs]\n"
        + "".join(f"k{n} = 1\n" for n in range(5000)),
        "limit is 1,000,000",
    ),
    "deep arrays": (f"args = {'[' * 40}{']' * 40}", "nested more than 32"),
    "bottomless arrays": (f"args = {'[' * 100_000}", "nested too deeply"),
    "a long key": (f"kwargs.{'a.' * 200_000}b = 1", "more than 32 parts"),
    "a long quoted header": ("[" + '"a" . ' * 200_000 + "b]", "more than 32 parts"),
    "many dotted headers": (
        "".join(f"[t{n}{'.a' * 30}]\n" for n in range(210_000)),
        "more than 100,000 different keys",
    ),
    "one dotted key under many headers": (
        "".join(f"[t{n}]\n{'a.' * 30}b = 1\n" for n in range(4000)),
        "more than 100,000 different keys",
    ),
    "many arrays": ("".join(f"k{n}=[]\n" for n in range(100_000)), "more than 100,000 different keys"),
    "one dotted key in many kernels": (f"[[kernel]]\n{'a.' * 30}b = 1\n" * 34_000, "1,000,000 dots"),
    "many keywords": (
        f"cases = [{'{},' * 20_000}]\n[kernel.kwargs]\n" + "".join(f"k{n} = 1\n" for n in range(5000)),
        "50,000,000 keyword arguments",
    ),
    "a long number": (f"args = [{'9' * 100_000}]", "too many digits"),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_past_a_limit_is_refused(tmp_path, name):
    text, words = SWEEPS[name]
    (tmp_path / "s.toml").write_text(KERNEL + text)
    assert words in refusal(*commands.TLPOOL, "warm", tmp_path / "s.toml", "-g", "cpu")


@pytest.mark.parametrize(
    ("name", "start", "words"),
    [("s.toml", b"", "limit of 16 MiB"), ("r.tlrec", b"tlpool recording 1\n", "limit of 2 GiB")],
)
def test_a_huge_file_is_refused_unread(tmp_path, name, start, words):
    with (tmp_path / name).open("wb") as file:
        file.write(start)
        file.truncate(3 << 30)  # sparse
    assert words in refusal(*commands.TLPOOL, "warm", tmp_path / name, "-g", "cpu")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("tlpool.grid('m:f', {'n': itertools.count()})", "limit is 1,000,000"),
        ("tlpool.Pool('cpu').warm(itertools.repeat(tlpool.Job('m:f')))", "limit is 1,000,000"),
        ("tlpool.Pool('cpu').submit(tlpool.Job('m:f', [bytes(65 << 20)]))", "limit of 64 MiB"),
    ],
)
def test_a_call_past_a_limit_is_refused(code, words):
    program = f"import itertools, sys, tlpool\ntry: {code}\nexcept tlpool.SetupError as error:\n"
    assert words in refusal(sys.executable, "-c", program + "  print(error, file=sys.stderr); sys.exit(2)")


@pytest.mark.parametrize(
    ("name", "value"), [("TLPOOL_JOB_MEMORY_GIB", "8G"), ("TLPOOL_SILENCE_SECONDS", "0")]
)
def test_a_bad_setting_is_refused(tmp_path, name, value):
    (tmp_path / "s.toml").write_text(KERNEL)
    error = refusal(*commands.TLPOOL, "warm", tmp_path / "s.toml", "-g", "cpu", **{name: value})
    assert f"{name} must be a number above 0" in error
