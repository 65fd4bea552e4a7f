"""The built wheel, in a new environment outside the checkout, in the hands of a user who is not root."""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support import stock

ODD = 'it\'s a "café" $x'
SYSTEM_PYTHON = f"/usr/bin/python{sysconfig.get_python_version()}"
SWEEP = '[[kernel]]\nname = "forms.py:lazy"\ngrid = { n = [1, 2] }\n'


@pytest.fixture(scope="module")
def top():
    with tempfile.TemporaryDirectory() as folder:  # other users cannot enter pytest's
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def wheel(top):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", top]
    subprocess.run(build, cwd=stock.ROOT, check=True, capture_output=True)
    (built,) = top.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [f for f in (stock.ROOT / "tlpool").rglob("*") if f.is_file() and "__pycache__" not in f.parts]
    assert packed == {str(file.relative_to(stock.ROOT)) for file in files}
    assert {"tlpool/py.typed", "tlpool/core/profiles/h100.toml"} <= packed


def strangers():
    """A Python, and how to become two users of one group. Only root can; anyone else stays as they are."""
    taken = {user.pw_uid for user in pwd.getpwall()}
    first, second, group = [number for number in range(54321, 54400) if number not in taken][:3]
    users = [{"user": uid, "group": uid, "extra_groups": [group]} for uid in (first, second)]
    probe = f"import os; os.listdir({sysconfig.get_path('purelib')!r})"
    for python in (os.path.realpath(sys.executable), SYSTEM_PYTHON):  # root's own may be out of their reach
        try:
            subprocess.run([python, "-I", "-c", probe], cwd="/", check=True, capture_output=True, **users[0])
        except (OSError, subprocess.CalledProcessError):
            continue
        return python, users, group
    return sys.executable, [{}, {}], os.getgid()


@pytest.mark.slow
def test_two_users_with_no_home_to_write_share_a_cache_among_odd_paths(top, wheel):
    python, users, group = strangers()
    venv, folder = top / "my env", top / ODD
    subprocess.run([python, "-m", "venv", "--without-pip", venv], check=True)
    install = ["--python", venv / "bin/python", "install", "--quiet", "--no-deps", "--no-index", wheel]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "XDG_"))}
    subprocess.run([sys.executable, "-m", "pip", *install], env=plain, check=True)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # comes after the wheel's own files

    home, scratch, cache = folder / "home", top / "o'brien's café", folder / "cache"
    modes = {folder: 0o755, home: 0o555, scratch: 0o1777, cache: 0o2775}
    for path, mode in modes.items():
        path.mkdir()
        os.chown(path, -1, group)
        path.chmod(mode)
    shutil.copy(stock.KERNELS / "forms.py", folder)
    shutil.copy(stock.ROOT / "tests" / "samples" / "v1.tlpack", folder)
    (folder / "sweep.toml").write_text(SWEEP)
    env = {**plain, "HOME": str(home), "TMPDIR": str(scratch)}
    del env["TILELANG_CACHE_DIR"]

    def run(user, *words, status=0):
        command = [venv / "bin/tlpool", *words]
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, umask=0o077, **user
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    if users[0] or os.geteuid():  # root can write anywhere
        assert "Name another with --cache-dir" in run(users[0], "warm", "sweep.toml", "-g", "H100", status=2)
    assert "2 built" in run(users[0], "warm", "sweep.toml", "-g", "H100", "--cache-dir", cache)
    run(users[1], "cache", "unpack", "v1.tlpack", "--cache-dir", cache)  # publishes as a build does
    assert len({entry.stat().st_uid for entry in cache.glob("*/*/kernels/*")}) == len(set(map(str, users)))
    (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = error")
    (folder / "test_it.py").write_text("from forms import lazy\ndef test(): lazy(1)")
    tests = [venv / "bin/python", "-m", "pytest", "--basetemp", cache / "pytest", "test_it.py"]
    tests += ["-p", "no:cacheprovider"]
    said = run(users[0], "warm", "-g", "H100", "--cache-dir", cache, "--", *tests)
    assert "1 of 1 test ran to the end" in said
    for user in users:
        assert "all whole" in run(user, "cache", "verify", "--cache-dir", cache)
    assert [*home.iterdir(), *scratch.iterdir()] == []
