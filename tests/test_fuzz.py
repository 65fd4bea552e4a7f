"""A short run of `bench.fuzz`, and proof that it notices what it looks for."""

import os
import re
import signal
import subprocess
import sys

import pytest

from bench.fuzz import runner
from bench.fuzz.parser import ACCEPTED
from tests.support import commands, stock


def fuzz(*words):
    command = [sys.executable, "-m", "bench.fuzz", *map(str, words)]
    return subprocess.run(command, cwd=stock.ROOT, env=commands.environment(), capture_output=True, text=True)


@pytest.mark.parametrize("parser", ["recording", "bundle", "object", "ptx", "request", "reply"])
def test_a_parser_gives_only_its_documented_errors(parser, tmp_path):
    done = fuzz(parser, "--seed", 7, "--inputs", 500, "--save", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    accepted = sum(map(int, re.findall(rf"(\d+)  {ACCEPTED}", done.stdout)))
    assert 25 < accepted < 475, "the mutations no longer reach both sides of the parser's checks"


def spin():
    while True:
        pass


def swallowed_write():
    try:
        open("../outside", "w").close()
    except OSError:
        return


FAULTS = {
    "KeyError": lambda: {}["absent"],
    "MemoryError": lambda: bytearray(runner.MEMORY_BYTES),
    "took over 0.2 CPU seconds": spin,
    "it tried open of '../outside'": swallowed_write,
    "ended with status -9": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_input_that_breaks_a_rule_is_saved_and_breaks_it_again(fault, tmp_path, monkeypatch):
    class Faulty:
        files, seeds = (), [b"valid"]

        def mutated(self, chance):
            return b"bad"

        def feed(self, data):
            if data == b"bad":
                FAULTS[fault]()
            return ACCEPTED

    monkeypatch.setattr(runner, "CPU_SECONDS", 0.2 if "CPU" in fault else 60)
    saved = tmp_path / "faulty-3-0"
    for replay in (None, saved):
        tally = runner.run(Faulty, runner.Plan("faulty", 3, 1, tmp_path, replay))
        assert tally.outcomes == {runner.VIOLATION: 1}
        assert fault in tally.violations[saved] and saved.read_bytes() == b"bad"
