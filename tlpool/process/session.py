"""What `record`, `check`, `run` and a rehearsal ask of a program's processes, and what those tell them."""

import contextlib
import enum
import json
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tlpool.core.gpus import Profile

VARIABLE = "TLPOOL_SESSIONS"  # intercept/boot reads it too, and can import nothing of tlpool's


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
        """False if nobody listens any more."""
        line = msgspec.json.encode((kind, text.encode(errors="backslashreplace").decode())) + b"\n"
        try:
            with open(os.open(self.journal, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
                file.write(line)
        except OSError:
            return False
        return True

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
        fresh = []
        for line in lines:
            self._read_up_to += len(line) + 1
            with contextlib.suppress(msgspec.DecodeError):  # its writer was killed
                kind, text = msgspec.json.decode(line, type=tuple[Notice, str])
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
