import os
import shutil

import pytest

from tests.support import stock
from tlpool import SetupError
from tlpool.core import user_files


@pytest.fixture
def project(tmp_path):
    shutil.copytree(stock.KERNELS / "shipped", tmp_path, dirs_exist_ok=True)
    for unrelated in ("unrelated.py", "secrets.json", "parts/secrets.yaml"):
        (tmp_path / unrelated).write_text("")
    return tmp_path


def names(snapshot, root):
    return {os.path.relpath(file, root) for file in snapshot.code.files}


def test_what_is_mentioned_is_taken_and_nothing_else(project):
    snapshot = user_files.snapshot([str(project)], ["checked"])
    assert names(snapshot, project) == {"checked.py", "parts/sizes.py", "limits.json", "include/twice.h"}


@pytest.mark.parametrize(
    "line", ["'#include \"a.h\"'", '"#include <a.h>"', r'"#include \"a.h\"\n"', 'f"-include {here}/a.h"']
)
def test_a_header_is_found_however_it_is_quoted(tmp_path, line):
    (tmp_path / "k.py").write_text(line)
    (tmp_path / "a.h").write_text("")
    assert names(user_files.snapshot([str(tmp_path)], ["k"]), tmp_path) == {"k.py", "a.h"}


def test_an_edit_gives_another_digest(project):
    before = user_files.snapshot([str(project)], ["checked"])
    assert before.is_current()
    (project / "parts" / "sizes.py").write_text("THREADS = 128\n")
    assert not before.is_current()
    assert user_files.snapshot([str(project)], ["checked"]).code.digest != before.code.digest


def test_too_much_code_is_refused(project):
    os.truncate(project / "parts" / "sizes.py", user_files.MAX_BYTES + 1)
    with pytest.raises(SetupError, match="64 MiB"):
        user_files.snapshot([str(project)], ["checked"])
