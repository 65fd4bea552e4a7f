"""What a program's processes tell their launcher is heard, or is known to be missing."""

import resource
import subprocess
import sys

import pytest

from tests.support import commands
from tlpool.process.session import Journal, Notice, Session

TELL = """
import sys
from tlpool.process.session import Notice, Session
assert not Session(sys.argv[1], None, None).tell(Notice.ERROR, "é" * 100)
"""


@pytest.mark.parametrize("room", [0, 1, 12, 13])
def test_a_notice_that_finds_no_room_fails_the_session_and_costs_no_other(tmp_path, room):
    (file := tmp_path / "journal").touch()
    journal = Journal(session := Session(str(file), "kernels.tlrec", None))
    assert session.tell(Notice.ASKED, "first")
    assert journal.unread() == [(Notice.ASKED, "first")] and not journal.fault()

    limit = file.stat().st_size + room
    subprocess.run(
        [sys.executable, "-B", "-c", TELL, file],
        env=commands.environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        check=True,
    )
    assert session.tell(Notice.ASKED, "last")

    assert [kind for kind, _ in journal.unread()] == [Notice.ASKED, Notice.ERROR]
    assert "not all that it did is known" in journal.fault() and "TMPDIR" in journal.fault()
    assert journal.unread() == []
