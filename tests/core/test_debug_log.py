"""`-v` and TLPOOL_LOG."""

import re
import sys

import pytest

from tests.support import commands, stock
from tlpool.core import debug_log
from tlpool.server import identity

LINE = r"\d\d:\d\d:\d\d\.\d{3} tlpool\[\d+\] "


@pytest.mark.parametrize("words", ["-v cache ls", "cache -v ls", "cache ls --verbose"])
def test_the_flag_goes_anywhere(words, tmp_path):
    done = commands.tlpool(*words.split(), "--cache-dir", tmp_path)
    assert re.fullmatch(f"{LINE}INFO setting cache_dir: {tmp_path}, from a flag or argument\n", done.stderr)


@pytest.mark.parametrize(("before", "seen"), [("", "None"), ("-v --", "debug")])
def test_a_programs_own_flag_is_left_to_it(before, seen):
    program = [
        sys.executable,
        "-c",
        "import os, sys; print(os.environ.get('TLPOOL_LOG'), *sys.argv[1:])",
        "-v",
    ]
    done = commands.tlpool("run", "--on-miss", "fail", *before.split(), *program)
    assert done.stdout == f"{seen} -v\n"
    assert ("INFO toolchain: TileLang" in done.stderr) == (seen == "debug")


def test_a_bad_level_is_refused():
    done = commands.tlpool("gpus", status=2, TLPOOL_LOG="loud")
    assert "TLPOOL_LOG is 'loud'. Choose from debug, info, warning" in done.stderr


@pytest.mark.parametrize(
    ("level", "prelude", "shown"),
    [
        ("Debug", "", "a b c"),
        (" 1", "", "a b c"),
        ("INFO", "", "b c"),
        ("0", "", "c"),
        ("error", "", ""),
        ("debug", "import logging; logging.basicConfig()", "a b c"),
    ],
)
def test_each_record_of_the_level_is_shown_once(level, prelude, shown):
    code = f"""
        import sys; sys.stderr = sys.stdout
        {prelude}
        from tlpool.core.debug_log import debug, info, log, start
        start(), start(), debug("a"), info("b"), log.warning("c")
    """
    assert [line[-1] for line in stock.python(code, {"TLPOOL_LOG": level}).splitlines()] == shown.split()


def test_a_line_has_no_credential_escape_or_line_break(monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    with caplog.at_level("DEBUG", "tlpool"):
        debug_log.debug("%s", "https://me:p/w@host/x?sig=1 http:me:pw@h 100% hf_abcdefgh \x1b[2J\r\n  end")
    assert caplog.messages == ["https://host/x http:h 100% *** \\x1b[2J end"]


def test_nothing_is_formatted_when_it_is_off():
    debug_log.debug("%d", "no number")
    assert not debug_log.is_on()


def test_it_does_not_choose_another_server(monkeypatch):
    before = identity.current().socket_name
    monkeypatch.setenv("TLPOOL_LOG", "debug")
    assert identity.current().socket_name == before
