"""Running the tlpool command, on any installed TileLang."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import typer

from tests.support import stock
from tlpool import cli
from tlpool.adapter.releases import known
from tlpool.core import debug_log

NEWEST = known.RELEASES[-1]  # the one in .venv itself
OTHER_NVCC = Path(os.environ.get("OTHER_NVCC") or Path(sys.prefix, "other-nvcc"))
TLPOOL = (sys.executable, "-m", "tlpool")


def tilelang_path(version):
    """What goes first on the path for that release, or for the TileLang in that folder."""
    if version == NEWEST:
        return []
    folder = version if isinstance(version, Path) else _folder_of(version)
    assert folder.is_dir(), f"run `scripts/setup dev`, or `scripts/conformance {version}`"
    return [folder]


def tested_releases():
    """The oldest and the newest, unless `scripts/conformance` names another."""
    return os.environ.get("TLPOOL_TEST_RELEASES", f"{known.RELEASES[0]} {NEWEST}").split()


def installed_releases():
    if "TLPOOL_TEST_RELEASES" in os.environ:
        return tested_releases()
    return [version for version in known.RELEASES if version == NEWEST or _folder_of(version).is_dir()]


def _folder_of(version):
    return Path(os.environ.get("TILELANG_RELEASES") or sys.prefix, f"tilelang-{version}")


def environment(version=NEWEST, **settings):
    path = [*tilelang_path(version), stock.ROOT, stock.KERNELS, os.environ.get("PYTHONPATH")]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path))), **settings}
    return {**os.environ, **{name: str(value) for name, value in settings.items()}}


def tlpool(*words, status=0, cwd=None, version=NEWEST, **settings):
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
    with mock.patch.dict(os.environ), mock.patch.object(debug_log, "start"):  # -v acts as it is parsed
        named[name].make_context("tlpool", words[len(name.split()) :])
    return name
