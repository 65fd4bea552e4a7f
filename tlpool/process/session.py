"""What `record`, `check`, `run` and a rehearsal ask of a program's processes, and what those tell them."""

import contextlib
import enum
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tlpool.core.gpus import Profile

VARIABLE = "TLPOOL_SESSIONS"  # intercept/boot reads it too, and can import nothing of tlpool's
# Set in a journal's mode by a process that could not write to it. Unlike a line, that takes no disk space.
_INCOMPLETE = stat.S_ISVTX


class Notice(enum.StrEnum):
    ASKED = "asked"  # the text is a key
    WARNING = "warning"
    ERROR = "error"  # the program goes on, and the session fails
    MISS = "miss"  # these two stop the program
    FATAL = "fatal"
    COVERAGE = "coverage"  # the text is one of the events in coverage.py
    COUNT = "count"  # the text is a unique word, and then `Counts` as JSON


class Live(msgspec.Struct, frozen=True):
    """The options of `run`."""

    gpu: Profile | None = None  # answers in place of a GPU, and the kernels are real
    address: str | None = None
    timeout: float | None = None
    on_miss: str = "build"
    trials: int | None = None


class Session(msgspec.Struct, frozen=True):
    journal: str  # empty if there is no launcher
    output: str | None  # the recording; None for a check, or a run that keeps none
    profile: Profile | None  # answers in place of a GPU, and nothing is compiled
    settings: dict[str, str] = {}  # TileLang's, as the program is given them
    is_rehearsal: bool = False  # its kernels are built meanwhile, and it goes on past whatever it can
    processes: int = 0  # that may run tests at once, or 0 for one on each core
    live: Live | None = None

    @property
    def is_check(self) -> bool:
        return self.live.on_miss == "fail" if self.live else self.output is None

    @property
    def is_optional(self) -> bool:
        """Whether the program is to go on if tlpool cannot work in it. intercept/boot has this rule too."""
        return bool(self.live) and not (self.output or self.is_check)

    def tell(self, kind: Notice, text: str) -> bool:
        """False if nobody listens any more, or the disk is full."""
        notice = msgspec.json.encode((kind, text.encode(errors="backslashreplace").decode()))
        line = b"\n%s\n" % notice  # the line before it may have been cut short
        with (
            contextlib.suppress(OSError),
            open(os.open(self.journal, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file,
        ):
            if file.write(line) == len(line):
                return True
        with contextlib.suppress(OSError):
            os.chmod(self.journal, os.stat(self.journal).st_mode | _INCOMPLETE)
        return False

    def environment(self) -> dict[str, str]:
        """The variables that bring a new Python process into this session, and into any around it."""
        boot = str(Path(__file__).parents[1] / "intercept" / "boot")
        path = [part for part in [os.environ.get("PYTHONPATH")] if part]
        sessions = msgspec.to_builtins([*decode(os.environ.get(VARIABLE)), self])
        settings = {
            VARIABLE: json.dumps(sessions),  # msgspec would refuse a file name that is not UTF-8
            "PYTHONPATH": os.pathsep.join([boot, *path]),
        }
        hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        return settings | hidden if self.profile else settings

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """The Python processes that this one starts meanwhile are in the session."""
        settings = self.environment()
        before = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def decode(variable: str | None) -> list[Session]:
    return msgspec.convert(json.loads(variable or "[]"), list[Session])


class Journal:
    """The reading end of a session."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.heard: dict[Notice, dict[str, None]] = {kind: {} for kind in Notice}
        self._read_up_to = 0

    def unread(self) -> list[tuple[Notice, str]]:
        """What has come since the last call, without what another process has said already."""
        with open(self.session.journal, "rb") as file:
            file.seek(self._read_up_to)
            *lines, _unfinished = file.read().split(b"\n")
            is_incomplete = os.fstat(file.fileno()).st_mode & _INCOMPLETE
        self._read_up_to += sum(len(line) + 1 for line in lines)
        notices, fresh = [], []
        for line in filter(None, lines):
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # it was cut short
                notices.append(msgspec.json.decode(line, type=tuple[Notice, str]))
        if is_incomplete:
            text = (
                f"The program could not write to {self.session.journal}, so not all that it did is known. "
                "Free some space on that disk, or set TMPDIR to another."
            )
            notices.append((Notice.ERROR, text))
        for kind, text in notices:
            if text not in self.heard[kind]:
                self.heard[kind][text] = None
                fresh.append((kind, text))
        return fresh

    def fault(self) -> str | None:
        """Why the session has not done its job, a miss aside."""
        for text in (*self.heard[Notice.FATAL], *self.heard[Notice.ERROR]):
            return text
        if self.heard[Notice.ASKED] or self.heard[Notice.MISS]:
            return None
        return (
            f"Nothing was {'recorded' if self.session.output else 'checked'}: the program asked TileLang "
            "for no kernel. Its processes must keep PYTHONPATH, and run Python without -E, -I or -S."
        )
