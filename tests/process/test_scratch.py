"""A guarded scratch folder takes its processes with it, however its owner ends."""

import subprocess
import sys

import psutil
import pytest

from bench.faults.layers import is_gone
from tests.support import commands, processes

OWNER = """
import os, subprocess, sys
from tlpool.process import scratch, tree
with scratch.guarded() as folder:
    env = {**os.environ, tree.MARK: folder.name}
    subprocess.run("sleep 600 > /dev/null & echo $!", shell=True, env=env, start_new_session=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_orphan_and_the_folder_end_with_their_owner(tmp_path, is_killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = commands.environment(TMPDIR=tmp_path)
    with subprocess.Popen([sys.executable, "-c", OWNER], env=env, **pipes) as owner:
        orphan = psutil.Process(int(owner.stdout.readline()))
        assert any(tmp_path.iterdir()) and not is_gone(orphan)
        if is_killed:
            owner.kill()
    assert owner.returncode == (-9 if is_killed else 0)
    processes.until(lambda: is_gone(orphan) and not any(tmp_path.iterdir()))
