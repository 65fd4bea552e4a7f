"""Running the tlpool command, on either supported TileLang."""

import os
import subprocess
import sys
from pathlib import Path

import typer

from tests.support import stock
from tlpool import cli

OLD_TILELANG = Path(sys.prefix, "tilelang-0.1.12")  # scripts/setup installs both of these
OTHER_NVCC = Path(os.environ.get("OTHER_NVCC") or Path(sys.prefix, "other-nvcc"))
TLPOOL = (sys.executable, "-m", "tlpool")


def environment(version="0.1.16", **settings):
    assert version == "0.1.16" or OLD_TILELANG.is_dir(), "run `scripts/setup dev`"
    first = [OLD_TILELANG] * (version == "0.1.12")
    path = [*first, stock.ROOT, stock.KERNELS, os.environ.get("PYTHONPATH")]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path))), **settings}
    return {**os.environ, **{name: str(value) for name, value in settings.items()}}


def tlpool(*words, status=0, cwd=None, version="0.1.16", **settings):
    done = subprocess.run(
        [*TLPOOL, *map(str, words)],
        cwd=cwd,
        env=environment(version, **settings),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-4000:]
    return done


def by_name(command=None, name=""):
    """Every command and group, by the words after `tlpool`."""
    command = command or typer.main.get_command(cli.app)
    found = {name: command}
    for word, inner in getattr(command, "commands", {}).items():
        found |= by_name(inner, f"{name} {word}".strip())
    return found


def parse(words):
    """The command that these words run. Raises if it would refuse its flags."""
    named = by_name()
    name = next(name for count in (2, 1, 0) if (name := " ".join(words[:count])) in named)
    named[name].make_context("tlpool", words[len(name.split()) :])
    return name
