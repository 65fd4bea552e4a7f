"""The log behind `-v` and TLPOOL_LOG. Each record is one line, with no credential or terminal escape."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from tlpool.core import credentials
from tlpool.errors import SetupError, log
from tlpool.wording import printable

VARIABLE = "TLPOOL_LOG"
_LEVELS = ("debug", "info", "warning", "error", "critical")
_OTHER_SPELLINGS = {"warn": "warning", **dict.fromkeys(("1", "true", "yes", "on"), "debug")}
_OFF = ("", "0", "false", "no", "off")
_MAX_WIDTH = 4000


class _StandardError(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self) -> None:
        logging.Handler.__init__(self)
        layout = "%(asctime)s.%(msecs)03d tlpool[%(process)d] %(levelname)s %(message)s"
        self.setFormatter(logging.Formatter(layout, "%H:%M:%S"))

    @property
    def stream(self) -> Any:
        return sys.stderr  # which a live bar replaces

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def filter(self, record: logging.LogRecord) -> bool:
        """Nothing is shown twice."""
        others = [
            each for each in (*log.handlers, *logging.root.handlers * log.propagate) if each is not self
        ]
        if record.levelno >= logging.WARNING:
            return not others  # this handler has displaced Python's last resort
        return not any(
            getattr(each, "stream", None) is sys.stderr and each.level <= record.levelno for each in others
        )


_handler = _StandardError()


def start() -> None:
    """Do as the variable says. Without it, the logger stays as the program has configured it."""
    word = os.environ.get(VARIABLE, "").strip().lower()
    if word in _OFF:
        return
    if (level := _OTHER_SPELLINGS.get(word, word)) not in _LEVELS:
        raise SetupError(
            f"{VARIABLE} is {os.environ[VARIABLE]!r}. Choose from {', '.join(_LEVELS)}, 1 and 0."
        )
    log.setLevel(level.upper())
    log.addHandler(_handler)


def is_on(level: int = logging.DEBUG) -> bool:
    return log.isEnabledFor(level)


def info(text: str, *args: object) -> None:
    """For what happens once in a while."""
    if log.isEnabledFor(logging.INFO):
        log.info(as_line(text % args), stacklevel=2)


def debug(text: str, *args: object) -> None:
    """For what happens to each job or kernel."""
    if log.isEnabledFor(logging.DEBUG):
        log.debug(as_line(text % args), stacklevel=2)


def debug_at(when: float, text: str) -> None:
    """For what another process has noted at that time."""
    record = log.makeRecord(log.name, logging.DEBUG, __file__, 0, as_line(text), (), None)
    record.created, record.msecs = when, int(when % 1 * 1000)
    log.handle(record)


def as_line(text: str, env: Mapping[str, str] = os.environ) -> str:
    line = " ".join(filter(None, map(str.strip, credentials.hidden(text, env).split("\n"))))
    return printable(line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]}...")
