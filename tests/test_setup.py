"""Whether scripts/setup asks pip for an nvcc. It runs with a pip that only notes its arguments."""

import shutil
import subprocess
import tomllib

import pytest

from bench.faults import disks
from tests.support import stock

# The script also looks in /usr/local/cuda.
WITHOUT_TOOLKIT = (*disks.UNSHARE, "sh", "-c", 'mount -t tmpfs none /usr/local && exec "$@"', "sh")


def program(file, body, mode=0o755):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(mode)


@pytest.mark.parametrize(
    ("nvcc", "requirement"),
    [(("exit 0",), "."), (None, ".[nvcc]"), (("exit 1",), ".[nvcc]"), (("exit 0", 0o644), ".[nvcc]")],
    ids=["working", "absent", "failing", "not executable"],
)
def test_nvcc_is_installed_unless_the_one_on_the_path_runs(tmp_path, nvcc, requirement):
    if not disks.can_mount(tmp_path):
        pytest.skip("needs a mount namespace")
    for name in ("scripts/setup", "pyproject.toml", "tlpool/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(stock.ROOT / name, tmp_path / name)
    program(tmp_path / ".venv/bin/python", 'echo "$@" >>asked')
    (path := tmp_path / "bin").mkdir()
    for tool in ("bash", "cat", "cksum", "dirname", "grep"):
        (path / tool).symlink_to(shutil.which(tool, path="/usr/bin:/bin"))
    if nvcc:
        program(path / "nvcc", *nvcc)

    subprocess.run([*WITHOUT_TOOLKIT, "env", "-i", f"PATH={path}", tmp_path / "scripts/setup"], check=True)
    asked = (tmp_path / "asked").read_text()
    assert f"--editable {requirement}\n" in asked
    assert ("cuda-toolkit==13.0." in asked) == ("nvcc" in requirement)


def test_nvcc_comes_from_the_package_that_torch_pins():
    project = tomllib.loads((stock.ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["nvcc"] == ["cuda-toolkit[nvcc,cccl]"]
